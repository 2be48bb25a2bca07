# Prints a number, for the loops that write text. Give a constant base: division by that is cheap.
from libc.stdint cimport int64_t, uint64_t


cdef inline uint64_t put_number(
    char *out, uint64_t value, uint64_t base, uint64_t width, char pad
) noexcept nogil:
    """Writes at most 20 digits, in base 10 or 16, after `pad` up to `width`. Returns the length."""
    cdef uint64_t digits = 1, bound = base, place
    while value >= bound and digits < (20 if base == 10 else 16):
        digits, bound = digits + 1, bound * base
    width = max(width, digits)
    for place in range(width - digits):
        out[place] = pad
    for place in range(digits):
        out[width - 1 - place] = value % base + (48 if value % base < 10 else 87)
        value //= base
    return width


cdef inline uint64_t put_signed(char *out, int64_t value) noexcept nogil:
    """Writes at most 20 characters, in base 10. Returns the length."""
    if value >= 0:
        return put_number(out, value, 10, 0, 0)
    out[0] = b"-"
    return 1 + put_number(out + 1, -<uint64_t>value, 10, 0, 0)
