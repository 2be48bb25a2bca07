cimport cython
from libc.stdint cimport int16_t, uint8_t, uint32_t, uint64_t

# Where a template lies, and the program's place there.
cdef struct CodePiece:
    uint64_t place
    uint32_t offset
    uint32_t stamp
    uint32_t steps_before

# Most pieces are kept as their difference from the one before.
cdef struct PieceStep:
    int16_t place
    uint8_t offset
    uint8_t stamp

cdef struct PackedHole:
    uint32_t position
    uint32_t size
    uint32_t argument
    uint32_t relative_to

@cython.final
cdef class Stamp:
    cdef bytes code
    cdef bytes holes
    cdef uint32_t hole_count
    cdef uint32_t size
    cdef uint32_t number

@cython.final
cdef class CodeWriter:
    cdef uint8_t *window
    cdef readonly uint32_t top
    cdef readonly uint32_t bottom
    cdef list templates
    cdef list stub_areas
    cdef bytearray pieces
    cdef bytearray steps
    cdef CodePiece last
    cdef uint32_t last_whole

    cpdef Stamp register(self, object template)
    cdef void fill(self, Stamp stamp, uint32_t offset, uint64_t a, uint64_t b, uint64_t c, uint64_t d) noexcept
    cdef void mark(self, Stamp stamp, uint64_t place)
    cdef uint32_t emit(self, Stamp stamp, uint64_t place, uint64_t a=*, uint64_t b=*, uint64_t c=*, uint64_t d=*)
    cdef uint32_t emit_patchable(self, Stamp stamp, uint64_t place)
    cdef void align(self, uint32_t size) noexcept
    cdef void append(self, const uint8_t *code, uint32_t size) noexcept
    cdef void copy(self, Stamp stamp, uint64_t place, const uint8_t *code, uint32_t size)
    cdef uint32_t emit_stub(self, uint64_t place, uint32_t resume, uint64_t reason) noexcept
    cdef void point(self, uint32_t end, uint32_t target) noexcept
    cdef void overwrite_with_jump(self, uint32_t offset, uint32_t target) noexcept
