from libc.stdint cimport uint64_t


cdef inline uint64_t put_decimal(char *out, uint64_t value) noexcept nogil:
    """Writes at most 20 digits, and returns how many."""
    cdef uint64_t digits = 1, bound = 10, place
    while value >= bound and digits < 20:
        digits, bound = digits + 1, bound * 10
    for place in range(digits):
        out[digits - 1 - place] = 48 + value % 10
        value //= 10
    return digits
