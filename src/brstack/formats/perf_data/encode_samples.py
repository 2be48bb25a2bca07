# cython: boundscheck=False
"""Turns runs into PERF_RECORD_SAMPLE records."""

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header, WritableBytes
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy

from brstack.formats.perf_data.abi import Misc, Record, Sample
from brstack.formats.perf_data.attr import Attr
from brstack.model.errors import UnsupportedError
from brstack.model.filters import BranchFilter
from brstack.model.runs import RunBatch

_MOST_FIXED_WORDS = 11
_LARGEST_RECORD = cython.declare(cython.Py_ssize_t, 0xFFFF)
_HALF = cython.declare(uint64_t, 0xFFFFFFFF)


@cython.final
@cython.cclass
class SampleEncoder:
    """Turns batches of runs into perf's sample records.

    Encodes for one attr, into a buffer that each call overwrites.
    """

    _buffer: bytearray
    _has_ip: cython.bint
    _has_tid: cython.bint
    _has_time: cython.bint
    _has_addr: cython.bint
    _has_cpu: cython.bint
    _has_period: cython.bint
    _has_chain: cython.bint
    _has_branches: cython.bint
    _has_hw_index: cython.bint
    _has_counters: cython.bint

    def __init__(self, attr: Attr) -> None:
        self._buffer = bytearray()
        self._has_ip = bool(attr.sample_type & Sample.IP)
        self._has_tid = bool(attr.sample_type & Sample.TID)
        self._has_time = bool(attr.sample_type & Sample.TIME)
        self._has_addr = bool(attr.sample_type & Sample.ADDR)
        self._has_cpu = bool(attr.sample_type & Sample.CPU)
        self._has_period = bool(attr.sample_type & Sample.PERIOD)
        self._has_chain = bool(attr.sample_type & Sample.CALLCHAIN)
        self._has_branches = bool(attr.sample_type & Sample.BRANCH_STACK)
        self._has_hw_index = bool(attr.branch_sample_type & BranchFilter.HW_INDEX)
        self._has_counters = bool(attr.branch_sample_type & BranchFilter.COUNTER)

    def encode(self, batch: RunBatch) -> memoryview:
        header_bytes: Bytes = batch.headers
        entry_bytes: Bytes = batch.entries
        chain_bytes: Bytes = batch.chains
        counter_bytes: Bytes = batch.counters
        headers = cython.cast(cython.pointer[Header], cython.address(header_bytes[0]))
        entries = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        chains = cython.cast(cython.pointer[uint64_t], cython.address(chain_bytes[0]))
        counters = cython.cast(cython.pointer[uint64_t], cython.address(counter_bytes[0]))
        counted: cython.bint = len(batch.counters) > 0
        runs: cython.Py_ssize_t = len(batch)
        index: cython.Py_ssize_t
        at: cython.Py_ssize_t = runs * _MOST_FIXED_WORDS
        for index in range(runs):
            at += headers[index].count * 4 + headers[index].chain_count
        if len(self._buffer) < at * 8:
            self._buffer = bytearray(at * 8)
        output: WritableBytes = self._buffer
        words = cython.cast(cython.pointer[uint64_t], cython.address(output[0]))
        kind: uint64_t = Record.SAMPLE
        mode_mask: uint64_t = Misc.MODE_MASK
        at = 0
        for index in range(runs):
            start: cython.Py_ssize_t = at
            run: Header = headers[index]
            at += 1 + self._put_fixed(words + at + 1, run)
            if self._has_chain:
                words[at] = run.chain_count
                memcpy(words + at + 1, chains + run.chain_first, run.chain_count * 8)
                at += 1 + run.chain_count
            if self._has_branches:
                at += self._put_branches(words + at, run, entries, counters, counted)
            size: cython.Py_ssize_t = (at - start) * 8
            if size > _LARGEST_RECORD:
                raise UnsupportedError(f"a stack of {run.count} branches overflows a perf record")
            words[start] = kind | (run.flags & mode_mask) << 32 | cython.cast(uint64_t, size) << 48
        return memoryview(self._buffer)[: at * 8]

    @cython.cfunc
    @cython.exceptval(check=False)
    def _put_fixed(self, words: cython.pointer[uint64_t], run: Header) -> cython.Py_ssize_t:
        # A field that is not wanted is overwritten by the next.
        at: cython.Py_ssize_t = 0
        words[at] = run.ip
        at += self._has_ip
        words[at] = run.pid & _HALF | run.tid << 32
        at += self._has_tid
        words[at] = run.time
        at += self._has_time
        words[at] = run.addr
        at += self._has_addr
        words[at] = run.cpu & _HALF
        at += self._has_cpu
        words[at] = run.period
        return at + self._has_period

    @cython.cfunc
    @cython.exceptval(check=False)
    def _put_branches(
        self,
        words: cython.pointer[uint64_t],
        run: Header,
        entries: cython.pointer[Entry],
        counters: cython.pointer[uint64_t],
        counted: cython.bint,
    ) -> cython.Py_ssize_t:
        count: cython.Py_ssize_t = run.count
        newest: cython.Py_ssize_t = run.first + count - 1
        index: cython.Py_ssize_t
        words[0] = count
        words[1] = run.hw_index
        at: cython.Py_ssize_t = 1 + self._has_hw_index
        stack = cython.cast(cython.pointer[Entry], words + at)
        for index in range(count):
            stack[index] = entries[newest - index]
        at += 3 * count
        if not self._has_counters:
            return at
        for index in range(count):
            words[at + index] = counters[newest - index] if counted else 0
        return at + count
