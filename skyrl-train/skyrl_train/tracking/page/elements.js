// Making elements. Every string goes in through `h` as a text node, so none is ever read as markup.

const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** Spells out control characters and the marks that reorder text, as the terminal's views do. */
function printable(text) {
  return String(text).replace(UNPRINTABLE, (found) => {
    const code = found.charCodeAt(0);
    return code < 256 ? "\\x" + code.toString(16).padStart(2, "0") : "\\u" + code.toString(16);
  });
}

/** `h("p.note", {title: "a"}, "text", child)`. The properties may be left out, and so is a child that is null. */
function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, children);
}

function fill(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) fragment.append(child instanceof Node ? child : printable(child));
  }
  element.replaceChildren(fragment);
  return element;
}

function number(value, digits = 3) {
  if (value == null) return "–";
  if (Number.isInteger(value) && Math.abs(value) < 1e6) return String(value);
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e6 ? Number(value.toPrecision(digits)).toExponential() : String(Number(value.toPrecision(digits)));
}

function signed(value) {
  return (value > 0 ? "+" : "") + number(value);
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function button(text, onclick) {
  return h("button", { type: "button", onclick }, text);
}

/** A control under its name. */
function field(name, control) {
  control.setAttribute("aria-label", name);
  return h("label", h("span", name), control);
}

/** A list to choose from, of pairs of a value and its name. */
function choice(options) {
  return h("select", options.map(([value, name]) => h("option", { value }, name ?? value)));
}

function table(header, rows) {
  const line = (tag, cells) => h("tr", cells.map((cell) => h(tag, cell)));
  return h("div.scrolls", h("table", line("th", header), rows.map((row) => line("td", row))));
}

/** Text in which each place that has `wanted` is marked. */
function marked(text, wanted) {
  if (!wanted) return text;
  const pattern = new RegExp(`(${wanted.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, at) => (at % 2 ? h("mark", part) : part));
}

/** Asks the server. An answer other than success becomes an error that says why. */
async function ask(path, parameters = {}) {
  const response = await fetch(`api/${path}?${new URLSearchParams(parameters)}`).catch(() => {
    throw new Error("skyrl-train view does not answer. Start it again, and this page goes on.");
  });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
  throw new Error(Array.isArray(detail) ? detail.map((each) => `${each.loc.at(-1)}: ${each.msg}`).join("; ") : detail);
}

/** What `report.html` holds. It is null on the page that a server answers. */
const HELD = JSON.parse(document.getElementById("data").textContent);
