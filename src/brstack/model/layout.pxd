# The flat arrays of a RunBatch, for compiled loops. runs.py documents the fields.
from libc.stdint cimport uint64_t

ctypedef const unsigned char[::1] Bytes
ctypedef unsigned char[::1] WritableBytes

cdef struct Entry:
    uint64_t source
    uint64_t target
    uint64_t flags

cdef struct Header:
    uint64_t time
    uint64_t pid
    uint64_t tid
    uint64_t cpu
    uint64_t event
    uint64_t ip
    uint64_t period
    uint64_t addr
    uint64_t flags
    uint64_t hw_index
    uint64_t first
    uint64_t count
    uint64_t chain_first
    uint64_t chain_count
