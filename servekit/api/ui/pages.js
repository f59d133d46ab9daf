// Draws OCR's reply: each page beside its text and tables.

function isText(reply) {
  const isLine = (line) => line?.box?.length === 4 && Array.isArray(line.box[0]);
  const isPage = (page) => page?.width > 0 && page.height > 0 && page.lines?.every?.(isLine);
  return typeof reply?.text === "string" && reply.pages?.every?.(isPage);
}

// `images` has a picture for each page, as far as there are any.
function drawText({ text, pages, document: file }, images) {
  const sections = pages.map((page, index) => {
    const number = page.number ?? index + 1;
    const name = pages.length > 1 || number > 1 ? `Page ${number}` : "";
    const warnings = (page.warnings ?? []).map((each) =>
      html("p", { class: "warning" }, [name, each.type, each.message].filter(Boolean).join(": ")),
    );
    const sheet = drawPage(page, fits(images[index], page.width, page.height) ? images[index] : null);
    const own = pages.length > 1 ? textOf(page.lines) : text;
    const reading = html("pre", { id: index ? undefined : "text", dir: "auto", tabindex: 0 }, own || "(no text)");
    const beside = html("div", {}, reading, ...(page.tables ?? []).map(drawTable));
    const both = html("div", { class: "beside" }, zoomable(sheet), beside);
    return html("section", { class: "page" }, name && html("h3", {}, name), ...warnings, both);
  });
  return [...(file?.content_type ? [downloadLink(file)] : []), ...sections];
}

// Lines that stand side by side share a row.
function textOf(lines) {
  const joined = lines.map(({ text, box }, index) => {
    const before = lines[index - 1]?.box;
    const middle = (box[0][1] + box[3][1]) / 2;
    const isBeside = before && before[1][1] < middle && middle < before[2][1];
    return (before ? (isBeside ? " " : "\n") : "") + text;
  });
  return joined.join("");
}

function drawTable({ rows, spans = [], header_rows: depth = 0 }) {
  const drawCell = (text, row, column) => {
    const holds = (start, count, place) => start <= place && place < start + count;
    const span = spans.find((each) => holds(each.row, each.rows, row) && holds(each.column, each.columns, column));
    if (span && (span.row !== row || span.column !== column)) return [];
    const size = span ? { rowspan: span.rows, colspan: span.columns } : {};
    return [html(row < depth ? "th" : "td", { dir: "auto", ...size }, text)];
  };
  const drawRow = (cells, row) => html("tr", {}, ...cells.flatMap((text, column) => drawCell(text, row, column)));
  return html("div", { class: "cells", tabindex: 0 }, html("table", {}, ...rows.map(drawRow)));
}

// A data URL of no particular type, so that the browser saves the file and never renders it here.
function downloadLink({ content_type: type, text, base64 }) {
  const suffixes = { "text/plain": "txt", "text/markdown": "md", "text/html": "hocr", "application/xml": "xml" };
  const download = outputName(suffixes[type.split(";")[0]] ?? type.split("/")[1]);
  const content = base64 ? `;base64,${base64}` : `,${encodeURIComponent(text)}`;
  const href = `data:application/octet-stream${content}`;
  return html("p", {}, html("a", { href, download }, `Download ${download}`));
}

// With no image, each line's text is written in its box on a blank page.
function drawPage({ width, height, lines, tables = [], warnings = [] }, image) {
  const outline = (box, kind, title) =>
    svg("polygon", { points: box.join(" "), class: kind }, svg("title", {}, title));
  const shapes = [
    ...tables.map(({ box, rows }) => outline(box, "table", `A table of ${rows.length} rows`)),
    ...lines
      .flatMap((line) => line.words ?? [line])
      .map(({ box, text, score }) => outline(box, "line", `${text} (${score})`)),
    ...warnings.flatMap((each) => (each.boxes ?? []).map((box) => outline(box, "unread", each.type))),
    ...(image ? [] : lines.map(writeInBox)),
  ];
  const label = { role: "img", "aria-label": "A box around each line of text" };
  const boxes = svg("svg", { viewBox: `0 0 ${width} ${height}`, ...label }, ...shapes);
  return html("div", { class: "sheet" }, image, boxes);
}

function writeInBox({ text, box: [[x, y], [rightX, rightY], , [belowX, belowY]] }) {
  const tall = Math.hypot(belowX - x, belowY - y);
  const degrees = (Math.atan2(rightY - y, rightX - x) * 180) / Math.PI;
  const placing = {
    transform: `translate(${x} ${y}) rotate(${degrees})`,
    y: tall / 2,
    "font-size": 0.7 * tall,
    textLength: Math.hypot(rightX - x, rightY - y),
    lengthAdjust: "spacingAndGlyphs",
  };
  return svg("text", placing, text);
}
