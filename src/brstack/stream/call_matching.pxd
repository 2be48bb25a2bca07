# The rule that matches returns with calls, for `-j stack` and for a trace's call stacks.
from libc.stdint cimport uint64_t

from brstack.model.layout cimport Entry


cdef inline bint returns_from(uint64_t site, uint64_t target) noexcept nogil:
    """Whether a return to `target` ends a call made at `site`. No call is over 15 bytes long."""
    return target - site - 1 < 15


cdef inline uint64_t depth_after(
    const Entry *calls, uint64_t depth, const Entry *branch, bint is_call, bint is_return
) noexcept nogil:
    """How many calls are open after a branch. If that is one more, the caller pushes the branch.

    A return ends its own call, and any above it that a longjmp or an exception left open. One that
    matches no call, such as a retpoline's, ends none.
    """
    cdef uint64_t level = depth
    if is_call:
        # A call to the next instruction only fetches its own address.
        return depth + (branch.target - branch.source not in (4, 5))
    while is_return and level:
        level -= 1
        if returns_from(calls[level].source, branch.target):
            return level
    return depth
