# A row of a table of symbols: SYMBOL_COLUMNS in table.py.
from libc.stdint cimport uint64_t

cdef struct Symbol:
    uint64_t start
    uint64_t size
    uint64_t name
    uint64_t rank
