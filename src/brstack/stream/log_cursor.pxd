# A place in a run's branches, as a running thread logs them.
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.stdint cimport int32_t, uint32_t, uint64_t

from brstack.model.layout cimport Entry, Header

# A site is twice an index into a table of branches, plus one if the next target replaces that one's.
cdef struct LogCursor:
    uint32_t *site
    uint64_t *target


# A branch in code that processes share, at different addresses. The top bits of a place number its
# module, and the place plus that module's origin in a process is the address there.
cdef struct Site:
    uint64_t place
    int32_t distance
    uint32_t flags

cdef enum:
    MODULE_SHIFT = 48


cdef inline LogCursor cursor_at(size_t address, const Header *run) noexcept nogil:
    return LogCursor(<uint32_t *>(address + run.first), <uint64_t *>(address + run.chain_first))


cdef inline Entry entry_of(uint32_t site, uint64_t target, bytearray sites, bytes origins) noexcept:
    """The branch that a logged site stands for in one process. `sites` is a table of Site."""
    cdef uint64_t last = PyByteArray_GET_SIZE(sites) // sizeof(Site) - 1
    cdef const Site *known = <Site *>PyByteArray_AS_STRING(sites) + min(<uint64_t>(site >> 1), last)
    cdef uint64_t last_module = PyBytes_GET_SIZE(origins) // 8 - 1
    cdef uint64_t module = min(known.place >> MODULE_SHIFT, last_module)
    cdef uint64_t source = known.place + (<uint64_t *>PyBytes_AS_STRING(origins))[module]
    cdef uint64_t direct = source + known.distance
    return Entry(source, direct ^ (direct ^ target) & -<uint64_t>(site & 1), known.flags)


cdef inline void expand(Entry *entry, LogCursor log, uint64_t count, bytearray sites) noexcept:
    """For sites that number a table of entries. Reads one word beyond the targets."""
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
