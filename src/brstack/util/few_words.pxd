# Room on the stack for one row of a table.
from libc.stdint cimport uint64_t

ctypedef uint64_t FewWords[8]
