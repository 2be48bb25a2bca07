# cython: boundscheck=False
"""Reads each sample's call stack: its call chain, its stack of calls, or else its one address."""

from collections.abc import Callable

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.util.bits import bytearray_start, new_bytes
from cython.cimports.brstack.util.memo import Memo, claim, clear, find, release
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.model import runs
from brstack.model.description import Description, SampledEvent
from brstack.model.filters import BranchFilter
from brstack.model.runs import RunBatch
from brstack.profile.call_tree import CUT_LABEL
from brstack.symbols.space import Space

_FIRST_CONTEXT = cython.declare(uint64_t, runs.FIRST_CONTEXT)
_USER_CONTEXT = cython.declare(uint64_t, runs.USER_CONTEXT)
_CUT = cython.declare(uint64_t, runs.CUT)
_MODE_MASK = cython.declare(uint64_t, runs.MODE_MASK)
_MODE_KERNEL = cython.declare(uint64_t, runs.MODE_KERNEL)
_CUT_LABEL = cython.declare(uint32_t, CUT_LABEL)
# Neither says that it is full: the kernel's limit on a call chain, and the usual branch stack.
_KERNELS_LONGEST = cython.declare(uint64_t, 127)
_MOST_CALLS = cython.declare(uint64_t, 32)
_MOST_KNOWN = cython.declare(uint64_t, 1 << 19)


def has_call_stacks(event: SampledEvent) -> bool:
    return "callchain" in event.fields or _keeps_calls(event)


def _keeps_calls(event: SampledEvent) -> bool:
    return "brstack" in event.fields and BranchFilter.STACK in event.branch_filter


@cython.final
@cython.cclass
class SampleStacks:
    """Gives `add` the labels of each sample of one event, and its period as its weight.

    `thread_of` takes a sample's event, pid, tid and cpu, and gives its process's mappings and the
    label below its stack, or None to skip it. `label_of` gives an address's label.
    """

    _add: Callable[[bytes, int], object]
    _event: uint64_t
    _has_chains: cython.bint
    _has_calls: cython.bint
    _is_from_kernel: cython.bint
    _starts_midway: cython.bint
    _thread_of: Callable[[int, int, int, int], tuple[Space, int] | None]
    _label_of: Callable[[Space, int], int]
    _known: Memo
    _space: Space
    _key: uint64_t
    # The current stack is built from its innermost frame, downwards from the end of `_store`.
    _store: bytearray
    _next: cython.pointer[uint32_t]

    def __init__(
        self,
        add: Callable[[bytes, int], object],
        description: Description,
        number: int,
        thread_of: Callable[[int, int, int, int], tuple[Space, int] | None],
        label_of: Callable[[Space, int], int],
    ) -> None:
        event = description.events[number]
        self._add, self._event, self._store = add, number, bytearray()
        self._thread_of, self._label_of = thread_of, label_of
        self._is_from_kernel = description.engine in ("", "hardware")
        self._has_chains = "callchain" in event.fields
        # Beside a stack of calls, the kernel gives only its own part of the chain.
        self._has_calls = _keeps_calls(event) and (self._is_from_kernel or not self._has_chains)
        self._starts_midway = description.engine == "software" and not event.period
        clear(cython.address(self._known))

    def __dealloc__(self) -> None:
        release(cython.address(self._known))

    def add(self, batch: RunBatch) -> None:
        header_bytes: Bytes = batch.headers
        entry_bytes: Bytes = batch.entries
        chain_bytes: Bytes = batch.chains
        headers = cython.cast(cython.pointer[Header], cython.address(header_bytes[0]))
        entries = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        chains = cython.cast(cython.pointer[uint64_t], cython.address(chain_bytes[0]))
        index: cython.Py_ssize_t
        for index in range(len(batch)):
            run = headers + index
            if run[0].event != self._event:
                continue
            thread = self._thread_of(run[0].event, run[0].pid, run[0].tid, run[0].cpu)
            if thread is None:
                continue
            self._space, self._key = thread[0], thread[0].key
            room: cython.Py_ssize_t = 4 * (run[0].chain_count + run[0].count + 4)
            if len(self._store) < room:
                self._store = bytearray(room)
            end: cython.p_char = bytearray_start(self._store) + room
            self._next = cython.cast(cython.pointer[uint32_t], end)
            if self._walk(run, entries + run[0].first, chains + run[0].chain_first):
                self._push(_CUT_LABEL)
            self._push(thread[1])
            start = cython.cast(cython.p_char, self._next)
            self._add(new_bytes(start, end - start), run[0].period or 1)

    @cython.cfunc
    def _walk(
        self,
        run: cython.pointer[Header],
        entries: cython.pointer[Entry],
        chain: cython.pointer[uint64_t],
    ) -> cython.bint:
        """Pushes the sample's frames, and says whether outer ones are missing."""
        found: uint64_t = 0
        is_return: cython.bint = False
        last_mapped: cython.pointer[uint32_t] = self._next
        innermost: cython.pointer[uint32_t] = self._next
        index: uint64_t
        for index in range(run[0].chain_count):
            if self._has_calls and chain[index] == _USER_CONTEXT:
                break
            if 0 < chain[index] < _FIRST_CONTEXT:
                # A caller is looked up within its call: its function may end at the return address.
                if self._push_address(chain[index] - is_return):
                    last_mapped = self._next
                found += 1
            is_return = chain[index] < _FIRST_CONTEXT
        if not found:
            self._push_address(run[0].ip)
        if self._has_calls:
            count: uint64_t = run[0].count
            if count and run[0].flags & _MODE_MASK == _MODE_KERNEL:
                self._push_address(entries[count - 1].target)
            for index in range(count):
                self._push_address(entries[count - 1 - index].source)
            return self._starts_midway or count >= _MOST_CALLS
        if not found:
            return self._has_chains
        # In code without frame pointers, the kernel follows whatever that register holds.
        if last_mapped not in (self._next, innermost):
            self._next = last_mapped
            return True
        is_full: cython.bint = self._is_from_kernel and found == _KERNELS_LONGEST
        return is_full or chain[run[0].chain_count - 1] == _CUT

    @cython.cfunc
    def _push_address(self, address: uint64_t) -> cython.bint:
        """Says whether anything is mapped there."""
        known = cython.address(self._known)
        cell = find(known, address, 0, 0, self._key)
        if not cell[0].owner:
            label: uint64_t = self._label_of(self._space, address)
            is_mapped: cython.bint = self._space.find(address) is not None
            if known[0].used > _MOST_KNOWN:
                clear(known)
            cell = claim(known, address, 0, 0, self._key)
            cell[0].values[0], cell[0].values[1] = label, is_mapped
        self._push(cell[0].values[0])
        return cell[0].values[1] != 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _push(self, label: uint32_t) -> cython.void:
        self._next += -1
        self._next[0] = label
