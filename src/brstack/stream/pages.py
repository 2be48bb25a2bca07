# cython: boundscheck=False
"""Finds the pages of code that samples fall in, at little cost for those already found."""

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.util.bits import bytearray_words
from cython.cimports.brstack.util.hashing import scrambled
from cython.cimports.libc.stdint import uint64_t

from brstack.model.runs import FIRST_CONTEXT, RunBatch

PAGE_SHIFT = 12
_PAGE_SHIFT = cython.declare(cython.int, PAGE_SHIFT)
_FIRST_CONTEXT = cython.declare(uint64_t, FIRST_CONTEXT)
_SLOT_BITS = cython.declare(cython.int, 15)


@cython.final
@cython.cclass
class PageFinder:
    """Remembers recent pages, so it gives most of them only once."""

    _store: bytearray
    _slots: cython.pointer[uint64_t]

    def __init__(self) -> None:
        self._store = bytearray(8 << _SLOT_BITS)
        self._slots = bytearray_words(self._store)

    def new_pages(self, batch: RunBatch, keys: dict[int, int]) -> list[tuple[int, int]]:
        """Pids and page numbers, for the pids in `keys`. Under a new key, all pages are new."""
        found: list[tuple[int, int]] = []
        if not len(batch):
            return found
        header_bytes: Bytes = batch.headers
        entry_bytes: Bytes = batch.entries
        headers = cython.cast(cython.pointer[Header], cython.address(header_bytes[0]))
        entries = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        chain_bytes: Bytes = batch.chains
        chains = cython.cast(cython.pointer[uint64_t], cython.address(chain_bytes[0]))
        key: uint64_t = 0
        index: cython.size_t
        at: uint64_t
        for index in range(len(header_bytes) // cython.sizeof(Header)):
            run: cython.pointer[Header] = headers + index
            if not index or run[0].pid != headers[index - 1].pid:
                key = keys.get(run[0].pid, 0)
            if not key:
                continue
            if self._is_new(key, run[0].ip):
                found.append((run[0].pid, run[0].ip >> _PAGE_SHIFT))
            for at in range(run[0].first, run[0].first + run[0].count):
                if self._is_new(key, entries[at].source):
                    found.append((run[0].pid, entries[at].source >> _PAGE_SHIFT))
                if self._is_new(key, entries[at].target):
                    found.append((run[0].pid, entries[at].target >> _PAGE_SHIFT))
            for at in range(run[0].chain_first, run[0].chain_first + run[0].chain_count):
                if chains[at] < _FIRST_CONTEXT and self._is_new(key, chains[at]):
                    found.append((run[0].pid, chains[at] >> _PAGE_SHIFT))
        return found

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _is_new(self, key: uint64_t, address: uint64_t) -> cython.bint:
        mark: uint64_t = scrambled((address >> _PAGE_SHIFT) + scrambled(key))
        slot: cython.pointer[uint64_t] = self._slots + (mark >> 64 - _SLOT_BITS)
        if slot[0] == mark:
            return False
        slot[0] = mark
        return True
