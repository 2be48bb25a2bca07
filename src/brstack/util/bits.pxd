# The compiler's one-instruction operations, and a bytes object that is not zeroed first.
from libc.stdint cimport uint64_t

cdef extern from "Python.h" nogil:
    int leading_zeros "__builtin_clzll"(uint64_t word)
    int trailing_zeros "__builtin_ctzll"(uint64_t word)
    int count_ones "__builtin_popcountll"(uint64_t word)
    uint64_t swap_bytes "__builtin_bswap64"(uint64_t word)
    void prefetch "__builtin_prefetch"(const void *address)
    bint unlikely(uint64_t condition)
    size_t text_length "strnlen"(const char *text, size_t most)
    const bint HOST_IS_BIG_ENDIAN "PY_BIG_ENDIAN"

cdef extern from "Python.h":
    bytes new_bytes "PyBytes_FromStringAndSize"(const char *contents, Py_ssize_t size)
    char *bytes_start "PyBytes_AS_STRING"(bytes data)
    char *bytearray_start "PyByteArray_AS_STRING"(bytearray data)


cdef inline uint64_t *bytearray_words(bytearray data) noexcept:
    return <uint64_t *>bytearray_start(data)
