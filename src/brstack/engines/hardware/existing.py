"""Synthesizes events for the threads and mappings that were there before the recording began.

The kernel reports only changes, so these come from /proc, as in perf.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator

from brstack.engines.common import procfs
from brstack.engines.common.process_files import mapped_file
from brstack.model.errors import BrstackError, FormatError, warn
from brstack.model.events import KERNEL_PID, Comm, Event, Fork, Mapping
from brstack.symbols.elf import Elf, find_build_id
from brstack.symbols.kernel import KERNEL, read_own


def threads_of(pids: Iterable[int]) -> dict[int, list[int]]:
    """Each process's threads. A thread's id stands for its process."""
    found = {}
    for pid in pids:
        try:
            found[int(procfs.status(pid)["Tgid"])] = procfs.threads(pid)
        except (FileNotFoundError, ProcessLookupError):
            raise BrstackError(f"no such process: {pid}") from None
    return found


def every_pid() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def process_events(pid: int) -> Iterator[Event]:
    """As much as can be read of a process, which may exit at any moment."""
    areas: list[procfs.Area] = []
    with contextlib.suppress(OSError):
        parent = int(procfs.status(pid)["PPid"])
        for tid in procfs.threads(pid):
            with contextlib.suppress(OSError):
                creator = parent if tid == pid else pid
                yield Fork(0, pid, tid, creator, creator, is_synthetic=True)
                yield Comm(0, pid, tid, procfs.name(tid))
                # A main thread that has exited before the others shows no mappings.
                areas = areas or procfs.areas(tid, executable_only=True)
    yield from (area.mapping(0, pid) for area in areas)


def kernel_mappings(root: str = "") -> Iterator[Mapping]:
    marks = {}
    with contextlib.suppress(OSError), open(f"{root}/proc/kallsyms", "rb") as symbols:
        for address, _, name, *_ in map(bytes.split, symbols):
            if name in (b"_text", b"_stext", b"_etext"):
                marks[name.decode()] = int(address, 16)
            if name == b"_etext":
                break
    first = "_text" if "_text" in marks else "_stext"
    if not marks.get(first) or not marks.get("_etext"):
        warn("kernel addresses will have no names: run `sysctl kernel.kptr_restrict=0`")
        return
    start, size = marks[first], marks["_etext"] - marks[first]
    build_id = _noted_build_id(f"{root}/sys/kernel/notes")
    path = KERNEL + first
    yield Mapping(0, KERNEL_PID, 0, start, size, start, path, build_id=build_id)
    with contextlib.suppress(FileNotFoundError), open(f"{root}/proc/modules") as modules:
        for module, length, _, _, _, base, *_ in map(str.split, modules):
            build_id = _noted_build_id(f"{root}/sys/module/{module}/notes/.note.gnu.build-id")
            span = int(base, 16), int(length)
            yield Mapping(0, KERNEL_PID, 0, *span, 0, f"[{module}]", build_id=build_id)


def _noted_build_id(path: str) -> bytes:
    found = find_build_id(read_own(path))
    return found[0] if found else b""


class BuildIds:
    """Reads the ids that the kernel left out, from the very file that was mapped."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int, int, str], bytes] = {}

    def add_to(self, mapping: Mapping) -> Mapping:
        if mapping.build_id or not mapping.inode:
            return mapping
        key = mapping.major, mapping.minor, mapping.inode, mapping.path
        if not self._known.get(key):
            self._known[key] = _read_build_id(mapping)
        return mapping._replace(build_id=self._known[key])


def _read_build_id(mapping: Mapping) -> bytes:
    with (
        contextlib.suppress(OSError, FormatError),
        mapped_file(mapping) as path,
        Elf.open(path) as elf,
    ):
        return elf.build_id
    return b""
