"""The memory that the supervisor shares with one process, mapped a little at a time.

It is System V shared memory, because that takes no descriptor from the process and no room
under its file size limit, and needs no path that the process can reach.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from brstack.engines import procfs
from brstack.engines.software import libc, syscalls
from brstack.engines.software.cache import layout

_IPC_RMID, _IPC_SET = 0, 1
_SHM_READ_ONLY, _SHM_REMAP, _SHM_EXEC = 0o10000, 0o40000, 0o100000
_MAP_NORESERVE = 0x4000
_FIRST_CODE = 2 << 20
_LARGEST_CODE_STEP = 8 << 20
_LARGEST_THREAD_STEP = 32
# Where the kernel puts position-independent programs, and what sanitisers leave to programs.
_PROGRAM_ADDRESSES = range(0x5555_0000_0000, 0x6600_0000_0000)


class Call(NamedTuple):
    """A system call for the process to make. `done` takes its result."""

    number: int
    arguments: tuple[int, int, int]
    done: Callable[[int], None] = lambda result: None


class Segment:
    """It is gone once nobody has it mapped."""

    def __init__(self, size: int, address: int = 0) -> None:
        self.size = size
        self.id = libc.shmget(0, size, 0o700)
        try:
            self.address = libc.shmat(self.id, address, _SHM_REMAP if address else 0)
        finally:
            libc.shmctl(self.id, _IPC_RMID, 0)


def give_segment(segment_id: int, uid: int) -> None:
    """Only its owner and its creator can map a segment."""
    settings = ctypes.create_string_buffer(struct.pack("4xII8xI", uid, os.getegid(), 0o700), 112)
    libc.shmctl(segment_id, _IPC_SET, ctypes.addressof(settings))


class Arena:
    """`calls` lists what the process must still do to map, or unmap, its side."""

    def __init__(self, tid: int, control: Segment) -> None:
        self.base = _choose_base(procfs.areas(tid))
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self.window = libc.mmap(0, layout.MOST_CODE, 0, flags, -1, 0)
        self.calls: list[Call] = []
        self.failure: OSError | None = None
        self.code_ends: list[int] = []
        # For each thread area, our address and its offset from the base.
        self.free_areas: list[tuple[int, int]] = []
        self._data_end = layout.CONTROL
        self._thread_segments: list[Segment] = []
        self._attach(control, layout.CONTROL, 0, self._data_attached)

    @property
    def code_size(self) -> int:
        return self.code_ends[-1] if self.code_ends else 0

    @property
    def spans(self) -> list[range]:
        """The process's addresses that are ours."""
        offsets = (layout.CONTROL, self._data_end), (0, self.code_size)
        return [range(self.base + start, self.base + end) for start, end in offsets if start < end]

    def add_code(self) -> bool:
        size = min(max(self.code_size, _FIRST_CODE), _LARGEST_CODE_STEP)
        if self.failure or self.code_size + size > layout.MOST_CODE:
            return False
        segment = Segment(size, self.window + self.code_size)
        self._attach(segment, self.code_size, _SHM_READ_ONLY | _SHM_EXEC, self._code_attached)
        return True

    def add_threads(self) -> bool:
        have = sum(segment.size for segment in self._thread_segments) // layout.THREAD_SIZE
        if self.failure or have == layout.MOST_THREADS:
            return False
        segment = Segment(min(have or 1, _LARGEST_THREAD_STEP) * layout.THREAD_SIZE)
        self._thread_segments.append(segment)
        self._attach(segment, layout.THREADS + have * layout.THREAD_SIZE, 0, self._data_attached)
        return True

    def unmap(self) -> None:
        self.calls = [Call(syscalls.MUNMAP, (span.start, len(span), 0)) for span in self.spans]
        self._data_end, self.code_ends = layout.CONTROL, []

    def close(self) -> None:
        """Unmaps our own side."""
        libc.munmap(self.window, layout.MOST_CODE)
        for segment in self._thread_segments:
            libc.munmap(segment.address, segment.size)

    def _attach(
        self, segment: Segment, offset: int, flags: int, attached: Callable[[Segment, int], None]
    ) -> None:
        address = self.base + offset

        def done(result: int) -> None:
            if result == address:
                attached(segment, offset)
            else:
                self.failure = OSError(-result, os.strerror(-result))
                self.calls.clear()

        # A forked child gets an arena of its own, for its code may come to differ.
        no_fork = Call(syscalls.MADVISE, (address, segment.size, mmap.MADV_DONTFORK))
        self.calls += Call(syscalls.SHMAT, (segment.id, address, flags), done), no_fork

    def _code_attached(self, segment: Segment, offset: int) -> None:
        self.code_ends.append(offset + segment.size)

    def _data_attached(self, segment: Segment, offset: int) -> None:
        self._data_end = offset + segment.size
        if offset >= layout.THREADS:
            for start in reversed(range(0, segment.size, layout.THREAD_SIZE)):
                self.free_areas.append((segment.address + start, offset + start))


def _choose_base(areas: list[procfs.Area]) -> int:
    """Just below the program, within reach of its data and out of the way of its heap."""
    starts = [area.start for area in areas if area.start in _PROGRAM_ADDRESSES]
    ceiling = min(starts, default=_PROGRAM_ADDRESSES.start)
    while True:
        table = ceiling - layout.MOST_CODE - (16 << 20) & -layout.LOOKUP_SIZE
        base = table - layout.LOOKUP
        start, end = base + layout.CONTROL, base + layout.MOST_CODE
        in_the_way = [area.start for area in areas if area.start < end and area.end > start]
        if not in_the_way:
            return base
        ceiling = min(in_the_way)
