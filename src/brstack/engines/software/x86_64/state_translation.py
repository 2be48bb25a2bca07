"""Moves a stopped thread between the program's own state and the state that it has in the cache."""

import errno
from typing import TYPE_CHECKING, NamedTuple

from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea, signed
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.x86_64 import service, syscalls, templates
from brstack.engines.software.x86_64.registers import ARGUMENTS, Registers
from brstack.engines.software.x86_64.state import Fixup, Flags, Log, Pc, State, saved_slot
from brstack.model.branch import NOT_ADDRESSES, BranchType

if TYPE_CHECKING:
    from brstack.engines.software.cache.view import CacheView
    from brstack.engines.software.tracing.memory import Memory

_TEMPLATES = templates.standard()
_ROUTINES = _TEMPLATES["routines"]
# The offsets of the routines that the supervisor sends threads to.
ROUTINES = _ROUTINES.labels

_USER_END = (1 << 47) - layout.PAGE
_OVERFLOW_FLAG = 0x800
_LAHF_FLAGS = 0xD5
_TRANSFERS = (Fixup.TRANSFER_AHEAD, Fixup.TRANSFER_RETURNED, Fixup.TRANSFER_SUMMED)
_STACK_USE = {BranchType.IND_CALL.flags: 8, BranchType.RET.flags: -8}
_WAITING_ARGUMENTS = tuple(map(saved_slot, ARGUMENTS[:4]))
# An answer to a request from its last stay would send a thread astray.
_CLEARED = Slot.LOG, Slot.START, Slot.HEAD, Slot.TAIL, Slot.STOP, Slot.LEFT, Slot.REQUEST
_CALL_SIZE = len(syscalls.INSTRUCTION)


class Departure(NamedTuple):
    """How a thread was taken out of the cache."""

    # The end of the entries that it had not published, as an offset from its base.
    log_end: int
    may_fault: bool
    # It had just come back from a signal handler, and had done nothing since.
    resuming: bool
    # Its next instruction will fault, and must do so natively.
    doomed: bool
    # For `count`: the offset of the counter that it was at, and whether that was due to be raised.
    counter: int
    has_branched: bool


def waiting_call(area: ThreadArea) -> tuple[int, tuple[int, ...]]:
    """The number and the first four arguments of the system call that a thread has asked about."""
    return area[saved_slot("rax")] % 2**32, tuple(area[slot] for slot in _WAITING_ARGUMENTS)


def failed_call(area: ThreadArea, registers: Registers) -> int | None:
    """For a thread that has just left: the call that gave it EINTR with no stop, if one has."""
    has_failed = registers.call < 0 and registers.result == -errno.EINTR and area[Slot.CALL]
    return area[Slot.CALL] - 1 if has_failed else None


def reported_result(area: ThreadArea) -> int:
    return area.signed(saved_slot("rax"))


def is_programs_call(offset: int) -> bool:
    """Whether a thread that sleeps here will look its next block up when it wakes."""
    return offset in (ROUTINES["returned"], ROUTINES["transfer"] + _CALL_SIZE)


def enter(
    view: "CacheView", area: ThreadArea, registers: Registers, routine: str = "enter"
) -> None:
    """Changes a stopped thread's registers so that it goes on in the cache."""
    for slot in _CLEARED:
        area[slot] = 0
    area[saved_slot("r10")], area[saved_slot("r11")] = registers.r10, registers.r11
    area[Slot.PROGRAM_BASE], area[Slot.PC] = registers.gs_base, registers.next_pc
    area[Slot.CALL] = registers.restarting and registers.call + 1
    registers.gs_base = area.thread_base
    if registers.restarting:
        # The kernel backs up to our own syscall instruction, or runs a handler as it would.
        registers.pc = view.routine("returned")
    else:
        registers.pc, registers.r11, registers.call = view.routine(routine), 0, -1


def finish_transfer(
    view: "CacheView", area: ThreadArea, registers: Registers, arguments: tuple[int, ...]
) -> None:
    """As `enter`, but first makes the thread's last call again, and adds up the two results."""
    area[Slot.TRANSFERRED], area[Slot.TRANSFER_CALL] = registers.result, registers.call
    own = {name: getattr(registers, name) for name in ("rax", "rcx", *ARGUMENTS)}
    for name, value in zip(ARGUMENTS, arguments, strict=True):
        setattr(registers, name, value)
    registers.result = registers.call
    enter(view, area, registers, "transfer")
    for name, value in own.items():
        area[saved_slot(name)] = value


def pc_after_call(area: ThreadArea) -> int:
    """Just past the system call that a thread is making from the cache."""
    return (area[Slot.PC] + _CALL_SIZE) % 2**64


def leave_at_birth(registers: Registers, pc: int) -> None:
    """Such a task has its parent's registers, and no area of its own."""
    registers.pc = registers.rcx = pc
    registers.gs_base = 0


def leave(view: "CacheView", area: ThreadArea, registers: Registers, memory: "Memory") -> Departure:
    """Changes a stopped thread's registers to those it would have had in its own code."""
    offset = registers.pc - view.base
    state, place = _locate(view, offset)
    # Where r11 is in the log, if it is. A program can jump into the cache with any value.
    at = min(max(signed(registers.r11), -layout.THREAD_BASE), layout.LOG_SLACK * layout.ENTRY_SIZE)
    counter, has_branched = _counter(state, offset, area, registers)
    site = missed_site = (counter - layout.COUNTERS) // 4
    if not view.cache.is_counting:
        site, missed_site = area.log_word(at), area[Slot.MISSED_SITE]
    pc = (_program_counter(view, state, place, area, registers, site) + state.advance) % 2**64
    log_end = area.signed(Slot.START)
    if state.log is not Log.PUBLISHED:
        log_end = at if state.log is Log.R11 else area.signed(Slot.LOG)
        log_end += layout.ENTRY_SIZE * state.pending
    if state.flags is not Flags.LIVE:
        ax = registers.rax if state.flags is Flags.AX else area[Slot.FLAGS]
        # al is 0 or 1, or that plus 0x7f on the way to restoring the overflow flag.
        overflow = _OVERFLOW_FLAG if ax & 0xFF in (1, 0x80) else 0
        kept = registers.eflags & ~(_LAHF_FLAGS | _OVERFLOW_FLAG)
        registers.eflags = kept | ax >> 8 & _LAHF_FLAGS | overflow
    result = registers.result
    for register in state.saved:
        setattr(registers, register, area[saved_slot(register)])
    registers.pc = pc
    registers.sp += state.stack
    # ptrace refuses a base that is not a user's address.
    registers.gs_base = area[Slot.PROGRAM_BASE] * (area[Slot.PROGRAM_BASE] < _USER_END)
    _fix_up(state.fixup, area, registers, result, memory)
    if is_doomed := pc in NOT_ADDRESSES:
        # A branch to something that is no address faults at the branch, and not at its target.
        registers.pc, flags = view.branch_at(site if state.pc is Pc.R10 else missed_site)
        registers.sp += _STACK_USE.get(flags, 0)
    area[Slot.REQUEST] = area[Slot.ASLEEP] = 0
    if state.pc is Pc.NEXT_SLOT:
        area[Slot.NEXT_PC] = 0
    is_resuming, has_branched = offset == ROUTINES["resumed"], has_branched and not is_doomed
    return Departure(log_end, state.may_fault, is_resuming, is_doomed, counter, has_branched)


def counter_at_rest(area: ThreadArea) -> int:
    """The counter of the range that led a thread to a request, a system call or its exit."""
    return area.signed(Slot.LOG) - layout.ENTRY_SIZE


def _counter(state: State, offset: int, area: ThreadArea, now: Registers) -> tuple[int, bool]:
    if state.log is Log.PUBLISHED:
        return 0, False
    counter = signed(now.r11) if state.log is Log.R11 else area.signed(Slot.LOG)
    if not state.pending and (state.has_left_block or offset < layout.BLOCKS):
        return counter - layout.ENTRY_SIZE, True
    return counter, state.pending > 0


def _locate(view: "CacheView", offset: int) -> tuple[State, int]:
    if offset < layout.EXITS:
        return _ROUTINES.state_at(offset), 0
    if offset < layout.BLOCKS:
        return _TEMPLATES["exit"].state_at(offset % layout.EXIT_SIZE), 0
    return view.cache.translator.writer.locate(offset)


def _program_counter(
    view: "CacheView", state: State, place: int, area: ThreadArea, now: Registers, site: int
) -> int:
    match state.pc:
        case Pc.SLOT:
            return area[Slot.PC]
        case Pc.NEXT_SLOT:
            return area[Slot.NEXT_PC]
        case Pc.R10:
            return int(now.r10)
        case Pc.RCX:
            return int(now.rcx)
        case Pc.SITE:
            return view.branch_at(site)[0]
        case Pc.STUB:
            place = int.from_bytes(view.cache.read(area[Slot.STUB] % 2**32, 8), "little")
            if place == service.PC_IN_SLOT:
                return area[Slot.PC]
    return view.address_of(place)


def _fix_up(
    fixup: Fixup, area: ThreadArea, registers: Registers, result: int, memory: "Memory"
) -> None:
    if fixup is Fixup.SYSCALL:
        registers.rcx = registers.pc
    elif fixup in _TRANSFERS:
        registers.call = area[Slot.TRANSFER_CALL]
        if fixup is not Fixup.TRANSFER_SUMMED:
            more = max(result, 0) if fixup is Fixup.TRANSFER_RETURNED else 0
            registers.result = area[Slot.TRANSFERRED] + more
        # The rest has failed by itself. To try again would raise SIGPIPE again, for ever.
        if (
            fixup is Fixup.TRANSFER_RETURNED
            and result <= 0
            and result not in syscalls.INTERRUPTIONS
        ):
            registers.call = -1
    else:
        registers.call = -1
        if fixup is Fixup.RETURN_ADDRESS:
            memory.write_word(registers.sp - 8, registers.pc)
        elif fixup is Fixup.EVICTED:
            area[Slot.HEAD] += layout.EVICTION_SIZE
        elif fixup is Fixup.SIGNAL_FRAME:
            memory.write_word(registers.sp + service.FRAME_RIP, area[Slot.NEXT_PC])
