const FRAME_HEIGHT = 18;
const NARROWEST_FRAME = 0.001;
const BASES = {
  instructions: "Widths are executed instructions, from the complete trace.",
  samples: "Widths are samples, from their call stacks.",
};

function flameGraph({ basis, labels, frames: rows, pages }) {
  const [graph, search] = [byId("flame-graph"), byId("flame-search")];
  const frames = [];
  const path = [];
  for (const [depth, label, weight] of rows) {
    const parent = path[depth - 1];
    const [binary, name] = labels[label];
    const start = parent ? parent.filled : 0;
    if (parent) parent.filled += weight;
    path[depth] = { depth, binary, name, weight, start, parent, filled: start, page: pages[label] };
    frames.push(path[depth]);
  }
  const binaries = [...new Set(frames.map((frame) => frame.binary))];
  const share = (weight) => `${((100 * weight) / frames[0].weight).toFixed(2)}%`;
  let focus = frames[0];

  function describe({ name, binary, weight }) {
    return `${name}${binary && ` (${binary})`}: ${grouped(weight)} ${basis}, ${share(weight)} of all`;
  }

  function box(frame, isFound) {
    const isAbove = frame.depth < focus.depth;
    const width = Math.min(frame.weight / focus.weight, 1);
    const classes = `frame${isAbove ? " above" : ""}${isFound ? " found" : ""}`;
    const element = html("div", { class: classes, title: describe(frame) }, width > 0.015 ? frame.name : "");
    element.onclick = () => draw(frame);
    return styled(element, {
      left: `${isAbove ? 0 : (100 * (frame.start - focus.start)) / focus.weight}%`,
      width: `${100 * width}%`,
      top: `${frame.depth * FRAME_HEIGHT}px`,
      "--hue": (binaries.indexOf(frame.binary) * 67 + 310 + (frame.name.length % 5) * 4) % 360,
    });
  }

  function draw(chosen) {
    focus = chosen;
    const word = search.value.toLowerCase();
    const boxes = [];
    let [deepest, matched] = [0, 0];
    for (const frame of frames) {
      const isFound = word !== "" && frame.name.toLowerCase().includes(word);
      frame.isCounted = isFound || frame.parent?.isCounted;
      if (isFound && !frame.parent?.isCounted) matched += frame.weight;
      const overlaps =
        frame.start < focus.start + focus.weight && focus.start < frame.start + frame.weight;
      if (overlaps && frame.weight >= NARROWEST_FRAME * focus.weight) {
        boxes.push(box(frame, isFound));
        deepest = Math.max(deepest, frame.depth);
      }
    }
    graph.replaceChildren();
    styled(fill(graph, {}, boxes), { height: `${(deepest + 1) * FRAME_HEIGHT}px` });
    byId("flame-focus").replaceChildren(
      describe(focus),
      word && `; highlighted: ${share(matched)}`,
      focus.page === null ? "" : html("a", { href: `#code/${focus.page}` }, " Show its code"),
    );
  }

  byId("flame-basis").textContent = `${BASES[basis]} Click a frame to zoom.`;
  search.oninput = () => draw(focus);
  draw(focus);
}
