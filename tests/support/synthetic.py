"""Builds small binaries, and recordings whose every address is chosen by the test."""

import os
import re
from pathlib import Path

from brstack.formats.perf_data.writer import Writer
from brstack.model.branch import Branch
from brstack.model.description import Description, SampledEvent
from brstack.model.events import Comm, Mapping
from brstack.model.runs import Run, RunBatch
from brstack.symbols.options import SymbolOptions
from brstack.symbols.spaces import AddressSpaces
from support.tools import run, tool

BASE = 0x7F00_0000_0000


def compile_program(folder, source, *flags, compiler="gcc", name="program", suffix=".c"):
    path = folder / f"{name}{suffix}"
    path.write_text(source)
    run(tool(compiler), path, "-o", folder / name, *flags)
    return folder / name


def addresses(binary):
    """Each symbol's ELF address, according to binutils."""
    rows = map(str.split, run(tool("nm"), "--defined-only", binary).stdout.splitlines())
    return {name: int(address, 16) for address, _, name in rows}


def build_id(binary):
    found = re.search(r"Build ID: (\w+)", run(tool("readelf"), "-n", binary).stdout)
    return bytes.fromhex(found[1]) if found else b""


def code_segment(binary):
    """The file offset, address and size of the executable segment, according to binutils."""
    text = run(tool("readelf"), "-lW", binary).stdout
    found = re.search(r"LOAD +(\w+) (\w+) \w+ (\w+) \w+ [R ][W ]E", text)
    return tuple(int(number, 16) for number in found.groups())


def mapping(binary, base=BASE, pid=1, time=1, **changes):
    """The mapping that the kernel reports for the code of a binary loaded `base` higher."""
    offset, address, size = code_segment(binary)
    skip = offset % 4096
    size = -(-(skip + size) // 4096) * 4096
    path = os.path.realpath(binary)
    event = Mapping(time, pid, pid, base + address - skip, size, offset - skip, path)
    return event._replace(**{"build_id": build_id(binary), **changes})


def stack(*branches, pid=1, time=2, **fields):
    """A batch of one run. A branch is a source, a target and perhaps flags."""
    entries = tuple(Branch(*(*branch, 0)[:3]) for branch in branches)
    fields = {"tid": pid, "ip": entries[-1].target if entries else 0, **fields}
    return RunBatch.from_runs([Run(time=time, pid=pid, branches=entries, **fields)])


def write_recording(path, *events, comm="program", **description):
    description.setdefault("events", (SampledEvent(period=1000),))
    writer = Writer(path, Description(**description))
    for event in (Comm(0, 1, 1, comm), *events):
        writer.write(event)
    writer.end_round()
    writer.close()
    assert writer.failure is None
    return Path(path)


def space_with(*events, build_ids=None, pid=1, **options):
    """A process's address space after some events."""
    spaces = AddressSpaces(build_ids or {}, SymbolOptions(**options))
    for event in events:
        spaces.apply(event)
    return spaces.of(pid)
