"""perf.data as a list of records, as in a pipe, and the ways to put such a list in a file."""

import struct
from random import Random
from typing import Literal, NamedTuple

import zstandard
from mutate import NAMES, NUMBERS, mutated, mutated_list

from brstack.formats.perf_data.abi import Record

_MAGIC = 0x32454C4946524550
_DESCRIPTIONS = Record.ATTR, Record.FEATURE, Record.AUXTRACE_INFO


class Item(NamedTuple):
    """`payload` follows the record, outside its stated size."""

    kind: int
    body: bytes
    misc: int = 2
    payload: bytes = b""


def split(data: bytes) -> list[Item]:
    """Takes a little-endian file of either mode."""
    items, at, end = [], 16, len(data)
    if data[8] != 16:
        stride, attrs, attrs_size, at, size = struct.unpack_from("<5Q", data, 16)
        end, present = at + size, int.from_bytes(data[72:104], "little")
        for first in range(attrs, attrs + attrs_size, stride):
            ids, ids_size = struct.unpack_from("<2Q", data, first + stride - 16)
            attr = data[first : first + stride - 16]
            items.append(Item(Record.ATTR, attr + data[ids : ids + ids_size]))
        for index, number in enumerate(n for n in range(32) if present >> n & 1):
            offset, size = struct.unpack_from("<2Q", data, end + 16 * index)
            items.append(Item(Record.FEATURE, struct.pack("<Q", number) + data[offset:][:size]))
    while at + 8 <= end and (header := struct.unpack_from("<IHH", data, at))[2] >= 8:
        kind, misc, size = header
        body, at = data[at + 8 : at + size], at + size
        extra = int.from_bytes(body[:8], "little") if kind == Record.AUXTRACE else 0
        items.append(Item(kind, body, misc, data[at : at + extra]))
        at += extra
    return items


def some_of(random: Random, items: list[Item], count: int) -> list[Item]:
    share = count / len(items)
    return [item for item in items if item.kind in _DESCRIPTIONS or random.random() < share]


def invented(random: Random, order: str) -> list[Item]:
    """Events with any fields at all, and records whose small words can pass for their counts."""

    def words(count: int) -> bytes:
        pools = (0, 1, 1, 2, 2, 3, 4), (4, 12, 4 << 32, 1 << 32 | 1), NUMBERS
        chosen = (random.choice(pool) for pool in random.choices(pools, (30, 4, 1), k=count))
        return struct.pack(f"{order}{count}Q", *chosen)

    items, word = [], random.getrandbits
    fields = word(25) | 1 << 11
    for number in range(random.choice((1, 1, 2, 3))):
        branches = word(20) & word(20) | 8
        attr = struct.pack(
            f"{order}II5Q24x2Q", 0, 112, 0, 1, fields, word(5), word(64), branches, 7
        )
        items.append(
            Item(Record.ATTR, attr.ljust(112, b"\0") + struct.pack(f"{order}Q", number + 1))
        )
    for _ in range(30):
        kind = random.choice((*[Record.SAMPLE] * 20, *range(1, 22), *range(64, 84)))
        name = random.choice(NAMES).ljust(24, b"\0") if kind in (1, 3, 10) else b""
        start = words({1: 4, 3: 1, 10: 8}.get(kind, random.randrange(50)))
        items.append(Item(kind, start + name + words(random.randrange(6)), word(16)))
    return items


def damaged(random: Random, items: list[Item], order: str = "<") -> list[Item]:
    ending: Literal["little", "big"] = "little" if order == "<" else "big"

    def change(item: Item) -> Item:
        kind = random.randrange(12)
        if kind == 0:
            return item._replace(kind=random.choice(items).kind, misc=random.getrandbits(16))
        if kind == 1:
            return item._replace(body=item.body[: 8 * random.randrange(len(item.body) // 8 + 1)])
        return item._replace(body=mutated(random, item.body, order=ending, keeps_size=kind > 3))

    return mutated_list(random, items, change)


def joined(random: Random, items: list[Item], order: str = "<", compress: bool = True) -> bytes:
    def words(*values: int) -> bytes:
        return struct.pack(f"{order}{len(values)}Q", *values)

    def records(chosen: list[Item]) -> bytes:
        return b"".join(
            struct.pack(f"{order}IHH", kind, misc, 8 + len(body[:65520])) + body[:65520] + payload
            for kind, body, misc, payload in chosen
        )

    attrs = [item for item in items if item.kind == Record.ATTR]
    features = [item for item in items if item.kind == Record.FEATURE]
    data = records([item for item in items if item.kind not in (Record.ATTR, Record.FEATURE)])
    if compress and random.random() < 0.2:
        frame, step = zstandard.compress(data), random.choice((50, 5000))
        pieces = (frame[at : at + step] for at in range(0, len(frame), step))
        data = records([Item(Record.COMPRESSED2, words(len(each)) + each) for each in pieces])
    if random.random() < 0.5:
        return words(_MAGIC, 16) + records(attrs + features) + data
    ids = table = b""
    for attr in attrs:
        size = struct.unpack_from(f"{order}I", attr.body.ljust(8), 4)[0]
        table += attr.body[:size][:136].ljust(136, b"\0")
        table += words(104 + len(ids), len(attr.body[size:]))
        ids += attr.body[size:]
    sections = dict(sorted((each.body[0] % 64, each.body[8:]) for each in features if each.body))
    start = 104 + len(ids) + len(table)
    header = words(_MAGIC, 104, 152, 104 + len(ids), len(table), start, len(data), 0, 0)
    header += words(sum(1 << number for number in sections), 0, 0, 0)
    at, places = start + len(data) + 16 * len(sections), b""
    for body in sections.values():
        places, at = places + words(at, len(body)), at + len(body)
    if random.random() < 0.1:
        header = header[:8] + mutated(random, header[8:], keeps_size=True)
    if random.random() < 0.1:
        places = mutated(random, places, keeps_size=True)
    return header + ids + table + data + places + b"".join(sections.values())
