# Up to 64 words of one of a chunk's streams, as the decoder works through them.
from libc.stdint cimport uint16_t, uint32_t, uint64_t

from brstack.formats.trace.edges cimport context_of, history_after

# `misses` has a bit for each word whose guess is wrong, and `stored` has the numbers of those. A
# guess has a tag above its number. Guesses are mended only once the group is done.
cdef struct Group:
    uint64_t size
    uint64_t history
    uint64_t misses
    uint16_t *stored
    uint64_t *mend
    uint32_t *guesses
    uint16_t *tags
    uint64_t *words


cdef inline uint64_t next_word(Group *group) noexcept nogil:
    cdef uint64_t context = context_of(group.history)
    cdef uint32_t guess
    if group.misses & 1:
        guess = <uint32_t>group.tags[group.stored[0]] << 16 | group.stored[0]
        group.mend[0] = context << 32 | guess
        group.stored += 1
        group.mend += 1
    else:
        guess = group.guesses[context]
    group.misses >>= 1
    group.history = history_after(group.history, guess >> 16)
    return group.words[guess & 0xFFFF]
