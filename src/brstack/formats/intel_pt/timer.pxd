cimport cython
from libc.stdint cimport uint64_t

@cython.final
cdef class Timer:
    # The latest AUXTRACE record's full TSC, which gives the byte that TSC packets lack.
    cdef uint64_t reference
    # Nanoseconds since the latest TSC packet, and how many may pass before the deadline.
    cdef double elapsed
    cdef double allowed
    cdef double cycle_length
    cdef uint64_t deadline
    cdef uint64_t tsc_time
    cdef uint64_t floor
    # The latest MTC payload, which of its bits are known, and when it came.
    cdef uint64_t mtc
    cdef uint64_t mtc_mask
    cdef double mtc_elapsed
    # The clock, and in nanoseconds, a tick of the TSC and of the crystal.
    cdef uint64_t multiplier
    cdef uint64_t shift
    cdef uint64_t zero
    cdef double tick
    cdef double crystal_tick
    cdef double base_ratio
    cdef uint64_t mtc_shift

    cdef uint64_t now(self) noexcept
    cdef void set_deadline(self, uint64_t time) noexcept
    cdef void on_tsc(self, uint64_t payload) noexcept
    cdef void on_tma(self, uint64_t payload) noexcept
    cdef void on_cbr(self, uint64_t payload) noexcept
    cdef void on_mtc(self, uint64_t payload) noexcept
