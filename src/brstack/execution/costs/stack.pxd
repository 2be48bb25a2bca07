# A stack of open calls, and what the usual branches do to it. open_calls.py deals with the rest.
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from brstack.stream.call_matching cimport returns_from

# flow.py's Move and Landing.
cdef enum:
    CALL = 1
    RETURN = 2
    JUMP = 3
    UNWIND = 4
    FORWARD = 5
    INTERRUPT = 6
    STOP = 7
    CHARGE = 9
    MIDDLE = 0
    ENTRY = 1

# What flow.py makes of a branch. `function` and `landing` are the target's. A call returns to
# `size` bytes after its source, where the block has the rest `back`.
cdef struct Meaning:
    uint32_t edge
    uint32_t function
    uint32_t back
    uint8_t move
    uint8_t landing
    uint16_t size

# A branch that may open or close calls. `clock` counts the instructions up to and including it.
cdef struct Step:
    uint64_t clock
    uint64_t source
    uint64_t target
    uint64_t flags
    Meaning meaning

# `caller` is the depth of the frame that a return ends: this one, unless it is a tail call's.
cdef struct OpenCall:
    Step step
    uint32_t caller
    uint32_t calls

# Of one edge. `returns` are those of its calls that have no edge of their own. A `pending` cost
# counts unless the callee turns out to be open already. If the edge enters a stub that went on by
# the edge `forward`, the two together are the edge `joined`.
cdef struct Sums:
    uint64_t count
    uint64_t calls
    uint64_t returns
    uint64_t cost
    uint64_t pending
    uint32_t forward
    uint32_t joined

# The lowest frame stands for whatever runs when no call is open. `active` counts each function's
# frames. Only a partial stack has `charges`: a step for each edge with a pending cost.
cdef struct Stack:
    OpenCall *frames
    uint64_t top
    Sums *sums
    uint32_t *active
    Step *charges
    uint64_t charge_count

# A memo's cell for one branch, which takes `skipped` off the clock and then puts `added` on.
# `times` is 0 until it is filled in, and then one more than a count that its Sums have yet to get.
cdef struct Known:
    uint64_t source
    uint64_t target
    uint64_t flags
    uint64_t owner
    Meaning meaning
    uint32_t skipped
    uint32_t added
    uint64_t times

# One branch of a chunk's table. A plain one has no Move, and only adds `advance` to the clock.
cdef struct Tally:
    int64_t advance
    uint32_t count
    uint32_t is_plain


cdef inline void open_call(Stack *stack, const Step *step, uint64_t caller) noexcept:
    stack.top += 1
    cdef OpenCall *frame = stack.frames + stack.top
    frame.step, frame.caller, frame.calls = step[0], caller, 1
    stack.active[step.meaning.function] += 1


cdef inline void close_calls(Stack *stack, uint64_t depth, uint64_t clock) noexcept:
    """Ends the frames above a depth. A recursive call's cost is within the outer one's already."""
    cdef OpenCall *frame
    cdef Sums *sums
    while stack.top > depth:
        frame = stack.frames + stack.top
        stack.top -= 1
        sums = stack.sums + frame.step.meaning.edge
        sums.calls += frame.calls
        stack.active[frame.step.meaning.function] -= 1
        if stack.active[frame.step.meaning.function]:
            continue
        if not stack.charges:
            sums.cost += clock - frame.step.clock
            continue
        if not sums.pending:
            stack.charges[stack.charge_count] = frame.step
            stack.charge_count += 1
        sums.pending += clock - frame.step.clock


cdef inline uint64_t depth_of(const Stack *stack, uint64_t function, uint64_t lowest) noexcept:
    """Of the innermost frame that runs the function. If none does, it is above the top."""
    cdef uint64_t depth = stack.top + 1
    while depth > lowest:
        depth -= 1
        if stack.frames[depth].step.meaning.function == function:
            return depth
    return stack.top + 1


cdef inline bint jump(Stack *stack, const Step *step) noexcept:
    """A tail call, unless the function has jumped here itself: a loop takes no more frames."""
    cdef uint64_t caller = stack.frames[stack.top].caller
    cdef uint64_t depth = depth_of(stack, step.meaning.function, caller)
    if depth <= stack.top:
        close_calls(stack, depth, step.clock)
        stack.sums[step.meaning.edge].calls += step.meaning.landing == ENTRY
    elif stack.charges and not caller and step.meaning.landing != ENTRY:
        return False
    else:
        open_call(stack, step, caller)
        stack.frames[stack.top].step.meaning.move = JUMP
    return True


cdef inline bint forward(Stack *stack, const Step *step) noexcept:
    """A stub's frame ends, and the same site calls the function behind it."""
    cdef Step *made = &stack.frames[stack.top].step
    cdef Sums *sums = stack.sums + made.meaning.edge
    if made.meaning.move not in (CALL, JUMP) or sums.forward != step.meaning.edge + 1:
        return False
    close_calls(stack, stack.top - 1, step.clock)
    # The frame is used again where it lies: a copy would wait for these narrow stores.
    made.clock, made.target, made.meaning.landing = step.clock, step.target, ENTRY
    made.meaning.edge, made.meaning.function = sums.joined, step.meaning.function
    if made.meaning.move == JUMP:
        return jump(stack, made)
    stack.top += 1
    stack.active[step.meaning.function] += 1
    return True


cdef inline bint follow_usual(Stack *stack, const Step *step) noexcept:
    """False, with nothing done, if the step is not a usual one."""
    cdef uint64_t caller = stack.frames[stack.top].caller
    cdef const Step *made = &stack.frames[caller].step
    if step.meaning.move == CALL:
        open_call(stack, step, stack.top + 1)
        return True
    if step.meaning.move == FORWARD:
        return forward(stack, step)
    if step.meaning.move == JUMP:
        return jump(stack, step)
    if step.meaning.move != RETURN or made.meaning.move != CALL:
        return False
    if not returns_from(made.source, step.target):
        return False
    close_calls(stack, caller - 1, step.clock)
    return True
