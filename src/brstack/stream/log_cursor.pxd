# A place in a run's branches, as a running thread logs them.
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE
from libc.stdint cimport uint32_t, uint64_t

from brstack.model.layout cimport Entry, Header

# A site is twice an index into a table of entries, plus one if the next target replaces that entry's.
cdef struct LogCursor:
    const uint32_t *site
    const uint64_t *target


cdef inline LogCursor cursor_at(size_t address, const Header *run) noexcept nogil:
    return LogCursor(<uint32_t *>(address + run.first), <uint64_t *>(address + run.chain_first))


cdef inline uint32_t take_site(LogCursor *cursor, uint64_t *target) noexcept nogil:
    """Moves on by one branch. `target` is 0 if the site has its own."""
    cdef uint32_t site = cursor.site[0]
    target[0] = cursor.target[0] & -<uint64_t>(site & 1)
    cursor.site += 1
    cursor.target += site & 1
    return site


cdef inline Entry entry_of(uint32_t site, uint64_t target, bytearray sites) noexcept:
    cdef uint64_t count = PyByteArray_GET_SIZE(sites) // sizeof(Entry)
    cdef Entry entry = (<Entry *>PyByteArray_AS_STRING(sites))[min(<uint64_t>(site >> 1), count - 1)]
    entry.target = entry.target & <uint64_t>(site & 1) - 1 | target
    return entry
