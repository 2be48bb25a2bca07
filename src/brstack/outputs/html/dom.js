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

// Only all is 100%, and only none is 0%.
function percentage(percent, digits = 1) {
  const least = 10 ** -digits;
  if (percent === 0 || percent === 100) return `${percent}%`;
  if (percent < least) return `<${least.toFixed(digits)}%`;
  return percent > 100 - least ? `>${100 - least}%` : `${percent.toFixed(digits)}%`;
}

// The first few items, and a button that shows the rest.
function unfolding(items, few, show) {
  if (items.length <= few + 1) return items.map(show);
  const more = html("button", { class: "plain" }, `${grouped(items.length - few)} more`);
  more.onclick = () => {
    const rest = items.slice(few).map(show);
    more.replaceWith(...rest);
    rest[0].querySelector("a").focus();
  };
  return [...items.slice(0, few).map(show), more];
}

// A pane is one stop for the Tab key. While it has the focus, each of these keys does its action.
function onKeys(pane, actions) {
  pane.onkeydown = (event) => {
    if (!actions[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    actions[event.key]();
  };
}
