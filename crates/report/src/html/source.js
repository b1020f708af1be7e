// The source, with a gutter for each metric. The profile has only the lines near those that were measured.

const MAX_LISTED_LINES = 1200;
const MAX_GUTTERS = 10;

const KEYWORDS =
  `auto bool break case char class const constexpr continue default delete do double else enum extern float for foreach goto
  if inline int long namespace new private public restrict return short signed sizeof static struct switch template typedef typename uniform
  union unsigned using varying void volatile while __global__ __device__ __shared__ fn let mut impl match loop pub in use allocate call
  contains deallocate end function implicit integer module none program real subroutine then type`
    .split(/\s+/)
    .join("|");
const TOKENS = String.raw`|(?<literal>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|\b\d[\w.]*)|(?<keyword>^\s*(?:#\s*\w+|!\$\w+)|\b(?:${KEYWORDS})\b)`;
const C_TOKENS = new RegExp(String.raw`(?<comment>//.*|/\*.*?(?:\*/|$)|^\s*\*(?:[ /].*|$))` + TOKENS, "g");
const FORTRAN_TOKENS = new RegExp(String.raw`(?<comment>!(?!\$).*)` + TOKENS, "gi");

/** @type {(text: string, file: string) => Child[]} */
function highlightSyntax(text, file) {
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(/\.(f\w*|cuf)$/i.test(file) ? FORTRAN_TOKENS : C_TOKENS)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(text.slice(end, match.index), createElement("span", { class: kind }, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}

/** @typedef {{lines: Map<number, {text?: string, amounts?: number[]}>, weight: number}} SourceFile */
/** @type {Map<string, SourceFile> | undefined} */
let sourceFiles;

/** @type {() => Map<string, SourceFile>} */
function getSourceFiles() {
  if (sourceFiles) return sourceFiles;
  sourceFiles = new Map();
  const getOrInsert = (map, key, create) => map.get(key) ?? map.set(key, create()).get(key);
  const getFile = (pathIndex) =>
    getOrInsert(sourceFiles, data.strings[pathIndex], () => ({ lines: new Map(), weight: 0 }));
  for (const [path, number, text] of data.tables.sources.rows)
    getFile(path).lines.set(number, { text: data.strings[text] });
  for (const [path, number, ...amounts] of data.tables.amounts.rows) {
    const line = getOrInsert(getFile(path).lines, number, () => ({}));
    line.amounts = amounts.map((amount, index) => amount + (line.amounts?.[index] ?? 0));
    getFile(path).weight += amounts[0] / data.metrics[0].total;
  }
  return sourceFiles;
}

/** @type {(sourceLocation: Row) => Child} */
function renderSourceLine(sourceLocation) {
  const text = getSourceFiles().get(sourceLocation.file)?.lines.get(sourceLocation.line)?.text;
  return (
    text != null &&
    createElement(
      "pre",
      {},
      createElement("span", { class: "comment" }, `${sourceLocation.line}  `),
      highlightSyntax(text.trim(), sourceLocation.file),
    )
  );
}

/** @type {(parameters: URLSearchParams) => Child} */
function renderSourceView(parameters) {
  const paths = [...getSourceFiles().keys()].sort(
    (a, b) => getSourceFiles().get(b).weight - getSourceFiles().get(a).weight,
  );
  const file = parameters.get("file") ?? paths[0];
  const selectedLine = Number(parameters.get("line"));
  const lines = getSourceFiles().get(file)?.lines ?? new Map();
  const findings = getRows("findings").filter((finding) => finding.file === file && !isOnlyInOld(finding));
  for (const { line } of findings) if (line && !lines.has(line)) lines.set(line, {});
  const allNumbers = [...lines.keys()].sort((a, b) => a - b);
  const first = Math.max(
    0,
    Math.min(allNumbers.indexOf(selectedLine) - MAX_LISTED_LINES / 2, allNumbers.length - MAX_LISTED_LINES),
  );
  const numbers = allNumbers.slice(first, first + MAX_LISTED_LINES);
  const maxAmounts = data.metrics.map((_, index) =>
    allNumbers.reduce((max, number) => Math.max(max, lines.get(number).amounts?.[index] ?? 0), 0),
  );
  const gutters = data.metrics
    .map((metric, index) => ({ ...metric, index }))
    .filter(({ index }) => maxAmounts[index] > 0)
    .slice(0, MAX_GUTTERS);
  const createSpanningRow = (kind, ...content) =>
    createElement("tr", { class: kind }, createElement("td", { colspan: gutters.length + 2 }, content));
  const createJumpRow = (line, text) =>
    line && createSpanningRow("gap", createElement("a", { href: buildHref("source", { file, line }) }, text));

  const createRow = (line, index) => {
    const { text, amounts } = lines.get(line);
    const lineFindings = findings.filter((finding) => finding.line === line);
    const createGutterCell = ({ index, unit, total }) => {
      const amount = amounts?.[index] ?? 0;
      return createHeatCell(
        amount,
        maxAmounts[index],
        format[unit](amount),
        amount > 0 ? `${format.percent(amount / total)} of the total` : null,
      );
    };
    const link = createElement(
      "a",
      { href: buildHref("source", { file, line }), tabindex: amounts || lineFindings.length ? null : -1 },
      line,
    );
    const code =
      text == null
        ? createElement("span", { class: "comment" }, "(the profile does not have this line's text)")
        : highlightSyntax(text, file);
    return [
      index > 0 && numbers[index - 1] + 1 < line && createSpanningRow("gap", "\u22ef"),
      createElement(
        "tr",
        { class: line === selectedLine ? "selected" : null },
        gutters.map(createGutterCell),
        createElement("td", { class: "number" }, link),
        createElement(
          "td",
          { class: "code" },
          code,
          lineFindings.map((finding) => [" ", createElement("span", { class: "tag" }, finding.rule)]),
        ),
      ),
      line === selectedLine && createSpanningRow("detail", renderLineDetail({ file, line }, lineFindings)),
    ];
  };
  const createOption = (path) =>
    createElement(
      "option",
      { value: path, selected: path === file ? "" : null },
      `${path} (${format.percent(getSourceFiles().get(path).weight)})`,
    );
  const selectFile = (event) => (location.hash = buildHref("source", { file: event.target.value }));
  const headings = [
    ...gutters.map(({ name }) => createElement("th", { class: "number", scope: "col" }, name)),
    createElement("th", { class: "number" }, "line"),
    createElement("td"),
  ];
  return [
    createElement("h2", {}, "Source"),
    createElement("select", { "aria-label": "File", change: selectFile }, paths.map(createOption)),
    createRemark(
      "A stronger colour is a larger amount, relative to the file's maximum. A line's number is its link, and opens its figures.",
    ),
    createElement(
      "div",
      { class: "scroll" },
      createElement(
        "table",
        { class: "listing" },
        createElement("thead", {}, createElement("tr", {}, headings)),
        createElement(
          "tbody",
          {},
          createJumpRow(allNumbers[first - 1], "Earlier lines"),
          numbers.map(createRow),
          createJumpRow(allNumbers[first + MAX_LISTED_LINES], "Later lines"),
        ),
      ),
    ),
  ];
}

/** @type {(sourceLocation: Row, findings: Row[]) => Child} */
function renderLineDetail(sourceLocation, findings) {
  const card = createElement(
    "div",
    { class: "card" },
    findings.map((finding) => [createElement("h3", {}, finding.rule), renderEvidence(finding)]),
    renderFigures(sourceLocation),
  );
  return card.hasChildNodes() && card;
}
