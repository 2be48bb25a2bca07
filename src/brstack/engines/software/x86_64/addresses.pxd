cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from brstack.engines.software.x86_64.steps cimport FlowStep
from brstack.engines.software.x86_64.writer cimport CodeWriter, Stamp

# Registers, by their numbers in instructions.
cdef enum:
    RCX = 1
    RBP = 5
    RSI = 6
    RDI = 7
    R10 = 10

@cython.final
cdef class AddressWriter:
    cdef CodeWriter writer
    cdef uint64_t base
    cdef uint64_t bias
    cdef uint64_t origin
    cdef uint32_t bias_at
    cdef int placement

    cdef void use(self, object module, uint64_t base)
    cdef void load(self, uint32_t register, uint64_t address) noexcept
    cdef void copy_relative(self, FlowStep *step, const uint8_t *code, uint64_t address, bint swapped)
    cdef bint must_borrow(self, FlowStep *step, const uint8_t *code, uint64_t address) noexcept
    cdef void verify(self, uint64_t address, uint32_t otherwise)
    cdef void load_target(self, FlowStep *step, const uint8_t *code, uint64_t address)
    cdef bint is_near(self, uint64_t address) noexcept
    cdef bint is_low(self, uint64_t address) noexcept
    cdef int64_t load_base(self, uint32_t register, uint64_t address) noexcept
    cdef void put(self, uint64_t code, uint32_t size) noexcept
    cdef void put_relative(self, uint32_t opcode, uint32_t register, uint32_t offset) noexcept
    cdef void put_changed(self, FlowStep *step, const uint8_t *code, uint32_t extension, uint32_t form, uint32_t distance) noexcept
