"""What jitdump says beyond names: when code was replaced, and where its source is."""

import csv
import re
import struct

import pytest
from support.synthetic import stack, write_recording
from support.tools import brstack as command
from support.tools import needs_x86_64, reference_perf, run, tool

import brstack
from brstack.model.description import SampledEvent
from brstack.model.events import Mapping

MEMORY = Mapping(1, 1, 1, 0x1000, 0x1000, 0, "//anon")


def load(time, start, size, name):
    body = struct.pack("<8x4Q", start, start, size, time) + name + bytes(1 + size)
    return struct.pack("<IIQ", 0, 16 + len(body), time) + body


def lines(start, *entries):
    body = struct.pack("<2Q", start, len(entries))
    body += b"".join(struct.pack("<QI4x", at, line) + file + b"\0" for at, line, file in entries)
    return struct.pack("<IIQ", 2, 16 + len(body), 1) + body


def recording(folder, records, *events):
    (dump := folder / "jit-1.dump").write_bytes(struct.pack("<3I28x", 0x4A695444, 1, 40) + records)
    marker = Mapping(1, 1, 1, 0x9000, 0x1000, 0, str(dump))
    event = SampledEvent(period=1000, is_monotonic=True)
    return write_recording(folder / "out", MEMORY, marker, *events, events=(event,))


def test_each_sample_has_the_code_of_its_own_time(tmp_path):
    records = load(5, 0x1000, 0x20, b"a") + load(5, 0x1020, 0x20, b"b")
    records += load(20, 0x1010, 0x18, b"c") + load(40, 0x1000, 0x18, b"d")
    samples = [stack((0x1014, 0x1024), (0x1004, 0x1030), time=time) for time in (10, 20, 30, 50)]
    # A change of protection announces the memory again.
    path = recording(tmp_path, records, *samples[:2], MEMORY._replace(time=25), *samples[2:])
    for jobs in "1", "2":
        done = command("script", "-i", path, "-F", "brstacksym", "--jobs", jobs)
        names = ["".join(re.findall(r"(\w)\+", line)) for line in done.stdout.splitlines()]
        assert (names, done.stderr) == (["abab", "abcc", "abcc", "dbdc"], "")
    table = command("report", "-i", path, "--sort", "symbol_from", "--format=csv").stdout
    counts = {row["symbol_from"]: int(row["count"]) for row in csv.DictReader(table.splitlines())}
    assert counts == {"a": 4, "c": 2, "d": 2}
    shown = command("script", "-i", path, "--show-mmap-events").stdout
    assert shown.count("PERF_RECORD_MMAP") == 3
    with brstack.open(path) as opened:
        assert sum(len(batch.branches) for batch in opened.batches()) == 8


@pytest.mark.parametrize("skew", [0, 0x40])
def test_lines_lie_where_the_runtime_means_them(tmp_path, skew):
    entries = (0x1000 + skew, 3, b"/src/a.js"), (0x1010 + skew, 7, b"\xff")
    records = lines(0x1000, *entries) + load(1, 0x1000, 0x80, b"a")
    path = recording(tmp_path, records, stack((0x100F, 0x1010), (0x1050, 0x1080)))
    keys = "--sort", "srcline_from,srcline_to", "--format=csv"
    rows = csv.DictReader(command("report", "-i", path, *keys).stdout.splitlines())
    found = {(row["srcline_from"], row["srcline_to"]) for row in rows}
    assert found == {("a.js:3", "a.js:7"), ("a.js:7", "??:0")}


@needs_x86_64
def test_nodes_lines_are_saved_and_piped(tmp_path):
    source = "function spin(n) {\nlet s = 0;\nfor (let i = 0; i < n; i++) s = s ^ i;\nreturn s; }\n"
    (tmp_path / "spin.js").write_text(source + "for (let i = 0; i < 300; i++) spin(200000);")
    # A compiler on another thread could finish too late for its code to be the hottest.
    node = tool("node"), "--no-concurrent-recompilation", "--no-concurrent-osr", "--perf-prof"
    node += "--no-logfile-per-isolate", "--logfile=/dev/null", "spin.js"
    record = "record", "--engine=software", "-c", "100003", "-o", "-"
    piped = command(*record, *node, cwd=tmp_path, text=False).stdout
    next(tmp_path.glob("jit-*.dump")).unlink()
    (tmp_path / "out").write_bytes(piped)
    table = "report", "--sort", "symbol_from,srcline_from", "--format=csv", "--limit=1", "-i"
    for done in command(*table, tmp_path / "out"), command(*table, "-", input=piped, text=False):
        assert re.search(r"\*spin .*,spin\.js:3", str(done.stdout))
    assert run(reference_perf(), "script", "-i", tmp_path / "out").stderr == ""
