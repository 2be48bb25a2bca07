const ROWS_AT_ONCE = 100;

function targetList(targets) {
  const total = targets.reduce((sum, target) => sum + target[2], 0);
  const share = (count) => (count < total ? `${percentage((100 * count) / total)} ` : "");
  return unfolding(targets, 1, (target) => html("div", {}, share(target[2]), link(entering(target))));
}

// Each kind of cell: what it shows and, unless it is a figure, its text to search and sort by.
const CELLS = {
  share: { show: (percent) => percentage(percent, 2) },
  rate: { show: percentage },
  count: { show: grouped },
  type: { show: String, text: String },
  binary: { show: (number) => data.binary_names[number], text: (number) => data.binary_names[number] },
  function: { show: (number) => link([number]), text: (number) => placeName([number], Infinity) },
  place: { show: link, text: (place) => placeName(place, Infinity) },
  targets: { show: targetList, text: (targets) => targets.map((each) => placeName(each, Infinity)).join(" ") },
};

// A sortable, searchable table. A column of figures that are all 0 is left out.
function rankedTable(place, { columns: described, rows, total, whole }) {
  const columns = records("column", described)
    .map((column, at) => ({ ...column, ...CELLS[column.kind], at }))
    .filter(({ text, at }) => text || !at || rows.some((row) => row[at]));
  const typed = columns.find((column) => column.kind === "type");
  const types = typed ? [...new Set(rows.map((row) => row[typed.at]))].sort() : [];
  const options = ["Every type", ...types].map((name) => html("option", {}, name));
  const type = html("select", { "aria-label": "Type" }, options);
  const search = html("input", { type: "search", placeholder: "Search", "aria-label": "Search" });
  const status = html("span", { class: "quiet status", role: "status" });
  const more = html("button", { class: "more" }, "Show more");
  const body = html("tbody", {});
  const classes = ({ kind, text }) => (text ? kind : `number ${kind}`);
  const heads = columns.map((column) => {
    column.largest = column.text || Math.max(...rows.map((row) => row[column.at]));
    const head = html("th", { class: classes(column), title: column.about }, html("button", {}, column.heading));
    head.onclick = () => sort(head, column);
    return head;
  });
  let found = rows;

  function cell(row, column) {
    const value = row[column.at];
    const element = html("td", { class: classes(column) }, value === null ? "" : column.show(value));
    return column.kind === "share" ? styled(element, { "--share": `${(100 * value) / column.largest}%` }) : element;
  }

  function extend() {
    for (const row of found.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE)) {
      body.append(html("tr", {}, columns.map((column) => cell(row, column))));
    }
    more.hidden = body.rows.length >= found.length;
  }

  function refresh() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const textOf = (row) => (row.text ??= columns.map(({ text, at }) => text?.(row[at])).join(" ").toLowerCase());
    found = rows
      .filter((row) => !type.selectedIndex || row[typed.at] === type.value)
      .filter((row) => words.every((word) => textOf(row).includes(word)));
    const share = Math.min(found.reduce((sum, row) => sum + row[0], 0), 100).toFixed(1);
    const cut = total > rows.length ? `the hottest ${grouped(rows.length)} of ` : "";
    const part = found.length < rows.length ? `${grouped(found.length)} of ` : "";
    status.textContent = `Showing ${part}${cut}${grouped(total)}: ${share}% of the ${whole}`;
    body.replaceChildren();
    extend();
  }

  // Empty cells come last either way.
  function sort(head, { text, at }) {
    const isDescending = head.ariaSort ? head.ariaSort === "ascending" : !text;
    for (const other of heads) other.ariaSort = null;
    head.ariaSort = isDescending ? "descending" : "ascending";
    for (const row of rows) row.key = text ? text(row[at]) : row[at];
    const order = (a, b) => ((a > b) - (a < b)) * (isDescending ? -1 : 1);
    rows.sort((a, b) => (a.key === null) - (b.key === null) || order(a.key, b.key));
    refresh();
  }

  search.oninput = type.onchange = refresh;
  more.onclick = extend;
  heads[0].ariaSort = "descending";
  place.append(
    html("div", { class: "tools" }, search, typed ? type : [], status),
    html("table", { class: "ranked" }, html("thead", {}, html("tr", {}, heads)), body),
    more,
  );
  refresh();
}
