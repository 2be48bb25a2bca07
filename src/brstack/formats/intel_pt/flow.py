# cython: boundscheck=False
"""Decodes one buffer of Intel PT: finds where to start, and acts on the trace's events.

Those are all the packets that the walker leaves: tracing that stops and starts, interrupts,
changes of mode, timestamps, overflows and damage. A *stretch* lies between a start and a stop.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cython
from cython.cimports.brstack.formats.intel_pt.packets import (
    BBP,
    BEP,
    CBR,
    CLAIMS_FUP,
    FUP,
    MODE_EXEC,
    MODE_TSX,
    MTC_OR_CYC,
    OVF,
    PIP,
    PSB,
    PSBEND,
    STOP,
    TIP,
    TIP_PGD,
    TIP_PGE,
    TMA,
    TNT,
    TSC,
    UNKNOWN,
    Packet,
    expand_ip,
    parse,
)
from cython.cimports.brstack.formats.intel_pt.steps import (
    TO_ADDRESS,
    TO_EXIT,
    TO_EXIT_AT_ADDRESS,
    TO_PAGING_CHANGE,
    StepCache,
)
from cython.cimports.brstack.formats.intel_pt.timer import Timer
from cython.cimports.brstack.formats.intel_pt.walker import Walker
from cython.cimports.brstack.util.bits import bytes_start
from cython.cimports.libc.stdint import uint64_t

from brstack.formats.intel_pt.packets import PADDING, PSB_BYTES
from brstack.formats.intel_pt.settings import Settings
from brstack.formats.intel_pt.walker import UNEXPECTED_INDIRECT, MismatchError, mismatch
from brstack.model import branch, runs
from brstack.model.events import TraceError
from brstack.model.runs import RunBatch
from brstack.symbols.blocks import ProcessImages

NEVER = 2**64 - 1
_IRQ = cython.declare(uint64_t, branch.BranchType.IRQ.flags)
_ABORT = cython.declare(uint64_t, branch.ABORT)
_IN_TRANSACTION = cython.declare(uint64_t, branch.IN_TRANSACTION)
_CODE_32 = cython.declare(uint64_t, runs.CODE_32)
_TMA_RESERVED = cython.declare(uint64_t, 0xFE00FF0000)
_VM_ENTRIES = b"\x0f\x01\xc2", b"\x0f\x01\xc3"

# Looking for a PSB.
_UNSYNCHRONISED = cython.declare(cython.int, 0)
_DISABLED = cython.declare(cython.int, 1)
# Tracing may be on, but at an unknown place: after an overflow or an error.
_AWAITING_IP = cython.declare(cython.int, 2)
# In a stretch; the walker is running unless the thread is not wanted.
_ENABLED = cython.declare(cython.int, 3)


class Thread(NamedTuple):
    """A traced thread, and its process."""

    pid: int
    tid: int


class Chunk(NamedTuple):
    """Bytes at an offset in a buffer. `loss` says why they do not follow on from the last.

    `reference` is a reading of the whole time-stamp counter from about their time.
    """

    offset: int
    data: bytes
    loss: str = ""
    reference: int = 0


@cython.final
@cython.cclass
class FlowDecoder:
    """Turns one buffer's packets into runs and errors, or only counts its instructions.

    `thread_at` says who ran at a time, or None if nobody did whose code is wanted. Decoding ends
    at the first PSB at or after the offset `stop`, where another decoder can begin.
    """

    # The time that the packets have reached, and at their end the latest time that there is.
    time = cython.declare(uint64_t, visibility="readonly")
    _counts: Counter[int]
    _walker: Walker
    _timer: Timer
    _images: ProcessImages
    _settings: Settings
    _thread_at: Callable[[int], Thread | None]
    _out: list[RunBatch | TraceError]
    _state: cython.int
    _is_done: cython.bint
    _is_32_bit: cython.bint
    # An error has been told, and no instruction has been decoded since.
    _is_quiet: cython.bint
    _checks_vm_entry: cython.bint

    # The bytes at hand, where they end, and their offset in the buffer.
    _chunks: Iterator[Chunk]
    _data: bytes
    _end: uint64_t
    _base: uint64_t
    _stop: uint64_t

    # The thread and its code are looked up when first needed, and hold until the deadline.
    _knows_thread: cython.bint
    _thread: Thread | None
    _pid: uint64_t
    _tid: uint64_t
    _uncounted: uint64_t

    # What earlier packets have said about those to come. A PSB's status lasts until PSBEND.
    _in_psb: cython.bint
    _psb_offset: uint64_t
    _psb_has_ip: cython.bint
    _psb_ip: uint64_t
    _is_interrupted: cython.bint
    _has_next_mode: cython.bint
    _next_is_32_bit: cython.bint
    _is_claimed: cython.bint
    _is_abort: cython.bint
    _item_size: cython.uint
    # How many PIP packets have come since the stretch had so many instructions.
    _pips: uint64_t
    _pips_after: uint64_t

    def __init__(
        self,
        chunks: Iterator[Chunk],
        stop: int,
        steps: StepCache,
        images: ProcessImages,
        thread_at: Callable[[int], Thread | None],
        cpu: int,
        counts: Counter[int] | None,
    ) -> None:
        """With `counts`, it only adds each thread's instructions to those, and makes no runs."""
        self._counts = Counter() if counts is None else counts
        self._walker = Walker(steps, cpu, counts is None)
        self._timer, self._settings = self._walker.timer, steps.settings
        self._checks_vm_entry = self._settings.interrupts_vm_entry
        self._chunks, self._data, self._stop = chunks, PADDING, stop
        self._images, self._thread_at, self._out = images, thread_at, []

    def advance(self, until: uint64_t) -> Iterator[RunBatch | TraceError]:
        """Decodes until the time is reached. Call it again once the images are up to date."""
        self._timer.set_deadline(until)
        self._catch_up()
        while not self._is_done and self._timer.now() < until:
            try:
                self._decode()
            except MismatchError as error:
                state = _AWAITING_IP if self._settings.resumes_early else _UNSYNCHRONISED
                self._fail(str(error), self._walker.ip, state)
                self._forget_packets()
            if self._walker.is_full():
                self._flush()
            yield from self._out
            self._out.clear()
        self._flush()
        self._count()
        self.time = NEVER if self._is_done else self._timer.now()
        yield from self._out
        self._out.clear()

    @cython.cfunc
    def _decode(self) -> cython.void:
        """Goes on until there is something to hand out, or the deadline has come."""
        walker: Walker = self._walker
        while not (self._is_done or self._out or self._must_pause()):
            if self._state == _UNSYNCHRONISED and not self._find_psb():
                self._refill()
                continue
            data = cython.cast(cython.p_uchar, bytes_start(self._data))
            if self._is_plain():
                walker.follow(data, self._end)
                if self._must_pause():
                    return
            at: uint64_t = walker.offset
            packet: Packet = parse(data + at, self._item_size)
            if at + packet.size > self._end:
                self._refill()
            else:
                self._obey(packet, data, at)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _must_pause(self) -> cython.bint:
        if self._timer.elapsed >= self._timer.allowed and self._timer.now() >= self._timer.deadline:
            return True
        return self._walker.is_full()

    @cython.cfunc
    def _find_psb(self) -> cython.bint:
        found = self._data.find(PSB_BYTES, self._walker.offset, self._end)
        last_possible = len(self._data) - len(PADDING) - len(PSB_BYTES)
        self._walker.offset = found if found >= 0 else max(last_possible + 1, self._walker.offset)
        return found >= 0

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _is_plain(self) -> cython.bint:
        """Whether the next TNT or TIP can only mean a branch."""
        is_pending: cython.bint = self._is_interrupted | self._has_next_mode | self._is_claimed
        return not (self._in_psb | is_pending | self._item_size)

    @cython.cfunc
    def _refill(self) -> cython.void:
        chunk, rest = next(self._chunks, None), self._data[self._walker.offset : self._end]
        if chunk is None:
            # Any later packet would have taken the walker past these moves to CR3.
            for _ in range(self._pips * (self._pips_after == self._walker.instructions)):
                self._walker.go(TO_PAGING_CHANGE, 0)
            self._finish()
            return
        if chunk.loss:
            self._lose(chunk.loss)
            rest = b""
        self._data = b"".join((rest, chunk.data, PADDING))
        self._end, self._base = len(rest) + len(chunk.data), chunk.offset - len(rest)
        self._walker.offset, self._timer.reference = 0, chunk.reference

    @cython.cfunc
    def _obey(self, packet: Packet, data: cython.p_uchar, at: uint64_t) -> cython.void:
        walker: Walker = self._walker
        kind: cython.int = packet.kind
        if kind == MTC_OR_CYC:
            walker.follow(data, at + packet.size)
            if walker.offset > at or walker.is_full():
                return
        walker.offset = at + packet.size
        if kind == UNKNOWN:
            walker.offset = at + 1
            self._reject(f"no packet starts with {self._data[at : at + 2].hex(' ')}", at)
        elif self._in_psb and kind in (PSB, TNT, TIP, TIP_PGE, TIP_PGD):
            walker.offset = at
            self._reject("a PSB has no PSBEND", self._psb_offset - self._base)
        elif kind in (TNT, TIP) and walker.is_running and not self._is_interrupted:
            if kind == TIP and packet.size == 1:
                self._on_disable(False)
            else:
                self._follow_one(packet, data, at)
        elif kind in (TIP, TIP_PGE, TIP_PGD, FUP):
            has_ip: cython.bint = packet.size > 1
            if has_ip:
                walker.last_ip = expand_ip(data[at], packet.payload, walker.last_ip)
            if kind == TIP_PGD:
                self._on_disable(has_ip)
            elif kind == FUP:
                self._on_fup(has_ip)
            elif kind == TIP:
                self._on_tip(has_ip)
            elif has_ip:
                # Errata BDM70 and APL12 give a FUP just before, so a stretch may have begun.
                self._begin(walker.last_ip)
        else:
            self._on_status(kind, packet.payload)

    @cython.cfunc
    def _follow_one(self, packet: Packet, data: cython.p_uchar, at: uint64_t) -> cython.void:
        """Gives the walker a TNT or a TIP, which has turned out to be a branch's."""
        walker: Walker = self._walker
        self._is_claimed, self._item_size, walker.offset = False, 0, at
        walker.follow(data, at + packet.size)
        if walker.offset == at and not walker.is_full():
            raise mismatch(walker.code, walker.ip, UNEXPECTED_INDIRECT)
        if packet.kind == TIP and walker.offset > at:
            self._change_mode()

    @cython.cfunc
    def _on_status(self, kind: cython.int, payload: uint64_t) -> cython.void:
        """Acts on a packet that has no address."""
        walker: Walker = self._walker
        if kind == PSB:
            if self._state == _UNSYNCHRONISED:
                self._enter(_DISABLED)
            self._forget_packets()
            self._in_psb, self._psb_offset = True, self._base + walker.offset - 16
            walker.last_ip = 0
        elif kind == PSBEND:
            if self._in_psb:
                self._on_psb_end()
        elif kind == MODE_EXEC:
            self._has_next_mode, self._next_is_32_bit = True, not payload & 1
            if not walker.is_running:
                self._change_mode()
        elif kind == MODE_TSX:
            walker.entry_flags = _IN_TRANSACTION * (payload & 1)
            if not self._in_psb and self._state == _ENABLED:
                self._is_abort, self._is_claimed = payload & 2 != 0, payload & 2 == 0
        elif kind == PIP:
            if walker.is_running and walker.is_settled() and self._is_plain():
                self._pips = 1 + self._pips * (self._pips_after == walker.instructions)
                self._pips_after = walker.instructions
        elif kind == TSC:
            self._timer.on_tsc(payload)
            walker.note_time()
        elif kind == TMA:
            if payload & _TMA_RESERVED:
                walker.offset += 1  # erratum SKZ84: in a guest, a stray byte follows a garbled one
            else:
                self._timer.on_tma(payload)
        elif kind == CBR:
            self._timer.on_cbr(payload)
        elif kind == CLAIMS_FUP:
            self._is_claimed, self._item_size = True, 0
        elif kind in (BBP, BEP):
            self._item_size = 0 if kind == BEP else 4 if payload & 0x80 else 8
        elif kind == STOP:
            self._leave(_DISABLED)
        elif kind == OVF:
            self._on_overflow()
        elif kind == TNT and (self._state == _DISABLED or self._is_interrupted):
            self._reject("the trace has a branch where none can be", walker.offset - 1)

    @cython.cfunc
    def _on_psb_end(self) -> cython.void:
        walker: Walker = self._walker
        is_last: cython.bint = self._psb_offset >= self._stop
        self._in_psb = False
        if self._is_quiet:
            self._is_quiet = self._settings.resumes_early
        if self._psb_has_ip and walker.is_running:
            if self._has_next_mode and self._next_is_32_bit != self._is_32_bit:
                self._reject("a PSB contradicts the code's mode", self._psb_offset - self._base)
                self._is_done = is_last
                return
            self._reach(self._psb_ip)
        if is_last:
            self._finish()
        elif not self._psb_has_ip:
            self._leave(_DISABLED)
        elif not walker.is_running:
            self._begin(self._psb_ip)
        self._has_next_mode = False

    @cython.cfunc
    def _on_fup(self, has_ip: cython.bint) -> cython.void:
        """A FUP says where an event took place. Unless another packet claims it, an interrupt."""
        walker: Walker = self._walker
        address: uint64_t = walker.last_ip
        # After MODE.Exec, a FUP says only where the interrupt flag changed.
        is_interrupt: cython.bint = not (self._is_claimed or self._has_next_mode)
        self._is_claimed = False
        if self._in_psb:
            self._psb_has_ip, self._psb_ip = has_ip, address
        elif has_ip and self._state == _AWAITING_IP:
            self._begin(address)
        elif has_ip and walker.is_running:
            is_suspect = self._is_abort and self._settings.garbles_branch_before_abort
            if is_suspect and not walker.leads_to(address):
                self._begin(address)
            elif not self._settings.resumes_early:
                walker.go(TO_ADDRESS, address)
            elif not self._reach(address):
                self._begin(address)
            self._change_mode()
            self._is_interrupted = is_interrupt and walker.is_running

    @cython.cfunc
    def _reach(self, address: uint64_t) -> cython.bint:
        """Moves on to an address. If the code does not lead there, it reports that."""
        try:
            self._walker.go(TO_ADDRESS, address)
        except MismatchError as error:
            self._fail(str(error), self._walker.ip, _AWAITING_IP)
            return False
        return True

    @cython.cfunc
    def _on_tip(self, has_ip: cython.bint) -> cython.void:
        """Acts on a TIP that no branch instruction made."""
        walker: Walker = self._walker
        was_interrupted: cython.bint = self._is_interrupted
        self._is_interrupted = False
        if self._state == _DISABLED:
            self._reject("the trace has a branch where none can be", walker.offset - 1)
        elif not has_ip:
            self._is_interrupted = was_interrupted
            self._on_disable(False)
        elif self._state == _AWAITING_IP:
            self._begin(walker.last_ip)
        elif was_interrupted and walker.is_running:
            walker.jump(walker.ip, walker.last_ip, _IRQ | _ABORT * self._is_abort)
            self._change_mode()
        self._is_abort = self._is_claimed = False

    @cython.cfunc
    def _on_disable(self, has_ip: cython.bint) -> cython.void:
        walker: Walker = self._walker
        if walker.is_running and not self._is_interrupted:
            walker.go(TO_EXIT_AT_ADDRESS if has_ip else TO_EXIT, walker.last_ip if has_ip else 0)
        elif walker.is_running and self._checks_vm_entry and self._is_at_vm_entry():
            walker.ip += 3
            walker.instructions += 1
        self._leave(_DISABLED)
        self._change_mode()
        self._forget_packets()

    @cython.cfunc
    def _is_at_vm_entry(self) -> cython.bint:
        """Erratum SKD022: a VM entry that ends tracing looks as if it had been interrupted."""
        block = self._walker.code.block(self._walker.ip)
        return block is not None and block.code in _VM_ENTRIES

    @cython.cfunc
    def _on_overflow(self) -> cython.void:
        if self._in_psb and self._psb_offset >= self._stop:
            self._finish()
            return
        where = self._base + self._walker.offset - 2
        self._lose(f"the processor's buffer overflowed at offset {where:#x}, and packets were lost")
        self._enter(_AWAITING_IP)
        self._is_quiet = False

    @cython.cfunc
    def _change_mode(self) -> cython.void:
        changes: cython.bint = self._has_next_mode and self._next_is_32_bit != self._is_32_bit
        self._has_next_mode = False
        if changes:
            self._is_32_bit, self._knows_thread = self._next_is_32_bit, False
            if self._walker.is_running:
                self._begin(self._walker.ip)

    @cython.cfunc
    def _catch_up(self) -> cython.void:
        """The code may have changed, and within the kernel so may the thread."""
        walker: Walker = self._walker
        self._knows_thread = False
        if self._state != _ENABLED:
            return
        if not walker.is_running:
            if self._thread_at(self._timer.now()) and walker.last_ip >> 63:
                self._enter(_AWAITING_IP)
            return
        walker.use(walker.code)
        may_switch = walker.ip >> 63 != 0 and walker.is_settled() and not self._is_interrupted
        if may_switch and self._thread_at(self._timer.now()) != self._thread:
            self._begin(walker.ip)

    @cython.cfunc
    def _begin(self, address: uint64_t) -> cython.void:
        walker: Walker = self._walker
        self._leave(_ENABLED)
        self._change_mode()
        self._is_interrupted = self._is_claimed = False
        if not self._knows_thread:
            self._find_thread()
        if self._thread is None:
            walker.depth = 0
        elif self._is_quiet and walker.code.block(address) is None:
            self._enter(_AWAITING_IP)
        else:
            walker.ip = address
            walker.begin(self._pid, self._tid, _CODE_32 * self._is_32_bit)

    @cython.cfunc
    def _find_thread(self) -> cython.void:
        self._count()
        self._knows_thread, self._thread = True, self._thread_at(self._timer.now())
        if self._thread is not None:
            self._pid, self._tid = self._thread
            self._walker.use(self._images.table(self._pid, self._is_32_bit))

    @cython.cfunc
    def _count(self) -> cython.void:
        if self._uncounted:
            self._counts[self._tid] += self._uncounted
            self._uncounted = 0

    @cython.cfunc
    def _leave(self, state: cython.int) -> cython.void:
        """Ends the stretch, if there is one."""
        walker: Walker = self._walker
        if walker.is_running:
            walker.end()
            self._is_quiet &= not walker.instructions
            self._uncounted += walker.instructions
            walker.instructions = self._pips = 0
        self._enter(state)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _enter(self, state: cython.int) -> cython.void:
        self._state = state
        self._walker.skips_bits = state != _DISABLED
        self._walker.skips_targets = state == _ENABLED

    @cython.cfunc
    def _finish(self) -> cython.void:
        self._leave(_UNSYNCHRONISED)
        self._is_done = True

    @cython.cfunc
    @cython.exceptval(check=False)
    def _forget_packets(self) -> cython.void:
        self._in_psb = self._psb_has_ip = self._is_interrupted = self._has_next_mode = False
        self._is_claimed = self._is_abort = False
        self._item_size = 0

    @cython.cfunc
    def _reject(self, flaw: str, at: uint64_t) -> cython.void:
        self._lose(f"{flaw}, at offset {self._base + at:#x}")

    @cython.cfunc
    def _lose(self, message: str) -> cython.void:
        """Reports lost or damaged packets, and looks for the next PSB."""
        self._is_quiet = False
        self._fail(message, 0, _UNSYNCHRONISED)
        self._forget_packets()

    @cython.cfunc
    def _fail(self, message: str, address: uint64_t, state: cython.int) -> cython.void:
        """Of several errors with no instruction between them, only the first is told."""
        time = self._timer.now()
        thread = self._thread if self._walker.is_running else self._thread_at(time)
        self._leave(state)
        self._change_mode()
        self._walker.depth = 0
        if thread and not self._is_quiet:
            self._flush()
            self._out.append(TraceError(time, *thread, address, message))
        self._is_quiet = True

    @cython.cfunc
    def _flush(self) -> cython.void:
        if batch := self._walker.take():
            self._out.append(batch)
