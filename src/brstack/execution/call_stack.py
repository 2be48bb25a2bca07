# cython: boundscheck=False
"""Follows a thread's call stack through tail calls, longjmp, exceptions, signals and gaps.

The result is a list of changes. After one, `kept` frames remain and `opened` says whether a new
one lies on them; `label` names the innermost. It took place before the thread's instruction
number `instruction`, and after `entries` of the piece's entries. `began_earlier` marks a root
that was not entered at its start.
"""

import struct

import cython
from cython.cimports.brstack.execution.frames import Change, Effect, Place, StackFrame, shorten
from cython.cimports.brstack.model.layout import Header
from cython.cimports.brstack.stream.call_matching import returns_from
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, new_bytes
from cython.cimports.cpython.bytearray import PyByteArray_Resize
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memset

from brstack.execution.span import Span
from brstack.execution.stack_effects import SITE_OFFSET, Action, StackEffects, action_of
from brstack.model.errors import LimitError
from brstack.model.runs import STARTS
from brstack.stream.pieces import Piece
from brstack.symbols.space import Space

CHANGE = struct.Struct("=8Q")
# The `opened` of a frame that has no known relation to those before it.
NEW_TREE = 2

_NEW_TREE = cython.declare(uint64_t, NEW_TREE)
_JUMP = cython.declare(uint64_t, Action.JUMP)
_INDIRECT_JUMP = cython.declare(uint64_t, Action.INDIRECT_JUMP)
_CALL = cython.declare(uint64_t, Action.CALL)
_INTERRUPT = cython.declare(uint64_t, Action.INTERRUPT)
_RETURN = cython.declare(uint64_t, Action.RETURN)
_SITE_OFFSET = cython.declare(uint64_t, SITE_OFFSET)
_DEEPEST = cython.declare(uint64_t, 1 << 22)
_serial = cython.declare(uint64_t, 0)


@cython.final
@cython.cclass
class CallStack:
    """One thread's call stack, rebuilt from its trace.

    With `only_wanted`, it gives only the changes that enter or leave a wanted function.
    """

    instruction = cython.declare(uint64_t, visibility="public")
    time = cython.declare(uint64_t, visibility="readonly")
    is_wanted = cython.declare(cython.bint, visibility="readonly")
    _table: StackEffects
    _spans: list[Span]
    _only_wanted: cython.bint
    _storage: bytearray
    _frames: cython.pointer[StackFrame]
    _depth: uint64_t
    _room: uint64_t
    # Where the next change goes.
    _change: cython.pointer[Change]
    _entries: uint64_t
    # Where the latest piece ended, and the action of a branch there whose target is not known.
    _end: uint64_t
    _unfinished: uint64_t
    _is_lost: cython.bint
    # The time at which the latest piece ended.
    _stopped: uint64_t

    def __init__(self, table: StackEffects, spans: list[Span], only_wanted: bool = False) -> None:
        self._table, self._spans, self._only_wanted = table, spans, only_wanted
        self._storage = bytearray()

    def lose_track(self) -> None:
        """The next gap hides something other than a signal."""
        self._is_lost = True

    def restart(self) -> None:
        """The thread runs a new program."""
        self._depth = 0

    def sites(self) -> list[tuple[int, bool]]:
        """Where each open call was made, innermost first, and whether that was an interruption."""
        return [
            (self._frames[depth].site, self._frames[depth].is_interruption != 0)
            for depth in range(self._depth - 1, 0, -1)
        ]

    def follow(self, piece: Piece, numbers: bytes, space: Space) -> bytes:
        """Takes a piece with its span numbers, and gives the changes."""
        table = self._table
        table.catch_up()
        count: uint64_t = len(numbers) // 4
        changes = new_bytes(cython.NULL, (count + 2) * cython.sizeof(Change))
        self._change, self._entries = cython.cast(cython.pointer[Change], bytes_start(changes)), 0
        run = cython.cast(cython.pointer[Header], bytearray_start(piece.headers))
        run_count: uint64_t = len(piece.headers) // cython.sizeof(Header)
        self._stopped = self.time
        if not self.time or not run[0].count:
            self.time = max(self.time, run[0].time)
        if piece.flags & STARTS or not self._depth:
            start: uint64_t = table.place(space, piece.start)
            self._resume(cython.cast(cython.pointer[Place], bytearray_start(table.places)) + start)
        index: uint64_t
        number = cython.cast(cython.pointer[uint32_t], bytes_start(numbers))
        for index in range(run_count):
            first: uint64_t = min(run[index].first, count)
            size: uint64_t = count - first
            if index + 1 < run_count:
                size = min(size, run[index].count)
            self._follow_run(number + first, size, run[index].time)
        self._end, self._unfinished = piece.end, Action.NONE
        if count and not self._spans[number[count - 1]].branch:
            self._unfinished = action_of(self._spans[number[count - 1]].last_type)
        shorten(changes, cython.cast(cython.p_char, self._change) - bytes_start(changes))
        return changes

    @cython.cfunc
    def _grow(self) -> cython.void:
        if self._depth >= _DEEPEST:
            raise LimitError(f"the trace's calls nest more than {_DEEPEST:,} deep")
        self._room = min(2 * self._depth + 2, _DEEPEST)
        PyByteArray_Resize(self._storage, self._room * cython.sizeof(StackFrame))
        self._frames = cython.cast(cython.pointer[StackFrame], bytearray_start(self._storage))

    @cython.cfunc
    def _follow_run(
        self, number: cython.pointer[uint32_t], count: uint64_t, end_time: uint64_t
    ) -> cython.void:
        """A run has one time, so its branches are spread evenly since the run before."""
        effects = cython.cast(cython.pointer[Effect], bytearray_start(self._table.effects))
        places = cython.cast(cython.pointer[Place], bytearray_start(self._table.places))
        start_time: uint64_t = self.time
        elapsed: uint64_t = max(end_time, start_time) - start_time
        pace: cython.double = cython.cast(cython.double, elapsed) / (count + (not count))
        index: uint64_t
        for index in range(count):
            effect = effects + number[index]
            place = places + effect[0].place
            action: uint64_t = effect[0].action
            self.instruction += effect[0].instructions
            self._entries += 1
            stays: cython.bint = place[0].function == self._frames[self._depth - 1].function
            if not action or (action == _JUMP and stays):
                continue
            self.time = start_time + min(cython.cast(uint64_t, pace * (index + 1)), elapsed)
            if action == _CALL or action == _INTERRUPT:  # noqa: SIM109
                if self._depth == self._room:
                    self._grow()
                self._push(place, effect[0].site, action == _INTERRUPT)
            elif action == _RETURN:
                self._return(place)
            elif not (action == _INDIRECT_JUMP and self._unwind(place)) and not stays:
                self._replace(place)
        self.time = start_time + elapsed

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _return(self, place: cython.pointer[Place]) -> cython.void:
        caller: uint64_t = self._depth - 1
        if not caller or not returns_from(self._frames[caller].site, place[0].address):
            caller = self._caller_of(place)
        if caller:
            place[0].serial, place[0].depth = self._frames[caller - 1].serial, caller
            self._settle(caller, place)
        elif self._depth == 1:
            self._begin(place)
        elif not self._unwind(place):
            # A retpoline, a switch of coroutines, or the way back from a signal handler.
            self._frames[self._depth - 1].is_wanted = False
            self._replace(place)

    @cython.cfunc
    def _resume(self, place: cython.pointer[Place]) -> cython.void:
        """After a gap: the thread goes on, enters or leaves a signal handler, or is elsewhere."""
        may_be_signal: cython.bint = not self._is_lost and self._unfinished in (0, _JUMP, _CALL)
        self._is_lost = False
        if self._depth == self._room:
            self._grow()
        if not self._depth:
            self._begin(place)
        elif may_be_signal and self._end - place[0].address <= _SITE_OFFSET:
            return  # a restarted system call begins a little earlier
        elif self._caller_of(place):
            self._settle(self._caller_of(place), place)
        elif self._unwind(place):
            return
        elif may_be_signal and (place[0].is_entry or not place[0].is_named):
            self._push(place, self._end - _SITE_OFFSET, self._unfinished != _CALL)
        else:
            self._end_all()
            self._begin(place)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _caller_of(self, place: cython.pointer[Place]) -> uint64_t:
        """How many frames lie below the one that returns to this place, or 0 if none does."""
        below: uint64_t = self._depth - 1
        while below:
            site: uint64_t = self._frames[below].site
            # A function may begin right after a call that never returns.
            if place[0].is_entry:
                if self._frames[below].is_interruption and place[0].address == site + _SITE_OFFSET:
                    break
            elif returns_from(site, place[0].address):
                break
            below -= 1
        return below

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _unwind(self, place: cython.pointer[Place]) -> cython.bint:
        """Drops the frames above the one that a longjmp or an exception lands in, if any."""
        depth: uint64_t = place[0].depth
        if not 0 < depth < self._depth or self._frames[depth - 1].serial != place[0].serial:
            depth = self._depth if place[0].is_named and not place[0].is_entry else 0
            while depth and self._frames[depth - 1].function != place[0].function:
                depth -= 1
        elif self._frames[self._depth - 1].function == place[0].function and place[0].is_named:
            depth = self._depth  # only a switch statement of a recursive function
        if depth and depth < self._depth:
            self._settle(depth, place)
        return depth != 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _settle(self, depth: uint64_t, place: cython.pointer[Place]) -> cython.void:
        self._depth = depth
        if self._frames[depth - 1].function == place[0].function:
            self._record(0, False)
        else:
            self._replace(place)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _begin(self, place: cython.pointer[Place]) -> cython.void:
        self._depth = 0
        self._open(place, 0, False)
        self._record(_NEW_TREE, not place[0].is_entry)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _end_all(self) -> cython.void:
        """The open calls did not last through a gap after which the thread is elsewhere."""
        if not self._only_wanted:
            memset(self._change, 0, cython.sizeof(Change))
            self._change[0].instruction, self._change[0].time = self.instruction, self._stopped
            self._change += 1

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _push(
        self, place: cython.pointer[Place], site: uint64_t, is_interruption: cython.bint
    ) -> cython.void:
        self._open(place, site, is_interruption)
        self._record(1, False)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _replace(self, place: cython.pointer[Place]) -> cython.void:
        """A tail call: the new frame returns to wherever the old one would have."""
        self._depth -= 1
        old: StackFrame = self._frames[self._depth]
        self._open(place, old.site, old.is_interruption != 0)
        self._frames[self._depth - 1].is_wanted |= old.is_wanted
        self._record(1, False)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _open(
        self, place: cython.pointer[Place], site: uint64_t, is_interruption: cython.bint
    ) -> cython.void:
        global _serial
        frame = self._frames + self._depth
        _serial += 1
        frame[0].serial, frame[0].site, frame[0].is_interruption = _serial, site, is_interruption
        frame[0].function, frame[0].label = place[0].function, place[0].label
        frame[0].is_wanted = place[0].is_wanted
        if self._depth:
            frame[0].is_wanted |= self._frames[self._depth - 1].is_wanted
        self._depth += 1

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _record(self, opened: uint64_t, began_earlier: cython.bint) -> cython.void:
        top = self._frames + (self._depth - 1)
        if self._only_wanted and self.is_wanted == (top[0].is_wanted != 0):
            return
        self.is_wanted = top[0].is_wanted != 0
        change = self._change
        self._change += 1
        change[0].kept, change[0].opened = self._depth - (opened != 0), opened
        change[0].label, change[0].is_wanted = top[0].label, top[0].is_wanted
        change[0].instruction, change[0].time = self.instruction, self.time
        change[0].entries, change[0].began_earlier = self._entries, began_earlier
