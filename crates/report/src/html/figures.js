// The figures. Each has a caption that gives the same information as text.

const MAX_STREAMS_SHOWN = 6;
const MAX_ACCESSORS_SHOWN = 24;

/** @type {(width: number, height: number, caption: string, ...shapes: Child[]) => Element} */
function createFigure(width, height, caption, ...shapes) {
  const image = createSvgElement(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, width, height, role: "img", "aria-label": caption },
    shapes,
  );
  return createElement("figure", {}, image, createElement("figcaption", {}, caption));
}

/** @type {(x: number, y: number, text: string, anchor?: string) => Element} */
const drawLabel = (x, y, text, anchor = "start") =>
  createSvgElement("text", { x, y, "text-anchor": anchor }, text.length > 34 ? `${text.slice(0, 32)}..` : text);

/** @type {(x: number, y: number, width: number, height: number, kind: string) => Element} */
const drawRectangle = (x, y, width, height, kind) => createSvgElement("rect", { x, y, width, height, class: kind });

/** @type {(stream: Row) => Child} */
function drawAddressFigure(stream) {
  const isRecorded = stream.indices.length > 1;
  if (!isRecorded && !stream.stride) return null;
  const offsets = isRecorded
    ? stream.indices.map((index) => index * stream.elementBytes)
    : Array.from({ length: 32 }, (_, index) => index * stream.stride);
  const minOffset = Math.min(...offsets);
  const span = Math.max(...offsets) - minOffset || 1;
  const drawPoint = (offset, index) =>
    createSvgElement("circle", {
      cx: 62 + (index * 232) / offsets.length,
      cy: 92 - (86 * (offset - minOffset)) / span,
      r: 1.8,
      class: "primary",
    });
  return createFigure(
    300,
    100,
    `Address against time: ${offsets.length} accesses, ${isRecorded ? "as recorded" : "drawn from the stride"}`,
    createSvgElement("path", { d: "M57 2V96H300", class: "axis" }),
    drawLabel(52, 12, format.bytes(span), "end"),
    drawLabel(52, 96, "0", "end"),
    offsets.map(drawPoint),
  );
}

/** @type {(stream: Row) => Child} */
function drawStrideFigure(stream) {
  const total = stream.strideBins.reduce((sum, [, , count]) => sum + count, 0);
  const bins = stream.strideBins
    .slice()
    .sort((a, b) => b[2] - a[2])
    .slice(0, 6)
    .sort((a, b) => a[0] - b[0]);
  const drawBar = ([min, max, count], index) => [
    drawLabel(
      140,
      13 + 16 * index,
      min === max ? format.bytes(min) : `${format.bytes(min)} to ${format.bytes(max)}`,
      "end",
    ),
    drawRectangle(146, 3 + 16 * index, Math.max(1, (120 * count) / total), 12, "primary"),
    drawLabel(150 + (120 * count) / total, 13 + 16 * index, format.percent(count / total)),
  ];
  return total > 0 && createFigure(305, 100, "The most frequent strides of its instructions", bins.map(drawBar));
}

/** @type {(stream: Row) => Child} */
function drawLineUseFigure(stream) {
  const used = Math.round(stream.lineUse * stream.fetchBytes);
  const drawByte = (_, index) =>
    drawRectangle(1 + 13 * (index % 16), 44 + 13 * Math.floor(index / 16), 11, 11, index < used ? "primary" : "unused");
  const caption = `${used} of ${stream.fetchBytes} B used in each ${stream.isGpu ? "sector" : "cache line"}`;
  return stream.lineUse != null && createFigure(210, 100, caption, Array.from({ length: stream.fetchBytes }, drawByte));
}

/** @type {(stream: Row) => Child} */
function renderStream(stream) {
  const words = [
    stream.op,
    stream.pattern,
    stream.stride && `stride ${format.bytes(stream.stride)}`,
    stream.footprint && `footprint about ${format.bytes(stream.footprint)}`,
  ];
  return [
    createElement(
      "p",
      {},
      createLocationLink(stream),
      ": ",
      words.filter(Boolean).join(", "),
      stream.object && [", in ", stream.variable && `${stream.variable} at `, renderCell(stream, "object")],
    ),
    createElement(
      "div",
      { class: "figures" },
      drawAddressFigure(stream),
      drawStrideFigure(stream),
      drawLineUseFigure(stream),
    ),
  ];
}

/** @type {(candidates: Row[]) => Child} */
function drawSharingFigure(candidates) {
  const accessors = candidates
    .filter((accessor) => accessor.firstOffset != null)
    .slice(0, MAX_ACCESSORS_SHOWN)
    .sort((a, b) => a.thread - b.thread || a.firstOffset - b.firstOffset);
  if (!accessors.length) return null;
  const start = Math.floor(Math.min(...accessors.map((accessor) => accessor.firstOffset)) / 8) * 8;
  const span = Math.max(
    64,
    Math.ceil((Math.max(...accessors.map((accessor) => accessor.lastOffset)) + 1 - start) / 8) * 8,
  );
  const toX = (offset) => 230 + (480 * (offset - start)) / span;
  const height = 18 * accessors.length;
  const drawTick = (_, index) => [
    createSvgElement("path", { d: `M${230 + 60 * index} 0v${height}`, class: "axis" }),
    drawLabel(230 + 60 * index, height + 13, String(Math.round(start + (span * index) / 8)), "middle"),
  ];
  const drawBar = (accessor, index) => [
    drawLabel(
      222,
      13 + 18 * index,
      `thread ${accessor.thread ?? "?"} ${accessor.isWriter ? "writes" : "reads"}, ${formatLocation(accessor)}`,
      "end",
    ),
    drawRectangle(
      toX(accessor.firstOffset),
      3 + 18 * index,
      Math.max(3, toX(accessor.lastOffset + 1) - toX(accessor.firstOffset)),
      12,
      accessor.isWriter ? "accent" : "outlined",
    ),
  ];
  const getName = (accessor) => accessor.variable ?? getFileName(accessor.object ?? "unnamed memory");
  const objects = [...new Set(accessors.map(getName))].join(" and ");
  return createFigure(
    740,
    height + 18,
    `The bytes that each thread writes (filled) and reads (outlined), by offset in ${objects}`,
    Array.from({ length: 9 }, drawTick),
    accessors.map(drawBar),
  );
}

/** @type {(variables: Row[]) => Child} */
function drawTransferFigure(variables) {
  const width = 640 / (1 + Math.max(...variables.flatMap((variable) => variable.intervals.flat())));
  const shapes = [
    ["M0 8l4 -8l4 8z", "accent"],
    ["M0 9l4 8l4 -8z", "primary"],
    ["M0 5h8v7h-8z", "outlined"],
  ];
  const drawRow = ({ variable, intervals }, index) => [
    drawLabel(200, 14 + 24 * index, getFileName(variable ?? "unnamed"), "end"),
    createSvgElement("path", { d: `M208 ${10.5 + 24 * index}h640`, class: "axis" }),
    intervals.map((intervalNumbers, direction) =>
      intervalNumbers.map((interval) =>
        createSvgElement("path", {
          d: shapes[direction][0],
          class: shapes[direction][1],
          transform: `translate(${204 + (interval + 0.5) * width} ${2 + 24 * index})`,
        }),
      ),
    ),
  ];
  const caption =
    "Each variable's transfers to the device (up), to the host (down) and between devices (square), in order, for the process with the most bytes";
  return variables.length > 0 && createFigure(860, 24 * variables.length, caption, variables.map(drawRow));
}

/** @type {(rows: Row[]) => Child} */
function drawLanesFigure(rows) {
  const maxWidth = rows.reduce((width, row) => Math.max(width, row.width), 1);
  const sumOver = (getValue) =>
    rows.filter((row) => row.width === maxWidth).reduce((total, row) => total + getValue(row), 0);
  const activeFraction = sumOver((row) => row.active_lanes) / sumOver((row) => row.calls * row.width);
  const drawLane = (_, index) =>
    drawRectangle(1 + 13 * index, 4, 11, 22, index < Math.round(activeFraction * maxWidth) ? "primary" : "unused");
  const shownLanes = Math.min(maxWidth, 64);
  return (
    activeFraction < 0.95 &&
    createFigure(
      Math.max(210, 13 * shownLanes + 2),
      30,
      `${format.percent(activeFraction)} of ${maxWidth} lanes active`,
      Array.from({ length: shownLanes }, drawLane),
    )
  );
}

/** @type {(runs: Row[]) => Child} */
function drawRanksFigure(runs) {
  const maxSeconds = runs.reduce((max, run) => Math.max(max, run.work_seconds + run.mpi_seconds), 0);
  const width = Math.min(24, 760 / runs.length);
  const drawBars = (getBase, getHeight, kind) => {
    const drawBar = (run, index) =>
      `M${60 + index * width} ${96 - (90 * getBase(run)) / maxSeconds}h${width > 4 ? width - 2 : width}v${(-90 * getHeight(run)) / maxSeconds}H${60 + index * width}z`;
    return createSvgElement("path", { d: runs.map(drawBar).join(""), class: kind });
  };
  return (
    maxSeconds > 0 &&
    createFigure(
      830,
      112,
      "Each rank's work (below) and its time in MPI (above)",
      drawBars(
        () => 0,
        (run) => run.work_seconds,
        "primary",
      ),
      drawBars(
        (run) => run.work_seconds,
        (run) => run.mpi_seconds,
        "secondary",
      ),
      drawLabel(54, 12, format.seconds(maxSeconds), "end"),
      drawLabel(60, 109, String(runs[0].rank)),
      drawLabel(60 + runs.length * width, 109, String(runs.at(-1).rank), "end"),
    )
  );
}

/** The figures of a source line, or only those of one kind. @type {(sourceLocation: Row, figure?: string) => Child} */
function renderFigures(sourceLocation, figure) {
  const isEnabled = (kind) => !figure || kind === figure;
  const filterByLocation = (rows) => rows.filter((row) => isSameLocation(row, sourceLocation));
  const streams = filterByLocation(data.streams ?? []);
  const byLineUse = streams
    .filter((stream) => stream.pattern !== "unit" || stream.outerStride)
    .sort((a, b) => (a.lineUse ?? 1) - (b.lineUse ?? 1));
  const groups = new Set(filterByLocation(data.accessors ?? []).map((accessor) => accessor.group));
  const sections =
    hasRows("transfers") && isEnabled("transfers")
      ? filterByLocation(getRows("transfers")).map((row) => row.variable)
      : [];
  return [
    isEnabled("access_pattern") &&
      (figure ? byLineUse.slice(0, 1) : streams.slice(0, MAX_STREAMS_SHOWN)).map(renderStream),
    isEnabled("sharing") &&
      groups.size > 0 &&
      drawSharingFigure(data.accessors.filter((accessor) => groups.has(accessor.group))),
    isEnabled("lanes") && hasRows("lanes") && drawLanesFigure(filterByLocation(getRows("lanes"))),
    sections.length > 0 &&
      drawTransferFigure(
        data.transferTimelines.filter((timeline) => timeline.sections.some((name) => sections.includes(name))),
      ),
  ];
}
