// A view is built when it is first shown, so that a large page opens quickly.
const unbuilt = new Map([
  ["functions", () => {
    rankedTable(byId("function-table"), data.functions);
    rankedTable(byId("binary-table"), data.binaries);
  }],
  ["branches", () => rankedTable(byId("branches-view"), data.branches)],
  ["flames", () => flameGraph(data.flames)],
]);

// The address is #VIEW, or #code/BINARY/FUNCTION/ADDRESS, so that the browser's history works.
function route() {
  const [wanted, ...rest] = location.hash.slice(1).split("/");
  const tabs = [...document.querySelectorAll("nav a")];
  const view = tabs.some((tab) => tab.id === `${wanted}-tab`) ? wanted : "functions";
  for (const tab of tabs) {
    tab.ariaCurrent = tab.id === `${view}-tab`;
    byId(tab.id.replace("-tab", "-view")).hidden = tab.id !== `${view}-tab`;
  }
  // A view with nothing to show already says why.
  if (byId(`${view}-view`).querySelector(".missing")) return;
  unbuilt.get(view)?.();
  unbuilt.delete(view);
  if (view === "code") showCode(...rest);
}

byId("code-view").onchange = (event) => (location.hash = hashOf([event.target.value]));
window.onhashchange = route;
route();
