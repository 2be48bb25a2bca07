# cython: boundscheck=False
"""Copies a program's blocks into the cache and links them to each other.

Other threads run all the while, so nothing old is pointed at new code until it is complete.
"""

from array import array

import cython
from cython.cimports.brstack.engines.software.cache import steps
from cython.cimports.brstack.engines.software.cache.steps import Step
from cython.cimports.brstack.engines.software.cache.writer import CodeWriter, Stamp
from cython.cimports.brstack.model.layout import Entry
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy
from iced_x86 import Instruction

from brstack.engines.software.cache import layout, operands, templates
from brstack.engines.software.cache.decoder import BlockDecoder
from brstack.engines.software.cache.layout import Reason
from brstack.engines.software.cache.source import LONGEST_BLOCK, NO_SOURCE, Program, Source

_TEMPLATES = templates.standard()
_ROUTINES = _TEMPLATES["routines"].labels


def _stamp(name: str) -> Stamp:
    return Stamp(_TEMPLATES[name], list(_TEMPLATES).index(name))


_COPY = cython.declare(Stamp, _stamp("copy"))
_COPY_SWAPPED = cython.declare(Stamp, _stamp("copy_swapped"))
_SWAP_IN = cython.declare(Stamp, _stamp("swap_in"))
_SWAP_OUT = cython.declare(Stamp, _stamp("swap_out"))
_REWRITTEN = cython.declare(Stamp, _stamp("rewritten"))
_BORROW = cython.declare(Stamp, _stamp("borrow"))
_GIVE_BACK = cython.declare(Stamp, _stamp("give_back"))
_ENTRY = cython.declare(Stamp, _stamp("entry"))
_NOTE = cython.declare(Stamp, _stamp("note"))
_STEP_BACK = cython.declare(Stamp, _stamp("step_back"))
_JUMP = cython.declare(Stamp, _stamp("jump"))
_JUMP_COMMITTED = cython.declare(Stamp, _stamp("jump_committed"))
_FAST_CHECK = cython.declare(Stamp, _stamp("fast_check"))
_SLOW_CHECK = cython.declare(Stamp, _stamp("slow_check"))
_STUB = cython.declare(Stamp, _stamp("stub"))
_CALL = cython.declare(Stamp, _stamp("call"))
_CALL_SPILLED = cython.declare(Stamp, _stamp("call_spilled"))
_LOW_RETURN_ADDRESS = cython.declare(Stamp, _stamp("low_return_address"))
_HIGH_RETURN_ADDRESS = cython.declare(Stamp, _stamp("high_return_address"))
_SPILLED_RETURN_ADDRESS = cython.declare(Stamp, _stamp("spilled_return_address"))
_RETURN = cython.declare(Stamp, _stamp("return"))
_LANDING = cython.declare(Stamp, _stamp("landing"))
_SPILL = cython.declare(Stamp, _stamp("spill"))
_NOTE_TARGET = cython.declare(Stamp, _stamp("note_target"))
_POP = cython.declare(Stamp, _stamp("pop"))
_LOOKUP = cython.declare(Stamp, _stamp("lookup"))
_PAD = cython.declare(Stamp, _stamp("pad"))
_WITNESS = cython.declare(Stamp, _stamp("witness"))
_ARRIVE = cython.declare(Stamp, _stamp("arrive"))
_BEGIN_COMPARE = cython.declare(Stamp, _stamp("begin_compare"))
_COMPARE_8 = cython.declare(Stamp, _stamp("compare_8"))
_COMPARE_4 = cython.declare(Stamp, _stamp("compare_4"))
_COMPARE_1 = cython.declare(Stamp, _stamp("compare_1"))
_END_COMPARE = cython.declare(Stamp, _stamp("end_compare"))

_SERVICE = cython.declare(uint32_t, _ROUTINES["service"])
_STUB_COMMITTED = cython.declare(uint32_t, layout.STUB_COMMITTED)
_RETURNS = cython.declare(uint32_t, layout.RETURNS)
_LOW_ADDRESSES = cython.declare(uint64_t, operands.LOW_ADDRESSES)
_JUMP_SIZE = cython.declare(uint32_t, 5)
_LOAD_RETURN_ADDRESS = b"\x48\x8b\x04\x24"  # mov rax, [rsp]

# Room for one more block, and for whatever finishing a link may take.
_BLOCK_ROOM = cython.declare(int64_t, 16 << 10)
_LINK_ROOM = cython.declare(int64_t, 160)
ROOM_NEEDED = 64 << 10


@cython.final
@cython.cclass
class Block:
    """What the cache holds for one address of the program. An offset of 0 means nothing yet."""

    address: uint64_t
    entry: uint32_t
    # Whether the block checks for a full log before it can branch; if not, a way in that does.
    checks_early: cython.bint
    checking_entry: uint32_t
    # The end of the jump that a lookup takes when it is for another address.
    pad: uint32_t
    stub: uint32_t
    # The jumps that go to the stub meanwhile, as an index into Translator.waiting.
    waiting: uint32_t
    # The entry of the block's first version, which leads to the newest once it is stale.
    forwarder: uint32_t


@cython.final
@cython.cclass
class Translator:
    base: uint64_t
    lookup_table: cython.p_ulong
    program: Program
    decoder: BlockDecoder
    steps: cython.pointer[Step]
    source: Source
    blocks: dict[int, Block]
    blocks_by_page: dict[int, list[Block]]
    waiting: "array[int]"
    # The work of one batch.
    links: list[tuple[int, int, bool]]
    calls: list[tuple[int, int, int, int | None, bool]]
    new_blocks: list[Block]
    new_pads: list[tuple[Block, int]]
    # The block being written.
    swapped: cython.bint
    checked: cython.bint

    writer = cython.declare(CodeWriter, visibility="readonly")
    # The branches that log entries refer to by number.
    sites = cython.declare(bytearray, visibility="readonly")
    site_count = cython.declare(uint32_t, visibility="readonly")

    def __init__(self, program: Program, base: int, window: int) -> None:
        """`base` is where the process sees the code window, and `window` where we do."""
        self.base = base
        self.program, self.source = program, NO_SOURCE
        self.decoder = decoder = BlockDecoder(program)
        self.steps = cython.cast(cython.pointer[Step], cython.cast(cython.p_char, decoder.storage))
        self.writer = CodeWriter(window, list(_TEMPLATES.values()))
        self.blocks, self.blocks_by_page = {}, {}
        self.waiting = array("I", (0, 0))
        self.links, self.calls, self.new_blocks, self.new_pads = [], [], [], []
        self.sites = bytearray(1024 * cython.sizeof(Entry))
        table: cython.size_t = window + layout.LOOKUP
        self.lookup_table = cython.cast(cython.p_ulong, table)
        miss: uint64_t = base + _ROUTINES["miss"]
        index: cython.int
        for index in range(1 << 16):
            self.lookup_table[index] = miss

    @property
    def has_room(self) -> bool:
        return self.writer.bottom - self.writer.top >= ROOM_NEEDED

    def translate(self, address: int, indirect: bool, ahead: cython.int) -> int:
        """Returns the offset of the block's entry, or 0 if its first instruction is not for us.

        With `indirect`, lookups find it too. Up to `ahead` blocks that it leads to come along.
        """
        block: Block = self._block(address)
        count: cython.int = 0 if block.entry else self._decode(address)
        if not block.entry and not count:
            return 0
        if indirect and not block.pad:
            self._pad(block)
            if block.entry:
                self._jump(address, True)
        if count:
            self._chain(block, count)
        index: cython.Py_ssize_t = 0
        while index < len(self.links):
            end, target, checked = self.links[index]
            index += 1
            other: Block = self._block(target)
            if not other.entry and len(self.new_blocks) <= ahead and self._can_go_on():
                count = self._decode(target)
                if count:
                    self._chain(other, count)
            self._link(end, other, checked)
        self._publish()
        return block.entry

    def forget(self, start: int, end: int) -> bool:
        """Sends threads back to the supervisor for any block that may hold code in the range."""
        start = max(start - LONGEST_BLOCK, 0)
        pages = range(start >> 12, (end >> 12) + 1)
        found = False
        block: Block
        for page in pages if len(pages) < len(self.blocks_by_page) else self.blocks_by_page:
            if page in pages:
                for block in self.blocks_by_page.get(page, ()):
                    found |= start <= block.address < end and self.forget_block(block.address)
        return found

    def forget_block(self, address: int) -> bool:
        block: Block = self._block(address)
        if block.pad:
            self.writer.window[block.pad - _JUMP_SIZE - 1] = 0  # jrcxz now falls through
            block.pad = 0
        if not block.entry:
            return False
        if not block.forwarder:
            block.forwarder = block.entry
        self.writer.overwrite_with_jump(block.forwarder, block.stub)
        if block.entry != block.forwarder:
            self.writer.overwrite_with_jump(block.entry, block.forwarder)
        block.entry = block.checking_entry = 0
        self._wait(block.forwarder + _JUMP_SIZE, block, False)
        return True

    def add_site(self, source: uint64_t, target: uint64_t, flags: uint64_t) -> int:
        return self._site(source, target, flags)

    @cython.cfunc
    def _site(self, source: uint64_t, target: uint64_t, flags: uint64_t) -> uint32_t:
        if (self.site_count + 1) * cython.sizeof(Entry) > cython.cast(uint64_t, len(self.sites)):
            self.sites.extend(bytes(self.site_count // 4 * cython.sizeof(Entry)))
        sites = cython.cast(cython.pointer[Entry], cython.cast(cython.p_char, self.sites))
        sites[self.site_count].source = source
        sites[self.site_count].target = target
        sites[self.site_count].flags = flags
        self.site_count += 1
        return self.site_count - 1

    @cython.cfunc
    def _block(self, address: int) -> Block:
        block: Block | None = self.blocks.get(address)
        if block is None:
            block = self.blocks[address] = Block.__new__(Block)
            block.address = address
            block.stub = self.writer.emit_stub(_STUB, _SERVICE, block.address, 0, Reason.MISS)
            self.blocks_by_page.setdefault(block.address >> 12, []).append(block)
        return block

    @cython.cfunc
    def _is_translated(self, address: uint64_t) -> cython.bint:
        block: Block | None = self.blocks.get(address)
        return block is not None and block.entry != 0

    @cython.cfunc
    def _can_go_on(self) -> cython.bint:
        room: int64_t = self.writer.bottom - self.writer.top
        unfinished: int64_t = len(self.links) + len(self.calls) + len(self.new_blocks)
        return room - unfinished * _LINK_ROOM > _BLOCK_ROOM

    @cython.cfunc
    def _decode(self, address: int) -> cython.int:
        if not self.source.start <= address < self.source.end:
            if (source := self.program.source(address)) is None:
                return 0
            self.source = source
        return self.decoder.decode(self.source, address)

    @cython.cfunc
    def _chain(self, block: Block, count: cython.int) -> cython.void:
        """Writes a block, and after each call the block that the call returns to."""
        while address := self._write_block(block, count):
            block = self._block(address)
            count = 0 if block.entry or not self._can_go_on() else self._decode(address)
            if not count:
                self._jump(address, True)
                break
        for end, pc, return_address, target, checked in self.calls:
            self.writer.point(end, self.writer.top)
            self._write_trampoline(pc, return_address, target, checked)
        self.calls.clear()

    @cython.cfunc
    def _write_block(self, block: Block, count: cython.int) -> uint64_t:
        """Returns the address of a block that must follow at once, or 0."""
        source = self.source
        code: cython.p_uchar = cython.cast(cython.p_uchar, cython.cast(bytes, source.code))
        code += block.address - cython.cast(uint64_t, source.start)
        after: uint64_t = self.steps[count - 1].address + self.steps[count - 1].size
        block.entry = self.writer.emit_patchable(_ENTRY, block.address) - _JUMP_SIZE
        block.checks_early = self.swapped = self.checked = False
        self.new_blocks.append(block)
        if source.volatile:
            self._write_comparison(block.address, code, after - block.address)

        has_branched: cython.bint = False
        noted: cython.bint = False
        index: cython.int
        for index in range(count):
            step: cython.pointer[Step] = self.steps + index
            if step[0].kind > steps.JCC:
                self._swap(False, step[0].address)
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
                    self._check(_FAST_CHECK, step[0].address)
                    block.checks_early = not has_branched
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
            stub: uint32_t = self.writer.emit_stub(_STUB, _SERVICE, pc, resume, Reason.SYSCALL)
            self.writer.emit(_JUMP_COMMITTED, pc, stub + _STUB_COMMITTED)
            self._pad(self._block(after))
            return after
        if kind >= steps.INDIRECT_JUMP and not self.checked:
            self._check(_SLOW_CHECK, pc)
        self._note(step, pc)
        if kind == steps.LOOP:
            self.writer.copy(_COPY, pc, code, step[0].size)
            end: uint32_t = self.writer.top
            self._fall_through(after)
            self.writer.window[end - 1] = self.writer.top - end
        if kind in (steps.LOOP, steps.JUMP):
            self._jump(step[0].operand, self.checked)
        elif kind == steps.RETURN:
            self.writer.emit(_RETURN, pc, 0)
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
            self._lookup()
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
            self._lookup()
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
    def _pad(self, block: Block) -> cython.void:
        """Writes what a lookup leads to. The block's entry, or a jump to it, must follow."""
        end: uint32_t = self.writer.emit(_PAD, block.address, -block.address)
        self.new_pads.append((block, end))
        source = self.program.source(block.address)
        if source is not None and source.witness:
            expected: uint64_t = source.witness.value
            replaced: uint32_t = _ROUTINES["replaced"]
            where: uint64_t = source.witness.address
            self.writer.emit(_WITNESS, block.address, -expected, replaced, where, block.address)
        self.writer.emit(_ARRIVE, block.address)

    @cython.cfunc
    def _lookup(self) -> cython.void:
        self.writer.emit(_LOOKUP, 0, (self.base + layout.LOOKUP) >> 3)

    @cython.cfunc
    def _swap(self, swapped: cython.bint, pc: uint64_t) -> cython.void:
        if swapped != self.swapped:
            self.writer.emit(_SWAP_IN if swapped else _SWAP_OUT, pc)
            self.swapped = swapped

    @cython.cfunc
    def _note(self, branch: cython.pointer[Step], pc: uint64_t) -> cython.void:
        self._swap(False, pc)
        site: uint32_t = self._site(branch[0].address, branch[0].operand, branch[0].flags)
        self.writer.emit(_NOTE, pc, site)

    @cython.cfunc
    def _check(self, stamp: Stamp, pc: uint64_t) -> cython.void:
        resume: uint32_t = self.writer.top + stamp.size
        stub: uint32_t = self.writer.emit_stub(_STUB, _SERVICE, pc, resume, 0)
        self.writer.emit(stamp, pc, stub + _STUB_COMMITTED)
        self.checked = True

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
    def _link(self, end: uint32_t, block: Block, checked: cython.bint) -> cython.void:
        if block.entry:
            self.writer.point(end, self._way_in(block, checked))
        else:
            self.writer.point(end, block.stub)
            self._wait(end, block, checked)

    @cython.cfunc
    def _wait(self, end: uint32_t, block: Block, checked: cython.bint) -> cython.void:

        self.waiting.extend((end << 1 | checked, block.waiting))
        block.waiting = len(self.waiting) - 2

    @cython.cfunc
    def _way_in(self, block: Block, checked: cython.bint) -> uint32_t:
        """No two blocks in a row may go without a check for a full log."""
        if checked or block.checks_early:
            return block.entry
        if not block.checking_entry:
            block.checking_entry = self.writer.top
            self.writer.emit(_ENTRY, block.address)
            self._check(_SLOW_CHECK, block.address)
            self.writer.emit(_STEP_BACK, block.address)
            self.writer.emit(_JUMP, block.address, block.entry)
        return block.checking_entry

    @cython.cfunc
    def _publish(self) -> cython.void:
        block: Block
        for block in self.new_blocks:
            while block.waiting:
                link: uint32_t = self.waiting[block.waiting]
                self.writer.point(link >> 1, self._way_in(block, link & 1 != 0))
                block.waiting = self.waiting[block.waiting + 1]
        end: uint32_t
        for block, end in self.new_pads:
            if not block.pad:
                block.pad = end
                self.writer.point(end, self.lookup_table[block.address & 0xFFFF] - self.base)
                self.lookup_table[block.address & 0xFFFF] = self.base + end - _PAD.size
        self.links, self.new_blocks, self.new_pads, self.source = [], [], [], NO_SOURCE


@cython.cfunc
def _decode_again(step: cython.pointer[Step], code: cython.p_uchar) -> Instruction:
    copy = PyBytes_FromStringAndSize(cython.cast(cython.p_char, code), step[0].size)
    return operands.decode(copy, step[0].address)
