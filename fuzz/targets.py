"""Makes one case for each parser. Checksums, sizes and compression are put right afterwards."""

import gzip
import json
import os
import re
import struct
import zlib
from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import commands
import perf_records
import pt_packets
import zstandard
from mutate import NAMES, NUMBERS, few, mutated, mutated_json, mutated_list
from perf_records import Item

from brstack.formats import saved_names
from brstack.formats.perf_data.abi import Record
from brstack.formats.perf_data.attr import Attr
from brstack.formats.trace.layout import CHUNK_HEADER, END, FILE_HEADER, SECTION_SIZES
from brstack.model.description import SampledEvent
from brstack.symbols.elf import Elf

_TEXT_WORDS = (
    *NAMES,
    *b"0x / - ( ) [ ] : + # /P/-/-/1 /MN/X/A/9/CALL/- +0x [unknown] (inlined) PERF_RECORD_".split(),
    *(b" ", b"\t", b"\n", b"\r", b"\0", b"9" * 20, b"f" * 17, b" 1.000000: ", b"\n3\n", b"\n\t4f "),
    *(b" [001] ", b" -1/-1 ", b"\nPERF_RECORD_LOST lost 5\n", b"\xef\xbb\xbf"),
)
_MANGLED = (
    b"f",
    b"_ZZN1a1bIJiEEEvDpT_ENKUlvE_clEv.cold",
    b"_ZN1aIiEltIcEEbRKS0_",
    b"_ZN3app4wideIiQgtstT_Li2EEES1_S1_.resume",
    b"_ZN4core3ptr8$LT$a$GT$5$u20$17h0123456789abcdefE",
    b"_RINvC1a1fTllETB7_B7_EE",
    b"_Z1f" + b"1A" * 30 + b"".join(b"S%d_" % number * 7 for number in range(10)),
)
_KERNEL = 0xFFFFFFFF81000000


class Case(NamedTuple):
    """The command runs in a folder of these files, which lies beside the seeds'."""

    files: dict[str, bytes]
    command: str


_read = cache(Path.read_bytes)


@cache
def _samples(seeds: Path, own: str, theirs: str) -> list[list[Path]]:
    """Our own seeds and, if there is one, the corpus's. Each group is taken equally often."""
    corpus = os.environ.get("BRSTACK_CORPUS")
    found = Path(corpus).glob(theirs) if corpus else ()
    groups = sorted(seeds.glob(own)), sorted(p for p in found if p.stat().st_size < 1 << 20)
    return [group for group in groups if group]


@cache
def _items(path: Path) -> list[Item]:
    return perf_records.split(_read(path))


def _saved(random: Random, data: bytes) -> bytes:
    """Mostly as it is; sometimes damaged as a whole, or compressed."""
    kind = random.randrange(20)
    if kind == 0:
        return mutated(random, data)
    if kind == 1:
        return mutated(random, gzip.compress(data, 1, mtime=0))
    return zstandard.compress(data) if kind == 2 else data


def perf_data(random: Random, seeds: Path) -> Case:
    order = "<"
    if random.random() < 0.3:
        order = random.choice("<>")
        items = perf_records.invented(random, order)
    elif random.random() < 0.15:
        items = _items(seeds / "program.data")[:1] + _guest(random)
    else:
        path = random.choice(random.choice(_samples(seeds, "*.data", "perf-data/*")))
        items = perf_records.some_of(random, _items(path), 40)
    items = perf_records.damaged(random, items, order)
    if random.random() < 0.05:
        whole = perf_records.joined(random, items, order)
        parts = {f"input/data.{n}": mutated(random, whole[16 + 104 * n :]) for n in range(3)}
        return Case({"input/data": whole[:-1], **parts}, commands.for_samples(random))
    data = _saved(random, perf_records.joined(random, items, order))
    return Case({"input": data}, commands.for_samples(random))


def _guest(random: Random) -> list[Item]:
    """A kernel whose symbols and code are in the recording."""
    build_id, task = random.randbytes(20), struct.pack("<iiQ", -1, 0, 1)
    symbols = b"%x T _text\n%x t f\n" % (_KERNEL, _KERNEL + 16)
    code = struct.pack("<QI", _KERNEL, 32) + b"\x90\x90\xeb\x00" * 8
    items = []
    for kind, contents in (b"brs-map1", symbols), (b"brs-txt1", 2 * code):
        frame = zstandard.compress(mutated(random, contents, _TEXT_WORDS))
        body = kind + struct.pack("<Q20sI", 1, build_id, len(frame)) + frame
        items.append(Item(Record.EVENT_UPDATE, body))
    where = struct.pack("<3QI20s2I", _KERNEL, 4096, _KERNEL, 20, build_id, 5, 2)
    mapping = task[:8] + where + b"[kernel.kallsyms]_text\0\0" + task
    stack = [word for at in (18, 10, 2) for word in (_KERNEL + at, _KERNEL + at + 2, 0)]
    sample = struct.pack("<14Q", _KERNEL, 1, 2, 1, 3, *stack)
    return [*items, Item(Record.MMAP2, mapping, 1 << 14 | 1), Item(Record.SAMPLE, sample, 1)]


def perf_text(random: Random, seeds: Path) -> Case:
    path = random.choice(random.choice(_samples(seeds, "*.txt", "perf-script/*")))
    lines = _read(path).splitlines(keepends=True)

    def change(line: bytes) -> bytes:
        numbers = list(re.finditer(rb"(?<=0x)[0-9a-f]+|\d+", line))
        if not numbers or random.random() < 0.6:
            return mutated(random, line, _TEXT_WORDS)
        old, form = random.choice(numbers[: random.choice((6, 999))]), random.choice((b"%x", b"%d"))
        return line[: old.start()] + form % random.choice(NUMBERS) + line[old.end() :]

    text = b"".join(mutated_list(random, lines[: random.choice((3, 12, 30))], change))
    return Case({"input": _saved(random, text)}, commands.for_samples(random))


def _bundle(seeds: Path) -> tuple[dict[str, Any], bytes]:
    """The seed's first process, whose thread's packets are in the file `packets`."""
    description = json.loads(_read(seeds / "bundle" / "trace.json"))
    del description["processes"][1:]
    for module in description["processes"][0]["modules"]:
        module["file"] = f"../seeds/bundle/{module['file']}"
    thread = description["processes"][0]["threads"][0]
    packets, thread["iptTrace"] = _read(seeds / "bundle" / thread["iptTrace"]), "packets"
    return description, packets


def _in_perf_data(random: Random, seeds: Path, packets: bytes) -> bytes:
    mappings = [item for item in _items(seeds / "program.data") if item.kind == Record.MMAP2]
    task, cpu = mappings[0].body[:8], random.choice((0, 2**32 - 1))
    attr = struct.pack("<II5Q", 8, 112, 0xC600, 1, 7, 0, 1 << 18).ljust(120, b"\0")
    info = 1, 8, 0, 1, 0, 1, 1 << 10, 0, 2, random.randrange(2), 1, 1 << 9, 15 << 14, 100, 1, 2, 10
    items = [
        Item(Record.ATTR, attr),
        Item(Record.FEATURE, struct.pack("<QI", 9, 24) + b"GenuineIntel,6,94,3".ljust(24, b"\0")),
        Item(Record.AUXTRACE_INFO, struct.pack("<18Q", *info, 24) + b"filter 0x1000/0x800@/a\0\0"),
        *mappings,
        Item(Record.ITRACE_START, task + task + bytes(8)),
        Item(Record.SWITCH, task + struct.pack("<Q", 5)),
        Item(Record.AUX, struct.pack("<3Q", 0, random.randrange(9999), 1) + task + bytes(8)),
    ]
    cut = random.randrange(len(packets) + 1)
    for offset, part in (0, packets[:cut]), (cut, packets[cut:]):
        header = struct.pack("<3QI4sII", len(part), offset, 0, 0, task[4:], cpu, 0)
        items.append(Item(Record.AUXTRACE, header, payload=part))
    return perf_records.joined(random, perf_records.damaged(random, items), compress=False)


def intel_pt(random: Random, seeds: Path) -> Case:
    description, packets = _bundle(seeds)
    packets = pt_packets.damaged(random, packets * random.choice((1, 1, 2)))
    if random.random() < 0.4:
        return Case({"input": _in_perf_data(random, seeds, packets)}, commands.for_trace(random))
    description["cpuInfo"]["model"] = random.choice((0x7A, 0x5E, 0x4F))
    files = {"input": json.dumps(description).encode(), "packets": packets}
    return Case(files, commands.for_trace(random))


def bundle(random: Random, seeds: Path) -> Case:
    description, packets = _bundle(seeds)
    process = description["processes"][0]
    switch = 15, 0, 32, process["pid"], process["threads"][0]["tid"], 1
    switches = mutated(random, 2 * struct.pack("<IHH8xIIQ", *switch))
    if random.random() < 0.4:
        del process["threads"][0]["iptTrace"]
        description["cpus"] = [{"id": 0, "iptTrace": "packets", "contextSwitchTrace": "switches"}]
        if random.random() < 0.3:
            description["kernel"] = description.pop("processes")[0]["modules"][0]
    if random.random() < 0.5:
        description = mutated_json(random, description)
    elif "processes" in description:
        description["processes"] = mutated_json(random, description["processes"])
    text = _saved(random, json.dumps(description).encode())
    files = {"input": text, "packets": packets, "switches": switches}
    return Case(files, commands.for_trace(random))


def trace(random: Random, seeds: Path) -> Case:
    data = _read(seeds / "program.trace")
    magic, version, size = FILE_HEADER.unpack_from(data)
    at = FILE_HEADER.size + size
    description = json.loads(data[FILE_HEADER.size : at])
    text = json.dumps(mutated_json(random, description) if random.random() < 0.1 else description)
    result = FILE_HEADER.pack(magic, version, len(text)) + text.encode()
    while at < len(data):
        kind, events_size, runs_size, *counts = CHUNK_HEADER.unpack_from(data, at)
        if kind == END:  # an index follows, whose offsets no longer fit
            result += data[at:]
            break
        at += CHUNK_HEADER.size + events_size + runs_size
        frames = data[at - runs_size - events_size : at - runs_size], data[at - runs_size : at]
        events, runs = (frame and zstandard.decompress(frame) for frame in frames)
        if events and random.random() < 0.5:
            placed = mutated_list(random, json.loads(events), lambda each: _event(random, each))
            events = json.dumps(placed).encode()
        elif runs:
            runs = _sections(random, runs)
        counts[0] = random.choice(NUMBERS) % 2**32 if random.random() < 0.03 else counts[0]
        events, runs = (part and zstandard.compress(part) for part in (events, runs))
        chunk = CHUNK_HEADER.pack(kind, len(events), len(runs), *counts) + events + runs
        result += chunk * random.choice((1, 1, 1, 2))
    return Case({"input": _saved(random, result)}, commands.for_trace(random))


def _sections(random: Random, runs: bytes) -> bytes:
    sizes = SECTION_SIZES.unpack_from(runs)
    ends = pairwise(accumulate(sizes, initial=SECTION_SIZES.size))
    sections = [runs[start:end] for start, end in ends]
    for _ in few(random):
        at = random.choice((0, *range(len(sections))))
        # Spare bytes let a run that has grown go on.
        spare = random.choice((b"", b"", bytes(999), random.randbytes(999))) if at else b""
        sections[at] = mutated(random, sections[at], keeps_size=random.random() < 0.7) + spare
    whole = SECTION_SIZES.pack(*map(len, sections)) + b"".join(sections)
    return mutated(random, whole[:40]) + whole[40:] if random.random() < 0.05 else whole


def _event(random: Random, event: Any) -> Any:
    if not isinstance(event, list) or list(map(type, event)) != [int, str, dict]:
        return event
    number, name, fields = event
    where = {"time": 1, "pid": fields.get("pid"), "address": fields.get("start", 2**64 - 2)}
    left_out = {"major": 1, "protection": 7, "symbol": "f", "contents": "7f454c46", "pid": -1}
    return random.choice(
        (
            mutated_json(random, event),
            [number, name, mutated_json(random, fields)],
            [
                number,
                name,
                mutated_json(random, fields | dict([random.choice([*left_out.items()])])),
            ],
            [number + 1, "code", where | {"data": random.randbytes(5000).hex()}],
            [number + 1, "traceerror", mutated_json(random, where | {"tid": 1, "message": "\x1b"})],
        )
    )


def profile(random: Random, seeds: Path) -> Case:
    data = _read(seeds / random.choice(("program.brprof", "program.counts")))
    magic, version, _, size = struct.unpack_from("<8sIIQ", data)
    header, table = json.loads(data[24 : 24 + size]), zstandard.decompress(data[24 + size :])
    if random.random() < 0.4:
        header = mutated_json(random, header)
    else:
        # A count has three more parts after the edges.
        widths = {"traces": 72, "executed": 32, "functions": 24, "names": 1}
        sizes = {key: header[key] * width for key, width in widths.items() if key in header}
        part = random.choice(list(sizes))
        start, end = dict(zip(sizes, pairwise([0, *accumulate(sizes.values())]), strict=True))[part]
        rows = [table[at : at + widths[part]] for at in range(start, end, widths[part])]
        rows = rows[: random.choice((0, 1, 3, 99_999, 99_999))]
        rows = mutated_list(random, rows, lambda row: mutated(random, row, keeps_size=True))
        header[part], table = len(rows), b"".join([table[:start], *rows, table[end:]])
    text = json.dumps(header).encode()
    body = text + zstandard.compress(table)
    data = struct.pack("<8sIIQ", magic, version, zlib.crc32(body), len(text)) + body
    return Case({"input": _saved(random, data)}, commands.for_profile(random))


def _stacks(random: Random, mapping: str, start: int, size: int) -> bytes:
    """Text in which one mapping's every part has a branch."""
    places = [start + at for at in range(0, size, 8) if random.random() < 4000 / size]
    entries = [f"{at:#x}/{at + 4:#x}/P/-/-/1" for at in reversed(places)]
    return f"PERF_RECORD_MMAP {mapping}\n {'  '.join(entries)}\n".encode()


def elf(random: Random, seeds: Path) -> Case:
    name = random.choice(("program", "program", "stripped", "tables", "packed", "narrow", "big"))
    data = _read(seeds / f"{name}.elf")
    image = Elf(data)
    headers = len(data) - len(image.sections) * (64 if image.is_64_bit else 40)
    parts = [(16, 48), (64, 700), *[(headers, len(data))] * 6]
    parts += [(each.offset, each.size) for each in image.sections]
    for _ in few(random):
        at, size = random.choice(parts)
        order = "little" if image.order == "<" else "big"
        new = mutated(random, data[at : at + size], order=order, keeps_size=True)
        data = data[:at] + new + data[at + len(new) :]
    if random.random() < 0.1:
        data = data[:18] + bytes([random.choice((3, 21, 40, 183, 243))]) + data[19:]
    path = seeds.with_name("case") / "elf"
    if random.random() < 0.2:
        description, packets = _bundle(seeds)
        for module in description["processes"][0]["modules"]:
            if module["file"].endswith("program.elf"):
                module.update(file="elf", uuid=None)
        files = {"input": json.dumps(description).encode(), "packets": packets, "elf": data}
        return Case(files, commands.for_trace(random))
    text = _stacks(random, f"1/1: [0x100000(0x5000) @ 0]: x {path}", 0x101000, 0x400)
    command = commands.for_samples(random).replace("../seeds/program.elf", "elf")
    others = "script -i input -F brstacksym", "report -i input -s srcline_from,symbol_to"
    others += ("buildid-list -i elf",)
    return Case({"input": text, "elf": data}, random.choices((command, *others), (9, 6, 4, 1))[0])


def symbol_lists(random: Random, seeds: Path) -> Case:
    """Kallsyms, and the maps that JITs write."""
    places = range(0, 0x400, 0x40)
    if random.random() < 0.5:
        name, option = "tmp/perf-1.map", "--symfs ."
        lines = [b"%x 30 %b\n" % (0x1000 + at, random.choice(_MANGLED)) for at in places]
        text = _stacks(random, "1/1: [0x1000(0x1000) @ 0]: x //anon", 0x1000, 0x400)
    else:
        name, option = "kallsyms", "--kallsyms kallsyms"
        lines = [b"%x T _text\n" % _KERNEL]
        lines += [b"%x t f%d%b\n" % (_KERNEL + at, at, b"\t[m]" * (at > 0x200)) for at in places]
        kernel = f"-1/0: [{_KERNEL:#x}(0x200) @ {_KERNEL:#x}]: x [kernel.kallsyms]_text"
        module = f"PERF_RECORD_MMAP -1/0: [{_KERNEL + 0x240:#x}(0x200) @ 0]: x [m]"
        text = _stacks(random, f"{kernel}\n{module}", _KERNEL, 0x400)
    listing = b"".join(mutated_list(random, lines, lambda line: mutated(random, line, _TEXT_WORDS)))
    command = random.choice(("script -F brstacksym", "report --format csv", "report --view calls"))
    return Case({"input": text, name: listing}, f"{command} -i input {option}")


def _jitdump(random: Random, order: str) -> bytes:
    records = []
    for index, at in enumerate(range(0x1000, 0x1400, 0x40)):
        code = b"\x90\x90\xeb\x00" * 12
        load = struct.pack(f"{order}8x4Q", at, at, len(code), index) + random.choice(_MANGLED)
        move = struct.pack(f"{order}8x5Q", at, at - 0x40, at, len(code), index and index - 1)
        lines = struct.pack(f"{order}2Q", at, 3) + b"".join(
            struct.pack(f"{order}QII", at + skip, 7, 0) + random.choice((b"a.js", b"\xff")) + b"\0"
            for skip in random.choice(((0, 8, 16), (64, 72, 80)))
        )
        records += [(2, lines)] * random.randrange(2)
        records += random.choices(((0, load + b"\0" + code), (1, move)), (4, 1), k=1 + index % 2)
    records = mutated_list(random, records, lambda each: (each[0], mutated(random, each[1])))
    whole = struct.pack(f"{order}3I28x", 0x4A695444, 1, 40) + b"".join(
        struct.pack(f"{order}IIQ", kind, 16 + len(body), random.randrange(5)) + body
        for kind, body in records
    )
    return mutated(random, whole) if random.random() < 0.3 else whole


def jitdump(random: Random, seeds: Path) -> Case:
    """A runtime's own file, or the copy and the checksums in a recording."""
    dump = _jitdump(random, random.choice("<>"))
    if random.random() < 0.5:
        marker = (
            f"PERF_RECORD_MMAP 1/1: [0x9000(0x1000) @ 0]: x {seeds.with_name('case')}/jit-1.dump"
        )
        text = _stacks(random, f"1/1: [0x1000(0x1000) @ 0]: x //anon\n{marker}", 0x1000, 0x400)
        return Case({"input": text, "jit-1.dump": dump}, commands.for_samples(random))
    task = struct.pack("<iiQ", 1, 1, 1)
    where = task[:8] + struct.pack("<3Q24x2I", 0x1000, 0x1000, 0, 5, 2)
    stack = [word for at in range(0x13C2, 0x1000, -0x20) for word in (at, at + 2, 0)]
    layout, count = f"<{5 + len(stack)}Q", len(stack) // 3
    samples = (
        struct.pack(layout, 0x1000, 1 << 32 | 1, time, 1, count, *stack) for time in (2, 3, 4)
    )
    items = [
        Item(Record.ATTR, Attr.of(SampledEvent(is_monotonic=random.random() < 0.8)).pack()),
        Item(Record.MMAP2, where + b"//anon\0\0" + task),
        *(Item(Record.SAMPLE, body) for body in samples),
    ]
    if random.random() < 0.2:
        body = b"brs-sum1" + struct.pack("<3Qi20s", 1, 1, 0x1000, 1, b"sum")
        items[1:2] = (
            Item(Record.EVENT_UPDATE, mutated(random, body)),
            Item(Record.MMAP2, where + b"/bin/sh\0" + task),
        )
    saved = struct.pack("<IQ", 1, len(dump)) + dump
    frame = zstandard.compress(mutated(random, saved) if random.random() < 0.2 else saved)
    ending = frame + struct.pack("<Q8s", len(frame), b"brs-jit1")
    data = perf_records.joined(random, items, "<")
    ending = saved_names.as_records(ending) if data[8] == 16 else ending
    data += mutated(random, ending) if random.random() < 0.2 else ending
    return Case({"input": _saved(random, data)}, commands.for_samples(random))


TARGETS: dict[str, Callable[[Random, Path], Case]] = {
    target.__name__.replace("_", "-"): target
    for target in (
        perf_data,
        perf_text,
        intel_pt,
        bundle,
        trace,
        profile,
        elf,
        symbol_lists,
        jitdump,
    )
}
