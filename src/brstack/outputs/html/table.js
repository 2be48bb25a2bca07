const ROWS_AT_ONCE = 100;

// A sortable, searchable table. The column `linked` takes each row's link.
function rankedTable(place, { headings, rows, total }, linked) {
  const isNumber = (column) => typeof rows[0]?.[column] === "number";
  const columns = [...headings.keys()].filter((column) => rows.some((row) => row[column]));
  const kind = (column) => {
    if (isNumber(column)) return "number";
    return rows.every((row) => row[column].length < 24) ? "word" : "";
  };
  const kinds = headings.map((_, column) => kind(column));
  const largest = rows[0]?.[0] || 1;
  const search = html("input", { type: "search", placeholder: "Search", "aria-label": "Search" });
  const status = html("span", { class: "quiet status" });
  const more = html("button", { class: "more" }, "Show more");
  const body = html("tbody", {});
  const heads = columns.map((column) => {
    const head = html("th", { class: kinds[column] }, html("button", {}, headings[column]));
    head.onclick = () => sort(head, column);
    return head;
  });
  let found = rows;

  function cell(row, column) {
    if (column === 0) {
      const share = html("td", { class: "number share" }, `${row[0].toFixed(2)}%`);
      return styled(share, { "--share": `${(100 * row[0]) / largest}%` });
    }
    const text = isNumber(column) ? grouped(row[column]) : row[column];
    const link = headings[column] === linked && row.at(-1);
    return html("td", { class: kinds[column] }, link ? html("a", { href: `#${link}` }, text) : text);
  }

  function extend() {
    for (const row of found.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE)) {
      body.append(html("tr", {}, columns.map((column) => cell(row, column))));
    }
    more.hidden = body.rows.length >= found.length;
  }

  function refresh() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const textual = columns.filter((column) => !isNumber(column));
    found = rows.filter((row) =>
      words.every((word) => textual.some((column) => row[column].toLowerCase().includes(word))),
    );
    const share = found.reduce((sum, row) => sum + row[0], 0).toFixed(1);
    const cut = total > rows.length ? `the hottest ${grouped(rows.length)} of ` : "";
    const part = words.length ? `${grouped(found.length)} of ` : "";
    status.textContent = `Showing ${part}${cut}${grouped(total)}: ${share}% of the branches`;
    body.replaceChildren();
    extend();
  }

  function sort(head, column) {
    const isDescending = head.ariaSort ? head.ariaSort === "ascending" : isNumber(column);
    for (const other of heads) other.ariaSort = null;
    head.ariaSort = isDescending ? "descending" : "ascending";
    const order = (a, b) => (a[column] > b[column]) - (a[column] < b[column]);
    rows.sort(isDescending ? (a, b) => order(b, a) : order);
    refresh();
  }

  search.oninput = refresh;
  more.onclick = extend;
  if (heads.length) heads[0].ariaSort = "descending";
  place.append(
    html("div", { class: "tools" }, search, status),
    html("table", { class: "ranked" }, html("thead", {}, html("tr", {}, heads)), body),
    more,
  );
  refresh();
}
