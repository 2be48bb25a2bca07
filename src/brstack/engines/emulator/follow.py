# cython: boundscheck=False
"""Turns the blocks that one thread executed into runs of taken branches.

A block's last instruction was a taken branch if the next block is not its fall-through.
"""

from collections.abc import Callable

import cython
from cython.cimports.brstack.engines.emulator.block import Block
from cython.cimports.brstack.engines.hardware.atomic import ACQUIRE, RELEASE, load, store
from cython.cimports.brstack.model.layout import Entry, Header, WritableBytes
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.model.branch import PRIVILEGE_SHIFT, Privilege
from brstack.model.filters import BranchFilter
from brstack.model.runs import ENTRY, STARTS, STOPS, Run, RunBatch

# Stands for a fall-through or a direct target that a block does not have.
NOWHERE = 2**64 - 1
# A block's level, which is 0 until the block has been decoded, is its filter bit.
USER, KERNEL = int(BranchFilter.U), int(BranchFilter.K)

_NOWHERE = cython.declare(uint64_t, NOWHERE)
_USER = cython.declare(cython.int, USER)
_KERNEL = cython.declare(cython.int, KERNEL)
_CAPACITY = cython.declare(cython.Py_ssize_t, 4096)
_PRIVILEGES = cython.declare(uint64_t, (Privilege.USER | Privilege.KERNEL) << PRIVILEGE_SHIFT)
_LEAST_SKIP = cython.declare(uint64_t, 64)
_DEEPEST_SIGNALS = 64


def acquire(memory: WritableBytes, offset: cython.Py_ssize_t) -> int:
    """Reads a word that another process writes."""
    return load(cython.cast(cython.pointer[uint64_t], cython.address(memory[offset])), ACQUIRE)


def release(memory: WritableBytes, offset: cython.Py_ssize_t, value: uint64_t) -> None:
    store(cython.cast(cython.pointer[uint64_t], cython.address(memory[offset])), value, RELEASE)


def skip_blocks(ring: WritableBytes, at: cython.Py_ssize_t, end: cython.Py_ssize_t) -> int:
    """As `Follower.read`, for blocks that are nobody's."""
    words = cython.cast(cython.pointer[uint32_t], cython.address(ring[0]))
    while at < end and not words[at] >> 31:
        at += 1
    return at


@cython.final
@cython.cclass
class FollowerSettings:
    """What all threads' followers share. The heap holds 2^26 cells of 64 bytes.

    `hides_user` is arm64's rule when only the kernel is recorded: a branch across the boundary
    is kept in both directions, with 0 for its user end. Of every `period` branches, the first
    `unwanted` need only be counted.
    """

    heap: WritableBytes
    levels: cython.int
    hides_user: cython.bint
    period: uint64_t
    unwanted: uint64_t
    storage: bytearray

    def __init__(
        self, heap: memoryview, levels: int, hides_user: bool, period: int, unwanted: int
    ) -> None:
        self.period, self.unwanted = period, unwanted
        self.heap, self.levels, self.hides_user = heap, levels, hides_user
        self.storage = bytearray(_CAPACITY * ENTRY.size)


@cython.final
@cython.cclass
class Follower:
    """Follows one thread from block to block, and makes an entry for each taken branch.

    It gives `deliver` one run at a time, flagged as in a trace, in memory that is then reused.

    `decode` fills in a block, given its cell. Call `flush` before another follower's turn.
    """

    time = cython.declare(uint64_t, visibility="public")
    # The instruction before which the latest gap began.
    stopped_at = cython.declare(uint64_t, visibility="readonly")
    _settings: FollowerSettings
    _decode: Callable[[int], None]
    _deliver: Callable[[RunBatch], None]
    _header_bytes: bytearray
    _header: cython.pointer[Header]
    _run_flags: uint64_t
    _heap: cython.pointer[Block]
    _entries: cython.pointer[Entry]
    _count: cython.Py_ssize_t
    # How far into a period this run began, and how many branches it left out before its entries.
    _phase: uint64_t
    _skipped: uint64_t
    # The block that the thread is in. Its level is 0 when the thread is in a gap.
    _block: Block
    # The user block that an unrecorded kernel, or a signal handler that has returned, resumes.
    _left: Block
    _left_by_fault: cython.bint
    _interrupted: list[tuple[bytes, bool]]

    def __init__(
        self,
        settings: FollowerSettings,
        template: Run,
        decode: Callable[[int], None],
        deliver: Callable[[RunBatch], None],
    ) -> None:
        self._settings, self._decode, self._deliver = settings, decode, deliver
        self._header_bytes = bytearray(RunBatch.from_runs([template]).headers)
        self._header = cython.cast(
            cython.pointer[Header], cython.cast(cython.p_char, self._header_bytes)
        )
        self._run_flags = template.flags
        self._entries = cython.cast(
            cython.pointer[Entry], cython.cast(cython.p_char, settings.storage)
        )
        self._heap = cython.cast(cython.pointer[Block], cython.address(settings.heap[0]))
        self._interrupted = []

    def read(self, ring: WritableBytes, at: cython.Py_ssize_t, end: cython.Py_ssize_t) -> int:
        """Follows the ring's words from index `at`. Stops at `end`, or at a message."""
        words = cython.cast(cython.pointer[uint32_t], cython.address(ring[0]))
        while at < end and not words[at] >> 31:
            if self._count > _CAPACITY // 2:
                self.flush()
            stop: cython.Py_ssize_t = end
            if self._block.level:
                spare: cython.Py_ssize_t = self._begin_skipping()
                stop = min(end, at + (spare or self._stride()))
                at = (
                    self._count_only(words, at, stop)
                    if spare
                    else self._follow_known(words, at, stop)
                )
            if at < stop and not words[at] >> 31:
                self._step(words[at])
                at += 1
        return at

    def interrupt(self, address: uint64_t, flags: uint64_t, is_fault: cython.bint) -> None:
        """The processor took an exception instead of executing the instruction at `address`."""
        block: Block = self._block
        if self._count > _CAPACITY // 2:
            self.flush()
        if not (is_fault and block.level and address - block.start < block.size):
            self._go(address)
        block.start = block.last = address
        block.fall_through = block.target = _NOWHERE
        if is_fault and _level_of(address) == _USER:
            block.fall_through = address + 4  # if the kernel emulates it, as on arm64 and POWER
        block.size, block.flags, block.level = 0, flags, _level_of(address)
        block.is_indirect = block.enters_kernel = True
        block.is_counted = block.level & self._settings.levels != 0
        self._block = block

    def switch_out(self) -> None:
        """The kernel has turned to another thread."""
        if self._settings.levels & _KERNEL:
            self.stop()

    def reached(self, offset: uint64_t) -> None:
        """The present block is known to have run up to the instruction at this offset."""
        if self._block.level and offset < self._block.size:
            self._block.start += offset
            self._block.size -= offset
            self._block.enters_kernel &= self._block.start == self._block.last

    def enter_handler(self, is_fault: bool) -> None:
        """A signal's handler comes next. The rest of the block counts only if that returns."""
        block: Block = self._block if self._block.level else self._left
        if block.enters_kernel:
            block.level = 0
        saved: bytes = cython.cast(cython.p_char, cython.address(block))[: cython.sizeof(Block)]
        self._interrupted.append((saved, is_fault))
        del self._interrupted[:-_DEEPEST_SIGNALS]
        self.stop()

    def return_from_signal(self) -> None:
        self.stop()
        if self._interrupted:
            saved, self._left_by_fault = self._interrupted.pop()
            self._left = cython.cast(cython.pointer[Block], cython.cast(cython.p_char, saved))[0]

    def stop(self) -> None:
        """A gap follows. Only a block that ends in a system call is known to have run whole."""
        block: Block = self._block
        if block.level & self._settings.levels:
            self._end_run(block.start + block.size if block.enters_kernel else block.start)
        elif block.level and self._left.level:
            self._end_run(self._left.start + self._left.size)
        self._block.level = self._left.level = 0

    def wait(self, began: uint64_t, ended: uint64_t) -> None:
        """Stamps both sides of a wait, or it would be spread over the branches around it."""
        self.time = began
        self.flush()
        self.time = ended
        if self._block.level:
            self._hand_over(self._header[0].addr, 0)

    @cython.ccall
    def flush(self) -> cython.void:
        if self._count:
            self._hand_over(self._entries[self._count - 1].target, 0)

    @cython.cfunc
    def _begin_skipping(self) -> cython.Py_ssize_t:
        """Returns how many of the next branches need only be counted."""
        if self._settings.unwanted < _LEAST_SKIP:
            return 0
        if self._phase + self._skipped + self._count >= self._settings.period:
            self.flush()
        phase: uint64_t = self._phase + self._skipped + self._count
        if phase + _LEAST_SKIP > self._settings.unwanted:
            return 0
        self._skipped, self._count = self._skipped + self._count, 0
        return self._settings.unwanted - phase

    @cython.cfunc
    @cython.exceptval(check=False)
    def _stride(self) -> cython.Py_ssize_t:
        return _CAPACITY // 2 - 2 if self._settings.unwanted < _LEAST_SKIP else _LEAST_SKIP

    @cython.cfunc
    @cython.exceptval(check=False)
    def _count_only(
        self, words: cython.pointer[uint32_t], at: cython.Py_ssize_t, end: cython.Py_ssize_t
    ) -> cython.Py_ssize_t:
        """As `_follow_known`, but it makes no entries."""
        heap: cython.pointer[Block] = self._heap
        block: cython.pointer[Block] = cython.address(self._block)
        count: uint64_t = 0
        while at < end and not words[at] >> 26:
            following: cython.pointer[Block] = heap + words[at]
            if not _is_plain(block, following):
                break
            count += (following[0].start != block[0].fall_through) & block[0].is_counted
            block = following
            at += 1
        self._skipped += count
        self._block = block[0]
        return at

    @cython.cfunc
    @cython.exceptval(check=False)
    def _follow_known(
        self, words: cython.pointer[uint32_t], at: cython.Py_ssize_t, end: cython.Py_ssize_t
    ) -> cython.Py_ssize_t:
        """Follows blocks up to the first that is new or unexpected, with no jump to mispredict."""
        heap: cython.pointer[Block] = self._heap
        block: cython.pointer[Block] = cython.address(self._block)
        entry: cython.pointer[Entry] = self._entries + self._count
        while at < end and not words[at] >> 26:
            following: cython.pointer[Block] = heap + words[at]
            if not _is_plain(block, following):
                break
            address: uint64_t = following[0].start
            is_taken: uint64_t = (address != block[0].fall_through) & block[0].is_counted
            entry[0].source, entry[0].target, entry[0].flags = (
                block[0].last,
                address,
                block[0].flags,
            )
            entry += is_taken
            block = following
            at += 1
        self._count = entry - self._entries
        self._block = block[0]
        return at

    @cython.cfunc
    def _step(self, word: uint32_t) -> cython.void:
        following: cython.pointer[Block] = self._heap + (word & 0x3FFFFFF)
        if not word:  # the heap is full
            self.stop()
            return
        if not following[0].level:
            self._decode(word & 0x3FFFFFF)
        self._go(following[0].start)
        self._block = following[0]

    @cython.cfunc
    def _go(self, address: uint64_t) -> cython.void:
        """Leaves the present block for an address."""
        block: Block = self._block
        if not block.level:
            self._resume(address)
        elif block.level != _level_of(address):
            self._cross(address)
        elif address == block.fall_through or not block.level & self._settings.levels:
            pass
        elif (
            address == block.target or block.is_indirect or (block.enters_kernel and address >> 63)
        ):
            if block.is_counted:
                self._add(block.last, address, block.flags)
        elif address - block.start >= block.size:
            self.stop()
            self._begin_run(address)
        # Otherwise QEMU has begun an instruction again, in a block of its own.

    @cython.cfunc
    def _resume(self, address: uint64_t) -> cython.void:
        block: Block = self._left
        self._left.level = 0
        if block.level and self._left_by_fault and address - block.start < block.size:
            self._begin_run(address)
        elif _leads_to(block, address) or (
            block.level and block.is_indirect and not self._left_by_fault
        ):
            self._begin_run(block.start)
            self._block = block
            self._go(address)
        elif _level_of(address) & self._settings.levels:
            self._begin_run(address)

    @cython.cfunc
    def _cross(self, address: uint64_t) -> cython.void:
        """Goes into the kernel, or out of it."""
        block: Block = self._block
        # The privilege of an entry is its target's.
        flags: uint64_t = block.flags ^ _PRIVILEGES if block.flags & _PRIVILEGES else block.flags
        if self._settings.levels == _USER | _KERNEL:
            self._add(block.last, address, flags)
        elif self._settings.levels == _KERNEL and block.level == _USER:
            self._begin_run(block.last)
            self._add(0 if self._settings.hides_user else block.last, address, flags)
        elif self._settings.levels == _KERNEL:
            if self._settings.hides_user:
                self._add(block.last, 0, flags & ~_PRIVILEGES)
            self._end_run(block.last)
        elif block.level == _USER:
            self._left = block
        else:
            # A system call may be restarted. Any other address means a signal or an exec.
            if not self._left.level or address not in (self._left.fall_through, self._left.last):
                self.stop()
                self._begin_run(address)
            self._left.level = 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def _add(self, source: uint64_t, target: uint64_t, flags: uint64_t) -> cython.void:
        entry: cython.pointer[Entry] = self._entries + self._count
        entry[0].source, entry[0].target, entry[0].flags = source, target, flags
        self._count += 1

    @cython.cfunc
    def _begin_run(self, address: uint64_t) -> cython.void:
        self._header[0].addr = address
        self._header[0].flags = self._run_flags | STARTS

    @cython.cfunc
    def _end_run(self, address: uint64_t) -> cython.void:
        self.stopped_at = address
        self._hand_over(address, STOPS)

    @cython.cfunc
    def _hand_over(self, end: uint64_t, flags: uint64_t) -> cython.void:
        header: cython.pointer[Header] = self._header
        header[0].time, header[0].ip = self.time, end
        header[0].count, header[0].period = self._count, self._skipped + self._count
        self._phase, self._skipped = (self._phase + header[0].period) % self._settings.period, 0
        header[0].flags |= flags
        entries = memoryview(self._settings.storage)[: self._count * cython.sizeof(Entry)]
        self._count = 0
        self._deliver(RunBatch(self._header_bytes, entries))
        header[0].addr, header[0].flags = end, self._run_flags


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _level_of(address: uint64_t) -> cython.int:
    return _KERNEL if address >> 63 else _USER


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _leads_to(block: Block, address: uint64_t) -> cython.bint:
    return block.level != 0 and address in (block.fall_through, block.target)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_plain(block: cython.pointer[Block], following: cython.pointer[Block]) -> cython.bint:
    """Whether the following block is known, and is one that this block can lead to."""
    address: uint64_t = following[0].start
    if following[0].level != block[0].level:
        return False
    if_direct: uint64_t = cython.cast(uint64_t, block[0].is_indirect) - 1
    return min(address ^ block[0].fall_through, (address ^ block[0].target) & if_direct) == 0
