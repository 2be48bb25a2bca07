cimport cython
from libc.stdint cimport uint64_t

from brstack.formats.intel_pt.steps cimport Step, StepCache
from brstack.formats.intel_pt.timer cimport Timer
from brstack.model.layout cimport Entry, Header

cdef enum:
    # It holds the calls that returns can refer to, with scratch space above them.
    CALL_RING = 128

@cython.final
cdef class Walker:
    cdef StepCache steps
    cdef Timer timer
    cdef object code
    cdef uint64_t version
    cdef bint keeps_runs
    cdef bint checks_cyc
    # The next packet, the next instruction, and the address that packets are relative to.
    cdef uint64_t offset
    cdef uint64_t ip
    cdef uint64_t last_ip
    cdef uint64_t instructions
    cdef bint is_running
    # While it is not running, whether `follow` passes over TNTs and TIPs, or stops at them.
    cdef bint skips_bits
    cdef bint skips_targets
    # Bits not yet used, at the top of the word. They wait if a TIP must come first.
    cdef uint64_t bits
    cdef uint64_t bit_count
    # The branch that awaits a TIP.
    cdef bint needs_target
    cdef uint64_t source
    cdef uint64_t flags
    cdef uint64_t idle_steps
    cdef uint64_t[CALL_RING] calls
    cdef uint64_t top
    cdef uint64_t depth
    # The open run, and the batch so far.
    cdef Header run
    cdef uint64_t run_flags
    cdef uint64_t entry_flags
    cdef bytearray header_storage
    cdef uint64_t run_count
    cdef bytearray entry_storage
    cdef Entry *entries
    cdef uint64_t count

    cdef bint is_settled(self) noexcept
    cdef bint is_full(self) noexcept
    cdef void use(self, code)
    cdef void begin(self, uint64_t pid, uint64_t tid, uint64_t run_flags)
    cdef void end(self)
    cdef void jump(self, uint64_t source, uint64_t target, uint64_t flags)
    cdef object take(self)
    cdef void make_room(self, uint64_t count)
    cdef int follow(self, const unsigned char *data, uint64_t end) except -1
    cdef int go(self, uint64_t goal, uint64_t address) except -1
    cdef bint leads_to(self, uint64_t address) except -1
    cdef inline int note_time(self) except -1
    cdef int use_bits(self) except -1
    cdef inline int use_bits_as(self, uint64_t goal) except -1
    cdef inline int reach_indirect_branch(self) except -1
    cdef inline Step *apply(self, uint64_t goal, uint64_t address) except NULL
    cdef inline int finish(self, Step *step) except -1
    cdef inline uint64_t pop(self) noexcept
    cdef inline void add(self, uint64_t source, uint64_t target, uint64_t flags) noexcept
    cdef uint64_t pass_long_cyc(self, const unsigned char *packet, uint64_t room) noexcept
    cdef int fail(self, Step *step, uint64_t address) except -1
    cdef int cut(self, uint64_t flags) except -1
