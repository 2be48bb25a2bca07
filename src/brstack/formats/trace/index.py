"""The index that follows a trace's last chunk, by which its end is read without the rest."""

import json
import struct
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import zstandard

from brstack.formats.expansion import HELD
from brstack.formats.json_text import load
from brstack.formats.mapped_file import MappedFile
from brstack.model.errors import FormatError, LimitError
from brstack.model.events import KERNEL_PID, Comm, Ending, Fork, SideBand, Signal, TraceOnly
from brstack.model.signals import most_notable

_MAGIC = b"brs-idx1"
# Each part after the last chunk ends with its size, and a magic that starts as this one does.
_FOOTER = struct.Struct("<Q8s")
_MOST_PARTS = 8


class Listed(NamedTuple):
    """What one chunk holds: the processes of its events, and branches by pid and tid."""

    pids: set[int]
    branches: Counter[tuple[int, int]]


class Killed(NamedTuple):
    """A signal killed a process. `tid` is the thread that got it, or else the process's first."""

    pid: int
    tid: int
    signal: int


class Index(NamedTuple):
    """`chunks` is keyed by offset. `forks` pairs each new process with its parent.

    `command` is the first process.
    """

    chunks: dict[int, Listed]
    forks: list[tuple[int, int]]
    killed: list[Killed]
    command: int = 0

    @property
    def threads(self) -> dict[int, int]:
        """Each thread's process, in the order that they first ran."""
        return {tid: pid for chunk in self.chunks.values() for pid, tid in chunk.branches}

    @property
    def crashes(self) -> list[Killed]:
        return most_notable([(each.pid, each.signal, each) for each in self.killed], self.command)

    def with_ancestors(self, pids: Iterable[int]) -> set[int]:
        """A process starts with its parent's mappings, and all share the kernel's."""
        found = {KERNEL_PID, *pids}
        for pid, parent in reversed(self.forks):
            if pid in found:
                found.add(parent)
        return found

    def last_chunks(self, tids: Collection[int], branches: int) -> set[int]:
        """The offsets of the chunks that hold so many of each of these threads' last branches."""
        missing, offsets = dict.fromkeys(tids, branches), set()
        for offset, chunk in reversed(self.chunks.items()):
            for (_, tid), count in chunk.branches.items():
                if missing.get(tid, 0) > 0:
                    missing[tid] -= count
                    offsets.add(offset)
        return offsets

    def pack(self) -> bytes:
        chunks = [
            (offset, sorted(pids), [(*ids, count) for ids, count in branches.items()])
            for offset, (pids, branches) in self.chunks.items()
        ]
        text = json.dumps(self._asdict() | {"chunks": chunks})
        frame = zstandard.ZstdCompressor(write_checksum=True).compress(text.encode())
        return frame + _FOOTER.pack(len(frame), _MAGIC)


class Indexer:
    """Gathers an index while a trace is written. The writer adds each chunk at its offset."""

    def __init__(self) -> None:
        self.index = Index({}, [], [])
        self._pids: set[int] = set()
        # By pid and number, the latest signal's thread and the `pids` of its chunk.
        self._signals: dict[int, dict[int, tuple[int, set[int]]]] = {}

    def note(self, event: SideBand | TraceOnly) -> None:
        if isinstance(event, Signal):
            # Only a fatal one is listed, or a timer would put its process in every chunk.
            self._signals.setdefault(event.pid, {})[event.number] = event.tid, self._pids
            return
        self._pids.add(event.pid)
        if isinstance(event, Comm) and not self.index.command:
            self.index = self.index._replace(command=event.pid)
        if isinstance(event, Fork) and event.pid != event.parent_pid:
            self.index.forks.append((event.pid, event.parent_pid))
        elif isinstance(event, Ending):
            tid, pids = self._signals.pop(event.pid, {}).get(event.signal, (event.pid, self._pids))
            pids.add(event.pid)
            if event.signal:
                self.index.killed.append(Killed(event.pid, tid, event.signal))

    def end_chunk(self, branches: Counter[tuple[int, int]]) -> Listed:
        pids, self._pids = self._pids, set()
        return Listed(pids, branches)


def read_index(file: MappedFile) -> Index | None:
    """None if the trace was cut short, is older than indexes, or has a damaged one."""
    end = len(file)
    with suppress(FormatError, LimitError, zstandard.ZstdError, struct.error):
        for _ in range(_MOST_PARTS):
            end -= _FOOTER.size
            size, magic = _FOOTER.unpack(file[max(end, 0) : end + _FOOTER.size])
            if size > end or not magic.startswith(_MAGIC[:4]):
                break
            if magic == _MAGIC:
                frame = file[end - size : end]
                HELD.check(size, zstandard.frame_content_size(frame), "the index")
                return _unpacked(zstandard.decompress(frame))
            end -= size
    return None


def _unpacked(text: bytes) -> Index:
    try:
        fields = load(text, "the index")
        chunks = {
            _number(offset): Listed(
                set(map(_number, pids)),
                Counter({(_number(pid), _number(tid)): _number(n) for pid, tid, n in threads}),
            )
            for offset, pids, threads in fields["chunks"]
        }
        forks = [(_number(pid), _number(parent)) for pid, parent in fields["forks"]]
        killed = [Killed(*map(_number, each)) for each in fields["killed"]]
        return Index(chunks, forks, killed, _number(fields["command"]))
    except (ValueError, TypeError, KeyError):
        raise FormatError("the index is damaged") from None


def _number(value: object) -> int:
    if type(value) is not int:
        raise ValueError(value)
    return value
