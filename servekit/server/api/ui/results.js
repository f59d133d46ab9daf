// Draws a reply by its shape: bars for a ranking, boxes for text or objects, and otherwise the reply itself.

// `image` is the uploaded file as an <img>, or null if the browser can't show the file.
function drawReply(text, image, isClassifier) {
  const reply = parsed(text);
  const shortened = (key, value) => (key === "base64" ? "…" : value);
  const source = html("pre", { tabindex: 0 }, reply ? JSON.stringify(reply, shortened, 2) : text);
  const ranking = rankingIn(reply, isClassifier);
  const drawing =
    (ranking && drawRanking(ranking, image)) ||
    (isText(reply) && drawText(reply, image)) ||
    (hasObjects(reply) && drawObjects(reply, image)) ||
    (isEmbedding(reply) && drawEmbedding(reply.embedding, image));
  if (!drawing) {
    // The reply is shown as sent, since parsing it would round a large integer.
    return [html("div", { class: "beside" }, image, html("pre", { tabindex: 0 }, text))];
  }
  return [...drawing, html("details", {}, html("summary", {}, "The reply as JSON"), source)];
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function rankingIn(reply, isClassifier) {
  let ranking = reply?.predictions;
  if (isClassifier && reply && !Array.isArray(ranking)) {
    // JavaScript puts keys that look like integers first, so the stock format's order is lost.
    ranking = Object.entries(reply).map(([label, score]) => ({ label, score }));
    ranking.sort((a, b) => b.score - a.score);
  }
  const isRanked = (each) => typeof each?.label === "string" && typeof each.score === "number";
  return Array.isArray(ranking) && ranking.every(isRanked) ? ranking : null;
}

function drawRanking(ranking, image) {
  const low = ranking.reduce((least, { score }) => Math.min(least, score), 0);
  const high = ranking.reduce((most, { score }) => Math.max(most, score), 1);
  const areShares = low === 0 && high === 1;
  const rows = ranking.map(({ label, score }) => {
    const bar = html("div", { class: "bar" });
    bar.style.width = `${(100 * (score - low)) / (high - low)}%`;
    const figure = areShares ? `${(100 * score).toFixed(1)}%` : score.toPrecision(4);
    return html("li", {}, html("span", { dir: "auto" }, label), html("span", {}, figure), bar);
  });
  const list = rows.length ? html("ol", { class: "ranking" }, ...rows) : html("p", {}, "No labels.");
  return [html("div", { class: "beside" }, image, list)];
}

function hasObjects(reply) {
  const isObject = (each) => typeof each?.label === "string" && each.box?.length === 4;
  return reply?.width > 0 && reply.height > 0 && reply.detections?.every?.(isObject);
}

function drawObjects({ width, height, detections }, image) {
  const size = Math.max(width, height) / 32;
  const shapes = detections.flatMap(({ label, score, box: [left, top, right, bottom] }) => {
    const points = [left, top, right, top, right, bottom, left, bottom].join(" ");
    const place = { x: left + size / 4, y: top + size * 0.7, "font-size": size, class: "label" };
    return [svg("polygon", { points }, svg("title", {}, `${label} (${score})`)), svg("text", place, label)];
  });
  const role = { role: "img", "aria-label": "A box around each object" };
  const boxes = svg("svg", { viewBox: `0 0 ${width} ${height}`, ...role }, ...shapes);
  const isShown = image?.naturalWidth === width && image.naturalHeight === height;
  const sheet = html("div", { class: "sheet" }, isShown && image, boxes);
  return detections.length
    ? drawRanking(detections, sheet)
    : [html("div", { class: "beside" }, sheet, html("p", {}, "No objects."))];
}

function isEmbedding(reply) {
  return reply?.embedding?.length > 0 && reply.embedding.every?.(Number.isFinite);
}

function drawEmbedding(vector, image) {
  const largest = vector.reduce((most, each) => Math.max(most, Math.abs(each)), 0) || 1;
  const d = vector.map((each, index) => `M${index + 0.5} 0V${-each / largest}`).join("");
  const frame = { viewBox: `0 -1 ${vector.length} 2`, preserveAspectRatio: "none", class: "vector" };
  const bars = svg("svg", { ...frame, role: "img", "aria-label": "A bar for each number" }, svg("path", { d }));
  const figure = html("figure", {}, bars, html("small", {}, `${vector.length} numbers`));
  return [html("div", { class: "beside" }, image, figure)];
}

function isText(reply) {
  const isLine = (line) => line?.box?.length === 4 && Array.isArray(line.box[0]);
  const isPage = (page) => page?.width > 0 && page.height > 0 && page.lines?.every?.(isLine);
  return typeof reply?.text === "string" && reply.pages?.every?.(isPage);
}

function drawText({ text, pages, document: file }, image) {
  const nameOf = (index) => (pages.length > 1 ? `Page ${index + 1} of ${pages.length} read` : "");
  const warnings = pages.flatMap((page, index) =>
    (page.warnings ?? []).map((each) => {
      const message = [nameOf(index), each.type, each.message].filter(Boolean).join(": ");
      return html("p", { class: "warning" }, message);
    }),
  );
  const figures = pages.map((page, index) => {
    const isShown = image?.naturalWidth === page.width && image.naturalHeight === page.height;
    const sheet = drawPage(page, isShown && pages.length === 1 ? image : null);
    return html("figure", {}, html("small", {}, nameOf(index)), sheet);
  });
  const reading = html("pre", { id: "text", dir: "auto", tabindex: 0 }, text || "(no text)");
  const tables = pages.flatMap((page) => page.tables ?? []).map(drawTable);
  const both = html("div", { class: "beside" }, html("div", {}, ...figures), reading);
  return [...warnings, ...(file?.content_type ? [downloadLink(file)] : []), both, ...tables];
}

function drawTable({ rows }) {
  const drawRow = (row) => html("tr", {}, ...row.map((cell) => html("td", { dir: "auto" }, cell)));
  return html("div", { class: "cells", tabindex: 0 }, html("table", {}, ...rows.map(drawRow)));
}

// A data URL of no particular type, so that the browser saves the file and never renders it here.
function downloadLink({ content_type: type, text, base64 }) {
  const suffixes = { "text/plain": "txt", "text/html": "hocr", "application/xml": "xml" };
  const download = `ocr.${suffixes[type.split(";")[0]] ?? type.split("/")[1]}`;
  const content = base64 ? `;base64,${base64}` : `,${encodeURIComponent(text)}`;
  const href = `data:application/octet-stream${content}`;
  return html("p", {}, html("a", { href, download }, `Download ${download}`));
}

// With no image, as for a PDF, each line's text is written in its box on a blank page.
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
