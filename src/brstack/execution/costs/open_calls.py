# cython: boundscheck=False
"""Keeps a thread's open calls through longjmp, exceptions, signals and gaps.

Unlike execution/call_stack.py, it keeps the frame of a function that has made a tail call, and can
start in the middle of a stack. That lets each chunk of a trace be summed by itself, on any core.
"""

from __future__ import annotations

import cython
from cython.cimports.brstack.execution.costs.stack import (
    CALL,
    CHARGE,
    ENTRY,
    FORWARD,
    INTERRUPT,
    JUMP,
    MIDDLE,
    RETURN,
    STOP,
    UNWIND,
    OpenCall,
    Stack,
    Step,
    Sums,
    close_calls,
    depth_of,
    follow_usual,
    forward,
    jump,
    open_call,
)
from cython.cimports.brstack.model.layout import Bytes
from cython.cimports.brstack.stream.call_matching import returns_from
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.execution.costs.flow import Flow
from brstack.execution.stack_effects import SITE_OFFSET
from brstack.model.errors import LimitError

_SITE_OFFSET = cython.declare(uint64_t, SITE_OFFSET)
_DEEPEST = cython.declare(uint64_t, 1 << 22)
_STEPS_AT_ONCE = cython.declare(uint64_t, 64)


@cython.final
@cython.cclass
class OpenCalls:
    """Owns the Stack at `address`.

    One that `is_partial` does not know what lies below its frames. It settles the calls that begin
    and end in its sight, and leaves the other steps over, for the thread's whole stack to follow.
    """

    address = cython.declare(cython.size_t, visibility="readonly")
    _own: Stack
    _stack: cython.pointer[Stack]
    _flow: Flow
    _is_partial: cython.bint
    _frames: bytearray
    _active: bytearray
    _charges: bytearray
    _left_over: bytearray
    # The thread's own clock, which leaves out its finished interruptions, and how far that is
    # ahead of the steps' clock.
    _clock: uint64_t
    _shift: uint64_t
    # Whether the thread is at a gap, and where it stopped, or 0 if it may have gone anywhere.
    _is_stopped: cython.bint
    _end: uint64_t

    def __init__(self, flow: Flow, is_partial: bool = False) -> None:
        self._flow, self._is_partial, self._is_stopped = flow, is_partial, True
        self._frames, self._active = bytearray(), bytearray()
        self._charges, self._left_over = bytearray(), bytearray()
        self._stack = cython.address(self._own)
        self.address = cython.cast(cython.size_t, self._stack)
        self.prepare(0)

    @cython.ccall
    def prepare(self, steps: uint64_t) -> cython.int:
        """Makes room for so many more steps, and for the edges and functions that the flow has."""
        own = self._stack
        if own[0].top > _DEEPEST:
            raise LimitError(f"the trace's calls nest more than {_DEEPEST:,} deep")
        frames: uint64_t = own[0].top + steps + 1
        start = _enlarged(self._frames, frames * cython.sizeof(OpenCall))
        own[0].frames = cython.cast(cython.pointer[OpenCall], start)
        start = _enlarged(self._active, 4 * (len(self._flow.function_numbers) + 1))
        own[0].active = cython.cast(cython.pointer[uint32_t], start)
        own[0].sums = cython.cast(cython.pointer[Sums], bytearray_start(self._flow.sums))
        if self._is_partial:
            start = _enlarged(self._charges, (own[0].charge_count + frames) * cython.sizeof(Step))
            own[0].charges = cython.cast(cython.pointer[Step], start)
        return 0

    def follow_unusual(self, step: bytes) -> None:
        """For a partial stack: takes a step that `follow_usual` did not."""
        self._take(cython.cast(cython.pointer[Step], bytes_start(step)))

    def take_left_over(self) -> bytes:
        """The steps that it could not settle, which end with the calls that are still open."""
        self.prepare(0)
        self._give_up()
        steps = bytes(self._left_over)
        self._left_over.clear()
        self._own.frames[0].step.meaning.function = 0
        return steps

    def follow_stretch(self, steps: Bytes, first: uint64_t, last: uint64_t) -> None:
        """Follows what was left over from the time between two readings of the steps' clock."""
        given = cython.cast(cython.pointer[Step], cython.address(steps[0]))
        self._shift = self._clock - first
        index: uint64_t
        for index in range(len(steps) // cython.sizeof(Step)):
            if not index % _STEPS_AT_ONCE:
                self.prepare(_STEPS_AT_ONCE)
            step: Step = given[index]
            if step.meaning.move == CHARGE:
                is_recursive: cython.bint = self._own.active[step.meaning.function] != 0
                self._own.sums[step.meaning.edge].cost += 0 if is_recursive else step.clock
                continue
            step.clock += self._shift
            if not follow_usual(self._stack, cython.address(step)):
                self._take(cython.address(step))
        self._clock = last + self._shift

    def lose_track(self) -> None:
        """The thread runs unrecorded."""
        self._is_stopped, self._end = True, 0

    def close(self) -> None:
        """The thread ends, or runs a new program."""
        self.prepare(0)
        self._close(0, self._clock)

    def forked(self) -> OpenCalls:
        """A new process is within the same calls, but has not made them again."""
        child: OpenCalls = OpenCalls(self._flow)
        child._frames, child._active = self._frames.copy(), self._active.copy()
        child._own.top = self._own.top
        child.prepare(0)
        depth: uint64_t
        for depth in range(self._own.top + 1):
            child._own.frames[depth].step.clock = child._own.frames[depth].calls = 0
        return child

    @cython.cfunc
    def _take(self, step: cython.pointer[Step]) -> cython.int:
        move: uint64_t = step[0].meaning.move
        if move == FORWARD:
            return self._forward(step)
        if move == RETURN:
            return self._return(step)
        if move == UNWIND:
            return self._unwind(step)
        if self._is_partial:
            return self._leave_over(step)
        if move == INTERRUPT:
            self._interrupt(step, step[0].source)
        elif move == STOP:
            self._is_stopped, self._end = True, step[0].source
        elif self._is_stopped:
            self._is_stopped = False
            self._resume(step)
        return 0

    @cython.cfunc
    def _forward(self, step: cython.pointer[Step]) -> cython.int:
        made = self._own.frames[self._own.top].step.meaning
        if made.move in (CALL, JUMP):
            joined: uint32_t = self._flow.joined(made.edge, step[0].meaning.edge)
            self.prepare(0)
            sums = self._own.sums + made.edge
            sums[0].forward, sums[0].joined = step[0].meaning.edge + 1, joined
            return forward(self._stack, step)
        return self._leave_over(step) if self._is_partial else self._settle(self._own.top, step)

    @cython.cfunc
    def _return(self, step: cython.pointer[Step]) -> cython.int:
        caller: uint64_t = self._own.frames[self._own.top].caller
        is_called: cython.bint = self._own.frames[caller].step.meaning.move == CALL
        if is_called and step[0].meaning.landing == ENTRY:
            return jump(self._stack, step)  # a retpoline
        depth: uint64_t = self._caller_of(step)
        if depth:
            return self._settle(depth - 1, step)
        if self._is_partial:
            return self._leave_over(step)
        if is_called:
            return self._unwind(step)  # a switch of coroutines
        return self._settle(caller, step)  # from a signal handler, or to an unrecorded caller

    @cython.cfunc
    def _unwind(self, step: cython.pointer[Step]) -> cython.int:
        depth: uint64_t = depth_of(self._stack, step[0].meaning.function, 0)
        if depth <= self._own.top:
            return self._close(depth, step[0].clock)
        return self._leave_over(step) if self._is_partial else jump(self._stack, step)

    @cython.cfunc
    def _resume(self, step: cython.pointer[Step]) -> cython.int:
        """After a gap: the thread goes on, enters or leaves a signal handler, or is elsewhere."""
        if self._end and self._end - step[0].target <= _SITE_OFFSET:
            return 0  # a restarted system call begins a little earlier
        depth: uint64_t = self._caller_of(step)
        if depth:
            return self._settle(depth - 1, step)
        if self._end and step[0].meaning.landing != MIDDLE:
            return self._interrupt(step, self._end)
        depth = depth_of(self._stack, step[0].meaning.function, 0)
        return self._settle(depth if depth <= self._own.top else 0, step)

    @cython.cfunc
    def _interrupt(self, step: cython.pointer[Step], resumes_at: uint64_t) -> cython.int:
        """A handler is no part of the calls that it interrupts, and its own are not recursive."""
        self._add_active(-1)
        step[0].meaning.move, step[0].source = INTERRUPT, resumes_at - _SITE_OFFSET
        open_call(self._stack, step, self._own.top + 1)
        self._own.active[step[0].meaning.function] -= 1
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def _add_active(self, change: cython.int) -> cython.void:
        """For the frames since the latest interruption."""
        depth: uint64_t = self._own.top
        while depth and self._own.frames[depth].step.meaning.move != INTERRUPT:
            self._own.active[self._own.frames[depth].step.meaning.function] += change
            depth -= 1

    @cython.cfunc
    @cython.exceptval(check=False)
    def _caller_of(self, step: cython.pointer[Step]) -> uint64_t:
        """The depth of the frame that returns to this target, or 0."""
        depth: uint64_t = self._own.frames[self._own.top].caller
        while depth:
            made = cython.address(self._own.frames[depth].step)
            # A function may begin right after a call that never returns.
            if step[0].meaning.landing == ENTRY:
                is_resumed: cython.bint = step[0].target == made[0].source + _SITE_OFFSET
                if is_resumed and made[0].meaning.move == INTERRUPT:
                    break
            elif returns_from(made[0].source, step[0].target):
                break
            depth = self._own.frames[depth - 1].caller
        return depth

    @cython.cfunc
    def _settle(self, depth: uint64_t, step: cython.pointer[Step]) -> cython.int:
        """Goes on at a depth. A frame that no call made stands for whichever function runs."""
        self._close(depth, step[0].clock)
        meaning = cython.address(self._own.frames[depth].step.meaning)
        if meaning[0].move not in (CALL, JUMP):
            meaning[0].function = step[0].meaning.function
        return 0

    @cython.cfunc
    def _close(self, depth: uint64_t, clock: uint64_t) -> cython.int:
        while self._own.top > depth:
            step = cython.address(self._own.frames[self._own.top].step)
            if step[0].meaning.move != INTERRUPT:
                close_calls(self._stack, self._own.top - 1, clock)
                continue
            self._shift -= clock - step[0].clock
            clock = step[0].clock
            self._own.top -= 1
            self._add_active(1)
        return 0

    @cython.cfunc
    def _leave_over(self, step: cython.pointer[Step]) -> cython.int:
        self._give_up()
        append(self._left_over, step, cython.sizeof(Step))
        self._own.frames[0].step.meaning.function = step[0].meaning.function
        return 0

    @cython.cfunc
    def _give_up(self) -> cython.int:
        """Hands over the pending costs, each in the `clock` of a step, and then the frames."""
        own = self._stack
        index: uint64_t
        for index in range(own[0].charge_count):
            step = own[0].charges + index
            sums = own[0].sums + step[0].meaning.edge
            step[0].meaning.move, step[0].clock, sums[0].pending = CHARGE, sums[0].pending, 0
        append(self._left_over, own[0].charges, own[0].charge_count * cython.sizeof(Step))
        for index in range(1, own[0].top + 1):
            step = cython.address(own[0].frames[index].step)
            own[0].active[step[0].meaning.function] -= 1
            append(self._left_over, step, cython.sizeof(Step))
        own[0].top = own[0].charge_count = 0
        return 0


@cython.cfunc
def _enlarged(storage: bytearray, size: cython.Py_ssize_t) -> cython.p_char:
    if len(storage) < size:
        storage += bytes(size + size // 2 - len(storage))
    return bytearray_start(storage)
