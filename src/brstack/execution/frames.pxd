# The records from which call_stack.py rebuilds a thread's call stack.
from libc.stdint cimport uint64_t

# An address that a branch lands at. stack_effects.py numbers functions and labels.
cdef struct Place:
    uint64_t address
    uint64_t function
    uint64_t label
    # Whether it is a function's first instruction, has a symbol, and is `trace --function`'s.
    uint64_t is_entry
    uint64_t is_named
    uint64_t is_wanted
    # The frame that a return to here last resumed.
    uint64_t serial
    uint64_t depth

# An open call. `site` is the calling instruction, and no other frame ever has its `serial`.
cdef struct StackFrame:
    uint64_t site
    uint64_t function
    uint64_t label
    uint64_t serial
    uint64_t is_interruption
    uint64_t is_wanted

# What one span does to the stack: an Action, made at `site`, that lands at a Place's number.
cdef struct Effect:
    uint64_t instructions
    uint64_t action
    uint64_t site
    uint64_t place

# call_stack.py's result, which its first lines explain.
cdef struct Change:
    uint64_t kept
    uint64_t opened
    uint64_t label
    uint64_t instruction
    uint64_t time
    uint64_t entries
    uint64_t is_wanted
    uint64_t began_earlier

# A row of call_rows.py.
cdef struct ClosedCall:
    uint64_t label
    uint64_t depth
    uint64_t start_instruction
    uint64_t end_instruction
    uint64_t start_time
    uint64_t end_time
    uint64_t began_earlier

# For call_tally.py: how many calls a series has, and the longest of them.
cdef struct Longest:
    uint64_t calls
    uint64_t length
    uint64_t tid
    uint64_t start
    uint64_t end

# How many of a series' calls have one length.
cdef struct Frequency:
    uint64_t series
    uint64_t length
    uint64_t calls

cdef extern from "Python.h":
    # Cuts a new bytes object short without copying it. It keeps its memory until it is freed.
    void shorten "Py_SET_SIZE"(bytes data, Py_ssize_t size)
