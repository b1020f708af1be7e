// The header and navigation, and the URL fragments that select a view.

/** Each has its URL fragment, its title, whether the profile has data for it, and its render function. */
const VIEWS = [
  isDiff ? ["changes", "Changes", true, renderChangesView] : ["findings", "Findings", true, renderFindingsView],
  ["source", "Source", hasRows("amounts") || hasRows("sources"), renderSourceView],
  ["loops", "Loops", !isDiff && hasRows("loops"), createTablesView(["loops", "Loops"])],
  ["time", "Time", hasRows("time"), createTablesView(["time", "CPU time"])],
  [
    "functions",
    "Functions",
    !isDiff && hasRows("functions"),
    createTablesView(["functions", "CPU time by function"], ["call_tree", "Call tree"]),
  ],
  [
    "access",
    "Accesses",
    hasRows("access"),
    (parameters) => [
      renderTable("Accesses", getRows("access"), parameters),
      data.streams.slice(0, MAX_FIGURES).map((stream) => createElement("div", { class: "card" }, renderStream(stream))),
    ],
  ],
  [
    "objects",
    "Objects",
    ["access", "faults", "sharing"].some(
      (name) => hasRows(name) && data.tables[name].isText[data.tables[name].columns.indexOf("object")],
    ),
    renderObjectsView,
  ],
  ["faults", "Faults", hasRows("faults"), createTablesView(["faults", "Faults"])],
  ["sharing", "Sharing", hasRows("sharing"), renderSharingView],
  ["ranks", "Ranks", hasRows("spread"), renderRanksView],
  ["heat", "Heat maps", data.heatMaps?.length > 0, renderHeatMapView],
  [
    "transfers",
    "Device",
    hasRows("transfers") || hasRows("kernels"),
    (parameters) => [
      drawTransferFigure(data.transferTimelines),
      createTablesView(["transfers", "Transfers"], ["kernels", "Kernels"])(parameters),
    ],
  ],
  ["lanes", "Lanes", hasRows("lanes"), renderLanesView],
  [
    "counters",
    "Counters",
    hasRows("counters") || hasRows("samples"),
    createTablesView(["counters", "Regions"], ["ratios", "Ratios"], ["samples", "Samples"]),
  ],
  ["run", isDiff ? "Runs" : "Run", true, renderRunView],
].filter(([, , hasContent]) => hasContent);

const main = createElement("main", { tabindex: -1 });
const links = VIEWS.map(([view, name]) => createElement("a", { href: buildHref(view) }, name));

/** @type {(event?: Event) => void} */
function renderView(event) {
  const [name, query] = location.hash.slice(1).split("?");
  const index = Math.max(
    0,
    VIEWS.findIndex(([view]) => view === name),
  );
  const parameters = new URLSearchParams(query);
  const wasSelectFocused = document.activeElement.tagName === "SELECT";
  links.forEach((link, other) =>
    other === index ? link.setAttribute("aria-current", "page") : link.removeAttribute("aria-current"),
  );
  main.replaceChildren();
  populateElement(main, {}, [VIEWS[index][3](parameters)]);
  const target = main.querySelector(".selected") ?? document.getElementById(`finding-${parameters.get("number")}`);
  if (target) target.scrollIntoView({ block: "center" });
  else scrollTo(0, 0);
  // Keyboard navigation continues from the target of the link.
  if (event)
    ((wasSelectFocused && main.querySelector("select")) || target?.querySelector("a") || main).focus({
      preventScroll: true,
    });
}

const run = data.runs.at(isDiff ? -1 : 0) ?? {};
const threads = isDiff ? run.threads : data.runs.reduce((sum, run) => sum + run.threads, 0);
const runDetails = run.imported
  ? ["imported"]
  : [
      format.seconds(run.wall_seconds ?? 0),
      threads === 1 ? "1 thread" : `${format.digits(threads)} threads`,
      run.exact ? "exact" : "sampled",
      run.host,
      run.processor,
    ];
document.body.append(
  createElement(
    "header",
    {},
    createElement("h1", {}, run.command ?? "stridescope"),
    createRemark(
      ["stridescope", data.runs.length > 1 && `${data.runs.length} runs`, ...runDetails]
        .filter(Boolean)
        .join(" \u00b7 "),
    ),
  ),
  createElement("nav", { "aria-label": "Views" }, links),
  main,
);
addEventListener("hashchange", renderView);
renderView();
