"""Reads the log of executed blocks that the plug-in writes to memory: `shared` in plugin.c.

Each thread has a ring of 32-bit words. A word is the heap cell of a block that began to execute,
or, with its top bit set, the kind and size of a message whose bytes follow.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from brstack.engines.common import libc
from brstack.engines.emulator.follow import acquire, release, skip_blocks
from brstack.model.errors import UnsupportedError

RING_WORDS = 1 << 20
CELL = 64
MOST_THREADS = 2048

_ROLES = 14 * 8
_RINGS, _RING_SIZE = 1 << 16, 384
_HEAD, _PROGRESS, _FAULT, _CALL_BEGAN, _WAITED, _TAIL = 128, 144, 152, 184, 192, 256
_WORDS = _RINGS + MOST_THREADS * _RING_SIZE
_HEAP = _WORDS + MOST_THREADS * RING_WORDS * 4
_SIZE = _HEAP + (CELL << 26)
_FREE, _LIVE, _ENDED = 0, 2, 3
# A ring's reader says how far it has got after this many words.
_STRIDE = 1 << 16


class Word(IntEnum):
    """The offsets of the settings and counters at the start of the shared memory."""

    RECORDER = 0
    ARMED = 8
    OVERFLOWED = 16
    RINGS_CLAIMED = 24
    RINGS_USED = 32
    IS_TRACE = 48
    GUEST_RING = 56


class Message(IntEnum):
    """What the plug-in can put in a ring between two blocks."""

    CALL = 0
    RETURN = 1
    QEMU_LOG = 2
    GUEST_RECORDS = 3
    NEXT_PROGRAM = 4
    SIGNAL = 5
    WAIT = 6


class Role(IntEnum):
    """What the plug-in does about a system call."""

    REPORTED = 1
    UNMAPS = 2
    MAPS = 3
    SETS_HANDLER = 4
    EXECS = 5


class Fault(NamedTuple):
    """A bad access to memory: the signal's number, its code and the guest's address."""

    number: int
    code: int
    address: int


class Ring:
    """One thread's queue of executed blocks and messages. `tail` counts the words read so far."""

    def __init__(self, memory: memoryview, index: int) -> None:
        self._control = memory[_RINGS + index * _RING_SIZE :][:_RING_SIZE]
        self.words = memory[_WORDS + index * RING_WORDS * 4 :][: RING_WORDS * 4]
        self.index = index
        self.serial, self.pid, self.tid, self.parent_pid, self.parent_tid = struct.unpack_from(
            "5Q", self._control, 8
        )
        self.tail = acquire(self._control, _TAIL)

    @property
    def head(self) -> int:
        return acquire(self._control, _HEAD)

    @property
    def progress(self) -> int:
        """In a trace, the offset in the thread's latest block of the last instruction it began."""
        return acquire(self._control, _PROGRESS)

    @property
    def fault(self) -> Fault | None:
        """In a trace, one that the thread has done nothing since."""
        head, number, code, address = struct.unpack_from("4Q", self._control, _FAULT)
        return Fault(number, code, address) if number and head == self.head else None

    @property
    def has_ended(self) -> bool:
        return acquire(self._control, 0) == _ENDED

    def time_of_unread(self, now: int) -> int:
        """A time by which the unread blocks had run, or 0 if a message among them will give one."""
        began = acquire(self._control, _CALL_BEGAN)
        return 0 if acquire(self._control, _WAITED) > self.tail else began or now

    def advance(self, count: int) -> None:
        self.tail += count
        release(self._control, _TAIL, self.tail)

    def read_blocks(
        self, head: int, read: Callable[[memoryview, int, int], int] = skip_blocks
    ) -> bool:
        """Returns True if it stopped before `head`, at a message."""
        while self.tail < head:
            at = self.tail % RING_WORDS
            end = min(at + head - self.tail, at + _STRIDE, RING_WORDS)
            reached = read(self.words, at, end)
            self.advance(reached - at)
            if reached < end:
                return True
        return False

    def take_message(self) -> tuple[int, bytes]:
        at = self.tail % RING_WORDS * 4
        (word,) = struct.unpack_from("I", self.words, at)
        size = word & 0xFFFFFF
        body = bytes(self.words[at + 4 : at + 4 + size])
        body += self.words[: size - len(body)]
        self.advance(1 + (size + 3) // 4)
        return word >> 24 & 0x7F, body

    def free(self) -> None:
        self.advance(self.head - self.tail)
        release(self._control, 0, _FREE)


class SharedFile:
    """A file in memory, which another process of this user can open by `path`."""

    def __init__(self, name: str, size: int = 0) -> None:
        self.descriptor = libc.memfd_create(name)
        self.path = f"/proc/{os.getpid()}/fd/{self.descriptor}"
        self.inode = os.fstat(self.descriptor).st_ino
        try:
            os.ftruncate(self.descriptor, size)
            self.memory = memoryview(mmap.mmap(self.descriptor, size) if size else b"")
        except OSError as error:
            raise UnsupportedError(
                f"the emulator engine cannot reserve {size >> 20} MB of addresses "
                f"({error.strerror}): raise `ulimit -v` and `ulimit -f`"
            ) from None


class PluginLog:
    """The recorder's view of the memory that it shares with the plug-in in every QEMU process."""

    def __init__(self) -> None:
        self._file = SharedFile("brstack", _SIZE)
        self._memory, self.path = self._file.memory, self._file.path
        self.heap = self._memory[_HEAP:]
        self._reading: set[int] = set()
        self._rings_seen = 0
        self[Word.RECORDER] = os.getpid()

    def __getitem__(self, offset: int) -> int:
        return acquire(self._memory, offset)

    def __setitem__(self, offset: int, value: int) -> None:
        release(self._memory, offset, value)

    def set_role(self, system_call: int, role: Role) -> None:
        self[_ROLES + 8 * system_call] = role

    @property
    def is_deserted(self) -> bool:
        """Whether no QEMU process has the memory mapped."""
        try:
            fcntl.flock(self._file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def new_rings(self) -> list[Ring]:
        """Oldest first."""
        if self[Word.RINGS_CLAIMED] == self._rings_seen:
            return []
        rings = [
            Ring(self._memory, index)
            for index in range(min(self[Word.RINGS_USED], MOST_THREADS))
            if index not in self._reading and self[_RINGS + index * _RING_SIZE] >= _LIVE
        ]
        self._reading.update(ring.index for ring in rings)
        self._rings_seen += len(rings)
        return sorted(rings, key=lambda ring: ring.serial)

    def free(self, ring: Ring) -> None:
        self._reading.remove(ring.index)
        ring.free()
