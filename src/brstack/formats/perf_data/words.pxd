# A record's fields, in either byte order and at any alignment.
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from brstack.util.bits cimport HOST_IS_BIG_ENDIAN, swap_bytes

# A sample that is next in time. `mode` is its cpumode, and `event` is -1 if that is unknown.
cdef struct Located:
    const unsigned char *record
    int64_t size
    uint64_t mode
    int64_t event


cdef inline uint64_t word_at(const unsigned char *record, int64_t index, bint big) noexcept nogil:
    cdef uint64_t word
    memcpy(&word, record + 8 * index, 8)
    return swap_bytes(word) if big != HOST_IS_BIG_ENDIAN else word
