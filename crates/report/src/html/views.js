// The views that consist mainly of tables.

const MAX_FIGURES = 8;

/** @type {(parameters: URLSearchParams) => Child} */
function renderObjectsView(parameters) {
  const parts = [
    ["access", "Accesses", "bytes", "bytes"],
    ["faults", "Faults", "count", "faults"],
    ["sharing", "Sharing", "score", "sharing_score"],
  ];
  const object = parameters.get("object");
  if (object != null) {
    const filterByObject = (rows) => rows.filter((row) => row.object === object);
    return [
      createElement("h2", {}, object),
      filterByObject(data.streams)
        .slice(0, MAX_FIGURES)
        .map((stream) => createElement("div", { class: "card" }, renderStream(stream))),
      drawSharingFigure(filterByObject(data.accessors)),
      parts
        .filter(([name]) => filterByObject(getRows(name)).length)
        .map(([name, title]) => renderTable(title, filterByObject(getRows(name)))),
    ];
  }
  const objects = new Map();
  const addToObjects = (rows, sourceColumn, targetColumn) =>
    rows
      .filter((row) => row.object != null)
      .forEach((row) => {
        const key = JSON.stringify([row.object, row.variable]);
        if (!objects.has(key))
          objects.set(key, {
            object: row.object,
            variable: row.variable,
            type: null,
            bytes: null,
            faults: null,
            sharing_score: null,
            peak_bytes: null,
            allocations: null,
          });
        objects.get(key)[targetColumn] += row[sourceColumn];
        objects.get(key).type ??= row.type ?? null;
      });
  parts.forEach(([name, , sourceColumn, targetColumn]) => addToObjects(getRows(name), sourceColumn, targetColumn));
  ["peak_bytes", "allocations"].forEach((column) => addToObjects(getRows("objects"), column, column));
  return renderTable("Data objects", [...objects.values()].sort(createComparator("bytes", -1)));
}

/** @type {(parameters: URLSearchParams) => Child} */
function renderSharingView(parameters) {
  const groups = [...new Set(data.accessors.map((accessor) => accessor.group))].slice(0, MAX_FIGURES);
  return [
    groups.map((group) => drawSharingFigure(data.accessors.filter((accessor) => accessor.group === group))),
    renderTable("Sharing", getRows("sharing"), parameters),
  ];
}

/** @type {(...tables: string[][]) => (parameters: URLSearchParams) => Child} */
const createTablesView =
  (...tables) =>
  (parameters) =>
    tables.filter(([name]) => hasRows(name)).map(([name, title]) => renderTable(title, getRows(name), parameters));

/** @type {(parameters: URLSearchParams) => Child} */
const renderLanesView = (parameters) =>
  renderTable(
    "Lanes",
    getRows("lanes").map((row) => ({ ...row, active_fraction: row.active_lanes / (row.calls * row.width) })),
    parameters,
  );

/** @type {(parameters: URLSearchParams) => Child} */
function renderRanksView(parameters) {
  const runs = data.runs.filter((run) => run.rank != null);
  const rows = runs.map(({ rank, host, wall_seconds, work_seconds, mpi_seconds, exit_code, signal }) => ({
    rank,
    host,
    wall_seconds,
    work_seconds,
    mpi_seconds,
    exit_code,
    signal,
  }));
  return [
    createElement("p", { class: "headline" }, data.rankOverview),
    drawRanksFigure(runs),
    renderTable("Spread over ranks", getRows("spread"), parameters),
    renderTable("Ranks", rows),
  ];
}

/** @type {() => Child} */
function renderRunView() {
  const runs = data.runs.map((run) => ({
    ...run,
    started_at: new Date(Math.min(run.started_at * 1000, 1e15)).toISOString(),
  }));
  const fields = Object.entries(runs[0] ?? {}).filter(([, value]) => value != null);
  const createFieldRow = ([name, value]) =>
    createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, name.replaceAll("_", " ")),
      createElement("td", {}, typeof value === "string" ? value : renderCell(runs[0], name)),
    );
  return [
    runs.length === 1
      ? [
          createElement("h2", {}, "Run details"),
          createElement("div", { class: "scroll" }, createElement("table", {}, fields.map(createFieldRow))),
        ]
      : renderTable("Run details", runs),
    createTablesView(["traces", "Traces"])(new URLSearchParams()),
    renderNotes(),
    createElement("h2", {}, "Method"),
    createElement(
      "p",
      {},
      "CPU time comes from timer samples. Patterns come from recorded addresses, and counts that are not marked exact are scaled up ",
      "from those. The estimated savings are a line's time, multiplied by the fraction of its work that is wasted. ",
      "The findings table sums them over threads and ranks, and the Findings view converts that to the run's wall time. A dash means unknown, not zero.",
    ),
  ];
}

/** @type {(parameters: URLSearchParams) => Child} */
const renderChangesView = (parameters) => [
  createElement("p", { class: "headline" }, data.headline),
  data.caveats.map((caveat) => createElement("p", {}, caveat)),
  createTablesView(
    ["findings", "Findings"],
    ["wall_time", "Wall time"],
    ["totals", "Totals"],
    ["loops", "Loops"],
    ["functions", "Functions"],
    ["lines", "Source lines that changed beyond the noise"],
  )(parameters),
];
