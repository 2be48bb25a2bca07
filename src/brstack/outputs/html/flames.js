const FRAME_HEIGHT = 18;
const CHARACTER_WIDTH = 6.7;
// As fractions of the width: the least that is drawn, and that a chosen frame gets.
const [NARROWEST_FRAME, NARROWEST_CHOSEN] = [0.001, 0.1];

// A label is a function's number, or else the text of a frame that is no function.
function flameFrames({ labels, frames: rows }) {
  const path = [];
  return rows.map(([depth, at, weight]) => {
    const [parent, label] = [path[depth - 1], labels[at]];
    const entry = typeof label === "number" ? entries[label] : null;
    const start = parent ? parent.filled : 0;
    const [name, whole] = [entry?.name ?? label, entry ? placeName([label], Infinity) : label];
    path[depth] = { depth, label, entry, name, whole, weight, start, parent, filled: start, children: [] };
    if (parent) parent.filled += weight;
    parent?.children.push(path[depth]);
    return path[depth];
  });
}

function flameGraph(flames) {
  const [graph, search] = [byId("flame-graph"), byId("flame-search")];
  const frames = flameFrames(flames);
  const share = (weight) => `${percentage((100 * weight) / frames[0].weight, 2)} of all ${flames.basis}`;
  const overlap = (a, b) => a.start < b.start + b.weight && b.start < a.start + a.weight;
  // `zoomed` fills the width. `chosen` is the one that is described, and that the keys move.
  let [zoomed, chosen, matches, summary] = [frames[0], frames[0], [], ""];

  function describe({ name, entry, weight }) {
    const binary = entry ? ` (${data.binary_names[entry.binary]})` : "";
    const amounts = { instructions: `${grouped(weight)} instructions, `, nanoseconds: `${grouped(weight / 1e6)} ms, ` };
    return `${name}${binary}: ${amounts[flames.unit] ?? ""}${share(weight)}`;
  }

  function box(frame, room) {
    const isAbove = frame.depth < zoomed.depth;
    const width = Math.min(frame.weight / zoomed.weight, 1);
    const states = { frame: true, above: isAbove, found: frame.isFound, chosen: frame === chosen, plain: !frame.entry };
    const classes = Object.keys(states).filter((state) => states[state]).join(" ");
    const title = describe({ ...frame, name: frame.whole });
    const caption = width * room < 4 ? "" : frame.entry ? fitted(frame.entry, width * room) : frame.name;
    const element = html("div", { class: classes, title }, caption);
    element.onclick = () => draw(frame, frame);
    return styled(element, {
      left: `${isAbove ? 0 : (100 * (frame.start - zoomed.start)) / zoomed.weight}%`,
      width: `${100 * width}%`,
      top: `${frame.depth * FRAME_HEIGHT}px`,
      // Purple is kept for matches.
      "--hue": (((frame.entry?.binary ?? 0) * 71 + 130) % 190) + (frame.name.length % 5) * 4,
    });
  }

  function draw(newZoomed, newChosen) {
    [zoomed, chosen] = [newZoomed, newChosen];
    const visible = frames.filter((frame) => overlap(frame, zoomed) && frame.weight >= NARROWEST_FRAME * zoomed.weight);
    const deepest = Math.max(...visible.map((frame) => frame.depth));
    const room = graph.clientWidth / CHARACTER_WIDTH;
    graph.replaceChildren();
    styled(fill(graph, {}, visible.map((frame) => box(frame, room))), { height: `${(deepest + 1) * FRAME_HEIGHT}px` });
    graph.querySelector(".chosen").scrollIntoView({ block: "nearest" });
    byId("flame-focus").replaceChildren(describe(chosen), " ", chosen.entry ? link([chosen.label], "Show its code") : "");
    const place = matches.includes(chosen) ? `${matches.indexOf(chosen) + 1} of ` : "";
    byId("flame-matches").textContent = search.value && place + summary;
    byId("flame-previous").disabled = byId("flame-next").disabled = !matches.length;
  }

  // Zooms no more than it must for the frame to be read.
  function reveal(frame) {
    if (!frame) return;
    let around = frame;
    while (around !== zoomed && around.parent?.weight * NARROWEST_CHOSEN <= frame.weight) around = around.parent;
    draw(around, frame);
  }

  const step = (by) => reveal(matches.at((Math.max(matches.indexOf(chosen), -(by > 0)) + by) % matches.length));
  const sibling = (by) => reveal(chosen.parent?.children[chosen.parent.children.indexOf(chosen) + by]);

  // The page lacks a large graph's smallest frames, but its table of functions counts them.
  function summarise(word) {
    const matched = matches.reduce((sum, frame) => sum + (frame.parent?.isWithinMatch ? 0 : frame.weight), 0);
    const headings = data.functions.columns.map(([heading]) => heading);
    const [inclusive, named] = [headings.indexOf("With callees"), headings.indexOf("Function")];
    const rows = data.functions.rows.filter((row) => placeName([row[named]], Infinity).toLowerCase().includes(word));
    const [most] = rows.sort((a, b) => b[inclusive] - a[inclusive]);
    const count = `${grouped(matches.length)} ${matches.length === 1 ? "match" : "matches"}`;
    const found = matches.length ? `${count}, with ${share(matched)}` : "No match";
    if (!(most?.[inclusive] > (100.1 * matched) / frames[0].weight)) return found;
    return `${found}. With frames too small to keep, ${entries[most[named]].name} has ${percentage(most[inclusive], 2)}`;
  }

  search.oninput = () => {
    const word = search.value.toLowerCase();
    for (const frame of frames) {
      frame.isFound = word !== "" && frame.whole.toLowerCase().includes(word);
      frame.isWithinMatch = frame.isFound || frame.parent?.isWithinMatch;
    }
    matches = frames.filter((frame) => frame.isFound).sort((a, b) => b.weight - a.weight);
    summary = summarise(word);
    zoomed = frames[0];
    reveal(matches[0] ?? frames[0]);
  };
  search.onkeydown = (event) => {
    if (event.key === "Enter") step(event.shiftKey ? -1 : 1);
  };
  byId("flame-previous").onclick = () => step(-1);
  byId("flame-next").onclick = () => step(1);
  onKeys(graph, {
    ArrowUp: () => reveal(chosen.parent),
    ArrowDown: () => reveal(chosen.children[0]),
    ArrowLeft: () => sibling(-1),
    ArrowRight: () => sibling(1),
    Enter: () => draw(chosen, chosen),
    Escape: () => draw(frames[0], frames[0]),
  });
  draw(zoomed, chosen);
}
