// The data, and the constructors of elements and links. Text from the profile only ever becomes a text node.

const data = JSON.parse(document.getElementById("data").textContent);
const isDiff = data.kind === "diff";
const format = createFormatters(data.units);

/** @typedef {Record<string, any>} Row */
/** @typedef {Node | string | number | null | undefined | false | Array<any>} Child */

/** @type {(node: Element, attributes: Row, children: Child[]) => any} */
function populateElement(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

/** @type {(tag: string, attributes?: Row, ...children: Child[]) => any} */
const createElement = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Row, ...children: Child[]) => any} */
const createSvgElement = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {Map<string, Row[]>} */
const decodedTables = new Map();

/** @type {(name: string) => Row[]} */
function getRows(name) {
  if (!decodedTables.has(name)) {
    const { columns, isText, rows } = data.tables[name];
    decodedTables.set(
      name,
      rows.map((values) => {
        const row = {};
        columns.forEach(
          (column, index) =>
            (row[column] = isText[index] && values[index] !== null ? data.strings[values[index]] : values[index]),
        );
        return row;
      }),
    );
  }
  return decodedTables.get(name);
}

/** @type {(name: string) => boolean} */
const hasRows = (name) => data.tables[name]?.rows.length > 0;

/** @type {(path: string) => string} */
const getFileName = (path) => (path.startsWith("[") ? path : path.slice(path.lastIndexOf("/") + 1));

/** @type {(view: string, parameters?: Row) => string} */
function buildHref(view, parameters = {}) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null)));
  return `#${view}${query && "?"}${query}`;
}

/** @type {(sourceLocation: Row) => string} */
function formatLocation(sourceLocation) {
  if (sourceLocation.file && sourceLocation.line) return `${getFileName(sourceLocation.file)}:${sourceLocation.line}`;
  return sourceLocation.function ?? (sourceLocation.module ? getFileName(sourceLocation.module) : "no line");
}

/** @type {(sourceLocation: Row) => Child} */
function createLocationLink(sourceLocation) {
  if (!sourceLocation.file || !sourceLocation.line || isOnlyInOld(sourceLocation))
    return formatLocation(sourceLocation);
  return createElement(
    "a",
    { href: buildHref("source", { file: sourceLocation.file, line: sourceLocation.line }), title: sourceLocation.file },
    formatLocation(sourceLocation),
  );
}

/** @type {(a: Row, b: Row) => boolean} */
const isSameLocation = (a, b) =>
  a.file === b.file && a.line === b.line && (a.line != null || a.function === b.function);

/** @type {(amount: number, maxAmount: number, text: Child, title?: string) => Element} */
function createHeatCell(amount, maxAmount, text, title) {
  const level = amount > 0 ? 0.08 + 0.72 * Math.min(1, amount / maxAmount) : 0;
  return createElement("td", { class: "number heat", style: `--level:${level.toFixed(2)}`, title }, amount > 0 && text);
}

/** @type {(...children: Child[]) => Element} */
const createRemark = (...children) => createElement("p", { class: "muted" }, children);

/** Whether a diff's finding has the old profile's location. @type {(finding: Row) => boolean} */
const isOnlyInOld = (finding) => finding.status === "fixed" || finding.status === "unknown";
