# A hash table in which compiled loops keep what took Python to work out.
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from posix.mman cimport MADV_HUGEPAGE, madvise

from brstack.util.hashing cimport scrambled

# `owner` is the last word of the key, and is 0 only in a free cell.
cdef struct Cell:
    uint64_t first
    uint64_t second
    uint64_t third
    uint64_t owner
    uint64_t[4] values

cdef struct Memo:
    Cell *cells
    uint64_t mask
    uint64_t used
    void *memory


cdef inline void release(Memo *memo) noexcept:
    free(memo.memory)
    memo.memory = NULL


cdef inline int _allocate(Memo *memo, uint64_t count) except -1:
    cdef void *memory = calloc(count + 1, sizeof(Cell))
    if not memory:
        raise MemoryError
    # With small pages, a large table misses the TLB more often than not.
    if count >= 1 << 16:
        madvise(<void *>(<size_t>memory & ~<size_t>0xFFF), count * sizeof(Cell), MADV_HUGEPAGE)
    memo.memory, memo.mask = memory, count - 1
    memo.cells = <Cell *>((<size_t>memory + 63) & ~<size_t>63)
    return 0


cdef inline int clear(Memo *memo) except -1:
    cdef void *old = memo.memory
    _allocate(memo, 256)
    memo.used = 0
    free(old)
    return 0


cdef inline uint64_t _hash(
    uint64_t first, uint64_t second, uint64_t third, uint64_t owner
) noexcept nogil:
    return scrambled(first ^ second << 24 ^ third << 13 ^ owner << 5) >> 40


cdef inline Cell *home(
    Memo *memo, uint64_t first, uint64_t second, uint64_t third, uint64_t owner
) noexcept nogil:
    """Where the search for a key starts: the cell to prefetch."""
    return memo.cells + (_hash(first, second, third, owner) & memo.mask)


cdef inline Cell *find(
    Memo *memo, uint64_t first, uint64_t second, uint64_t third, uint64_t owner
) noexcept nogil:
    """The key's cell, or else a free one."""
    cdef uint64_t index = _hash(first, second, third, owner)
    cdef Cell *cell
    while True:
        cell = memo.cells + (index & memo.mask)
        if not (cell.first ^ first | cell.second ^ second | cell.third ^ third | cell.owner ^ owner):
            return cell
        if not cell.owner:
            return cell
        index += 1


cdef inline Cell *claim(
    Memo *memo, uint64_t first, uint64_t second, uint64_t third, uint64_t owner
) except NULL:
    """The key's cell, made if need be. The others may move."""
    cdef Memo old = memo[0]
    cdef Cell *cell
    cdef uint64_t index
    # Small tables stay sparse, since a second probe is a mispredicted branch.
    if memo.used * (8 if memo.mask < 1 << 16 else 2) > memo.mask:
        _allocate(memo, 2 * old.mask + 2)
        for index in range(old.mask + 1):
            cell = old.cells + index
            if cell.owner:
                find(memo, cell.first, cell.second, cell.third, cell.owner)[0] = cell[0]
        free(old.memory)
    cell = find(memo, first, second, third, owner)
    memo.used += not cell.owner
    cell.first, cell.second, cell.third, cell.owner = first, second, third, owner
    return cell
