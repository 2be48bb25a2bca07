# The compiler's ordered loads and stores, which Python cannot express.
from libc.stdint cimport uint64_t

cdef extern from *:
    int ACQUIRE "__ATOMIC_ACQUIRE"
    int RELEASE "__ATOMIC_RELEASE"
    uint64_t load "__atomic_load_n"(uint64_t *word, int order)
    void store "__atomic_store_n"(uint64_t *word, uint64_t value, int order)
