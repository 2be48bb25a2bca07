// Objects, sorting, JSON and regular expressions, long enough for the JIT to compile them.
let total = 0;
for (let round = 0; round < 100 * process.argv[2]; round++) {
  const rows = Array.from({length: 20000}, (_, i) => ({id: i * 7919 % 20011, name: "row" + i}));
  rows.sort((a, b) => a.id - b.id);
  const byName = new Map(JSON.parse(JSON.stringify(rows)).map(row => [row.name, row]));
  for (const [name, row] of byName) total += /[1-4]{2}$/.test(name) ? row.id : 1;
}
console.log(total);
