// Shows a function's graph beside its code, at an address or else at its hottest block.
function showCode(number, address) {
  const details = stored(`function-${number}`);
  const lines = records("line", details.lines);
  const figures = data.figures.filter(([field]) => lines.some((line) => line[field]));
  const hottest = lines
    .filter((line) => line.address)
    .reduce((best, line) => (line.percent > best.percent ? line : best), { percent: 0 });
  const graph = flowGraph(details.graph, (first) => choose(first, false, true));

  function choose(at, scrollsGraph, scrollsCode) {
    const node = graph.mark(at, scrollsGraph);
    const row = (wanted) => lines.findIndex((line) => line.address === wanted);
    const [first, last] = [row(node?.first ?? at), row(node?.last ?? at)];
    lines.forEach((line, i) => line.element.classList.toggle("chosen", first <= i && i <= last));
    if (scrollsCode) lines[row(at)]?.element.scrollIntoView({ block: "center" });
  }

  for (const line of lines) {
    const cells = figures.map(([field]) => html("td", { class: "number" }, line[field]));
    cells.push(html("td", { class: "arrows" }, line.arrows), html("td", {}, line.text));
    const kind = line.kind === "code" && !line.percent ? "code cold" : line.kind;
    line.element = styled(html("tr", { class: kind }, cells), heat(line.percent, hottest.percent));
    if (line.address) line.element.onclick = () => choose(line.address, true, false);
  }
  const heads = figures.map(([, heading]) => html("th", { class: "number" }, heading));
  const head = html("thead", {}, html("tr", {}, heads, html("th", { colspan: 2 })));
  const body = html("tbody", {}, lines.map((line) => line.element));
  byId("listing").replaceChildren(html("table", {}, head, body));
  byId("about").textContent = details.about;
  byId("chosen").value = number;
  const start = /^[0-9a-f]+$/.test(address ?? "") ? address : hottest.address;
  if (start) choose(start, true, true);
}
