# cython: boundscheck=False
"""Gives each sample the call stack that its thread had just after the sample's newest branch.

A thread's stack is unwound only where its log is passed on, a few branches later. The calls and
returns in between are undone. The stack from before those branches shows whether that was sound.
"""

from typing import Protocol

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.stream.call_matching import depth_after, returns_from
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.bits import bytearray_start, bytearray_words
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.model.branch import CALL_MASK, RETURN_MASK, TYPE_SHIFT, BranchType
from brstack.model.runs import CUT, MOST_CALLERS, USER_CONTEXT, Buffer, RunBatch

# An unwound stack is a count of the branches before it, a count of the words that follow, its
# return addresses, and then CUT or this.
WHOLE = 0

_CUT = cython.declare(uint64_t, CUT)
_WHOLE = cython.declare(uint64_t, WHOLE)
_USER_CONTEXT = cython.declare(uint64_t, USER_CONTEXT)
_MOST_CALLERS = cython.declare(int64_t, MOST_CALLERS)
_TYPE_SHIFT = cython.declare(cython.int, TYPE_SHIFT)
_CALLS = cython.declare(uint32_t, CALL_MASK)
_RETURNS = cython.declare(uint32_t, RETURN_MASK)
_JUMPS = cython.declare(uint32_t, 1 << BranchType.IND)
# Marks a frame that has the address of its call, since a branch does not say how long that is.
_AT_CALL = cython.declare(uint64_t, 1 << 62)
# The frames of the stack in hand grow down from here. No run is longer than 4,096 branches.
_END = cython.declare(int64_t, 4096 + MOST_CALLERS + 1)
_frame_storage = bytearray(8 * _END)
_frames = cython.declare(cython.pointer[uint64_t], bytearray_words(_frame_storage))
# More than a thread could have passed on, unless the program has written nonsense to its log.
_MOST_WAITING_BYTES = 1 << 20


class Code(Protocol):
    """What has to be known of the program where its stack does not follow its calls and returns."""

    def return_address(self, call: int) -> int:
        """0 if it is not known."""

    def leaves_frames(self, jump: int) -> bool:
        """Whether an indirect jump is known to be the likes of a longjmp."""


@cython.final
@cython.cclass
class CallChains:
    """A sampler's `Chains`, made from one thread's unwound stacks and its branches."""

    _code: Code
    _leaves_frames: dict[int, bool]
    _stacks: bytearray
    _passed: int64_t
    _position: uint64_t
    _top: int64_t
    _chains: bytearray

    def __init__(self, code: Code, position: int) -> None:
        """`position` is where the count of the thread's branches starts."""
        self._code, self._leaves_frames = code, {}
        self._stacks, self._position = bytearray(), position

    def add_stacks(self, stacks: Buffer) -> None:
        """Takes unwound stacks, in order, before the branches that lead up to them."""
        is_stuck = len(self._stacks) > _MOST_WAITING_BYTES
        del self._stacks[: len(self._stacks) if is_stuck else 8 * self._passed]
        self._stacks += stacks
        self._passed = 0

    def fill(
        self, runs: RunBatch, fed: range, samples: bytearray, done: int64_t, chains: bytearray
    ) -> None:
        headers: Bytes = runs.headers
        entries: Bytes = runs.entries
        run = cython.cast(cython.pointer[Header], cython.address(headers[0]))
        entry = cython.cast(cython.pointer[Entry], cython.address(entries[0]))
        sample = cython.cast(cython.pointer[Header], bytearray_start(samples))
        total: int64_t = len(samples) // cython.sizeof(Header)
        self._chains = chains
        index: int64_t
        for index in range(fed.start, fed.stop):
            self._position += run[index].period
            count: int64_t = 0
            while done + count < total and sample[done + count].chain_first <= self._position:
                count += 1
            if count:
                self._fill_run(entry + run[index].first, run[index].count, sample + done, count)
                done += count
        for index in range(done, total):  # only if the program has made its count wrap round
            sample[index].chain_first = 0
        self._stack_at(self._position)

    def mark_gap(self, samples: bytearray, done: int64_t, chains: bytearray) -> None:
        self._chains = chains
        if done * cython.sizeof(Header) < len(samples):
            self._load(self._stack_at(self._position))
            self._write(cython.cast(cython.pointer[Header], bytearray_start(samples)) + done)
        self._stack_at(self._position + 1)  # what comes next may have another

    @cython.cfunc
    def _fill_run(
        self,
        entry: cython.pointer[Entry],
        length: int64_t,
        sample: cython.pointer[Header],
        count: int64_t,
    ) -> cython.void:
        start: uint64_t = self._position - length
        before: cython.pointer[uint64_t] = self._stack_at(start)
        after: cython.pointer[uint64_t] = self._stack_at(self._position)
        index: int64_t
        for index in range(count):
            sample[index].addr = sample[index].chain_first - start - 1
            sample[index].chain_first = 0
        mark: cython.Py_ssize_t = len(self._chains)
        unmatched_call: int64_t = self._go_back(after, entry, length, 0, sample, count)
        if unmatched_call >= 0 or not self._agrees_with(before):
            del self._chains[mark:]
            self._fill_around_switch(before, after, entry, length, unmatched_call, sample, count)
        for index in range(count):
            sample[index].addr = 0

    @cython.cfunc
    def _fill_around_switch(
        self,
        before: cython.pointer[uint64_t],
        after: cython.pointer[uint64_t],
        entry: cython.pointer[Entry],
        length: int64_t,
        unmatched_call: int64_t,
        sample: cython.pointer[Header],
        count: int64_t,
    ) -> cython.void:
        """For a run with a longjmp, an exception or a change of coroutine in it.

        Each stack holds as far as the nearest branch that may have been that. The rest are cut.
        """
        unmatched_return: int64_t = self._go_on(before, entry, length, sample, 0)
        # The first and the last that are known to be it, and that could be.
        first_known: int64_t = length
        last_known: int64_t = -1
        first: int64_t = length
        last: int64_t = -1
        index: int64_t
        for index in range(length):
            kind: uint32_t = _bit_of(entry + index)
            if kind & _JUMPS and self._is_switch(entry[index].source):
                first_known, last_known = min(first_known, index), index
            if kind & (_JUMPS | _RETURNS) and index > unmatched_call:
                first = min(first, index)
            if kind & (_JUMPS | _RETURNS) and index <= unmatched_return:
                last = index
        forward_end: int64_t = min(first_known if last_known >= 0 else first, unmatched_return)
        backward_start: int64_t = max(first, last)
        if last_known >= 0:
            backward_start = max(first if unmatched_call >= 0 else 0, last_known)
        self._load(cython.NULL)
        for index in range(count):
            self._write(sample + index)
        self._go_on(before, entry, forward_end, sample, count)
        self._go_back(after, entry, length, backward_start, sample, count)

    @cython.cfunc
    def _go_back(
        self,
        stack: cython.pointer[uint64_t],
        entry: cython.pointer[Entry],
        length: int64_t,
        lowest: int64_t,
        sample: cython.pointer[Header],
        count: int64_t,
    ) -> int64_t:
        """Undoes branches, and fills the samples that end at them, whose `addr` is that index.

        Returns the index of a call that did not make the innermost frame, or else -1.
        """
        self._load(stack)
        index: int64_t
        for index in range(length - 1, lowest - 1, -1):
            if count and sample[count - 1].addr == cython.cast(uint64_t, index):
                count -= 1
                self._write(sample + count)
            if _bit_of(entry + index) & _RETURNS:
                self._push(entry[index].target)
            elif _opens_frame(entry + index):
                if self._top < _END - 1 and returns_from(entry[index].source, _frames[self._top]):
                    self._top += 1
                elif _frames[self._top] != _CUT:
                    return index
        return -1

    @cython.cfunc
    def _go_on(
        self,
        stack: cython.pointer[uint64_t],
        entry: cython.pointer[Entry],
        length: int64_t,
        sample: cython.pointer[Header],
        count: int64_t,
    ) -> int64_t:
        """The other way. Returns the index of a return to some other frame, or else `length`."""
        self._load(stack)
        index: int64_t
        for index in range(length):
            top: uint64_t = _frames[self._top]
            if _opens_frame(entry + index):
                self._push(entry[index].source | _AT_CALL)
            elif _bit_of(entry + index) & _RETURNS and top != _CUT:
                target: uint64_t = entry[index].target
                is_match: cython.bint = top == target or returns_from(top ^ _AT_CALL, target)
                if self._top == _END - 1 or not is_match:
                    return index
                self._top += 1
            if count and sample[0].addr == cython.cast(uint64_t, index):
                self._find_return_addresses()
                self._write(sample)
                sample, count = sample + 1, count - 1
        return length

    @cython.cfunc
    def _find_return_addresses(self) -> cython.void:
        level: int64_t
        for level in range(self._top, _END - 1):
            if _frames[level] >> 62 == 1:
                _frames[level] = self._code.return_address(_frames[level] ^ _AT_CALL) or _CUT

    @cython.cfunc
    def _is_switch(self, jump: uint64_t) -> cython.bint:
        if jump not in self._leaves_frames:
            self._leaves_frames[jump] = self._code.leaves_frames(jump)
        return self._leaves_frames[jump]

    @cython.cfunc
    @cython.exceptval(check=False)
    def _stack_at(self, position: uint64_t) -> cython.pointer[uint64_t]:
        """Its count of words, and those; or null. Earlier ones are passed over for good."""
        words: cython.pointer[uint64_t] = bytearray_words(self._stacks)
        while 8 * self._passed < len(self._stacks):
            if words[self._passed] >= position:
                return (
                    words + (self._passed + 1) if words[self._passed] == position else cython.NULL
                )
            self._passed += 2 + words[self._passed + 1]
        return cython.NULL

    @cython.cfunc
    @cython.exceptval(check=False)
    def _load(self, stack: cython.pointer[uint64_t]) -> cython.void:
        self._top = _END - (stack[0] if stack else 1)
        memcpy(
            _frames + self._top,
            stack + 1 if stack else cython.address(_CUT),
            8 * (_END - self._top),
        )

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _push(self, frame: uint64_t) -> cython.void:
        self._top -= self._top > 0
        _frames[self._top] = frame

    @cython.cfunc
    @cython.exceptval(check=False)
    def _agrees_with(self, stack: cython.pointer[uint64_t]) -> cython.bint:
        level: int64_t
        for level in range(min(cython.cast(int64_t, stack[0]), _END - self._top) if stack else 0):
            if stack[1 + level] != _frames[self._top + level]:
                return stack[1 + level] == _CUT or _frames[self._top + level] == _CUT
        return True

    @cython.cfunc
    def _write(self, sample: cython.pointer[Header]) -> cython.void:
        frame: cython.pointer[uint64_t] = _frames + self._top
        most: int64_t = min(_END - 1 - self._top, _MOST_CALLERS)
        count: int64_t = 0
        while count < most and frame[count] != _CUT:
            count += 1
        is_cut: cython.bint = frame[count] != _WHOLE
        first: int64_t = len(self._chains) // 8
        sample[0].chain_first, sample[0].chain_count = first, 2 + count + is_cut
        append(self._chains, cython.address(_USER_CONTEXT), 8)
        append(self._chains, cython.address(sample[0].ip), 8)
        append(self._chains, frame, 8 * count)
        append(self._chains, cython.address(_CUT), 8 * is_cut)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _bit_of(entry: cython.pointer[Entry]) -> uint32_t:
    """Its type, as a mask."""
    return 1 << (entry[0].flags >> _TYPE_SHIFT & 15)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _opens_frame(entry: cython.pointer[Entry]) -> cython.bint:
    return depth_after(entry, 0, entry, _bit_of(entry) & _CALLS != 0, False) != 0
