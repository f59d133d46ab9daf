// Draws a detector's boxes, each linked to its row in the list.

const ZOOMS = [1, 1.5, 2, 3, 4];
const LABEL_PIXELS = 13;

function hasObjects(reply) {
  const isObject = (each) => typeof each?.label === "string" && each.box?.length === 4;
  return reply?.width > 0 && reply.height > 0 && reply.detections?.every?.(isObject);
}

function drawObjects({ width, height, detections }, image) {
  const names = [...new Set(detections.map(({ label }) => label))];
  // The golden angle keeps any number of hues apart.
  const colourOf = (label) => `hsl(${(215 + 137.5 * names.indexOf(label)) % 360} 75% 36%)`;
  const groups = detections.map(({ label, score, box: [left, top, right, bottom] }) => {
    const points = [left, top, right, top, right, bottom, left, bottom].join(" ");
    const outline = svg("polygon", { points }, svg("title", {}, `${label} (${score})`));
    return svg("g", { class: "object" }, outline);
  });
  const labels = detections.map(({ label }) => svg("text", { class: "label" }, label));
  const area = (index) => (({ box }) => (box[2] - box[0]) * (box[3] - box[1]))(detections[index]);
  // Small boxes lie on top, so that the pointer can reach them.
  const stacked = [...groups.keys()].sort((a, b) => area(b) - area(a)).map((index) => groups[index]);
  const role = { role: "img", "aria-label": "A box around each object" };
  const boxes = svg("svg", { viewBox: `0 0 ${width} ${height}`, ...role }, ...stacked, ...labels);
  const sheet = html("div", { class: "sheet" }, fits(image, width, height) && image, boxes);
  const list = rankingList(detections, "No objects.");
  [...list.querySelectorAll("li")].forEach((row, index) => {
    const parts = [row, groups[index], labels[index]];
    row.tabIndex = 0;
    for (const part of parts) {
      part.style.setProperty("--accent", colourOf(detections[index].label));
      for (const type of ["pointerenter", "pointerleave", "focus", "blur"]) {
        const isChosen = type === "pointerenter" || type === "focus";
        part.addEventListener(type, () => parts.forEach((each) => each.classList.toggle("chosen", isChosen)));
      }
    }
    groups[index].addEventListener("click", () => row.focus());
  });
  const place = () => sheet.clientWidth && placeLabels(labels, detections, width, height, width / sheet.clientWidth);
  new ResizeObserver(place).observe(sheet);
  return [html("div", { class: "beside objects" }, zoomable(sheet), list)];
}

// Best first, each label takes a free corner of its box. One with none shows only when it is chosen.
function placeLabels(labels, detections, width, height, pixel) {
  const taken = [];
  const tall = 1.3 * LABEL_PIXELS * pixel;
  detections.forEach(({ box: [left, top, right, bottom] }, index) => {
    const label = labels[index];
    label.setAttribute("font-size", LABEL_PIXELS * pixel);
    const wide = label.getComputedTextLength() + 6 * pixel;
    const spots = [top, top - tall, bottom - tall, bottom]
      .flatMap((y) => [left, right - wide].map((x) => [x, y]))
      .map(([x, y]) => [Math.max(0, Math.min(x, width - wide)), Math.max(0, Math.min(y, height - tall))]);
    const isFree = ([x, y]) => taken.every(([a, b, end]) => x >= end || a >= x + wide || Math.abs(y - b) >= tall);
    const free = spots.find(isFree);
    const [x, y] = free ?? spots[0];
    if (free) taken.push([x, y, x + wide]);
    filled(label, { x: x + 3 * pixel, y: y + tall / 2 }, []).classList.toggle("crowded", !free);
  });
}

function zoomable(sheet) {
  let level = 0;
  const button = (text, name, step) => {
    const control = html("button", { type: "button", "aria-label": name }, text);
    control.addEventListener("click", () => {
      level = Math.max(0, Math.min(level + step, ZOOMS.length - 1));
      sheet.style.width = `${100 * ZOOMS[level]}%`;
      sheet.parentElement.classList.toggle("zoomed", level > 0);
    });
    return control;
  };
  const controls = html("div", { class: "zoom" }, button("+", "Zoom in", 1), button("−", "Zoom out", -1));
  return html("div", {}, controls, html("div", { class: "window", tabindex: 0 }, sheet));
}
