# A place in a run's branches, as a running thread logs them.
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE
from libc.stdint cimport uint32_t, uint64_t

from brstack.model.layout cimport Entry, Header

# A site is twice an index into a table of entries, plus one if the next target replaces that entry's.
cdef struct LogCursor:
    uint32_t *site
    uint64_t *target


cdef inline LogCursor cursor_at(size_t address, const Header *run) noexcept nogil:
    return LogCursor(<uint32_t *>(address + run.first), <uint64_t *>(address + run.chain_first))


cdef inline Entry entry_of(uint32_t site, uint64_t target, bytearray sites) noexcept:
    cdef Entry entry
    expand(&entry, LogCursor(&site, &target), 1, sites)
    return entry


cdef inline void expand(Entry *entry, LogCursor log, uint64_t count, bytearray sites) noexcept:
    """Reads one word beyond the targets."""
    cdef const Entry *table = <Entry *>PyByteArray_AS_STRING(sites)
    cdef uint64_t last = PyByteArray_GET_SIZE(sites) // sizeof(Entry) - 1
    cdef uint64_t index, site
    cdef const Entry *known
    for index in range(count):
        site = log.site[index]
        known = table + min(site >> 1, last)
        entry[index].source = known.source
        entry[index].target = known.target ^ (known.target ^ log.target[0]) & -(site & 1)
        entry[index].flags = known.flags
        log.target += site & 1
