# What reading names and calling the C++ runtime's demangler need of the C library.
from libc.stdlib cimport free
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

cdef extern from "<string.h>" nogil:
    size_t text_before "strcspn"(const char *text, const char *ends)
    size_t bounded_length "strnlen"(const char *text, size_t most)

ctypedef char *(*Demangler)(const char *name, char *buffer, size_t *size, int *status) noexcept
