"""One process's code cache: its blocks, and the ways in and out for a stopped thread."""

import ctypes
from typing import NamedTuple

from brstack.engines.software.cache import layout, routines, templates
from brstack.engines.software.cache.area import ThreadArea, signed
from brstack.engines.software.cache.arena import Arena
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.source import Program
from brstack.engines.software.cache.state import Flags, Log, Mend, Pc, State
from brstack.engines.software.cache.translator import Translator
from brstack.engines.software.diversion import send_in
from brstack.engines.software.memory import Memory
from brstack.engines.software.ptrace import INTERRUPTIONS, Registers
from brstack.model.branch import Branch, BranchType
from brstack.model.runs import ENTRY

_TEMPLATES = templates.standard()
_ROUTINES = _TEMPLATES["routines"]
_NOT_ADDRESSES = range(1 << 56, 2**64 - (1 << 56))
_OVERFLOW_FLAG = 0x800
_LAHF_FLAGS = 0xD5
_TRANSFERS = (Mend.TRANSFER_AHEAD, Mend.TRANSFER_RETURNED, Mend.TRANSFER_SUMMED)


class Departure(NamedTuple):
    """How a thread was taken out of the cache."""

    # The end of the entries that it had not published, as an offset from its GS base.
    log_end: int
    may_fault: bool
    # It had just come back from a signal handler, and had done nothing since.
    resuming: bool
    # Its next instruction will fault, and must do so natively.
    doomed: bool


class Cache:
    """Make it once the arena has its first code segment."""

    def __init__(self, arena: Arena, program: Program, memory: Memory) -> None:
        self.arena = arena
        self.base = arena.base
        self._program = program
        self._memory = memory
        self._areas: list[ThreadArea] = []
        self._idle_areas: list[ThreadArea] = []
        self._start_afresh()
        table = (self.base + layout.LOOKUP) >> 3
        self.translator.writer.write_at(0, _ROUTINES, table)

    def routine(self, name: str) -> int:
        return self.base + _ROUTINES.labels[name]

    def holds(self, address: int) -> bool:
        return 0 <= address - self.base < self.arena.code_size

    def find_room(self) -> bool:
        """Whether a translation will fit without mapping more."""
        ends = self.arena.code_ends
        if not self.translator.has_room and self._segment + 1 < len(ends):
            self._segment += 1
            self.translator.writer.use(ends[self._segment - 1], ends[self._segment])
        return self.translator.has_room

    def flush(self) -> None:
        """Drops every block. No thread may be inside."""
        self._start_afresh()
        for area in self._areas:
            self.forget_calls(area)

    def forget_calls(self, area: ThreadArea) -> None:
        area.forget_calls(_ROUTINES.labels["unexpected_return"])

    def take_area(self) -> ThreadArea | None:
        if not self._idle_areas and self.arena.free_areas:
            address, offset = self.arena.free_areas.pop()
            exit_offset = layout.EXITS + len(self._areas) * layout.EXIT_SIZE
            slots = offset + layout.GS_BASE
            r11, pc = slots + layout.saved_slot("r11"), slots + Slot.PC
            self.translator.writer.write_at(exit_offset, _TEMPLATES["exit"], r11, pc)
            self._areas.append(ThreadArea(address, offset, self.base, exit_offset))
            self._idle_areas.append(self._areas[-1])
        return self._idle_areas.pop() if self._idle_areas else None

    def return_area(self, area: ThreadArea) -> None:
        self._idle_areas.append(area)

    def enter(self, area: ThreadArea, registers: Registers, routine: str = "enter") -> None:
        """Changes a stopped thread's registers so that it goes on in the cache."""
        before = registers.copy()
        send_in(ctypes.addressof(registers), area.address, area.gs_base, self.routine(routine))
        if before.restarting:
            # The kernel backs up to our own syscall instruction, or runs a handler as it would.
            area[Slot.PC] = before.rip - 2
            registers.rip = self.routine("returned")
            registers.r11, registers.orig_rax = before.r11, before.orig_rax

    def leave(self, area: ThreadArea, registers: Registers) -> Departure:
        """Changes a stopped thread's registers to those it would have had in its own code."""
        offset = registers.rip - self.base
        state, pc = self._locate(offset)
        pc = (self._program_counter(state, pc, area, registers) + state.advance) % 2**64
        log_end = area.signed(Slot.START)
        if state.log is not Log.PUBLISHED:
            log_end = signed(registers.r11 if state.log is Log.R11 else area[Slot.LOG])
            log_end += layout.ENTRY_SIZE * state.pending
        if state.flags is not Flags.LIVE:
            ax = registers.rax if state.flags is Flags.AX else area[Slot.FLAGS]
            # al is 0 or 1, or that plus 0x7f on the way to restoring the overflow flag.
            overflow = _OVERFLOW_FLAG if ax & 0xFF in (1, 0x80) else 0
            kept = registers.eflags & ~(_LAHF_FLAGS | _OVERFLOW_FLAG)
            registers.eflags = kept | ax >> 8 & _LAHF_FLAGS | overflow
        result = registers.rax
        for register in state.saved:
            setattr(registers, register, area.saved(register))
        registers.rip = pc
        registers.rsp += state.stack
        registers.gs_base = area[Slot.PROGRAM_GS]
        self._mend(state.mend, area, registers, result)
        if pc in _NOT_ADDRESSES:
            logged = self._memory.words(area.gs_base + log_end - layout.ENTRY_SIZE, 1)[0]
            self._undo_branch(logged if state.pending else area[Slot.MISSED_SITE], registers)
        area[Slot.REQUEST] = area[Slot.ASLEEP] = 0
        resuming = offset == _ROUTINES.labels["resumed"]
        return Departure(log_end, state.may_fault, resuming, pc in _NOT_ADDRESSES)

    def _start_afresh(self) -> None:
        self.translator = Translator(self._program, self.base, self.arena.window)
        self._segment = 0
        self.translator.writer.use(layout.BLOCKS, self.arena.code_ends[0])

    def _locate(self, offset: int) -> tuple[State, int]:
        if offset < layout.EXITS:
            return _ROUTINES.state_at(offset), 0
        if offset < layout.LOOKUP:
            return _TEMPLATES["exit"].state_at(offset % layout.EXIT_SIZE), 0
        return self.translator.writer.locate(offset)

    def _program_counter(self, state: State, pc: int, area: ThreadArea, now: Registers) -> int:
        if state.pc is Pc.STUB:
            pc = self._memory.words(self.base + area[Slot.STUB] % 2**32, 1)[0]
            return area[Slot.PC] if pc == layout.PC_IN_SLOT else pc
        elsewhere: dict[Pc, int] = {
            Pc.R10: now.r10,
            Pc.RCX: now.rcx,
            Pc.SLOT: area[Slot.PC],
            Pc.NEXT_SLOT: area[Slot.NEXT_PC],
        }
        return elsewhere.get(state.pc, pc)

    def _undo_branch(self, site: int, registers: Registers) -> None:
        """A branch to something that is no address faults at the branch, and not at its target."""
        sites = self.translator.sites
        branch = Branch(*ENTRY.unpack_from(sites, site % 2**32 // 2 * ENTRY.size % len(sites)))
        registers.rip = branch.source
        registers.rsp += {BranchType.IND_CALL: 8, BranchType.RET: -8}.get(branch.type, 0)

    def _mend(self, mend: Mend, area: ThreadArea, registers: Registers, result: int) -> None:
        if mend is Mend.SYSCALL:
            registers.rcx = registers.rip
        elif mend in _TRANSFERS:
            registers.orig_rax = area[Slot.TRANSFER_CALL]
            if mend is not Mend.TRANSFER_SUMMED:
                more = max(result, 0) if mend is Mend.TRANSFER_RETURNED else 0
                registers.rax = area[Slot.TRANSFERRED] + more
            # The rest has failed by itself. To try again would raise SIGPIPE again, for ever.
            if mend is Mend.TRANSFER_RETURNED and result <= 0 and result not in INTERRUPTIONS:
                registers.orig_rax = -1
        else:
            registers.orig_rax = -1
            if mend is Mend.RETURN_ADDRESS:
                self._memory.write_word(registers.rsp - 8, registers.rip)
            elif mend is Mend.SIGNAL_FRAME:
                self._memory.write_word(registers.rsp + routines.FRAME_RIP, area[Slot.NEXT_PC])
