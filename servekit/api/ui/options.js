// Makes a form field for each of a model's query parameters in the OpenAPI document.

const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

function optionField(parameter, index) {
  const schema = parameter.schema ?? parameter.content["application/json"].schema;
  const id = `option-${index}`;
  const hint = [parameter.description, parameter.content && "Write it as JSON."].filter(Boolean);
  const control = optionControl(schema);
  filled(control, { id, "data-option": parameter.name, "aria-describedby": `${id}-hint` }, []);
  const label = html("label", { for: id }, parameter.name);
  return html("div", {}, label, control, html("small", { id: `${id}-hint` }, hint.join(" ")));
}

// An empty control sends nothing, so the model's default applies.
function optionControl(schema) {
  const usual = asText(schema.default);
  const choices = schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
  if (choices) {
    const items = choices.map(asText).map((value) => html("option", { value }, value));
    const unset = html("option", { value: "" }, usual ? `default (${usual})` : "default");
    return html("select", {}, unset, ...items);
  }
  const step = { integer: 1, number: "any" }[schema.type];
  const number = step ? { type: "number", step, min: schema.minimum, max: schema.maximum } : {};
  return html("input", { placeholder: usual, autocomplete: "off", ...number });
}

function queryOf(container) {
  const pairs = [...container.querySelectorAll("[data-option]")]
    .filter((control) => control.value !== "")
    .map((control) => [control.dataset.option, control.value].map(encodeURIComponent).join("="));
  return pairs.length ? `?${pairs.join("&")}` : "";
}
