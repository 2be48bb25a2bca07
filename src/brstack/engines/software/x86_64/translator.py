# cython: boundscheck=False
"""Copies a program's blocks into the cache, with code that logs or counts their branches.

With a log, no more than LOG_SLACK branches may be taken between two checks for a full one: each
label knows how many can lead up to it, and any other way into a block has a check.
"""

import cython
from cython.cimports.brstack.engines.software.cache.counter_table import CounterTable
from cython.cimports.brstack.engines.software.x86_64 import steps
from cython.cimports.brstack.engines.software.x86_64.addresses import R10, RCX, AddressWriter
from cython.cimports.brstack.engines.software.x86_64.blocks import (
    CALLED,
    CHECKED,
    UNCHECKED,
    BlockTable,
    TranslatedBlock,
)
from cython.cimports.brstack.engines.software.x86_64.copier import Copier
from cython.cimports.brstack.engines.software.x86_64.counters import Counters
from cython.cimports.brstack.engines.software.x86_64.flow import FlowGraph
from cython.cimports.brstack.engines.software.x86_64.linker import (
    DEFERRED,
    INDIRECT_CALL,
    PAD,
    Link,
    Linker,
)
from cython.cimports.brstack.engines.software.x86_64.steps import FlowStep
from cython.cimports.brstack.engines.software.x86_64.writer import CodeWriter, Stamp
from cython.cimports.brstack.stream.log_cursor import Site
from cython.cimports.brstack.util.arrays import append
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t

from brstack.engines.software.cache import layout
from brstack.engines.software.cache.layout import Reason
from brstack.engines.software.cache.source import ProgramCode, Source
from brstack.engines.software.x86_64 import service, templates
from brstack.engines.software.x86_64.writer import standard_stamp

_COPY = cython.declare(Stamp, standard_stamp("copy"))
_ENTRY = cython.declare(Stamp, standard_stamp("entry"))
_SKIPPED_ENTRY = cython.declare(Stamp, standard_stamp("skipped_entry"))
_PATCHABLE_ENTRY = cython.declare(Stamp, standard_stamp("patchable_entry"))
_NOTE = cython.declare(Stamp, standard_stamp("note"))
_STEP_BACK = cython.declare(Stamp, standard_stamp("step_back"))
_JUMP_COMMITTED = cython.declare(Stamp, standard_stamp("jump_committed"))
_FAST_CHECK = cython.declare(Stamp, standard_stamp("fast_check"))
_CALL = cython.declare(Stamp, standard_stamp("call"))
_JUMP = cython.declare(Stamp, standard_stamp("jump"))
_SPILLED_CALL = cython.declare(Stamp, standard_stamp("indirect_call"))
_LANDING = cython.declare(Stamp, standard_stamp("landing"))
_SPILL = cython.declare(Stamp, standard_stamp("spill"))
_NOTE_TARGET = cython.declare(Stamp, standard_stamp("note_target"))
_POP = cython.declare(Stamp, standard_stamp("pop"))
_LOOKUP = cython.declare(Stamp, standard_stamp("lookup"))
_CHECKING_LOOKUP = cython.declare(Stamp, standard_stamp("checking_lookup"))
_CLONE = cython.declare(Stamp, standard_stamp("clone"))

_ROUTINES = templates.standard()["routines"]
_CHECKING_RETURN = cython.declare(uint32_t, _ROUTINES.labels["checking_return"])
_FULL = cython.declare(uint32_t, _ROUTINES.labels["full"])
_CHECK = cython.declare(uint32_t, Reason.CHECK)
_STUB_COMMITTED = cython.declare(uint32_t, service.STUB_COMMITTED)
_LANDINGS = cython.declare(uint32_t, layout.LANDINGS)
_JUMP_SIZE = cython.declare(uint32_t, templates.JUMP_SIZE)

# A return with no more than so many branches behind it needs no check. A landing counts as more.
_BEFORE_RETURN = cython.declare(uint32_t, layout.LOG_SLACK // 4)
# Past this many, a check is made where that is cheap; and past the most, wherever it is not.
_MANY_UNCHECKED = cython.declare(uint32_t, layout.LOG_SLACK // 2)
_MOST_UNCHECKED = cython.declare(uint32_t, layout.LOG_SLACK - 3)

# The most code that one translation can take.
ROOM_NEEDED = 768 * steps.MOST_STEPS


@cython.final
@cython.cclass
class Translator:
    """Copies a program's code into the cache, with a log entry or a count for each taken branch.

    Give its writer a window with `use`, and then call `write_routines`.
    """

    writer = cython.declare(CodeWriter, visibility="readonly")
    blocks = cython.declare(BlockTable, visibility="readonly")
    # The branches that log entries refer to by number.
    sites = cython.declare(bytearray, visibility="readonly")
    block_count = cython.declare(uint64_t, visibility="readonly")

    # None if the branches are logged.
    counters = cython.declare(Counters, visibility="readonly")

    plain_return: Stamp
    other_return: uint32_t
    flow: FlowGraph
    addresses: AddressWriter
    copier: Copier
    linker: Linker
    # The translation in hand. Its addresses are those of the process that asked for it.
    origin: uint64_t
    is_private: cython.bint
    is_watched: cython.bint
    # The block being written.
    block: cython.pointer[TranslatedBlock]
    unchecked: uint32_t

    def __init__(self, table: CounterTable | None) -> None:
        """With a table, it counts."""
        is_counting = table is not None
        self.writer = CodeWriter()
        self.blocks = BlockTable(self.writer)
        self.flow, self.addresses = FlowGraph(self.blocks, is_counting), AddressWriter(self.writer)
        self.copier = Copier(self.writer, self.addresses, self.flow)
        self.sites = bytearray(cython.sizeof(Site))
        if table is not None:
            self.counters = Counters(table, self.writer, self.blocks, self.flow)
            self.sites = table.sites
        self.linker = Linker(self.writer, self.blocks, self.addresses, self.counters)
        name = "counted_return" if is_counting else "return"
        self.plain_return, self.other_return = (
            standard_stamp(name),
            _ROUTINES.labels[f"other_{name}"],
        )

    @property
    def has_room(self) -> bool:
        return self.writer.bottom - self.writer.top >= ROOM_NEEDED

    def write_routines(self) -> None:
        self.writer.write_at(0, _ROUTINES)

    def write_exit(self, number: int) -> None:
        """The way out of the cache for the thread in that area."""
        words = layout.LEAVING + number * layout.LEAVING_SIZE
        offset, template = layout.EXITS + number * layout.EXIT_SIZE, templates.standard()["exit"]
        self.writer.write_at(offset, template, words, words + 8)

    def entry_of(self, place: uint64_t, indirect: cython.bint) -> int:
        """What `translate` would return if it has nothing to do, and otherwise 0."""
        block: cython.pointer[TranslatedBlock] = self.blocks.find(place)
        if not block or (indirect and not block[0].has_pad):
            return 0
        return block[0].ways_in[CHECKED]

    def translate(
        self,
        program: ProgramCode,
        source: Source,
        base: int,
        address: uint64_t,
        indirect: cython.bint,
    ) -> int:
        """Returns the offset of the block's entry, or 0 if its first instruction is not for us.

        With `indirect`, lookups find it too. The process has the cache at `base`.
        """
        module = source.module
        self.is_private, self.is_watched = module.is_private, program.is_watched
        self.linker.begin(source)
        self.addresses.use(module, base)
        self.origin = self.addresses.origin
        start: uint64_t = source.start
        block: cython.pointer[TranslatedBlock] = self.blocks.get(address - self.origin)
        count: cython.int = 0
        if not block[0].ways_in[CHECKED]:
            count = self.flow.find(program, source, start - self.origin, address)
            if not count:
                return 0
            block[0].checks_early = self.flow.checks_early
            if self.counters is not None:
                self.counters.describe(block, 0)
        if indirect and not block[0].has_pad:
            self.linker.write_pad(block)
            if not count:
                self.linker.jump(address, CHECKED)
        elif count and block[0].call_stub:
            block[0].ways_in[CALLED] = self.blocks.write_way_in(block, CALLED)
        self._write_steps(count)
        if source.is_unfiled:
            self._keep_code(program, count)
        self.linker.link()
        self.linker.publish(self.flow, count)
        return block[0].ways_in[CHECKED]

    def add_site(self, address: uint64_t, flags: uint32_t) -> int:
        """For an indirect branch that was taken outside the cache."""
        return self._site(address, 0, flags) | 1

    @cython.cfunc
    def _site(self, place: uint64_t, distance: int64_t, flags: uint32_t) -> uint32_t:
        """Returns its number in the log: see stream/log_cursor.pxd."""
        site = cython.declare(Site)
        site.place, site.distance, site.flags = place, distance, flags
        append(self.sites, cython.address(site), cython.sizeof(Site))
        return 2 * (len(self.sites) // cython.sizeof(Site) - 1)

    @cython.cfunc
    def _write_steps(self, count: cython.int) -> cython.void:
        falls_in: cython.bint = False
        is_noted: cython.bint = False
        # A root that is said to check early must, even if that is left to its return.
        self.copier.swapped, self.unchecked = False, (_BEFORE_RETURN + 1) * self.flow.checks_early
        index: cython.int
        for index in range(count):
            step: cython.pointer[FlowStep] = self.flow.steps + index
            address: uint64_t = self.flow.start + step[0].offset
            is_followed: cython.bint = step[0].next == index + 1
            if step[0].is_label:
                self._write_label(index, address, falls_in)
            if step[0].kind > steps.JCC:
                self._write_ending(index, address)
                falls_in = False
                continue
            if step[0].kind == steps.JCC:
                if not is_noted:
                    self._note_jcc(index, address)
                self._write_jcc(index, address)
                is_noted = False
            else:
                is_due: cython.bint = step[0].wants_check or self.unchecked > _MANY_UNCHECKED
                if is_due and step[0].sets_flags and self.unchecked:
                    self._check(address)
                # Nothing may come between a comparison and its jump, or they will not fuse.
                is_noted = is_followed and step[1].kind == steps.JCC
                is_noted &= is_followed and not (step[1].is_label or step[0].uses_r11)
                if is_noted:
                    self._note_jcc(index + 1, address)
                self.copier.copy(step, address)
            falls_in = is_followed
            if not is_followed:
                self._fall_through(index, address + step[0].size)

    @cython.cfunc
    def _write_label(
        self, index: cython.int, address: uint64_t, falls_in: cython.bint
    ) -> cython.void:
        place: uint64_t = address - self.origin
        self.copier.swap(False, address)
        self.copier.has_r10 = False
        if self.flow.steps[index].deferred:
            self._write_deferred_note(self.linker.links + (self.flow.steps[index].deferred - 1))
        self.block = block = self.blocks.get(place)
        if self.is_private:
            self.blocks.forget_block(block)  # of two copies, only one could be found when stale
        self.block_count += 1
        if self.counters is not None:
            self.unchecked = 0
            self.counters.write_entry(block, index, falls_in)
            if self.flow.volatile:
                self.copier.write_comparison(index, address)
                self.counters.open_row(index)
            return
        block[0].checks_early = False
        self.unchecked = max(self.unchecked, self.flow.steps[index].unchecked, 1)
        if not self.is_private:
            stamp: Stamp = _SKIPPED_ENTRY if falls_in else _ENTRY
            block[0].ways_in[CHECKED] = self.writer.emit(stamp, place) - _ENTRY.size
            return
        if falls_in:
            self.writer.emit(_STEP_BACK, place)
        self.blocks.stub_of(block)  # there may be no room by the time that it goes stale
        block[0].ways_in[CHECKED] = self.writer.emit_patchable(_PATCHABLE_ENTRY, place) - _JUMP_SIZE
        if self.flow.volatile:
            self.copier.write_comparison(index, address)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _can_defer_note(self, index: cython.int) -> cython.bint:
        """Whether a conditional jump is the first to a later label that nothing falls into."""
        step: cython.pointer[FlowStep] = self.flow.steps
        offset: int64_t = step[index].offset + step[index].size + step[index].distance
        target: cython.int = self.flow.index_at(offset)
        if target <= index or step[target].deferred or self.unchecked >= _MOST_UNCHECKED:
            return False
        before: cython.pointer[FlowStep] = step + (target - 1)
        is_call: cython.bint = before[0].kind in (steps.CALL, steps.INDIRECT_CALL)
        return before[0].next != target or not (before[0].kind <= steps.JCC or is_call)

    @cython.cfunc
    def _write_deferred_note(self, link: cython.pointer[Link]) -> cython.void:
        """A thread that stops at it takes the jump again."""
        jump: cython.pointer[FlowStep] = self.flow.steps + link[0].address
        self.writer.point(link[0].end, self.writer.top)
        self._note(jump, self.flow.start + jump[0].offset)

    @cython.cfunc
    def _write_jcc(self, index: cython.int, address: uint64_t) -> cython.void:
        step: cython.pointer[FlowStep] = self.flow.steps + index
        target: uint64_t = address + step[0].size + step[0].distance
        self.writer.copy(_COPY, address - self.origin, self.flow.code, 0)
        self.writer.align(6)
        self.addresses.put(0x800F | step[0].detail << 8, 6)
        way: uint32_t = self._way_from(index, target)
        if step[0].defers_note:
            self.linker.add(self.writer.top, index, DEFERRED)
            self.flow.steps[
                self.flow.index_at(target - self.flow.start)
            ].deferred = self.linker.count
        else:
            self.linker.add(self.writer.top, target, way)
        self.block = cython.NULL
        if self.counters is not None:
            self.counters.write_untaken(index)

    @cython.cfunc
    def _write_ending(self, index: cython.int, address: uint64_t) -> cython.void:
        step: cython.pointer[FlowStep] = self.flow.steps + index
        code: cython.p_uchar = self.flow.code + step[0].offset
        place: uint64_t = address - self.origin
        after: uint64_t = address + step[0].size
        target: uint64_t = after + step[0].distance
        kind: cython.int = step[0].kind
        if kind == steps.SYSCALL:
            self._write_system_call(index, address)
            return
        self._note(step, address)
        if kind == steps.LOOP:
            self.writer.copy(_COPY, place, code, step[0].size)
            end: uint32_t = self.writer.top
            unchecked: uint32_t = self.unchecked
            if self.counters is not None:
                self.counters.write_untaken(index)
            self._fall_through(index, after)
            self.writer.window[end - 1], self.unchecked = self.writer.top - end, unchecked
        if kind in (steps.LOOP, steps.JUMP):
            self.linker.jump(target, self._way_from(index, target))
        elif kind == steps.RETURN and self.unchecked <= _BEFORE_RETURN:
            self.writer.emit(self.plain_return, place)
        elif kind == steps.RETURN:
            self.writer.emit(_JUMP_COMMITTED, place, _CHECKING_RETURN)
        elif kind == steps.CALL:
            self._write_call(index, address, target, CALLED)
            return
        else:
            if step[0].reads_r10:
                self.copier.load_r10(place)
            self.writer.emit(_SPILL, place)
            if kind == steps.RETURN_AND_POP:
                self.addresses.put(0x24148B4C, 4)  # mov r10, [rsp]
            else:
                self.addresses.load_target(step, code, address)
            if self.counters is None:
                self.writer.emit(_NOTE_TARGET, place)
            if kind == steps.INDIRECT_CALL:
                self._write_call(index, address, address, INDIRECT_CALL)
                return
            if kind == steps.RETURN_AND_POP:
                self.writer.emit(_POP, place, 8 + step[0].distance)
            self.writer.emit(_CHECKING_LOOKUP if self.unchecked else _LOOKUP, place, _FULL)
        self.unchecked = 0

    @cython.cfunc
    def _write_call(
        self, index: cython.int, address: uint64_t, target: uint64_t, way: uint32_t
    ) -> cython.void:
        place: uint64_t = address - self.origin
        after: uint64_t = address + self.flow.steps[index].size
        stamp: Stamp = _CALL if way == CALLED else _SPILLED_CALL
        stored: uint32_t = self.writer.emit(stamp, place, 0, _LANDINGS + 8 * (after & 0xFF))
        self.addresses.load(R10 if way == CALLED else RCX, after)
        self.writer.align(_JUMP_SIZE)
        self.addresses.put(0xE8, _JUMP_SIZE)
        self.linker.add(self.writer.top, target, way)
        # The lea that takes the landing's address comes before a store of nine bytes.
        self.writer.point(stored - 9, self.writer.top)
        self.writer.emit(_LANDING, after - self.origin)
        self.addresses.verify(after, self.other_return)
        ignores_flags: cython.bint = self.counters is not None and self.counters.ignores_flags_at(
            after - self.flow.start
        )
        self.linker.arrive(after - self.origin, ignores_flags)
        self.unchecked = _BEFORE_RETURN + 1
        self._go_on(index, after)
        # A burst starts deep in calls that ran natively, and their returns go through lookups.
        if not self.is_watched:
            self.linker.add(0, after, PAD)

    @cython.cfunc
    def _write_system_call(self, index: cython.int, address: uint64_t) -> cython.void:
        place: uint64_t = address - self.origin
        self.copier.swap(False, address)
        clone: uint32_t = self.writer.top + _JUMP_COMMITTED.size if self.is_watched else 0
        stub: uint32_t = self._service_stub(place, clone, Reason.SYSCALL)
        if self.counters is None:
            self.writer.emit(_JUMP_COMMITTED, place, stub)
        else:  # it ends a range, as a branch does
            self.writer.emit(_JUMP, place, stub - _STUB_COMMITTED)
        if clone:
            self.writer.emit(_CLONE, place, _ROUTINES.labels["returned"])
            self.addresses.load(RCX, address + 2)
            self.addresses.put(0xE1FF, 2)  # jmp rcx
        self.linker.add(0, address + 2, PAD)
        self.unchecked = 0

    @cython.cfunc
    def _go_on(self, index: cython.int, address: uint64_t) -> cython.void:
        """Leads from a branch that is yet to be committed to the instruction after the step."""
        if self.flow.steps[index].next != index + 1:
            self.linker.jump(address, self._way_from(index, address))
            self.unchecked = 0

    @cython.cfunc
    def _fall_through(self, index: cython.int, address: uint64_t) -> cython.void:
        self.copier.swap(False, address)
        if self.counters is None:
            self.writer.emit(_STEP_BACK, address - self.origin)
        elif self.counters.range_goes_on(index):
            body: uint32_t = self.flow.steps[self.flow.steps[index].next].body
            self.writer.emit(_JUMP_COMMITTED, address - self.origin, body)
            return
        self.linker.jump(address, self._way_from(index, address))
        self.unchecked = 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def _way_from(self, index: cython.int, address: uint64_t) -> uint32_t:
        """A jump to a label that is yet to be written can pass on its count instead of a check."""
        if self.counters is not None:
            return CHECKED
        target: cython.int = self.flow.index_at(address - self.flow.start)
        if target > index and self.unchecked < _MOST_UNCHECKED:
            label: cython.pointer[FlowStep] = self.flow.steps + target
            label[0].unchecked = max(label[0].unchecked, self.unchecked + 1)
            return CHECKED
        return UNCHECKED if self.unchecked else CHECKED

    @cython.cfunc
    def _note(self, branch: cython.pointer[FlowStep], address: uint64_t) -> cython.void:
        self.copier.swap(False, address)
        if self.counters is not None:
            return
        place: uint64_t = self.flow.start + branch[0].offset - self.origin
        site: uint32_t = self._site(place, branch[0].size + branch[0].distance, branch[0].flags)
        self.writer.emit(_NOTE, address - self.origin, site | (branch[0].kind > steps.CALL))

    @cython.cfunc
    def _note_jcc(self, index: cython.int, address: uint64_t) -> cython.void:
        self.copier.swap(False, address)
        self.flow.steps[index].defers_note = self.counters is None and self._can_defer_note(index)
        if not self.flow.steps[index].defers_note:
            self._note(self.flow.steps + index, address)

    @cython.cfunc
    def _check(self, address: uint64_t) -> cython.void:
        place: uint64_t = address - self.origin
        self.copier.swap(False, address)
        resume: uint32_t = self.writer.top + _FAST_CHECK.size
        self.writer.emit(_FAST_CHECK, place, self._service_stub(place, resume, _CHECK))
        self.unchecked, self.copier.has_r10 = 0, False
        if self.block:
            self.block[0].checks_early = True

    @cython.cfunc
    def _service_stub(self, place: uint64_t, resume: uint32_t, reason: uint32_t) -> uint32_t:
        return self.writer.emit_stub(place, resume, reason) + _STUB_COMMITTED

    @cython.cfunc
    def _keep_code(self, program: ProgramCode, count: cython.int) -> cython.void:
        step: cython.pointer[FlowStep] = self.flow.steps
        first: cython.int = 0
        index: cython.int
        for index in range(count):
            if step[index].next != index + 1:
                start: uint32_t = step[first].offset
                end: uint32_t = step[index].offset + step[index].size
                program.keep_code(self.flow.start + start, self.flow.code[start:end])
                first = index + 1
