# cython: boundscheck=False
"""Writes samples with their call stacks, from which llvm-profgen makes a context-sensitive profile.

A sample is a repeat count, a line for each frame, innermost first, and a line of branches, newest
first. llvm-profgen silently drops one that ends in a prologue or an epilogue, as each does whose
newest branch is a call. So every sample here ends at another branch.
"""

from array import array
from collections.abc import Callable

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.stream.call_matching import depth_after
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.bits import bytearray_start, bytearray_words
from cython.cimports.brstack.util.few_words import FewWords
from cython.cimports.libc.stdint import uint64_t

from brstack.model import branch, runs
from brstack.model.runs import RunBatch
from brstack.outputs.optimisers.code_facts import CodeFacts, Fact
from brstack.outputs.optimisers.text import EXTERNAL
from brstack.util.rows import Rows

_EXTERNAL = cython.declare(uint64_t, EXTERNAL)
_CALLS = cython.declare(uint64_t, Fact.CALLS)
_RETURNS = cython.declare(uint64_t, Fact.RETURNS)
_BEGINS = cython.declare(uint64_t, Fact.BEGINS_FUNCTION)
_NO_LEAF = cython.declare(uint64_t, Fact.IN_PROLOGUE_OR_EPILOGUE)
_CALL_TYPES = cython.declare(uint64_t, branch.CALL_MASK)
_RETURN_TYPES = cython.declare(uint64_t, branch.RETURN_MASK)
_TYPE_SHIFT = cython.declare(cython.int, branch.TYPE_SHIFT)
_SPECULATION_SHIFT = cython.declare(cython.int, branch.SPECULATION_SHIFT)
_WRONG_PATH = cython.declare(uint64_t, branch.Speculation.SPEC_WRONG_PATH)
_NOT_TAKEN = cython.declare(uint64_t, branch.NOT_TAKEN)
_FIRST_CONTEXT = cython.declare(uint64_t, runs.FIRST_CONTEXT)
_TRACED = cython.declare(uint64_t, runs.TRACED)
_STARTS = cython.declare(uint64_t, runs.STARTS)
# How far the hardware's call chain may have been taken after the newest branch, in bytes of code.
_MOST_SKID = cython.declare(uint64_t, 0x100)
_DEEPEST = 127
_MOST_HELD = 1 << 18


@cython.final
@cython.cclass
class _Thread:
    """Where a traced thread has got to."""

    # The open calls. Each entry's flags hold the number of the stack inside that call.
    calls: bytearray
    # The sources and targets since the end of its last sample, which they begin with.
    window: bytearray

    def __init__(self) -> None:
        self.calls, self.window = bytearray(), bytearray()


@cython.final
@cython.cclass
class ContextWriter:
    """Takes samples that have call chains, or a complete trace, of which it keeps every range."""

    _code: CodeFacts
    _write: Callable[[bytes], object]
    _tid: int | None
    _pid: uint64_t
    # The answers of `CodeFacts.extent` for the process at hand.
    _extents: bytearray
    _facts: dict[int, int]
    # A stack is a return address on top of another stack. Number 0 is the empty one.
    _numbers: dict[tuple[int, int], int]
    _stacks: list[tuple[int, int]]
    _threads: dict[int, _Thread]
    _samples: dict[tuple[int, bytes], int]

    def __init__(self, code: CodeFacts, write: Callable[[bytes], object], tid: int | None) -> None:
        self._code, self._write, self._tid = code, write, tid
        self._extents, self._facts, self._threads, self._samples = bytearray(), {}, {}, {}
        self._numbers, self._stacks = {}, [(0, 0)]

    def add(self, batch: RunBatch) -> None:
        headers: Bytes = batch.headers
        entries: Bytes = batch.entries
        chains: Bytes = batch.chains
        run = cython.cast(cython.pointer[Header], cython.address(headers[0]))
        entry = cython.cast(cython.pointer[Entry], cython.address(entries[0]))
        chain = cython.cast(cython.pointer[uint64_t], cython.address(chains[0]))
        index: cython.Py_ssize_t
        for index in range(len(batch)):
            if not index or run[index].pid != self._pid:
                self._pid, self._extents = run[index].pid, bytearray()
            if self._tid is not None and run[index].tid != self._tid:
                continue
            if run[index].flags & _TRACED:
                self._follow(run + index, entry + run[index].first)
            elif run[index].count:
                self._take(run + index, entry + run[index].first, chain + run[index].chain_first)
        if len(self._samples) > _MOST_HELD:
            self.flush()

    def flush(self) -> None:
        frames: dict[int, bytes] = {}
        for (stack, window), count in self._samples.items():
            if stack not in frames:
                frames[stack] = self._frames(stack)
            words = array("Q", window)
            words.reverse()
            newest_first = Rows(("target", "source"), words.tobytes())["source", "target"]
            branches = newest_first.format(b" 0x%x/0x%x/-/-/-/0")
            self._write(b"%d\n\t%x\n%b%b\n" % (count, words[0], frames[stack], branches))
        self._samples.clear()

    def _frames(self, stack: int) -> bytes:
        lines: list[bytes] = []
        while stack and len(lines) < _DEEPEST:
            stack, address = self._stacks[stack]
            lines.append(b"\t%x\n" % address)
        return b"".join(lines)

    @cython.cfunc
    def _take(
        self,
        run: cython.pointer[Header],
        entry: cython.pointer[Entry],
        chain: cython.pointer[uint64_t],
    ) -> cython.int:
        """Undoes a sample's newest branches, and their calls and returns, until it may end."""
        leaf: uint64_t = 0
        while leaf < run[0].chain_count and chain[leaf] >= _FIRST_CONTEXT:
            leaf += 1
        stack: uint64_t = 0
        at: uint64_t = run[0].chain_count
        if leaf < at and chain[leaf] - entry[run[0].count - 1].target < _MOST_SKID:
            while at > leaf + 1:
                at -= 1
                if chain[at] < _FIRST_CONTEXT:
                    stack = self._pushed(stack, self._address(chain[at]))
        window = bytearray()
        for at in range(run[0].count):
            flags: uint64_t = entry[at].flags
            if not flags & _NOT_TAKEN and flags >> _SPECULATION_SHIFT & 3 != _WRONG_PATH:
                self._extend(window, entry + at)
        words: cython.pointer[uint64_t] = bytearray_words(window)
        at = len(window) // 8
        while at > 2 and self._fact(words[at - 1]) & _NO_LEAF:
            at -= 2
            source: uint64_t = words[at]
            target: uint64_t = words[at + 1]
            comes_back: cython.bint = source == _EXTERNAL and not self._fact(target) & _BEGINS
            if self._fact(source) & _CALLS:
                stack = self._stacks[stack][0]
            elif comes_back or self._fact(source) & _RETURNS:
                stack = self._pushed(stack, target)
        if at > 2:
            self._keep(stack, bytes(window[: 8 * at]))
        return 0

    @cython.cfunc
    def _follow(self, run: cython.pointer[Header], entry: cython.pointer[Entry]) -> cython.int:
        """Cuts a trace wherever a sample may end, since short samples recur and add up."""
        if run[0].tid not in self._threads:
            self._threads[run[0].tid] = _Thread()
        thread: _Thread = self._threads[run[0].tid]
        if run[0].flags & _STARTS:
            thread.window.clear()
        opened = cython.declare(Entry)
        at: uint64_t
        for at in range(run[0].count):
            calls = cython.cast(cython.pointer[Entry], bytearray_start(thread.calls))
            depth: uint64_t = len(thread.calls) // cython.sizeof(Entry)
            kind: uint64_t = entry[at].flags >> _TYPE_SHIFT & 15
            is_call: cython.bint = _CALL_TYPES >> kind & 1 != 0
            after = depth_after(calls, depth, entry + at, is_call, _RETURN_TYPES >> kind & 1 != 0)
            stack: uint64_t = calls[min(depth, after) - 1].flags if min(depth, after) else 0
            if after > depth:
                site: uint64_t = self._address(entry[at].source)
                stack = self._pushed(stack, site + (self._fact(site) >> 8))
                opened.source, opened.flags = entry[at].source, stack
                append(thread.calls, cython.address(opened), cython.sizeof(Entry))
            elif after < depth:
                del thread.calls[after * cython.sizeof(Entry) :]
            target: uint64_t = self._extend(thread.window, entry + at)
            if target and len(thread.window) > 16 and not self._fact(target) & _NO_LEAF:
                self._keep(stack, bytes(thread.window))
                thread.window = thread.window[len(thread.window) - 16 :]
        return 0

    @cython.cfunc
    def _extend(self, window: bytearray, entry: cython.pointer[Entry]) -> uint64_t:
        """Adds a branch and returns its target, or returns 0 if it is wholly outside the binary."""
        ends = cython.declare(FewWords)
        ends[0], ends[1] = self._address(entry[0].source), self._address(entry[0].target)
        if ends[0] == _EXTERNAL and ends[1] == _EXTERNAL:
            return 0
        append(window, ends, 16)
        return ends[1]

    @cython.cfunc
    def _keep(self, stack: uint64_t, window: bytes) -> cython.int:
        key = stack, window
        self._samples[key] = self._samples.get(key, 0) + 1
        return 0

    @cython.cfunc
    def _pushed(self, stack: uint64_t, address: uint64_t) -> uint64_t:
        key = stack, address
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers[key] = len(self._stacks)
            self._stacks.append(key)
        return number

    @cython.cfunc
    def _fact(self, address: uint64_t) -> uint64_t:
        fact = self._facts.get(address)
        if fact is None:
            fact = self._facts[address] = self._code.fact(address)
        return fact

    @cython.cfunc
    def _address(self, address: uint64_t) -> uint64_t:
        """As in the ELF file, or EXTERNAL."""
        at: cython.Py_ssize_t = 0
        while True:
            if 8 * at == len(self._extents):
                self._extents += array("Q", self._code.extent(self._pid, address)).tobytes()
            row: cython.pointer[uint64_t] = bytearray_words(self._extents) + at
            if row[0] <= address <= row[1]:
                return address - row[3] if row[2] else _EXTERNAL
            at += 4
