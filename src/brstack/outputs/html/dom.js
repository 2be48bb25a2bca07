"use strict";

const byId = (id) => document.getElementById(id);
const stored = (id) => JSON.parse(byId(id).textContent);
const data = stored("data");
const grouped = new Intl.NumberFormat("en").format;

// Strings among the children become text nodes, so a name can never become markup.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// The policy forbids style attributes, and allows this.
function styled(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

// Python's named tuples arrive as arrays.
function records(kind, rows) {
  return rows.map((row) => Object.fromEntries(data.fields[kind].map((name, i) => [name, row[i]])));
}

function heat(percent, hottest) {
  return { "--hot": hottest ? 0.6 * Math.sqrt(percent / hottest) : 0 };
}
