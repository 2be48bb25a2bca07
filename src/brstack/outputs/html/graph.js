const GRAPH_MARGIN = 12;
const TEXT_HEIGHT = 14;
const MOST_BARS = 3;
// Smaller text cannot be read.
const SMALLEST_FIRST_SCALE = 0.75;

function drawEdge(edge, heaviest) {
  const width = 0.8 + 4.2 * Math.sqrt(edge.times / (heaviest || 1));
  const [first, ...curve] = edge.points.slice(0, -1);
  const [[x, y], tip] = edge.points.slice(-2);
  const spread = (2.5 + 0.7 * width) / (Math.hypot(tip[0] - x, tip[1] - y) || 1);
  const [dx, dy] = [(tip[1] - y) * spread, (x - tip[0]) * spread];
  return svg(
    "g",
    { class: `edge ${edge.kind}${edge.times ? "" : " cold"}` },
    svg("title", {}, grouped(edge.times)),
    svg("path", { d: `M${first}C${curve.join(" ")}`, "stroke-width": width }),
    svg("polygon", { points: [tip, [x + dx, y + dy], [x - dx, y - dy]].join(" ") }),
    svg("text", { x: edge.label_at[0] + 2, y: edge.label_at[1] }, edge.label),
  );
}

// A bar at its left stands for each loop that it lies in.
function drawNode({ x, y, width, height, lines, percent, depth }, hottest) {
  const top = y - ((lines.length - 1) * TEXT_HEIGHT) / 2;
  const bar = (_, level) => `M${x - width / 2 + 2.5 + 2.5 * level},${y - height / 2 + 3}v${height - 6}`;
  const bars = Array.from({ length: Math.min(depth, MOST_BARS) }, bar).join("");
  const share = percent ? `${percentage(percent)} of the function's instructions` : "Not seen to run";
  const group = svg(
    "g",
    { class: percent ? "node" : "node cold" },
    svg("title", {}, share, depth ? `; loop depth ${depth}` : ""),
    svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx: 4 }),
    svg("path", { d: bars }),
    lines.map(([text, place], index) => {
      const line = svg("text", { x, y: top + index * TEXT_HEIGHT }, text);
      if (!place) return line;
      return svg("a", { href: hashOf(entering(place)), tabindex: -1 }, svg("title", {}, placeName([place[0]], Infinity)), line);
    }),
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
    node.element.onclick = () => choose(node.first, pane);
  }
  const viewBox = `${-GRAPH_MARGIN} ${-GRAPH_MARGIN} ${width} ${height}`;
  const picture = svg("svg", { viewBox }, [...edges, ...nodes].map((each) => each.element));
  const fitting = () => Math.min(pane.clientWidth / width, pane.clientHeight / height, 1.2);
  let [scale, chosen] = [1, null];

  function zoom(wanted) {
    const [x, y] = [pane.scrollLeft + pane.clientWidth / 2, pane.scrollTop + pane.clientHeight / 2];
    fill(picture, { width: width * wanted, height: height * wanted }, []);
    const growth = wanted / scale;
    pane.scrollTo(x * growth - pane.clientWidth / 2, y * growth - pane.clientHeight / 2);
    scale = wanted;
  }

  function mark(address, shouldScroll) {
    const at = toNumber(address);
    chosen = nodes.find((node) => toNumber(node.first) <= at && at <= toNumber(node.last));
    for (const node of nodes) node.element.classList.toggle("chosen", node === chosen);
    if (shouldScroll) chosen?.element.scrollIntoView({ block: "center", inline: "center" });
    return chosen;
  }

  function move(node) {
    node?.element.scrollIntoView({ block: "nearest", inline: "nearest" });
    if (node) choose(node.first, pane);
  }

  // Edges come heaviest first.
  function follow(from, to) {
    const edge = edges.find((each) => nodes[each[from]] === chosen && each.kind !== "back");
    move(chosen ? nodes[edge?.[to]] : nodes[0]);
  }

  pane.replaceChildren(picture);
  onKeys(pane, {
    ArrowUp: () => follow("target", "source"),
    ArrowDown: () => follow("source", "target"),
    ArrowLeft: () => move(nodes[nodes.indexOf(chosen) - 1]),
    ArrowRight: () => move(nodes[nodes.indexOf(chosen) + 1]),
    Enter: () => chosen?.element.querySelector("a")?.dispatchEvent(new MouseEvent("click")),
  });
  pane.onpointermove = (event) => event.buttons && pane.scrollBy(-event.movementX, -event.movementY);
  byId("zoom-in").onclick = () => zoom(scale * 1.3);
  byId("zoom-out").onclick = () => zoom(scale / 1.3);
  byId("zoom-fit").onclick = () => zoom(fitting());
  byId("hidden-blocks").textContent = graph.hidden ? `Colder blocks left out: ${grouped(graph.hidden)}` : "";
  zoom(Math.max(fitting(), SMALLEST_FIRST_SCALE));
  return { mark };
}
