const FEW_CALLS = 4;
// The function in the Code tab, so that a link within it only moves.
let shown = {};

// Each row of `data.calls` is a site, a callee and a count.
function callList(heading, calls, placeOf, total) {
  const item = (call) => html("span", {}, link(placeOf(call)), ` ×${grouped(call[2])}`);
  const rest = calls.reduce((sum, call) => sum - call[2], total);
  const items = unfolding(calls, FEW_CALLS, item);
  if (rest > 0) items.push(html("span", { class: "quiet" }, `rare sites ×${grouped(rest)}`));
  return items.length ? html("p", { class: "calls" }, html("b", {}, heading), items) : "";
}

function whyNoCode(entry) {
  if (!entry) return ["That function is not on this page: it hardly ran, or the link is for another build."];
  const obstacle = data.obstacles[entry.obstacle];
  if (obstacle) return [`No code for this function: ${obstacle}.`];
  // The command gets pasted into a shell, so it names the binary only if that needs no quotes.
  const binary = data.binary_names[entry.binary];
  const command = `brstack annotate 0x${entry.start}${/^\w[\w.+-]*$/.test(binary) ? ` --dso ${binary}` : ""}`;
  return [
    `This page has the code of only the ${data.annotated} hottest functions. `,
    "Make it again with a larger --functions, or list this one with ",
    html("code", {}, command),
  ];
}

// Returns a function that chooses an address, or the hottest block if given none.
function drawFunction(number) {
  const entry = entries[number];
  const details = byId(`function-${number}`) && stored(`function-${number}`);
  const note = details ? details.note && [details.note] : whyNoCode(entry);
  const others = entry && !details ? [number] : [];
  const option = (value) => html("option", { value }, entries[value].name);
  byId("chosen").replaceChildren(...[...Array(data.annotated).keys(), ...others].map(option));
  byId("chosen").value = number;
  byId("about").textContent = [data.binary_names[entry?.binary], details?.about].filter(Boolean).join("; ");
  byId("context").replaceChildren(
    entry?.whole ? html("p", { class: "whole" }, entry.whole) : "",
    note && html("p", { class: "note" }, note),
    callList("Called from", data.calls.filter((call) => call[1] === number), (call) => call[0], entry?.calls),
    details ? "" : callList("Main callees", data.calls.filter((call) => call[0][0] === number), (call) => [call[1]], 0),
  );
  byId("panes").hidden = !details;
  if (!details) return () => {};

  // Choosing a block replaces the address, so that Back leaves the function.
  function choose(address, from) {
    const node = graph.mark(address, from !== byId("graph"));
    listing.mark(address, node?.first ?? address, node?.last ?? address, from !== byId("listing"));
    history.replaceState(null, "", hashOf([number, address]));
    byId("code-tab").href = location.hash;
  }

  const graph = flowGraph(details.graph, choose);
  const listing = codeListing(number, details.lines, choose);
  byId("legend").textContent = details.legend;
  return (address) => choose(/^[0-9a-f]+$/.test(address ?? "") ? address : details.hottest);
}

function showCode(binary, name, address) {
  const key = `${binary}/${name}`;
  const number = binary ? entries.findIndex((entry) => key.endsWith(entry.start) && keyOf(entry) === key) : 0;
  if (shown.number !== number) shown = { number, choose: drawFunction(number) };
  byId("code-tab").href = location.hash;
  shown.choose(address);
}
