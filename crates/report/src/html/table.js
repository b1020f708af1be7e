// A table that sorts and filters. Only a page of its rows is ever in the document.

const PAGE_ROWS = 100;
const PROSE_COLUMNS = ["message", "advice"];
const PATH_COLUMNS = ["object", "variable", "directory", "loop", "parent"];

/** @type {(row: Row, column: string) => Child} */
function renderCell(row, column) {
  const value = row[column];
  if (column === "location") return createLocationLink(row);
  if (value == null) return "\u2013";
  if (column === "object" && !isDiff)
    return createElement("a", { href: buildHref("objects", { object: value }) }, getFileName(value));
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value === "string") return PATH_COLUMNS.includes(column) ? getFileName(value) : value;
  if (["old", "new", "min", "mean", "max"].includes(column)) return format[row.unit](value);
  if (column.endsWith("seconds") || (row.event === "time" && column.endsWith("clusive"))) return format.seconds(value);
  if (/^(|wasted_|peak_|l1_)bytes(|_low|_high)$/.test(column)) return format.bytes(value);
  if (["line_use", "running", "active_fraction"].includes(column)) return format.percent(value);
  if (["process", "old_line", "rank", "max_rank"].includes(column)) return String(value);
  return Number.isInteger(value) || value >= 1000 ? format.digits(value) : String(Number(value.toPrecision(3)));
}

/** Nulls come last in both directions. @type {(column: string, sign: number) => (a: Row, b: Row) => number} */
function createComparator(column, sign) {
  const compare = (a, b) => (a == null || b == null ? (a == null) - (b == null) : sign * ((a > b) - (a < b)));
  if (column === "location")
    return (a, b) => compare(a.file, b.file) || compare(a.line, b.line) || compare(a.function, b.function);
  return (a, b) => compare(a[column], b[column]);
}

/** `parameters` holds columns and the values that they must have. @type {(title: string, allRows: Row[], parameters?: URLSearchParams) => Element} */
function renderTable(title, allRows, parameters = new URLSearchParams()) {
  const conditions = [...parameters].filter(([column]) => allRows.length && column in allRows[0]);
  let rows = allRows.filter((row) => conditions.every(([column, value]) => String(row[column] ?? "") === value));
  const isUsed = (column) => rows.some((row) => row[column] != null);
  const columns = Object.keys(allRows[0] ?? {}).filter(
    (column) => !["file", "line", "module", "unit", "cause"].includes(column) && isUsed(column),
  );
  if (["file", "line", "module"].some(isUsed)) columns.unshift("location");
  const isNumber = new Set(
    columns.filter((column) => typeof rows.find((row) => row[column] != null)?.[column] === "number"),
  );
  const body = createElement("tbody");
  const status = createElement("span", { class: "muted", role: "status" });
  const filter = createElement("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": `Filter ${title}`,
    input: () => applyFilter(),
  });
  const moreButton = createElement("button", { class: "more", click: () => addPage() }, "Show more");
  let matching = rows;

  function addPage() {
    const createCell = (row, column) => {
      const kind = isNumber.has(column) ? "number" : PROSE_COLUMNS.includes(column) ? "prose" : null;
      return createElement(
        "td",
        { class: kind, title: kind === "prose" ? null : row[column] },
        renderCell(row, column),
      );
    };
    const page = matching.slice(body.rows.length, body.rows.length + PAGE_ROWS);
    body.append(
      ...page.map((row) =>
        createElement(
          "tr",
          {},
          columns.map((column) => createCell(row, column)),
        ),
      ),
    );
    moreButton.hidden = body.rows.length === matching.length;
    status.textContent = `${format.digits(body.rows.length)} of ${format.digits(matching.length)} rows`;
  }

  function applyFilter() {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const searchedColumns = ["file", ...columns.filter((column) => !isNumber.has(column) && column !== "location")];
    const getSearchText = (row) =>
      searchedColumns.reduce((text, column) => `${text} ${row[column] ?? ""}`, formatLocation(row)).toLowerCase();
    const matchesFilter = (text) => words.every((word) => text.includes(word));
    matching = words.length ? rows.filter((row) => matchesFilter(getSearchText(row))) : rows;
    body.replaceChildren();
    addPage();
  }

  function sortBy(column, heading) {
    const previousOrder = heading.getAttribute("aria-sort");
    const isAscending = previousOrder ? previousOrder === "descending" : !isNumber.has(column);
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
    rows = rows.slice().sort(createComparator(column, isAscending ? 1 : -1));
    applyFilter();
  }

  const headings = columns.map((column) => {
    const heading = createElement("th", { scope: "col", class: isNumber.has(column) ? "number" : null });
    return populateElement(heading, {}, [
      createElement(
        "button",
        { click: () => sortBy(column, heading) },
        column === "location" ? "line" : column.replaceAll("_", " "),
      ),
    ]);
  });
  addPage();
  return createElement(
    "section",
    {},
    createElement("h2", {}, title),
    conditions.length > 0 &&
      createRemark("Only ", conditions.map(([column, value]) => `${column} ${value || "none"}`).join(", "), "."),
    filter,
    status,
    createElement(
      "div",
      { class: "scroll" },
      createElement("table", { class: "data" }, createElement("thead", {}, createElement("tr", {}, headings)), body),
    ),
    moreButton,
  );
}
