"""Runs one case's command in this process, and says what is wrong with the outcome."""

import contextlib
import gc
import json
import mmap
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from brstack.cli.main import main
from brstack.formats.intel_pt import reader as pt_reader
from brstack.formats.perf_data.walk import Steps, Walk
from brstack.symbols import unpacked

_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def fault_of(command: list[str], is_piecemeal: bool) -> tuple[str, int]:
    """The fault's last line tells its kind. It is empty if there is none. Also gives the status."""
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        with open(name, "wb") as file:
            os.dup2(file.fileno(), descriptor)
    try:
        with _piecemeal() if is_piecemeal else contextlib.nullcontext(), _own_cache():
            status = main(command)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = [frame for frame in frames if "brstack" in frame.filename][-1]
        kind = f"{type(error).__name__} in {where.name}, {Path(where.filename).name}"
        return f"{traceback.format_exc()}\n{kind}", 1
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        gc.unfreeze()
    return _flaw_in_output(command, status), status


def _flaw_in_output(command: list[str], status: int) -> str:
    try:
        output, notes = (Path(name).read_bytes().decode() for name in ("stdout", "stderr"))
        if "json" in command and not status:
            json.loads(output)
        if "ctf" in command and not status:
            json.loads(Path("output").read_bytes())
    except ValueError as error:
        return f"{error}\n{command[0]} wrote bad UTF-8 or JSON"
    if _CONTROLS.search(output + notes):
        return f"{command[0]} wrote a control character"
    if "csv" in command and re.search(r'(?m)(^|,")[=+@]', output):
        return f"{command[0]} wrote a formula"
    if "out of memory" in notes:
        return f"{command[0]} ran out of memory"
    if not all(line.startswith("brstack: ") for line in notes.splitlines()):
        return f"{notes}\n{command[0]} wrote a note of several lines"
    return ""


@contextlib.contextmanager
def _own_cache() -> Iterator[None]:
    """All compressed DWARF counts as large, and so is copied to this."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, PERF_BUILDID_DIR=folder),
        mock.patch.object(unpacked, "_LEAST_SIZE", 1),
    ):
        yield


@contextlib.contextmanager
def _piecemeal() -> Iterator[None]:
    """Gives each record, and every few packets, an allocation whose ends the sanitizer guards."""

    def by_record(walk: Walk, file: mmap.mmap, start: int, end: int) -> Steps:
        def records(at: int) -> Iterator[bytes]:
            while at < end:
                size = file[at + 6 : at + 8]
                step = max(int.from_bytes(size, "big" if file[:1] == b"2" else "little"), 8)
                yield file[at : min(at + step, end)]
                at += step

        return walk.streamed(records(start), start)

    with mock.patch.object(Walk, "mapped", by_record), mock.patch.object(pt_reader, "_CHUNK", 23):
        yield
