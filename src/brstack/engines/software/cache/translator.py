# cython: boundscheck=False
"""Copies a program's blocks into the cache and links them to each other.

Other threads run all the while, so nothing old is pointed at new code until it is complete.
"""

import cython
from cython.cimports.brstack.engines.software.cache import steps
from cython.cimports.brstack.engines.software.cache.blocks import Block, BlockTable
from cython.cimports.brstack.engines.software.cache.steps import Step
from cython.cimports.brstack.engines.software.cache.writer import CodeWriter, Stamp
from cython.cimports.brstack.model.arrays import append
from cython.cimports.brstack.model.layout import Entry
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from iced_x86 import Instruction

from brstack.engines.software.cache import layout, operands, templates
from brstack.engines.software.cache.decoder import BlockDecoder
from brstack.engines.software.cache.layout import Reason
from brstack.engines.software.cache.source import NO_SOURCE, Program, Source
from brstack.engines.software.cache.writer import standard_stamp

_ROUTINES = templates.standard()["routines"].labels


_COPY = cython.declare(Stamp, standard_stamp("copy"))
_COPY_SWAPPED = cython.declare(Stamp, standard_stamp("copy_swapped"))
_SWAP_IN = cython.declare(Stamp, standard_stamp("swap_in"))
_SWAP_OUT = cython.declare(Stamp, standard_stamp("swap_out"))
_REWRITTEN = cython.declare(Stamp, standard_stamp("rewritten"))
_BORROW = cython.declare(Stamp, standard_stamp("borrow"))
_GIVE_BACK = cython.declare(Stamp, standard_stamp("give_back"))
_ENTRY = cython.declare(Stamp, standard_stamp("entry"))
_NOTE = cython.declare(Stamp, standard_stamp("note"))
_STEP_BACK = cython.declare(Stamp, standard_stamp("step_back"))
_JUMP = cython.declare(Stamp, standard_stamp("jump"))
_JUMP_COMMITTED = cython.declare(Stamp, standard_stamp("jump_committed"))
_FAST_CHECK = cython.declare(Stamp, standard_stamp("fast_check"))
_CALL = cython.declare(Stamp, standard_stamp("call"))
_CALL_SPILLED = cython.declare(Stamp, standard_stamp("call_spilled"))
_LOW_RETURN_ADDRESS = cython.declare(Stamp, standard_stamp("low_return_address"))
_HIGH_RETURN_ADDRESS = cython.declare(Stamp, standard_stamp("high_return_address"))
_SPILLED_RETURN_ADDRESS = cython.declare(Stamp, standard_stamp("spilled_return_address"))
_RETURN = cython.declare(Stamp, standard_stamp("return"))
_CHECKING_RETURN = cython.declare(Stamp, standard_stamp("checking_return"))
_LANDING = cython.declare(Stamp, standard_stamp("landing"))
_SPILL = cython.declare(Stamp, standard_stamp("spill"))
_NOTE_TARGET = cython.declare(Stamp, standard_stamp("note_target"))
_POP = cython.declare(Stamp, standard_stamp("pop"))
_LOOKUP = cython.declare(Stamp, standard_stamp("lookup"))
_CHECKING_LOOKUP = cython.declare(Stamp, standard_stamp("checking_lookup"))
_PAD = cython.declare(Stamp, standard_stamp("pad"))
_WITNESS = cython.declare(Stamp, standard_stamp("witness"))
_ARRIVE = cython.declare(Stamp, standard_stamp("arrive"))
_BEGIN_COMPARE = cython.declare(Stamp, standard_stamp("begin_compare"))
_COMPARE_8 = cython.declare(Stamp, standard_stamp("compare_8"))
_COMPARE_4 = cython.declare(Stamp, standard_stamp("compare_4"))
_COMPARE_1 = cython.declare(Stamp, standard_stamp("compare_1"))
_END_COMPARE = cython.declare(Stamp, standard_stamp("end_compare"))

_CHECK = cython.declare(uint32_t, Reason.CHECK)
_STUB_COMMITTED = cython.declare(uint32_t, layout.STUB_COMMITTED)
_RETURNS = cython.declare(uint32_t, layout.RETURNS)
_LOW_ADDRESSES = cython.declare(uint64_t, operands.LOW_ADDRESSES)
_JUMP_SIZE = cython.declare(uint32_t, templates.JUMP_SIZE)
_LOAD_RETURN_ADDRESS = b"\x4c\x8b\x14\x24"  # mov r10, [rsp]

# Room for one more block, and for whatever finishing a link may take.
_BLOCK_ROOM = cython.declare(int64_t, 16 << 10)
_LINK_ROOM = cython.declare(int64_t, 240)
# Exploring goes no more than so many blocks beyond those that have run.
_FURTHEST = cython.declare(cython.int, 16)
ROOM_NEEDED = 64 << 10


@cython.final
@cython.cclass
class Translator:
    base: uint64_t
    lookup_table: cython.p_ulong
    program: Program
    decoder: BlockDecoder
    steps: cython.pointer[Step]
    source: Source
    serves_bursts: cython.bint
    source_start: uint64_t
    source_end: uint64_t
    # Addresses still to explore, by their distance from code that has run.
    frontier: list[list[int]]
    distance: cython.int
    # The work of one batch.
    links: list[tuple[int, int, bool]]
    calls: list[tuple[int, int, int, int | None, bool]]
    new_blocks: list[int]
    new_pads: list[tuple[int, int]]
    # The block being written.
    swapped: cython.bint
    checked: cython.bint

    writer = cython.declare(CodeWriter, visibility="readonly")
    blocks = cython.declare(BlockTable, visibility="readonly")
    # The branches that log entries refer to by number.
    sites = cython.declare(bytearray, visibility="readonly")

    def __init__(self, program: Program, base: int, window: int) -> None:
        """`base` is where the process sees the code window, and `window` where we do."""
        self.base = base
        self.serves_bursts = not program.is_watched
        self.program, self.source = program, NO_SOURCE
        self.decoder = decoder = BlockDecoder(program)
        self.steps = cython.cast(cython.pointer[Step], cython.cast(cython.p_char, decoder.storage))
        self.writer = CodeWriter(window)
        self.blocks = BlockTable(self.writer)
        self.frontier = [[] for _ in range(_FURTHEST + 1)]
        self.links, self.calls, self.new_blocks, self.new_pads = [], [], [], []
        self.sites = bytearray(cython.sizeof(Entry))
        table: cython.size_t = window + layout.LOOKUP
        self.lookup_table = cython.cast(cython.p_ulong, table)
        miss: uint64_t = base + _ROUTINES["miss"]
        index: cython.int
        for index in range(1 << 16):
            self.lookup_table[index] = miss

    @property
    def has_room(self) -> bool:
        return self.writer.bottom - self.writer.top >= ROOM_NEEDED

    @property
    def can_explore(self) -> bool:
        return any(self.frontier)

    def translate(self, address: int, indirect: bool, ahead: cython.int) -> int:
        """Returns the offset of the block's entry, or 0 if its first instruction is not for us.

        With `indirect`, lookups find it too. Up to `ahead` blocks that it leads to come along.
        """
        self.source_end = 0  # the code may have changed since the last batch
        self.distance = 1
        block: cython.pointer[Block] = self.blocks.get(address)
        count: cython.int = 0 if block[0].entry else self._decode(address)
        if not block[0].entry and not count:
            return 0
        if indirect and not block[0].pad:
            self._pad(block)
            if block[0].entry:
                self._jump(address, True)
        if count:
            self._chain(block, count)
        self._finish_batch(ahead)
        return block[0].entry

    def explore(self, most: cython.int) -> None:
        """Translates blocks that earlier ones lead to, the nearest to what has run first."""
        self.source_end = self.distance = 0
        while self.distance <= _FURTHEST and len(self.new_blocks) < most and self._can_go_on():
            addresses: list[int] = self.frontier[self.distance]
            if not addresses:
                self.distance += 1
                continue
            address: uint64_t = addresses.pop()
            block: cython.pointer[Block] = self.blocks.get(address)
            count: cython.int = 0 if block[0].entry else self._decode(address)
            if count:
                first: cython.Py_ssize_t = len(self.links)
                self._chain(block, count)
                self._extend_frontier(first, self.distance + 1)
        self._finish_batch(-1)

    @cython.cfunc
    def _extend_frontier(self, first_link: cython.Py_ssize_t, distance: cython.int) -> cython.void:
        if self.serves_bursts and distance <= _FURTHEST:
            addresses: list[int] = self.frontier[distance]
            for link in self.links[first_link:]:
                if not self._is_translated(link[1]):
                    addresses.append(link[1])

    @cython.cfunc
    def _finish_batch(self, ahead: cython.int) -> cython.void:
        index: cython.Py_ssize_t = 0
        count: cython.int
        while index < len(self.links):
            end, target, checked = self.links[index]
            index += 1
            other: cython.pointer[Block] = self.blocks.get(target)
            if not other[0].entry and len(self.new_blocks) <= ahead and self._can_go_on():
                count = self._decode(target)
                if count:
                    self._chain(other, count)
            self.blocks.link(end, other, checked)
        if ahead >= 0:
            self._extend_frontier(0, 1)
        self._publish()

    def add_site(self, source: uint64_t, target: uint64_t, flags: uint64_t) -> int:
        return self._site(source, target, flags)

    @cython.cfunc
    def _site(self, source: uint64_t, target: uint64_t, flags: uint64_t) -> uint32_t:
        """Returns its number in the log: see stream/log_cursor.pxd."""
        site = cython.declare(Entry)
        site.source, site.target, site.flags = source, target, flags
        append(self.sites, cython.address(site), cython.sizeof(Entry))
        return 2 * (len(self.sites) // cython.sizeof(Entry) - 1)

    @cython.cfunc
    def _is_translated(self, address: uint64_t) -> cython.bint:
        block: cython.pointer[Block] = self.blocks.find(address)
        return block != cython.NULL and block[0].entry != 0

    @cython.cfunc
    def _can_go_on(self) -> cython.bint:
        room: int64_t = self.writer.bottom - self.writer.top
        unfinished: int64_t = len(self.links) + len(self.calls) + len(self.new_blocks)
        return room - unfinished * _LINK_ROOM > _BLOCK_ROOM

    @cython.cfunc
    def _decode(self, address: uint64_t) -> cython.int:
        if not self.source_start <= address < self.source_end:
            if (source := self.program.source(address)) is None:
                return 0
            self.source, self.source_start, self.source_end = source, source.start, source.end
        return self.decoder.decode(self.source, address)

    @cython.cfunc
    def _chain(self, block: cython.pointer[Block], count: cython.int) -> cython.void:
        """Writes a block, and after each call the block that the call returns to."""
        while address := self._write_block(block, count):
            block = self.blocks.get(address)
            count = 0 if block[0].entry or not self._can_go_on() else self._decode(address)
            if not count:
                self._jump(address, True)
                break
        for end, pc, return_address, target, checked in self.calls:
            self.writer.point(end, self.writer.top)
            self._write_trampoline(pc, return_address, target, checked)
        # A burst starts deep in calls that ran natively, and their returns go through lookups.
        if self.serves_bursts:
            for call in self.calls:
                self._pad(self.blocks.get(call[2]))
                self._jump(call[2], True)
        self.calls.clear()

    @cython.cfunc
    def _write_block(self, block: cython.pointer[Block], count: cython.int) -> uint64_t:
        """Returns the address of a block that must follow at once, or 0."""
        source = self.source
        code: cython.p_uchar = cython.cast(cython.p_uchar, cython.cast(bytes, source.code))
        code += block[0].address - self.source_start
        after: uint64_t = self.steps[count - 1].address + self.steps[count - 1].size
        block[0].entry = self.writer.emit_patchable(_ENTRY, block[0].address) - _JUMP_SIZE
        block[0].checks_early = self.swapped = self.checked = False
        self.new_blocks.append(block[0].address)
        if source.is_unfiled:
            size: uint64_t = after - block[0].address
            copy = PyBytes_FromStringAndSize(cython.cast(cython.p_char, code), size)
            self.program.keep_code(block[0].address, copy)
        if source.volatile:
            self._write_comparison(block[0].address, code, after - block[0].address)

        has_branched: cython.bint = False
        noted: cython.bint = False
        index: cython.int
        for index in range(count):
            step: cython.pointer[Step] = self.steps + index
            if step[0].kind > steps.JCC:
                self._swap(False, step[0].address)
                block[0].checks_early |= step[0].kind > steps.CALL and not has_branched
                return self._write_ending(step, code)
            if step[0].kind == steps.JCC:
                if not noted:
                    self._note(step, step[0].address)
                self._write_jcc(step)
                has_branched, noted = True, False
                if self._is_translated(step[0].address + step[0].size):
                    after = step[0].address + step[0].size
                    break
            else:
                if step[0].sets_flags and not self.checked:
                    self._swap(False, step[0].address)
                    self._check(step[0].address)
                    block[0].checks_early = not has_branched
                # Nothing may come between a comparison and its jump, or they will not fuse.
                noted = index + 1 < count and step[1].kind == steps.JCC and not step[0].uses_r11
                if noted:
                    self._note(step + 1, step[0].address)
                self._write_instruction(step, code)
            code += step[0].size
        self._swap(False, after)
        self._fall_through(after)
        return 0

    @cython.cfunc
    def _write_comparison(self, pc: uint64_t, code: cython.p_uchar, size: uint32_t) -> cython.void:
        width: uint32_t = 8 if size >= 8 else 4 if size >= 4 else 1
        stamp: Stamp = _COMPARE_8 if width == 8 else _COMPARE_4 if width == 4 else _COMPARE_1
        self.writer.emit(_BEGIN_COMPARE, pc, pc)
        offset: uint32_t = 0
        while offset < size:
            offset = min(offset, size - width)
            value: uint64_t = 0
            memcpy(cython.address(value), code + offset, width)
            self.writer.emit(stamp, pc, offset, value, _ROUTINES["rewritten"])
            offset += width
        self.writer.emit(_END_COMPARE, pc)

    @cython.cfunc
    def _write_instruction(self, step: cython.pointer[Step], code: cython.p_uchar) -> cython.void:
        pc: uint64_t = step[0].address
        distance: int64_t = step[0].operand - self.base
        if step[0].kind == steps.USES_GS or (
            step[0].kind == steps.RELATIVE and not -(1 << 30) < distance < (1 << 31) - 1
        ):
            self._write_rewritten(step, _decode_again(step, code))
            return
        if step[0].uses_r11:
            self._swap(True, pc)
        self.writer.copy(_COPY_SWAPPED if self.swapped else _COPY, pc, code, step[0].size)
        if step[0].kind == steps.RELATIVE:
            self.writer.point(
                self.writer.top - step[0].size + step[0].detail + 4,
                distance - step[0].size + step[0].detail + 4,
            )

    @cython.cfunc
    def _write_rewritten(self, step: cython.pointer[Step], instruction: Instruction) -> cython.void:
        pc: uint64_t = step[0].address
        self._swap(False, pc)
        if step[0].kind == steps.RELATIVE and not step[0].uses_r11:
            if (new := operands.without_register(instruction)) is not None:
                self.writer.mark(_REWRITTEN, pc)
                self._append(new)
                return
            if (new := operands.through_r11(instruction)) is not None:
                self.writer.emit(_BORROW, pc, step[0].operand)
                self._append(new)
                self.writer.emit(_GIVE_BACK, pc + step[0].size)
                return
        self.writer.emit(self.writer.register(operands.through_spare_registers(instruction)), pc)

    @cython.cfunc
    def _write_jcc(self, step: cython.pointer[Step]) -> cython.void:
        jump: uint64_t = 0x800F | step[0].detail << 8
        code = cython.cast(cython.p_uchar, cython.address(jump))
        self.writer.copy(_COPY, step[0].address, code, 0)
        self.writer.align(6)
        self.writer.append(code, 6)
        self.links.append((self.writer.top, step[0].operand, self.checked))

    @cython.cfunc
    def _write_ending(self, step: cython.pointer[Step], code: cython.p_uchar) -> uint64_t:
        pc: uint64_t = step[0].address
        after: uint64_t = pc + step[0].size
        kind: cython.int = step[0].kind
        if kind == steps.SYSCALL:
            resume: uint32_t = _ROUTINES["syscall"]
            self.writer.emit(_JUMP_COMMITTED, pc, self._service_stub(pc, resume, Reason.SYSCALL))
            self._pad(self.blocks.get(after))
            return after
        # What lies just beyond is often a switch's next case, to which no direct branch leads.
        beyond: cython.int = self.distance + (kind == steps.RETURN)
        is_dead_end: cython.bint = kind in (steps.JUMP, steps.INDIRECT_JUMP, steps.RETURN)
        if self.serves_bursts and is_dead_end and beyond <= _FURTHEST:
            self.frontier[beyond].append(after)
        start: uint32_t = self.writer.top
        self._note(step, pc)
        if kind == steps.LOOP:
            self.writer.copy(_COPY, pc, code, step[0].size)
            end: uint32_t = self.writer.top
            self._fall_through(after)
            self.writer.window[end - 1] = self.writer.top - end
        if kind in (steps.LOOP, steps.JUMP):
            self._jump(step[0].operand, self.checked)
        elif kind == steps.RETURN and self.checked:
            self.writer.emit(_RETURN, pc, 0)
        elif kind == steps.RETURN:
            self.writer.emit(_CHECKING_RETURN, pc, 0, self._service_stub(pc, start, _CHECK))
        elif kind == steps.CALL:
            return self._write_call(_CALL, pc, after, step[0].operand)
        else:
            self.writer.emit(_SPILL, pc)
            if kind == steps.RETURN_AND_POP:
                self._append(_LOAD_RETURN_ADDRESS)
            else:
                self._append(operands.load_target(_decode_again(step, code)))
            self.writer.emit(_NOTE_TARGET, pc)
            if kind == steps.INDIRECT_CALL:
                return self._write_call(_CALL_SPILLED, pc, after, None)
            if kind == steps.RETURN_AND_POP:
                self.writer.emit(_POP, pc, 8 + step[0].operand)
            self._lookup(self.checked)
        return 0

    @cython.cfunc
    def _write_call(
        self, stamp: Stamp, pc: uint64_t, after: uint64_t, target: int | None
    ) -> uint64_t:
        landing: uint32_t = self.writer.top + stamp.size
        self.writer.emit(stamp, pc, _RETURNS + 4 * (after & 0xFF), landing)
        self.calls.append((landing, pc, after, target, self.checked))
        self.writer.emit(_LANDING, after)
        self.writer.emit(_PAD, after, -after, _ROUTINES["lookup"])
        self.writer.emit(_ARRIVE, after)
        return after

    @cython.cfunc
    def _write_trampoline(
        self, pc: uint64_t, after: uint64_t, target: int | None, checked: cython.bint
    ) -> cython.void:
        if target is None:
            self.writer.emit(_SPILLED_RETURN_ADDRESS, pc, after)
            self._lookup(checked)
        elif after < _LOW_ADDRESSES:
            self.writer.emit(_LOW_RETURN_ADDRESS, pc, after)
            self._jump(target, checked)
        else:
            end: uint32_t = self.writer.emit(_HIGH_RETURN_ADDRESS, pc)
            self._jump(target, checked)
            self.writer.top += -self.writer.top & 7
            self.writer.point(end, self.writer.top)
            self.writer.append(cython.cast(cython.p_uchar, cython.address(after)), 8)

    @cython.cfunc
    def _pad(self, block: cython.pointer[Block]) -> cython.void:
        """Writes what a lookup leads to. The block's entry, or a jump to it, must follow."""
        end: uint32_t = self.writer.emit(_PAD, block[0].address, -block[0].address)
        self.new_pads.append((block[0].address, end))
        is_near: cython.bint = self.source_start <= block[0].address < self.source_end
        source = self.source if is_near else self.program.source(block[0].address)
        if source is not None and source.witness:
            expected: uint64_t = source.witness.value
            replaced: uint32_t = _ROUTINES["replaced"]
            where: uint64_t = source.witness.address
            self.writer.emit(
                _WITNESS, block[0].address, -expected, replaced, where, block[0].address
            )
        self.writer.emit(_ARRIVE, block[0].address)

    @cython.cfunc
    def _lookup(self, checked: cython.bint) -> cython.void:
        stamp: Stamp = _LOOKUP if checked else _CHECKING_LOOKUP
        self.writer.emit(stamp, 0, (self.base + layout.LOOKUP) >> 3, _ROUTINES["full"])

    @cython.cfunc
    def _swap(self, swapped: cython.bint, pc: uint64_t) -> cython.void:
        if swapped != self.swapped:
            self.writer.emit(_SWAP_IN if swapped else _SWAP_OUT, pc)
            self.swapped = swapped

    @cython.cfunc
    def _note(self, branch: cython.pointer[Step], pc: uint64_t) -> cython.void:
        self._swap(False, pc)
        site: uint32_t = self._site(branch[0].address, branch[0].operand, branch[0].flags)
        self.writer.emit(_NOTE, pc, site | (branch[0].kind > steps.CALL))

    @cython.cfunc
    def _check(self, pc: uint64_t) -> cython.void:
        resume: uint32_t = self.writer.top + _FAST_CHECK.size
        self.writer.emit(_FAST_CHECK, pc, self._service_stub(pc, resume, _CHECK))
        self.checked = True

    @cython.cfunc
    def _service_stub(self, pc: uint64_t, resume: uint32_t, reason: uint32_t) -> uint32_t:
        return self.writer.emit_stub(pc, resume, reason) + _STUB_COMMITTED

    @cython.cfunc
    def _append(self, code: bytes) -> cython.void:
        self.writer.append(cython.cast(cython.p_uchar, code), len(code))

    @cython.cfunc
    def _jump(self, target: uint64_t, checked: cython.bint) -> cython.void:
        self.links.append((self.writer.emit_patchable(_JUMP, target), target, checked))

    @cython.cfunc
    def _fall_through(self, address: uint64_t) -> cython.void:
        self.writer.emit(_STEP_BACK, address)
        self._jump(address, self.checked)

    @cython.cfunc
    def _publish(self) -> cython.void:
        for address in self.new_blocks:
            self.blocks.link_waiting(self.blocks.get(address))
        end: uint32_t
        for address, end in self.new_pads:
            block: cython.pointer[Block] = self.blocks.get(address)
            if not block[0].pad:
                block[0].pad = end
                self.writer.point(end, self.lookup_table[block[0].address & 0xFFFF] - self.base)
                self.lookup_table[block[0].address & 0xFFFF] = self.base + end - _PAD.size
        self.links, self.new_blocks, self.new_pads, self.source = [], [], [], NO_SOURCE


@cython.cfunc
def _decode_again(step: cython.pointer[Step], code: cython.p_uchar) -> Instruction:
    copy = PyBytes_FromStringAndSize(cython.cast(cython.p_char, code), step[0].size)
    return operands.decode(copy, step[0].address)
