// The heat maps, and the totals by region.

/** @type {(...rows: Child[]) => Element} */
const createMapTable = (...rows) =>
  createElement("div", { class: "scroll" }, createElement("table", { class: "map" }, ...rows));

/** A row for each region and a column for each metric. A count of faults links to its lines. @type {() => Child} */
function renderRegionTotals() {
  const maps = data.heatMaps.filter((map) => map.by === "region");
  const regions = [...new Set(maps.flatMap((map) => map.columns.map((column) => column.name)))];
  const createCell = (metric, amount, region) => {
    const { unit, total, faultFilter } = data.metrics[metric];
    const href = faultFilter
      ? buildHref("faults", { region, ...faultFilter })
      : buildHref("heat", { metric, by: "region" });
    return createHeatCell(amount, total, createElement("a", { href, style: "color:inherit" }, format[unit](amount)));
  };
  const metrics = data.metrics.map((_, metric) => metric);
  const getRegionAmount = (metric, region) =>
    maps.find((map) => map.metric === metric)?.columns.find((column) => column.name === region)?.amounts[0] ?? 0;
  return (
    metrics.length > 0 && [
      createElement("h2", {}, "Totals by region"),
      createMapTable(
        createElement(
          "tr",
          {},
          createElement("td"),
          data.metrics.map(({ name }) => createElement("th", { scope: "col" }, name)),
        ),
        createElement(
          "tr",
          {},
          createElement("th", { scope: "row" }, "Whole program"),
          metrics.map((metric) => createCell(metric, data.metrics[metric].total)),
        ),
        regions.map((region) =>
          createElement(
            "tr",
            {},
            createElement("th", { scope: "row" }, region ?? "Outside regions"),
            metrics.map((metric) => createCell(metric, getRegionAmount(metric, region), region ?? "")),
          ),
        ),
      ),
    ]
  );
}

/** @type {(parameters: URLSearchParams) => Child} */
function renderHeatMapView(parameters) {
  const isSelected = (map) => String(map.metric) === parameters.get("metric") && map.by === parameters.get("by");
  const map = data.heatMaps.find(isSelected) ?? data.heatMaps[0];
  const { unit } = data.metrics[map.metric];
  const createOption = (other) =>
    createElement(
      "option",
      { value: buildHref("heat", { metric: other.metric, by: other.by }), selected: other === map ? "" : null },
      `${data.metrics[other.metric].name} by ${other.by}`,
    );
  const findMax = (amounts) => amounts.reduce((a, b) => Math.max(a, b), 0);
  const createRow = (heading, index, maxAmount) =>
    createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, heading),
      map.columns.map(({ amounts }) => createHeatCell(amounts[index], maxAmount, format[unit](amounts[index]))),
    );
  const maxAmount = findMax(map.columns.flatMap(({ amounts }) => amounts.slice(1)));
  return [
    createElement("h2", {}, "Heat map"),
    createElement(
      "select",
      { "aria-label": "Heat map", change: (event) => (location.hash = event.target.value) },
      data.heatMaps.map(createOption),
    ),
    map.columnCount > map.columns.length &&
      createRemark(`The largest ${map.columns.length} of ${map.columnCount} columns.`),
    createMapTable(
      createElement(
        "tr",
        {},
        createElement("td", {}, map.by),
        map.columns.map(({ name }) => createElement("th", { scope: "col", class: "number" }, name ?? "outside")),
      ),
      createRow("All lines", 0, findMax(map.columns.map(({ amounts }) => amounts[0]))),
      map.lines.map((sourceLocation, index) => createRow(createLocationLink(sourceLocation), index + 1, maxAmount)),
    ),
    renderRegionTotals(),
  ];
}
