# Writes hex for stacks.py. `digits` holds the two digits of each byte. Each may write too much.
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from brstack.util.bits cimport leading_zeros


cdef inline void put_four(char *out, uint64_t number, char *digits) noexcept:
    """Its low 16 bits."""
    memcpy(out, digits + 2 * (number >> 8 & 0xFF), 2)
    memcpy(out + 2, digits + 2 * (number & 0xFF), 2)


cdef inline int64_t put_short(char *out, uint64_t number, char *digits) noexcept:
    """A number of up to 16 bits, with no leading zeros. Returns the length."""
    cdef int64_t size = 1 + (number > 0xF) + (number > 0xFF) + (number > 0xFFF)
    put_four(out, number << 16 - 4 * size, digits)
    return size


cdef inline char *put_hex(char *out, uint64_t number, char *digits) noexcept:
    """Any number, with no leading zeros. Returns the end."""
    cdef int zeros = leading_zeros(number | 1) & 60, at
    for at in range(4):
        put_four(out + 4 * at, number << zeros >> 48 - 16 * at, digits)
    return out + (16 - (zeros >> 2))
