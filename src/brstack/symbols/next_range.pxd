# The type of libdw's dwarf_ranges, which die_ranges.py calls through a pointer.
from libc.stdint cimport uint64_t

ctypedef Py_ssize_t (*NextRange)(
    size_t die, Py_ssize_t at, uint64_t *base, uint64_t *start, uint64_t *end
) noexcept
