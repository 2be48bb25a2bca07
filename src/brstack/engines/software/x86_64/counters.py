# cython: boundscheck=False
"""Writes the code that counts a thread's ranges and edges.

Each label has a *row* of counters, one for each branch that could be the next one taken. r11 is the
offset of one in the thread's area. A branch that is not taken moves r11 on to the next. A target's
entry adds one to the counter that r11 has come to, and then points r11 at its own row.

So a counter gives a range, and with it a direct branch's edge. An indirect branch is counted by the
pair of its range and its target. Pairs share their counters, so the target first checks that the
counter holds its own key. If not, a routine evicts the other pair to the supervisor.
"""

import cython
from cython.cimports.brstack.engines.software.cache.counter_table import (
    BRANCH,
    NO_BRANCH,
    SYSTEM_CALL,
    CounterTable,
    Range,
)
from cython.cimports.brstack.engines.software.x86_64 import steps
from cython.cimports.brstack.engines.software.x86_64.blocks import (
    CHECKED,
    BlockTable,
    TranslatedBlock,
)
from cython.cimports.brstack.engines.software.x86_64.flow import FlowGraph
from cython.cimports.brstack.engines.software.x86_64.steps import FlowStep
from cython.cimports.brstack.engines.software.x86_64.writer import CodeWriter, Stamp
from cython.cimports.brstack.stream.log_cursor import Site
from cython.cimports.libc.stdint import int64_t, uint8_t, uint32_t, uint64_t

from brstack.engines.software.cache import layout
from brstack.engines.software.x86_64 import templates
from brstack.engines.software.x86_64.writer import standard_stamp


def _both(name: str) -> tuple[Stamp, Stamp]:
    """For when the flags must be kept, and for when the program ignores them."""
    return standard_stamp(f"{name}_keeping_flags"), standard_stamp(name)


_COUNT, _SKIPPED_COUNT, _CHECK_KEY = _both("count"), _both("skipped_count"), _both("check_key")
_PATCHABLE_NOP = cython.declare(Stamp, standard_stamp("patchable_nop"))
_OPEN_ROW = cython.declare(Stamp, standard_stamp("open_row"))
_NEXT_COUNTER = cython.declare(Stamp, standard_stamp("next_counter"))
_ARRIVE_AT_PAIR = cython.declare(Stamp, standard_stamp("arrive_at_pair"))

_EVICT = cython.declare(uint32_t, templates.standard()["routines"].labels["evict"])
_COUNTERS = cython.declare(uint32_t, layout.COUNTERS)
_FURTHEST_SETTER = cython.declare(cython.int, 32)

# In one translation, every step may be both a label and a conditional jump.
_MOST_AT_ONCE = steps.MOST_STEPS * (steps.MOST_STEPS + 3) // 2


class Counters:
    """The translator's part for `count`. An index is that of a step in the translation in hand."""

    def __init__(
        self, table: CounterTable, writer: CodeWriter, blocks: BlockTable, flow: FlowGraph
    ) -> None:
        self.table, self.writer, self.blocks, self.flow = table, writer, blocks, flow
        self.row = 0

    @property
    def has_room(self) -> bool:
        return self.table.count + _MOST_AT_ONCE <= self.table.most

    def describe(self, block: cython.pointer[TranslatedBlock], index: cython.int) -> None:
        block[0].checks_early = True  # there is no log to check
        block[0].ignores_flags = self.ignores_flags_at(self.flow.steps[index].offset)

    def write_entry(
        self, block: cython.pointer[TranslatedBlock], index: cython.int, falls_in: cython.bint
    ) -> None:
        """For code that can change, `open_row` must follow, once it has been compared."""
        place: uint64_t = block[0].place
        self.describe(block, index)
        self.row = self.add_row(index)
        count: Stamp = _COUNT[block[0].ignores_flags]
        if self.flow.is_private:
            self.blocks.stub_of(block)  # there may be no room by the time that it goes stale
            end: uint32_t = self.writer.emit_patchable(_PATCHABLE_NOP, place)
            block[0].ways_in[CHECKED] = end - _PATCHABLE_NOP.size
            self.writer.emit(count, place, 0 if self.flow.volatile else self.row)
        else:
            stamp: Stamp = _SKIPPED_COUNT[block[0].ignores_flags] if falls_in else count
            block[0].ways_in[CHECKED] = self.writer.emit(stamp, place, self.row) - count.size
        self.flow.steps[index].body = self.writer.top

    def open_row(self, index: cython.int) -> None:
        self.writer.emit(_OPEN_ROW, self.flow.first_place + self.flow.steps[index].offset, self.row)

    def write_untaken(self, index: cython.int) -> None:
        step: cython.pointer[FlowStep] = self.flow.steps + index
        self.writer.emit(_NEXT_COUNTER, self.flow.first_place + step[0].offset + step[0].size)

    def write_arrival(self, place: uint64_t, ignores_flags: cython.bint) -> None:
        """Points r11 at the pair's counter. The target's entry, or a jump to it, must follow."""
        check: Stamp = _CHECK_KEY[ignores_flags]
        key: uint32_t = 2 * (self.writer.top + check.size)  # where to go on after an eviction
        self.table.add_target(place, key)
        distance: uint32_t = self.table.pair_distance(key)
        self.writer.emit(check, place, distance + 4, key, _EVICT, -key)
        self.writer.emit(_ARRIVE_AT_PAIR, place, distance)

    def range_goes_on(self, index: cython.int) -> cython.bint:
        """If not, it is counted in two pieces: a row must not reach into code that may change."""
        step: cython.pointer[FlowStep] = self.flow.steps + index
        if step[0].kind > steps.JCC or not 0 <= step[0].next <= index + 1:
            return False
        return not (self.flow.is_private and self.flow.steps[step[0].next].is_label)

    def ignores_flags_at(self, offset: int64_t) -> cython.bint:
        """Whether the code at this offset in the translation sets all flags before it reads any."""
        if self.flow.is_private:
            return False
        for _ in range(_FURTHEST_SETTER):
            index: cython.int = self.flow.index_at(offset)
            if index == steps.OUTSIDE:
                block = self.blocks.find(self.flow.first_place + offset)
                return block != cython.NULL and block[0].ignores_flags
            step: cython.pointer[FlowStep] = self.flow.steps + index
            is_direct: cython.bint = step[0].kind in (steps.JUMP, steps.CALL)
            if step[0].reads_flags or (step[0].kind >= steps.JCC and not is_direct):
                return False
            if step[0].sets_flags:
                return True
            offset += step[0].size + step[0].distance * is_direct
        return False

    def add_row(self, index: cython.int) -> uint32_t:
        """Returns the offset of its first counter."""
        row: uint32_t = _COUNTERS + 8 * self.table.count
        start: uint32_t = self.flow.steps[index].offset
        counted = cython.declare(Range)
        counted.instructions = counted.branches = 0
        while True:
            step: cython.pointer[FlowStep] = self.flow.steps + index
            kind: cython.int = step[0].kind
            counted.length = step[0].offset - start
            counted.instructions += 1
            if kind == steps.SYSCALL:
                self.add_counter(step, counted, SYSTEM_CALL)
            elif kind >= steps.JCC:
                counted.branches += 1
                self.add_counter(step, counted, BRANCH)
            if not self.range_goes_on(index):
                if kind <= steps.LOOP:
                    self.add_counter(step, counted, NO_BRANCH)
                return row
            index = step[0].next

    def add_counter(self, last: cython.pointer[FlowStep], counted: Range, ending: uint8_t) -> None:
        site = cython.declare(Site)
        site.place, site.flags = self.flow.first_place + last[0].offset, last[0].flags
        site.distance = last[0].size + last[0].distance
        counted.last_size, counted.ending = last[0].size, ending
        self.table.add(site, counted)
