# The functions of libdw that read call frame information. It is loaded at run time.
from libc.stdint cimport uint8_t, uint64_t
from libc.stdlib cimport free

# A Dwarf_Op.
cdef struct Operation:
    uint8_t code
    uint64_t first
    uint64_t second
    uint64_t offset

ctypedef int (*FindFrame)(size_t table, uint64_t address, void **frame) noexcept
ctypedef int (*DescribeFrame)(
    void *frame, uint64_t *start, uint64_t *end, uint8_t *is_signal
) noexcept
ctypedef int (*FindCfa)(void *frame, Operation **operations, size_t *count) noexcept
ctypedef int (*FindRegister)(
    void *frame, int number, Operation *room, Operation **operations, size_t *count
) noexcept
