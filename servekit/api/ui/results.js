// Draws a reply by its shape: bars for a ranking, boxes for text or objects, and otherwise the reply itself.

// `images` are the pictures that the server decoded, or else the file as the browser shows it.
function drawReply(text, images, isClassifier) {
  const reply = parsed(text);
  const shortened = (key, value) => (key === "previews" ? undefined : key === "base64" ? "…" : value);
  const source = html("pre", { tabindex: 0 }, reply ? JSON.stringify(reply, shortened, 2) : text);
  const drawing = hasFrames(reply) ? drawClip(reply, images, isClassifier) : drawResult(reply, images, isClassifier);
  if (!drawing) {
    // The reply is shown as sent, since parsing it would round a large integer.
    const own = text.replace(/,?"previews":\[[^\]]*\]/, "");
    return [html("div", { class: "beside" }, images[0], html("pre", { tabindex: 0 }, own))];
  }
  return [...drawing, html("details", {}, html("summary", {}, "The reply as JSON"), source)];
}

function drawResult(reply, images, isClassifier) {
  const { previews, ...own } = reply ?? {};
  const ranking = rankingIn(previews ? own : reply, isClassifier);
  return (
    (isVerdict(reply) && drawVerdict(reply, images[0])) ||
    (ranking && drawRanking(ranking, images[0])) ||
    (isText(reply) && drawText(reply, images)) ||
    (hasObjects(reply) && drawObjects(reply, images[0])) ||
    (isEmbedding(reply) && drawEmbedding(reply.embedding, images[0]))
  );
}

function hasFrames(reply) {
  return reply?.frames?.length > 0 && reply.frames.every?.((each) => Number.isInteger(each?.frame));
}

const placeOf = ({ frame, seconds }) => (seconds === null ? `page ${frame + 1}` : `${seconds.toFixed(2)} s`);

function drawClip(reply, images, isClassifier) {
  const { frames, warnings = [], pages } = reply;
  const figures = frames.map(({ frame, seconds, ...own }, index) => {
    const image = reply.previews && images[index];
    const page = pages?.[index];
    const result = page?.lines ? { text: page.lines.map((each) => each.text).join("\n"), pages: [page] } : own;
    const parts = drawResult(result, [image], false) || [image, html("pre", {}, JSON.stringify(page ?? own))];
    return html("figure", {}, html("figcaption", {}, placeOf({ frame, seconds })), ...parts);
  });
  const ranking = rankingIn(reply, isClassifier) ?? reply.detections;
  const whole = isVerdict(reply) ? [drawFlags(reply.flags)] : ranking ? drawRanking(ranking, null) : [];
  return [
    ...warnings.map((each) => html("p", { class: "warning" }, each.message)),
    ...whole,
    ...(reply.document?.content_type ? [downloadLink(reply.document)] : []),
    ...(typeof reply.text === "string" ? [html("pre", { id: "text", dir: "auto" }, reply.text)] : []),
    html("h3", {}, `Frames read: ${frames.length}`),
    html("div", { class: "strip", tabindex: 0 }, ...figures),
  ];
}

function drawFlags(flags) {
  const raised = flags.length ? `Flags: ${flags.join(", ")}` : "No flags.";
  return html("p", { class: flags.length ? "flags warning" : "flags" }, raised);
}

function isVerdict(reply) {
  return Array.isArray(reply?.flags) && reply.steps?.constructor === Object;
}

function drawVerdict({ flags, steps }, image) {
  const draw = (result, picture) =>
    drawResult(result, [picture], false) || [html("pre", { tabindex: 0 }, JSON.stringify(result))];
  const showsImage = (result) => hasObjects(result) || isText(result);
  const sections = Object.entries(steps).map(([name, result]) => {
    let parts = [html("p", {}, "Did not run.")];
    if (Array.isArray(result)) {
      parts = result.flatMap((each, index) => [html("small", {}, `Box ${index + 1}`), ...draw(each, null)]);
    } else if (result !== null) {
      parts = draw(result, showsImage(result) ? image?.cloneNode() : null);
    }
    return html("section", {}, html("h3", {}, name), ...(parts.length ? parts : [html("p", {}, "No boxes.")]));
  });
  const isShown = Object.values(steps).some(showsImage);
  return [drawFlags(flags), html("div", { class: "beside" }, !isShown && image, html("div", {}, ...sections))];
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
  return [html("div", { class: "beside" }, image, rankingList(ranking, "No labels."))];
}

function rankingList(ranking, ifEmpty) {
  const low = ranking.reduce((least, { score }) => Math.min(least, score), 0);
  const high = ranking.reduce((most, { score }) => Math.max(most, score), 1);
  const areShares = low === 0 && high === 1;
  const rows = ranking.map((each) => {
    const { score } = each;
    const label = "frame" in each ? `${each.label}, at ${placeOf(each)}` : each.label;
    const bar = html("div", { class: "bar" });
    bar.style.width = `${(100 * (score - low)) / (high - low)}%`;
    const figure = areShares ? `${(100 * score).toFixed(1)}%` : score.toPrecision(4);
    return html("li", {}, html("span", { dir: "auto" }, label), html("span", {}, figure), bar);
  });
  return rows.length ? html("ol", { class: "ranking" }, ...rows) : html("p", {}, ifEmpty);
}

// A preview is the picture as the server decoded it. The browser's own may be turned otherwise.
function fits(image, width, height) {
  return image?.src.startsWith("data:") || (image?.naturalWidth === width && image.naturalHeight === height);
}

function isEmbedding(reply) {
  return reply?.embedding?.length > 0 && reply.embedding.every?.(Number.isFinite);
}

function drawEmbedding(vector, image) {
  const largest = vector.reduce((most, each) => Math.max(most, Math.abs(each)), 0) || 1;
  const d = vector.map((each, index) => `M${index + 0.5} 0V${-each / largest}`).join("");
  const frame = { viewBox: `0 -1 ${vector.length} 2`, preserveAspectRatio: "none", class: "vector" };
  const bars = svg("svg", { ...frame, role: "img", "aria-label": "A bar for each number" }, svg("path", { d }));
  const meaning = `An embedding of ${vector.length} numbers. Similar pictures get similar numbers, so compare two by their cosine.`;
  const figure = html("figure", {}, bars, html("small", {}, meaning));
  return [html("div", { class: "beside" }, image, figure)];
}
