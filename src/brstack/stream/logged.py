# cython: boundscheck=False
"""Runs whose branches still lie in a thread's log, which a trace's encoder can read as it is."""

import struct
from typing import NamedTuple

import cython
from cython.cimports.brstack.model.layout import Entry, Header
from cython.cimports.brstack.stream.log_cursor import cursor_at, entry_of
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, new_bytes
from cython.cimports.libc.stdint import uint64_t

from brstack.model.runs import RunBatch

# A Site of log_cursor.pxd.
SITE = struct.Struct("=QiI")


class LoggedRuns(NamedTuple):
    """Runs in the software engine's compact form, which spares a trace a copy of each branch.

    A run's sites lie `first` bytes past `address`, and its targets `chain_first` bytes.

    No run is longer than 4,096 branches. The log may soon be overwritten.
    """

    headers: bytes
    address: int
    # What the sites stand for: see log_cursor.pxd.
    sites: bytearray
    origins: bytes
    branches: int


def expanded(runs: LoggedRuns) -> RunBatch:
    headers = bytearray(runs.headers)
    entries = new_bytes(cython.NULL, runs.branches * cython.sizeof(Entry))
    header = cython.cast(cython.pointer[Header], bytearray_start(headers))
    entry = cython.cast(cython.pointer[Entry], bytes_start(entries))
    sites: bytearray = runs.sites
    origins: bytes = runs.origins
    address: cython.size_t = runs.address
    done: uint64_t = 0
    run: uint64_t
    index: uint64_t
    for run in range(len(headers) // cython.sizeof(Header)):
        log = cursor_at(address, header + run)
        for index in range(header[run].count):
            entry[done + index] = entry_of(log.site[index], log.target[0], sites, origins)
            log.target += log.site[index] & 1
        header[run].first, header[run].chain_first = done, 0
        done += header[run].count
    return RunBatch(headers, entries)
