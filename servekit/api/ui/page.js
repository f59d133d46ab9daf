// Lists the models, takes a file and sends it. URLs are relative, so a proxy may add a prefix.

const REFRESH_MS = 5000;

let token = "";
let models = []; // each with its name, version, state and route
let operations = {}; // the OpenAPI document's paths
let chosenRoute = null;
let shownOptions = null;
let file = null;
let running = null; // the AbortController of the prediction whose reply is awaited
let shown = null; // the version and the query that gave the result on the page
let lastIndex = null;
let operationsKey = null;

class NeedsToken extends Error {}
class Unreachable extends Error {}

// Returns the reply's text and version, or throws an error with a message for the user.
async function call(route, { headers = {}, ...request } = {}) {
  const authorization = token ? { Authorization: `Bearer ${token}` } : {};
  let reply, text;
  try {
    reply = await fetch(route, { ...request, headers: { ...headers, ...authorization } });
    text = await reply.text();
  } catch {
    throw new Unreachable("The server does not answer. Check that it is running.");
  }
  if (reply.ok) return { text, version: decodeURIComponent(reply.headers.get("X-Model-Version") ?? "") };
  const error = parsed(text);
  if (reply.status === 401 || error?.type === "InvalidKeyException") {
    askForToken();
    throw new NeedsToken("The server needs a token.");
  }
  if (error?.message) throw new Error(`${reply.status} ${error.type ?? reply.statusText}: ${error.message}`);
  if (reply.status >= 502) throw new Unreachable(`A proxy can't reach the server (${reply.status}).`);
  const isPlain = text.length < 300 && !text.trimStart().startsWith("<");
  throw new Error(`The request was refused (${reply.status} ${reply.statusText}). ${isPlain ? text : ""}`);
}

function askForToken() {
  setText("login-error", token ? "The server refused that token." : "");
  byId("login").hidden = false;
  byId("app").hidden = true;
  byId("token").focus();
  byId("token").select();
}

async function refresh() {
  try {
    const { text: index } = await call("v2/repository/index", { method: "POST" });
    if (index !== lastIndex) {
      relist(listed(JSON.parse(index)));
      lastIndex = index;
    }
    await refreshOperations();
    setText("connection", "");
    if (byId("app").hidden) {
      byId("login").hidden = true;
      byId("app").hidden = false;
      byId("filter").focus();
    }
  } catch (error) {
    const message = `The models can't be listed. ${error.message}`;
    setText("connection", error instanceof NeedsToken ? "" : message);
    if (error instanceof Unreachable) forgetStates();
  }
}

function forgetStates() {
  lastIndex = null;
  models = models.map((each) => ({ ...each, state: "unknown" }));
  showModels();
}

// A deploy changes a model's routes, so the choice then follows the model's name.
function relist(current) {
  const name = chosenModel()?.name ?? new URLSearchParams(location.hash.slice(1)).get("model");
  models = current;
  chosenRoute = (chosenModel() ?? models.find((each) => each.name === name))?.route ?? chosenRoute;
  chosenRoute ??= models[0]?.route;
  showModels();
}

// The document may be large, so a change in the state of another model does not fetch it again.
async function refreshOperations() {
  const key = JSON.stringify([chosenModel(), models.map(({ route, version }) => [route, version])]);
  if (key !== operationsKey) {
    operations = JSON.parse((await call("openapi.json")).text).paths;
    operationsKey = key;
  }
  showChosen();
}

// A route names a version only if its model has several.
function listed(index) {
  return index.map(({ name, version, state, reason }) => {
    const hasOthers = index.some((each) => each.name === name && each.version !== version);
    const parts = ["predictions", name, ...(hasOthers ? [version] : [])];
    const route = parts.map(encodeURIComponent).join("/");
    return { name, version, route, state: reason || state.toLowerCase() };
  });
}

function showModels() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const matching = models.filter(({ name, state }) =>
    words.every((word) => name.toLowerCase().includes(word) || state === word),
  );
  const focused = byId("models").querySelector(":focus")?.value;
  const rows = matching.map(({ name, version, state, route }) => {
    const radio = html("input", { type: "radio", name: "model", value: route });
    radio.checked = route === chosenRoute;
    const title = html("span", {}, `${name} `, html("small", {}, version));
    return html("label", {}, radio, title, html("span", { class: `state ${state}` }, state));
  });
  byId("models").replaceChildren(...rows);
  rows.find((row) => row.control.value === focused)?.control.focus();
  setText("count", `${matching.length} of ${models.length}`);
}

function choose(route) {
  chosenRoute = route;
  history.replaceState(null, "", `#${new URLSearchParams({ model: chosenModel().name })}`);
  showChosen();
  clearResult();
}

const chosenModel = () => models.find(({ route }) => route === chosenRoute);
const chosenOperation = () => operations[`/${chosenRoute}`]?.post;
const takesTensors = () => chosenOperation().responses[200].$ref.endsWith("/Inference");

function showChosen() {
  const model = chosenModel();
  const operation = chosenOperation();
  byId("trial").hidden = !(model && operation);
  if (byId("trial").hidden) return;
  setText("model-name", `${model.name} ${model.version}`);
  setText("model-warnings", operation.description);
  setText("file-hint", takesTensors() ? tensorHint(operation) : "");
  const parameters = operation.parameters.filter((each) => each.in === "query");
  const options = JSON.stringify([chosenRoute, parameters]);
  if (options !== shownOptions) {
    byId("options").replaceChildren(...parameters.map(optionField));
    shownOptions = options;
  }
  showRequest();
}

function tensorHint({ requestBody }) {
  const inputs = requestBody.content["application/json"].schema.properties.inputs.items.anyOf;
  const list = inputs.map((each) => each.description).join(". ");
  return `This model takes tensors, so its file is a v2 request in JSON. ${list}.`;
}

function prediction() {
  const isJson = takesTensors() || file?.type === "application/json";
  return {
    url: new URL(chosenRoute + queryOf(byId("options")), location.href).href,
    contentType: isJson ? "application/json" : "application/octet-stream",
  };
}

function shellQuoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

// Never the input's own name, which the output would replace.
function outputName(suffix) {
  const name = file?.name ?? "FILE";
  const stem = name.replace(/\.[^.]+$/, "");
  return name.toLowerCase().endsWith(`.${suffix}`) ? `${stem}.ocr.${suffix}` : `${stem}.${suffix}`;
}

function showRequest() {
  showCurl();
  const { version } = chosenModel();
  const query = queryOf(byId("options"));
  const changes = [shown?.version !== version && `the model is now version ${version}`, shown?.query !== query && "the options have changed"];
  const reasons = shown ? changes.filter(Boolean).join(", and ") : "";
  setText("stale", reasons && `This result is from version ${shown.version}, but ${reasons}. Run it again.`);
  byId("result").classList.toggle("stale", Boolean(reasons));
}

async function copyCurl() {
  getSelection().selectAllChildren(byId("curl"));
  // The clipboard's API needs HTTPS or localhost.
  await (navigator.clipboard?.writeText(byId("curl").textContent) ?? document.execCommand("copy"));
  setText("copied", "Copied");
}

function showCurl() {
  const { url, contentType } = prediction();
  const words = ["--data-binary", `@${file?.name ?? "FILE"}`, "-H", `Content-Type: ${contentType}`];
  if (new URL(url).searchParams.get("format") === "pdf") words.push("-o", outputName("pdf"));
  const authorization = token ? ['-H "Authorization: Bearer ${SERVEKIT_TOKEN:-$(servekit token)}"'] : [];
  const command = ["curl", ...words.map(shellQuoted), ...authorization, shellQuoted(url)];
  if (byId("curl").textContent !== command.join(" ")) setText("copied", "");
  setText("curl", command.join(" "));
}

function clearResult() {
  running?.abort();
  byId("result").replaceChildren();
  shown = null;
  for (const id of ["status", "stale"]) setText(id, "");
}

async function run() {
  clearResult();
  if (!file) {
    setText("status", "Choose a file first.");
    return;
  }
  showCurl();
  const { signal } = (running = new AbortController());
  const { url, contentType } = prediction();
  const isClassifier = chosenOperation().responses[200].$ref.endsWith("/ClassifierReply");
  const headers = { "Content-Type": contentType, Accept: "application/json", "X-Previews": 1600 };
  const request = { method: "POST", body: file, headers, signal };
  setText("status", "Running…");
  const start = performance.now();
  const asked = { version: chosenModel().version, query: queryOf(byId("options")) };
  const took = () => `${Math.round(performance.now() - start)} ms`;
  let status, parts, origin;
  try {
    const { text, version } = await call(url, request);
    origin = { ...asked, version: version || asked.version };
    status = `Answered in ${took()} by version ${origin.version}`;
    parts = drawReply(text, await imagesFor(parsed(text), request.body), isClassifier);
  } catch (error) {
    status = `Failed after ${took()}`;
    parts = [html("p", { class: "error", role: "alert" }, error.message)];
    if (error instanceof Unreachable && !signal.aborted) forgetStates();
  }
  if (origin && origin.version !== chosenModel()?.version) await refresh();
  if (signal.aborted) return;
  shown = origin;
  setText("status", status);
  byId("result").replaceChildren(...parts);
  showRequest();
  if (byId("result").getBoundingClientRect().top > 0.6 * innerHeight) byId("run").scrollIntoView();
}

// An archive from an earlier release sends no previews.
async function imagesFor(reply, blob) {
  const previews = Array.isArray(reply?.previews) && reply.previews.every((each) => each.startsWith?.("data:"));
  const sources = previews ? reply.previews : [URL.createObjectURL(blob)];
  const load = async (src) => {
    const image = html("img", { src, alt: "The file that was sent" });
    return image.decode().then(() => image, () => null);
  };
  return Promise.all(sources.map(load)).finally(() => previews || URL.revokeObjectURL(sources[0]));
}

// Takes the first of the files that were chosen, dropped or pasted, and runs the model on it. The
// field gets a copy, so that the browser sees a change when the same name is chosen again.
async function take([first]) {
  if (!first || !byId("trial").checkVisibility()) return;
  clearResult();
  try {
    file = new File([await first.arrayBuffer()], first.name, { type: first.type });
  } catch {
    setText("status", `${first.name} can't be read. Choose it again.`);
    return;
  }
  const single = new DataTransfer();
  single.items.add(file);
  byId("file").files = single.files;
  byId("request").requestSubmit();
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("request", run);
onSubmit("login", () => {
  token = byId("token").value.trim();
  refresh();
});
byId("filter").addEventListener("input", showModels);
byId("filter").addEventListener("keydown", (event) => {
  const first = byId("models").querySelector("input");
  if (event.key !== "Enter" || !first) return;
  first.click();
  first.focus();
});
byId("models").addEventListener("change", (event) => choose(event.target.value));
byId("options").addEventListener("input", showRequest);
byId("copy").addEventListener("click", copyCurl);
byId("curl").addEventListener("focus", () => getSelection().selectAllChildren(byId("curl")));
byId("file").addEventListener("change", (event) => {
  file = null; // cancelling the browser's dialog may empty the field
  take(event.target.files);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") take(event.dataTransfer.files);
  });
}
document.addEventListener("paste", (event) => {
  if (!event.clipboardData.files.length) return;
  event.preventDefault();
  take(event.clipboardData.files);
});

refresh();
setInterval(() => document.hidden || !byId("login").hidden || refresh(), REFRESH_MS);
