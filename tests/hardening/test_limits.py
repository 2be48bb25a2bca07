"""Inputs past each limit in docs/limits.md end promptly, in one line, within 1 GB of addresses."""

import bz2
import gzip
import json
import lzma
import os
import resource
import struct
import zlib
from functools import partial

import pytest
import zstandard
from support import pt
from support.perf_data import Builder
from support.synthetic import BASE, compile_program, mapping, stack, write_recording
from support.tools import brstack, needs_x86_64, run, tool

from brstack.formats.trace.writer import TraceWriter
from brstack.model.branch import Branch, BranchType
from brstack.model.description import Description
from brstack.model.events import Code, Mapping
from brstack.model.runs import STARTS, TRACED, Run, RunBatch

MB = 1 << 20
LINE = b" 0x1/0x2/P/-/-/1 \n"
B = Builder()


def limits(files=1024):
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, most))


capped = partial(brstack, check=False, preexec_fn=limits)


def bomb(start, filler, compress=zstandard.compress):
    """Eight gigabytes, since each of these formats may be concatenated."""
    return compress(start) + compress(filler * (4 * MB // len(filler))) * 2048


def trace(description=None, events=b"", runs=b"", chunks=1):
    texts = dict.fromkeys(("engine", "recorder", "arch", "hostname", "os_release", "cpu"), "")
    text = description or json.dumps(texts | {"command_line": [], "filter": "any"}).encode()
    events, runs = (part and zstandard.compress(part) for part in (events, runs))
    chunk = struct.pack("<4s3I24x", b"CHNK", len(events), len(runs), 2**32 - 1 if runs else 0)
    start = b"BRSTRACE" + struct.pack("<II", 1, len(text)) + text
    return start + (chunk + events + runs) * chunks + b"END.".ljust(40, b"\0")


def profile(header, table=b""):
    body = header + zstandard.compress(table)
    return struct.pack("<8sIIQ", b"BRSTPROF", 1, zlib.crc32(body), len(header)) + body


def packed_records():
    frames = bomb(b"", B.record(40, bytes(65000)))
    return B.pipe(*(B.record(81, frames[at : at + 60000]) for at in range(0, len(frames), 60000)))


def carried_symbols():
    frame = zstandard.compress(b"\n" * 200 * MB)
    body = b"brs-map1" + struct.pack("<Q20sI", 1, b"id", len(frame)) + frame
    return B.pipe(B.record(78, body), B.sample(1))


NESTED = b"[" * 200_000
BOMB = "like a compression bomb"
REFUSED = {
    "zstd file": (lambda: bomb(B.file(B.sample(1)), b"\0"), BOMB),
    "bzip2 file": (lambda: bomb(B.file(B.sample(1)), b"\0", bz2.compress), BOMB),
    "xz pipe": (lambda: bomb(B.pipe(), B.record(40, bytes(65000)), lzma.compress), BOMB),
    "blank lines": (lambda: bomb(LINE, b"\n"), BOMB),
    "only blank lines": (lambda: bomb(b"\n", b"\n", gzip.compress), "neither perf.data nor"),
    "compressed records": (packed_records, BOMB),
    "carried symbols": (carried_symbols, BOMB),
    "long line": (lambda: bomb(LINE, b"x", gzip.compress), "a line is longer than 16 MB"),
    "repeats": (lambda: b"9" * 30 + b"\n" + LINE, "repeats its samples"),
    "repeated chain": (lambda: b"9999999\n" + b"\t4f\n" * 8000, "repeats its samples"),
    "text events": (
        lambda: b"".join(b"1.000000: e%d:%b" % (n, LINE) for n in range(2000)),
        "1,024",
    ),
    "events": (lambda: B.pipe(*[B.record(64, B.attr)] * 20_000), "over 16,384 events"),
    "ids": (lambda: B.pipe(*[B.record(64, B.attr + bytes(64000))] * 300), "2,097,152 ids"),
    "nested bundle": (lambda: b'{"type":' + NESTED, "nested too deeply"),
    "wide bundle": (lambda: b'{"type":[' + b"[]," * 20 * MB, "JSON values"),
    "large bundle": (lambda: bomb(b"{", b" ", gzip.compress), "too large"),
    "nested description": (lambda: trace(NESTED), "damaged description"),
    "wide chunk": (lambda: trace(events=b"[" + b"[]," * 20 * MB), "JSON values"),
    "padded chunks": (lambda: trace(events=b"[%b]" % (b" " * 60 * MB), chunks=200), BOMB),
    "nested profile": (lambda: profile(NESTED), "nested too deeply"),
    "profile rows": (lambda: profile(b'{"binaries": [], "traces": 1000000000}'), BOMB),
}
SKIPPED = {
    "branch count": lambda: B.file(B.sample(1), B.record(9, B.words(0, 0, 2, 2**61))),
    "nested chunk": lambda: trace(events=NESTED),
    "large chunk": lambda: trace(runs=bytes(9 * MB)),
    "long run": lambda: trace(runs=struct.pack("<3I", 7, 0, 0) + b"\0\xff\xff\xff\xff\x7f\0"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(tmp_path, case):
    make, cause = REFUSED[case]
    (tmp_path / "input").write_bytes(make())
    done = capped("report", "-i", tmp_path / "input")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert cause in line


@pytest.mark.parametrize("case", SKIPPED)
def test_an_impossible_count_is_damage(tmp_path, case):
    (tmp_path / "input").write_bytes(SKIPPED[case]())
    done = capped("script", "-i", tmp_path / "input", check=True)
    (line,) = done.stderr.splitlines()
    assert "damaged" in line


def test_a_tight_loops_text_is_no_bomb(tmp_path):
    packed = zstandard.compress((LINE[:-1] * 32 + b"\n") * 100_000)
    assert len(packed) * 5000 < 32 * len(LINE) * 100_000
    (tmp_path / "input").write_bytes(packed)
    assert "3200000" in capped("info", tmp_path / "input", check=True).stdout


def in_base(number, digits):
    high, low = divmod(number, len(digits))
    return (in_base(high, digits) if high else "") + digits[low]


def doubling_cpp_name(levels):
    numbers = (in_base(n, "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ") for n in range(levels))
    return "_Z1f1AIiiE" + "".join(f"S_IS{number}_S{number}_E" for number in numbers)


def doubling_rust_name(levels):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
    name, previous = "INvC1a1fTllE", 8
    for _ in range(levels):
        name, previous = name + "T" + f"B{in_base(previous - 1, digits)}_" * 2 + "E", len(name)
    return f"_R{name}E"


def shown_as(name):
    done = capped("script", "-F", "brstacksym", input=f"{name}+0x1/g+0x2/P/-/-/1 \n", check=True)
    return done.stdout.partition("+0x1")[0]


@pytest.mark.parametrize(
    "name",
    [
        doubling_cpp_name(60),
        doubling_rust_name(60),
        "_Z1f" + "P" * 50_000 + "i",
        "_RINvC1a1f" + "R" * 10_000 + "lE",
    ],
    ids=["doubling C++", "doubling Rust", "nested C++", "nested Rust"],
)
def test_a_name_bomb_stays_mangled(name):
    assert shown_as(name) == name


def test_a_name_that_only_looks_like_a_bomb_is_demangled():
    assert shown_as("_Z1f" + "1A" * 30 + "".join(f"S{n}_" * 7 for n in range(10))) == "f"


def test_demangling_under_a_preloaded_allocator():
    library = run(tool("gcc"), "-print-file-name=libasan.so").stdout.strip()
    settings = {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0"}
    text = "_ZN1a1bEv+0x1/g+0x2/P/-/-/1 \n"
    done = brstack("script", "-F", "brstacksym", input=text, env=os.environ | settings)
    assert done.stdout.startswith("a::b+0x1")


@pytest.mark.parametrize(
    "event",
    [
        ["comm", {"time": 0, "pid": 1, "tid": 1, "name": "\ud800"}],
        ["comm", {"time": 0, "pid": 1, "tid": 1, "name": "x" * 70_000}],
        ["mapping", {**dict.fromkeys(Mapping._fields[:6], 1), "path": "/a", "major": 2**32}],
    ],
)
def test_an_event_that_no_other_format_could_hold_is_damage(tmp_path, event):
    (tmp_path / "input").write_bytes(trace(events=json.dumps([[0, *event]]).encode()))
    done = capped("script", "--show-task-events", "-i", tmp_path / "input", check=True)
    assert "an event is damaged" in done.stderr


@needs_x86_64
def test_endless_calls(tmp_path):
    call = Branch(0x1000, 0x1000, BranchType.CALL.flags)
    writer = TraceWriter(tmp_path / "input", Description())
    writer.write(Code(0, 1, 0x1000, b"\xe8\xfb\xff\xff\xff"))
    writer.write(RunBatch.from_runs([Run(1, 1, 1, addr=0x1000, flags=TRACED | STARTS)]))
    batch = RunBatch.from_runs([Run(1, 1, 1, flags=TRACED, branches=(call,) * 4096)])
    for _ in range(10_000):
        writer.write(batch)
    writer.close()
    done = capped("calls", "--depth", "3", "-i", tmp_path / "input")
    assert done.stderr == "brstack: the trace's calls nest more than 4,194,304 deep\n"


@needs_x86_64
def test_a_bundle_with_more_threads_than_descriptors(tmp_path):
    program = pt.assemble(tmp_path, "top: nop\njz top\nhlt")
    description = pt.bundle_of(program, pt.psb(program.top) + pt.tnt("tn"))
    description["processes"][0]["threads"] = [{"tid": n, "iptTrace": "7.pt"} for n in range(1200)]
    done = capped("insns", "--count", "--all", "-i", pt.save(description, tmp_path), check=True)
    assert done.stdout == "".join(f"{tid} 4\n" for tid in range(1200))


def test_an_elf_whose_every_header_names_all_of_it(tmp_path):
    program = compile_program(tmp_path, "int main() {}", "-Wl,--build-id=none")
    code = mapping(program)
    data = bytearray(program.read_bytes()).ljust(MB, b"\0") + b"x" * 8 * MB
    note = struct.pack("<II4QII2Q", 0, 7, 0, 0, MB, 8 * MB, 0, 0, 4, 0)
    struct.pack_into("<Q", data, 40, len(data))
    struct.pack_into("<HH", data, 60, 60_000, 1)
    program.write_bytes(data + note * 60_000)
    path = write_recording(tmp_path / "input", code, stack((code.start, BASE)))
    assert "[unknown]" in capped("script", "-F", "brstacksym", "-i", path, check=True).stdout


def test_running_out_of_memory_takes_one_line(tmp_path):
    program = compile_program(tmp_path, "int main() {}")
    code, data = mapping(program), bytearray(program.read_bytes())
    (sections,), (count,) = struct.unpack_from("<Q", data, 40), struct.unpack_from("<H", data, 60)
    for at in range(sections, sections + 64 * count, 64):
        if data[at + 4] == 2:
            struct.pack_into("<Q", data, at + 32, 2 << 30)
    with open(program, "wb") as file:
        file.write(data)
        file.truncate(3 << 30)
    path = write_recording(tmp_path / "input", code, stack((code.start, BASE)))
    assert capped("report", "-i", path).stderr == "brstack: out of memory\n"
