"""The addresses that the cache takes in one process, and the system calls that map it there."""

import mmap
import os
from collections.abc import Callable
from typing import NamedTuple

from brstack.engines.common.procfs import Area
from brstack.engines.software.backend import syscalls
from brstack.engines.software.cache import layout, segment
from brstack.engines.software.cache.segment import SharedSegment

_LARGEST_THREAD_STEP = 32
# Where the kernel puts position-independent programs, and what sanitisers leave to programs.
_PROGRAM_ADDRESSES = range(0x5555_0000_0000, 0x6600_0000_0000)
# How far below such a program's code the cache starts, with room for all its read-only data.
_DISTANCE = 1 << 30


class ArenaCall(NamedTuple):
    """A system call for the process to make. `done` takes its result."""

    number: int
    arguments: tuple[int, int, int]
    done: Callable[[int], None] = lambda result: None
    # What the process must be allowed to map.
    segment: SharedSegment | None = None


class Arena:
    """The range of one process's addresses that the cache takes.

    `calls` lists what the process must still do to map, or unmap, its side.

    If it `is_inherited`, a forked child has the code too, and only replaces the data.
    """

    def __init__(
        self, base: int, is_inherited: bool, thread_size: int = layout.THREAD_SIZE
    ) -> None:
        self.base, self._is_inherited, self.thread_size = base, is_inherited, thread_size
        self.calls: list[ArenaCall] = []
        self.failure: OSError | None = None
        self.has_control = self.is_unmapping = False
        self.code_id = -1
        # Under bursts: the pages of code whose faults have been allowed for.
        self.counted_pages = 0
        # The first holds the tables, and each holds one or more thread areas.
        self.data: list[SharedSegment] = []
        self.thread_count = 0
        # The offsets that are ours. They grow outwards from the control page.
        self.start = self.end = 0
        self._planned = 0, 0

    @property
    def span(self) -> range:
        return range(self.base + self.start, self.base + self.end)

    @property
    def is_large(self) -> bool:
        """Too large to count against a limit on locked memory."""
        return self.end > layout.FIRST_CODE or self.thread_size > layout.THREAD_SIZE

    def fork(self) -> "Arena":
        """What a child has, that the process has just forked."""
        child = Arena(self.base, self._is_inherited, self.thread_size)
        start, child.end = self._planned if self.calls else (self.start, self.end)
        child.start = max(start, self.area_offset(0))
        if not self.calls:  # or else one may be under way, and all must be mapped again
            child.has_control, child.code_id = self.has_control, self.code_id
        return child

    def map(
        self, control: SharedSegment, code: SharedSegment, tables: Callable[[], SharedSegment]
    ) -> None:
        """Plans whatever the process lacks of these."""
        self._planned = self.start, self.end
        if not self.has_control:
            self._attach(control, layout.CONTROL, segment.READ_ONLY, self._control_attached)
        if self.code_id != code.id:
            if self.end > code.size:
                tail = self.base + code.size, self.end - code.size, 0
                self.calls.append(ArenaCall(syscalls.MUNMAP, tail, lambda _: self._trim(code.size)))
            self._attach(code, 0, segment.READ_ONLY | segment.EXECUTABLE, self._code_attached)
        if not self.data:
            self._attach(tables(), self.area_offset(0), 0, self._data_attached)
        if self.calls and not self._is_inherited:
            self._keep_from_children(self._planned[0], max(code.size, self.end))

    def add_threads(self) -> bool:
        count = min(self.thread_count, _LARGEST_THREAD_STEP)
        if self.thread_count + count > layout.MOST_THREADS:
            return False
        self._planned = self.start, self.end
        offset = self.area_offset(self.thread_count + count - 1)
        self._attach(SharedSegment(count * self.thread_size), offset, 0, self._data_attached)
        self._keep_from_children(offset, self.start)
        return True

    def unmap(self) -> None:
        self.calls = [ArenaCall(syscalls.MUNMAP, (self.span.start, len(self.span), 0))]
        self._planned, self.is_unmapping = (self.start, self.end), True
        self.start = self.end = 0

    def area_offset(self, number: int) -> int:
        return layout.thread_area(number, self.thread_size)

    def find_area(self, number: int) -> tuple[SharedSegment, int]:
        """The segment that holds a thread's area, and where we have the area."""
        offset, end = self.area_offset(number), layout.CONTROL
        for each in self.data:
            end -= each.size
            if offset >= end:
                return each, each.address + offset - end
        raise IndexError(number)

    def _attach(
        self,
        what: SharedSegment,
        offset: int,
        flags: int,
        attached: Callable[[SharedSegment], None],
    ) -> None:
        address, end = self.base + offset, offset + what.size

        def done(result: int) -> None:
            if result == address:
                self.start, self.end = min(self.start, offset), max(self.end, end)
                if what not in self.data:  # a call can be made twice
                    attached(what)
            else:
                self.failure = OSError(-result, os.strerror(-result))
                self.calls.clear()

        flags |= segment.REMAP * (offset < self.end and self.start < end)
        self._planned = min(self._planned[0], offset), max(self._planned[1], end)
        self.calls.append(ArenaCall(syscalls.SHMAT, (what.id, address, flags), done, what))

    def _keep_from_children(self, start: int, end: int) -> None:
        arguments = self.base + start, end - start, mmap.MADV_DONTFORK

        def done(result: int) -> None:
            # Such a child could steer its parent, even after giving up its privileges.
            if any(each.attachments > 2 for each in self.data[self._is_inherited :]):
                self.failure = OSError(0, "a child was forked just as it did so")

        self.calls.append(ArenaCall(syscalls.MADVISE, arguments, done))

    def _trim(self, end: int) -> None:
        self.end = end

    def _control_attached(self, control: SharedSegment) -> None:
        self.has_control = True

    def _code_attached(self, code: SharedSegment) -> None:
        self.code_id = code.id

    def _data_attached(self, data: SharedSegment) -> None:
        self.data.append(data)
        self.thread_count += data.size // self.thread_size


def choose_base(areas: list[Area], thread_size: int) -> int:
    """A fixed way below the program, within reach of its data and out of the way of its heap.

    Failing that, a random place: the cache is code, which an attacker must not find.
    """
    code = (area.start for area in areas if area.executable and area.start in _PROGRAM_ADDRESSES)
    base = min(code, default=0) - _DISTANCE
    ceiling = _PROGRAM_ADDRESSES.start - _DISTANCE
    while base < 0 or is_taken(areas, layout.reach(base, thread_size)):
        base = ceiling - int.from_bytes(os.urandom(3)) * layout.PAGE
        # Something large is in the way, so look further down next time.
        ceiling = min(
            [ceiling, *(area.start - _DISTANCE for area in areas if area.start <= base < area.end)]
        )
    return base


def is_beside_program(base: int, area: Area) -> bool:
    return area.start - base == _DISTANCE


def is_taken(areas: list[Area], addresses: range) -> bool:
    return any(area.start < addresses.stop and addresses.start < area.end for area in areas)
