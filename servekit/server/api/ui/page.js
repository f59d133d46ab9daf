// Lists the models, takes a file and sends it. URLs are relative, so a proxy may add a prefix.

const REFRESH_MS = 5000;

let token = "";
let models = []; // each with its name, version, state and route
let operations = {}; // the OpenAPI document's paths
let chosenRoute = null;
let shownOptions = null;
let file = null;
let running = null; // the AbortController of the prediction whose reply is awaited
let lastIndex = null;
let operationsKey = null;

class NeedsToken extends Error {}

// Returns the reply's text, or throws the server's error.
async function call(route, { headers = {}, ...request } = {}) {
  const authorization = token ? { Authorization: `Bearer ${token}` } : {};
  const reply = await fetch(route, { ...request, headers: { ...headers, ...authorization } });
  const text = await reply.text();
  if (reply.ok) return text;
  const error = parsed(text);
  if (reply.status === 401 || error?.type === "InvalidKeyException") {
    askForToken();
    throw new NeedsToken("The server needs a token.");
  }
  throw new Error(`${reply.status} ${error?.type ?? reply.statusText}: ${error?.message ?? text}`);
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
    const index = await call("v2/repository/index", { method: "POST" });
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
  }
}

// A deploy changes a model's routes, so the choice then follows the model's name.
function relist(current) {
  const name = chosenModel()?.name;
  models = current;
  chosenRoute = (chosenModel() ?? models.find((each) => each.name === name))?.route ?? chosenRoute;
  chosenRoute ??= models[0]?.route;
  showModels();
}

// The document may be large, so a change in the state of another model does not fetch it again.
async function refreshOperations() {
  const key = JSON.stringify([chosenModel(), models.map(({ route, version }) => [route, version])]);
  if (key !== operationsKey) {
    operations = JSON.parse(await call("openapi.json")).paths;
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
  showCurl();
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

function showCurl() {
  const { url, contentType } = prediction();
  const words = ["--data-binary", `@${file?.name ?? "FILE"}`, "-H", `Content-Type: ${contentType}`];
  const authorization = token ? ['-H "Authorization: Bearer $SERVEKIT_TOKEN"'] : [];
  const command = ["curl", ...words.map(shellQuoted), ...authorization, shellQuoted(url)];
  setText("curl", command.join(" "));
}

function clearResult() {
  running?.abort();
  byId("result").replaceChildren();
  setText("status", "");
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
  const headers = { "Content-Type": contentType, Accept: "application/json" };
  const request = { method: "POST", body: file, headers, signal };
  setText("status", "Running…");
  const start = performance.now();
  let status, shown;
  try {
    const text = await call(url, request);
    status = `Answered in ${Math.round(performance.now() - start)} ms`;
    shown = drawReply(text, await imageOf(request.body), isClassifier);
  } catch (error) {
    status = `Failed after ${Math.round(performance.now() - start)} ms`;
    shown = [html("p", { class: "error", role: "alert" }, error.message)];
  }
  if (signal.aborted) return;
  setText("status", status);
  byId("result").replaceChildren(...shown);
}

function imageOf(blob) {
  const image = html("img", { src: URL.createObjectURL(blob), alt: "The file that was sent" });
  return new Promise((resolve) => {
    image.onload = () => resolve(image);
    image.onerror = () => resolve(null);
  }).finally(() => URL.revokeObjectURL(image.src));
}

// Takes the first of the files that were chosen, dropped or pasted, and runs the model on it.
function take([first]) {
  if (!first || !byId("trial").checkVisibility()) return;
  file = first;
  const single = new DataTransfer();
  single.items.add(file);
  byId("file").files = single.files;
  clearResult();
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
byId("options").addEventListener("input", showCurl);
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
