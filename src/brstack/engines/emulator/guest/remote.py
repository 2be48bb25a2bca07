"""Makes system calls in the guest, through init's mailbox in the guest's memory."""

import os
import struct
from collections.abc import Callable, Iterator, Sequence

from brstack.arch.processors import Processor
from brstack.engines.emulator.guest import init
from brstack.engines.emulator.guest.init import MAILBOX, PAGE, RESULT, STEP, SUCCESSORS
from brstack.engines.emulator.log import SharedFile
from brstack.model.errors import BrstackError, UsageError

# A call's name and arguments. Bytes are copied to the guest, with a 0 after them.
Call = tuple[str, *tuple[int | bytes, ...]]


def touched_pages(memory: SharedFile) -> Iterator[int]:
    """The offsets of the pages of the guest's memory that it has used."""
    end = 0
    try:
        while True:
            start = os.lseek(memory.descriptor, end, os.SEEK_DATA)
            end = os.lseek(memory.descriptor, start, os.SEEK_HOLE)
            yield from range(start, end, PAGE)
    except OSError:
        return


class RemoteCalls:
    """Has the guest's init make system calls for the host, and gives their results.

    `wait` is called over and over while the guest works. Addresses are init's own.
    """

    def __init__(
        self, memory: SharedFile, target: Processor, stamp: bytes, wait: Callable[[], None]
    ) -> None:
        self.memory = memory
        self._target, self._wait = target, wait
        view = memory.memory
        found = {
            int.from_bytes(view[at + len(stamp) :][:8], "little"): at
            for at in touched_pages(memory)
            if view[at : at + len(stamp)] == stamp
        }
        if len(found) != init.MAILBOX_SIZE // PAGE:
            raise BrstackError("the guest's mailbox is not in the guest's memory")
        self._pages = [view[at : at + PAGE] for _, at in sorted(found.items())]
        self._free = MAILBOX + init.FIRST_FREE
        self._rest, self._other_rest = (MAILBOX + at for at in init.RESTS)

    def read(self, address: int, size: int) -> bytes:
        return b"".join(self._pieces(address, size))

    def write(self, address: int, data: bytes) -> None:
        done = 0
        for piece in self._pieces(address, len(data)):
            piece[:] = data[done : done + len(piece)]
            done += len(piece)

    def reserve(self, size: int) -> int:
        """Sets aside part of the mailbox for good."""
        address = self._free
        self._free += (size + 7) // 8 * 8
        if self._free > MAILBOX + init.MAILBOX_SIZE:
            raise UsageError("the command and its environment are too long for the guest")
        return address

    def place(self, data: bytes) -> int:
        address = self.reserve(len(data) + 1)
        self.write(address, data + b"\0")
        return address

    def place_steps(self, calls: Sequence[Call], successor: int = 0) -> int:
        first = self.reserve(len(calls) * STEP.size)
        steps = []
        for number, (name, *arguments) in enumerate(calls, 1):
            words = tuple(self.place(a) if isinstance(a, bytes) else a for a in arguments)
            after = first + number * STEP.size if number < len(calls) else successor
            steps.append(init.step(self._target, name, words, after))
        self.write(first, b"".join(steps))
        return first

    def result(self, first: int, index: int = 0) -> int:
        data = self.read(first + index * STEP.size + RESULT, 8)
        return int.from_bytes(data, "little", signed=True)

    def run(self, calls: Sequence[Call], if_first_is_zero: int = 0) -> list[int]:
        """Returns each call's result, or its negated error number."""
        free, resting, rest = self._free, self._rest, self._other_rest
        self.write(rest, init.rest(self._target, rest - MAILBOX))
        first = self.place_steps(calls, rest)
        if if_first_is_zero:
            self.write(first + SUCCESSORS, struct.pack("<Q", if_first_is_zero))
        for successor in (SUCCESSORS, SUCCESSORS + 8):
            # One store each, so that the guest never sees half of an address.
            (word,) = self._pieces(resting + STEP.size + successor, 8)
            word.cast("Q")[0] = first
        while not self.result(rest):
            self._wait()
        self._rest, self._other_rest = rest, resting
        if not if_first_is_zero:  # a forked child may not have left its step yet
            self._free = free
        return [self.result(first, index) for index in range(len(calls))]

    def call(self, name: str, *arguments: int | bytes) -> int:
        (result,) = self.run([(name, *arguments)])
        if result < 0:
            raise BrstackError(f"{name} failed in the guest: {os.strerror(-result)}")
        return result

    def _pieces(self, address: int, size: int) -> Iterator[memoryview]:
        while size > 0:
            page, skip = divmod(address - MAILBOX, PAGE)
            yield self._pages[page][skip : skip + size]
            address, size = address + PAGE - skip, size - (PAGE - skip)
