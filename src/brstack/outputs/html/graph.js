const GRAPH_MARGIN = 12;
const TEXT_HEIGHT = 14;
// Smaller text cannot be read.
const SMALLEST_FIRST_SCALE = 0.75;

function drawEdge(edge, heaviest) {
  const width = 0.8 + 4.2 * Math.sqrt(edge.times / heaviest);
  const [first, ...curve] = edge.points.slice(0, -1);
  const [[x, y], tip] = edge.points.slice(-2);
  const spread = (2.5 + 0.7 * width) / (Math.hypot(tip[0] - x, tip[1] - y) || 1);
  const [dx, dy] = [(tip[1] - y) * spread, (x - tip[0]) * spread];
  return svg(
    "g",
    { class: edge.is_taken ? "edge taken" : "edge" },
    svg("title", {}, grouped(edge.times)),
    svg("path", { d: `M${first}C${curve.join(" ")}`, "stroke-width": width }),
    svg("polygon", { points: [tip, [x + dx, y + dy], [x - dx, y - dy]].join(" ") }),
    svg("text", { x: edge.label_at[0] + 2, y: edge.label_at[1] }, edge.label),
  );
}

function drawNode({ x, y, width, height, lines, percent }, hottest) {
  const top = y - ((lines.length - 1) * TEXT_HEIGHT) / 2;
  const group = svg(
    "g",
    { class: "node" },
    svg("title", {}, `${percent.toFixed(1)}% of the function's instructions`),
    svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 4 }),
    lines.map((line, index) => svg("text", { x, y: top + index * TEXT_HEIGHT }, line)),
  );
  return styled(group, heat(percent, hottest));
}

// Draws a function's graph. `mark` on the result picks out the node that holds an address.
function flowGraph(graph, choose) {
  const pane = byId("graph");
  const [nodes, edges] = [records("node", graph.nodes), records("edge", graph.edges)];
  const hottest = Math.max(...nodes.map((node) => node.percent));
  const heaviest = Math.max(...edges.map((edge) => edge.times));
  const [width, height] = [graph.width + 2 * GRAPH_MARGIN, graph.height + 2 * GRAPH_MARGIN];
  for (const edge of edges) edge.element = drawEdge(edge, heaviest);
  for (const node of nodes) {
    node.element = drawNode(node, hottest);
    node.element.onclick = () => choose(node.first);
  }
  const viewBox = `${-GRAPH_MARGIN} ${-GRAPH_MARGIN} ${width} ${height}`;
  const picture = svg("svg", { viewBox }, [...edges, ...nodes].map((each) => each.element));
  const fitting = () => Math.min(pane.clientWidth / width, pane.clientHeight / height, 1.2);
  let scale = 1;

  function zoom(wanted) {
    const [x, y] = [pane.scrollLeft + pane.clientWidth / 2, pane.scrollTop + pane.clientHeight / 2];
    fill(picture, { width: width * wanted, height: height * wanted }, []);
    const growth = wanted / scale;
    pane.scrollTo(x * growth - pane.clientWidth / 2, y * growth - pane.clientHeight / 2);
    scale = wanted;
  }

  function mark(address, shouldScroll) {
    const at = BigInt(`0x${address}`);
    const chosen = nodes.find((node) => BigInt(`0x${node.first}`) <= at && at <= BigInt(`0x${node.last}`));
    for (const node of nodes) node.element.classList.toggle("chosen", node === chosen);
    if (shouldScroll) chosen?.element.scrollIntoView({ block: "center", inline: "center" });
    return chosen;
  }

  pane.replaceChildren(picture);
  pane.onpointermove = (event) => event.buttons && pane.scrollBy(-event.movementX, -event.movementY);
  byId("zoom-in").onclick = () => zoom(scale * 1.3);
  byId("zoom-out").onclick = () => zoom(scale / 1.3);
  byId("zoom-fit").onclick = () => zoom(fitting());
  byId("hidden-blocks").textContent = graph.hidden ? `${grouped(graph.hidden)} colder blocks left out` : "";
  zoom(Math.max(fitting(), SMALLEST_FIRST_SCALE));
  return { mark };
}
