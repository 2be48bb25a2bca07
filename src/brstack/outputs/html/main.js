// A view is built when it is first shown, so that a large page opens quickly.
const unbuilt = new Map([
  ["functions", () => {
    rankedTable(byId("function-table"), data.functions, "Function");
    rankedTable(byId("binary-table"), data.binaries);
  }],
  ["branches", () => rankedTable(byId("branches-view"), data.branches, "From")],
  ["flames", () => data.flames && flameGraph(data.flames)],
]);

// The address is #VIEW, or #code/FUNCTION/ADDRESS, so that the browser's history works.
function route() {
  const [wanted, number, address] = location.hash.slice(1).split("/");
  const tabs = [...document.querySelectorAll("nav a")];
  const view = tabs.some((tab) => tab.hash === `#${wanted}`) ? wanted : "functions";
  for (const tab of tabs) {
    tab.ariaCurrent = tab.hash === `#${view}`;
    byId(`${tab.hash.slice(1)}-view`).hidden = tab.hash !== `#${view}`;
  }
  unbuilt.get(view)?.();
  unbuilt.delete(view);
  if (view === "code") showCode(byId(`function-${number}`) ? number : byId("chosen").value, address);
}

byId("chosen").onchange = (event) => (location.hash = `code/${event.target.value}`);
window.onhashchange = route;
route();
