# Prints a number in decimal, for the loops that write text.
from libc.stdint cimport uint64_t


cdef inline uint64_t put_padded(char *out, uint64_t value, uint64_t width, char pad) noexcept nogil:
    """Writes at most 20 digits, with `pad` before them up to `width`, and returns the length."""
    cdef uint64_t digits = 1, bound = 10, place
    while value >= bound and digits < 20:
        digits, bound = digits + 1, bound * 10
    width = max(width, digits)
    for place in range(width - digits):
        out[place] = pad
    for place in range(digits):
        out[width - 1 - place] = 48 + value % 10
        value //= 10
    return width


cdef inline uint64_t put_decimal(char *out, uint64_t value) noexcept nogil:
    return put_padded(out, value, 0, 0)
