// The Findings view.

/** @type {(finding: Row) => Child} */
function renderEvidence(finding) {
  const createParagraph = (name, text) => text && createElement("p", {}, createElement("strong", {}, `${name} `), text);
  return [
    createParagraph("Evidence", finding.message),
    createParagraph("Called by", finding.callers),
    createParagraph("Try", finding.advice),
  ];
}

/** @type {(cause: Row, index: number) => Element} */
function renderCause(cause, index) {
  const [first, ...others] = cause.findingIndices.map((row) => getRows("findings")[row]);
  // A profile can name a rule that this version lacks.
  const { meaning, before, after, figure } = Object.hasOwn(data.rules, first.rule) ? data.rules[first.rule] : {};
  const createExample = (name, text) =>
    createElement("div", {}, createRemark(name), createElement("pre", {}, text.join("\n")));
  return createElement(
    "article",
    { class: "card", id: `finding-${index + 1}` },
    createElement(
      "h3",
      {},
      createElement("a", { href: buildHref("findings", { number: index + 1 }) }, `${index + 1}.`),
      first.rule,
      createLocationLink(first),
      first.line && first.function && createElement("span", { class: "muted" }, `in ${first.function}`),
      createElement("span", { class: "tag" }, first.severity),
      cause.savingsSeconds != null &&
        createElement("span", { class: "savings" }, `Estimated savings: ${format.seconds(cause.savingsSeconds)}`),
    ),
    renderSourceLine(first),
    renderEvidence(first),
    others.length > 0 &&
      createElement(
        "p",
        {},
        createElement("strong", {}, "The same change fixes "),
        others.map((other, index) => [index > 0 && ", ", `${other.rule} at `, createLocationLink(other)]),
        cause.findingCount > cause.findingIndices.length &&
          ` and ${cause.findingCount - cause.findingIndices.length} more`,
      ),
    figure && renderFigures(first, figure),
    figure === "ranks" && data.rankOverview && drawRanksFigure(data.runs.filter((run) => run.rank != null)),
    meaning &&
      createElement(
        "details",
        {},
        createElement("summary", {}, `About ${first.rule}`),
        createElement("p", {}, meaning),
        createElement("div", { class: "figures" }, createExample("Before", before), createExample("After", after)),
      ),
  );
}

/** @type {() => Child} */
const renderNotes = () =>
  hasRows("notes") && [
    createElement("h2", {}, "Not measured"),
    createElement(
      "ul",
      {},
      getRows("notes").map((note) => createElement("li", {}, note.message)),
    ),
  ];

/** @type {() => Child} */
function renderFindingsView() {
  return [
    data.headline && createElement("p", { class: "headline" }, data.headline),
    data.coverage && createElement("p", { id: "coverage" }, `${data.coverage}.`),
    data.causes.map(renderCause),
    data.causeCount > data.causes.length && renderTable("All findings", getRows("findings")),
    data.causeCount === 0 && renderRegionTotals(),
    renderNotes(),
  ];
}
