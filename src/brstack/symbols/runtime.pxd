# What calling the C++ runtime's demangler needs of the C library.
from libc.stdlib cimport free
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

cdef extern from "<string.h>" nogil:
    size_t text_before "strcspn"(const char *text, const char *ends)

ctypedef char *(*Demangler)(const char *name, char *buffer, size_t *size, int *status) noexcept
