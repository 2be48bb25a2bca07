# A call stack's frames and changes, and what a span means to it. frames.py documents them.
from libc.stdint cimport uint64_t

cdef struct Place:
    uint64_t address
    uint64_t function
    uint64_t label
    uint64_t is_entry
    uint64_t is_named
    uint64_t is_wanted
    # The frame that a return to here last resumed.
    uint64_t serial
    uint64_t depth

cdef struct StackFrame:
    uint64_t site
    uint64_t function
    uint64_t label
    uint64_t serial
    uint64_t is_interruption
    uint64_t is_wanted

cdef struct Effect:
    uint64_t instructions
    uint64_t action
    uint64_t site
    uint64_t place

cdef struct Change:
    uint64_t kept
    uint64_t opened
    uint64_t label
    uint64_t instruction
    uint64_t time
    uint64_t entries
    uint64_t is_wanted
