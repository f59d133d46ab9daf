// Builds elements. A string child becomes a text node, so no reply is ever parsed as markup.

const byId = (id) => document.getElementById(id);

// Unchanged text is left alone, so that it stays selected and is not announced again.
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}
