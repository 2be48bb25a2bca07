const TARGET_ROOM = 48;

// Draws a function's lines. `mark` on the result picks out an address, and unfolds it if need be.
function codeListing(number, rows, choose) {
  const pane = byId("listing");
  const lines = records("line", rows);
  const figures = data.figures.filter(([field]) => lines.some((line) => line[field]));
  const hottest = lines.reduce((most, line) => Math.max(most, line.percent ?? 0), 0);
  const inner = (line) => (line.inner ??= records("line", line.folded ?? []));
  let cursor;

  function target({ kind, target: place }) {
    const isInside = place[0] === number && place[1] !== entries[number].start;
    const to = isInside ? place : entering(place);
    const anchor = link(to, isInside ? offsetIn(entries[number], to[1]).trim() : placeName(to, TARGET_ROOM));
    anchor.tabIndex = -1;
    return kind === "code" ? [" <", anchor, ">"] : anchor;
  }

  function draw(line) {
    const cells = figures.map(([field]) => html("td", { class: `number is-${field}` }, line[field] ?? ""));
    const text = html("td", { class: "text", title: line.text }, line.text, line.target ? target(line) : []);
    const classes = `${line.kind}${line.percent ? "" : " cold"}${line.folded ? " folded" : ""}`;
    line.element = html("tr", { class: classes }, cells, html("td", { class: "arrows" }, line.arrows ?? ""), text);
    line.element.onclick = () => (line.folded ? move(unfold(line)) : move(line));
    return styled(line.element, heat(line.percent ?? 0, hottest));
  }

  // Returns the first line that can be chosen.
  function unfold(line) {
    const shown = inner(line).map((each) => Object.assign(each, { arrows: line.arrows }));
    lines.splice(lines.indexOf(line), 1, ...shown);
    line.element.replaceWith(...shown.map(draw));
    return shown.find(isStop);
  }

  const isStop = (line) => line.kind !== "source";

  function point(line) {
    cursor?.element.classList.remove("cursor");
    (cursor = line).element.classList.add("cursor");
  }

  function move(line) {
    if (line.address) choose(line.address, pane);
    point(line);
    line.element.scrollIntoView({ block: "nearest" });
  }

  function step(by) {
    const stops = lines.filter(isStop);
    move(stops[Math.max(0, Math.min(stops.indexOf(cursor) + by, stops.length - 1))]);
  }

  // The block around the address is from `first` to `last`.
  function mark(address, first, last, shouldScroll) {
    const row = (wanted) => lines.findIndex((line) => line.address === wanted);
    for (const wanted of [address, first, last].filter((each) => row(each) < 0)) {
      const fold = lines.find((line) => inner(line).some((each) => each.address === wanted));
      if (fold) unfold(fold);
    }
    const [top, bottom, line] = [row(first), row(last), lines[row(address)]];
    lines.forEach((each, at) => each.element.classList.toggle("chosen", top <= at && at <= bottom));
    if (line) point(line);
    if (shouldScroll) line?.element.scrollIntoView({ block: "center" });
  }

  const heads = figures.map(([field, heading]) => html("th", { class: `number is-${field}` }, heading));
  const head = html("thead", {}, html("tr", {}, heads, html("th", { class: "arrows" }), html("th", {})));
  pane.replaceChildren(html("table", {}, head, html("tbody", {}, lines.map(draw))));
  onKeys(pane, {
    ArrowUp: () => step(-1),
    ArrowDown: () => step(1),
    PageUp: () => step(-25),
    PageDown: () => step(25),
    Home: () => step(-Infinity),
    End: () => step(Infinity),
    Enter: () => (cursor?.element.querySelector("a") ?? cursor?.element)?.click(),
  });
  return { mark };
}
