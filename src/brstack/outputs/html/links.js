// A function is known by its number in the directory. A place is that number and an address.
const entries = records("entry", data.directory);
const toNumber = (address) => BigInt(`0x${address}`);

// Links hold nothing that depends on the recording, so they work in any page of the same build.
function keyOf({ binary, word, start }) {
  return `${encodeURIComponent(data.binary_names[binary])}/${encodeURIComponent(word)}@${start}`;
}

function hashOf([number, address]) {
  return `#code/${keyOf(entries[number])}${address ? `/${address}` : ""}`;
}

// A call leads to a function's start, and then the function opens at its hottest block.
function entering([number, address]) {
  return address === entries[number].start ? [number] : [number, address];
}

function offsetIn({ start, size }, address) {
  const offset = toNumber(address) - toNumber(start);
  return offset < 0 || offset >= size ? ` at 0x${address}` : `+0x${offset.toString(16)}`;
}

// The longest of a function's names that fits in so many characters, or else the shortest.
function fitted({ whole, name, brief }, room) {
  return [whole, name].find((each) => each && each.length <= room) ?? (brief || name);
}

function placeName([number, address], room) {
  const entry = entries[number];
  if (address && (!entry.size || entry.name.startsWith("0x"))) return `0x${address}`;
  return (room ? fitted(entry, room) : entry.name) + (address ? offsetIn(entry, address) : "");
}

function link(place, text = placeName(place)) {
  const title = `${placeName(place, Infinity)} in ${data.binary_names[entries[place[0]].binary]}`;
  return html("a", { href: hashOf(place), title }, text);
}
