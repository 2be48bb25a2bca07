# What heap.py needs of the C library.
from libc.stdlib cimport free, malloc
from posix.mman cimport MADV_HUGEPAGE, madvise
