"""Decodes one buffer: synchronises, and acts on every packet that the walker leaves to it."""

from collections import Counter
from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from brstack.formats.intel_pt import packets, straight
from brstack.formats.intel_pt.packets import LONGEST, PSB, Kind, Packet
from brstack.formats.intel_pt.settings import Settings
from brstack.formats.intel_pt.walker import MismatchError, Walker, mismatch
from brstack.model.branch import ABORT, IN_TRANSACTION, BranchType
from brstack.model.events import TraceError
from brstack.model.runs import CODE_32, RunBatch
from brstack.symbols.blocks import ProcessImages

_PADDING = bytes(LONGEST)
_KERNEL_START = 1 << 63
_TMA_RESERVED = 0xFE00FF0000
_MTC_BITS, _CRYSTAL_BITS = 8, 16


class Thread(NamedTuple):
    pid: int
    tid: int


class Part(NamedTuple):
    """Bytes at an offset in a buffer. `loss` says why they do not follow on from the last."""

    offset: int
    data: bytes
    loss: str = ""


class State(IntEnum):
    # Looking for a PSB.
    ADRIFT = auto()
    DISABLED = auto()
    # Tracing may be on, but at an unknown place: after an overflow or an error.
    UNPLACED = auto()
    # In a stretch; the walker is running unless the thread is not wanted.
    ENABLED = auto()


class Flow:
    """`thread_at` says who ran at a time, or None if nobody did whose code is wanted.

    Decoding ends at the first PSB at or after the offset `stop`, where another flow can begin.
    """

    def __init__(
        self,
        parts: Iterator[Part],
        stop: int,
        walker: Walker,
        book: ProcessImages,
        settings: Settings,
        thread_at: Callable[[int], Thread | None],
    ) -> None:
        self.walker = walker
        self.counts: Counter[int] = Counter()
        self._parts, self._stop, self._book = parts, stop, book
        self._settings, self._thread_at = settings, thread_at
        self._data, self._end, self._base = _PADDING, 0, 0
        self._state = State.ADRIFT
        self._thread: Thread | None = None
        self._table = book.table(0)
        self._out: list[RunBatch | TraceError] = []
        self.is_done = self._is_32_bit = self._is_quiet = False
        self._forget_packets()
        self._handlers: dict[Kind, Callable[[int], object]] = {
            Kind.MODE_EXEC: self._on_mode,
            Kind.MODE_TSX: self._on_transaction,
            Kind.CLAIMS_FUP: self._on_claim,
            Kind.PSB: self._on_psb,
            Kind.PSBEND: self._on_psb_end,
            Kind.OVF: self._on_overflow,
            Kind.STOP: lambda payload: self._leave(State.DISABLED),
            Kind.TSC: self._on_tsc,
            Kind.TMA: self._on_tma,
            Kind.CBR: self._on_cbr,
            Kind.BBP: self._on_block,
            Kind.BEP: lambda payload: setattr(self, "_item_size", 0),
            Kind.TNT: self._on_bits,
        }
        self._address_handlers: dict[Kind, Callable[[int | None], None]] = {
            Kind.TIP: self._on_target,
            Kind.TIP_PGE: self._on_enable,
            Kind.TIP_PGD: self._on_disable,
            Kind.FUP: self._on_position,
        }

    def advance(self, until: int) -> Iterator[RunBatch | TraceError]:
        """Decodes until the time is reached. Call it again once the book is up to date."""
        walker = self.walker
        walker.until = until
        self._catch_up()
        while not self.is_done and walker.time < until:
            try:
                self._decode()
            except MismatchError as error:
                self._fail(str(error), walker.ip)
            if walker.is_full:
                self._flush()
            if self._out:
                yield from self._out
                self._out.clear()
        self._flush()
        yield from self._out
        self._out.clear()

    def _forget_packets(self) -> None:
        """Drops what earlier packets have said about those to come."""
        # The offset of an open PSB+, and the address in it.
        self._psb: int | None = None
        self._psb_ip: int | None = None
        self._interrupted: int | None = None
        self._next_is_32_bit: bool | None = None
        self._is_claimed = self._is_abort = False
        self._item_size = 0

    def _decode(self) -> None:
        walker = self.walker
        if self._state is State.ADRIFT:
            found = self._data.find(PSB, walker.offset, self._end)
            if found < 0:
                walker.offset = max(walker.offset, self._end - LONGEST + 1)
                return self._refill()
            walker.offset = found
        elif not self._is_careful():
            walker.follow(self._data, self._end)
            if walker.is_full or walker.time >= walker.until:
                return None
        at = walker.offset
        packet = packets.parse(self._data, at, self._item_size)
        if at + packet.size > self._end:
            return self._refill()
        return self._obey(packet, at)

    def _is_careful(self) -> bool:
        """Whether the next TNT or TIP may mean something other than a branch."""
        return bool(
            self._psb is not None
            or self._interrupted is not None
            or self._next_is_32_bit is not None
            or self._is_claimed
            or self._item_size
        )

    def _obey(self, packet: Packet, at: int) -> None:
        walker, (kind, size, payload) = self.walker, packet
        if kind is Kind.TICK:
            walker.follow(self._data, at + size)
            if walker.offset > at or walker.is_full:
                return
        walker.offset = at + size
        if kind is Kind.UNKNOWN:
            walker.offset = at + 1
            self._lose(f"no packet starts with {self._data[at : at + 2].hex(' ')}", at)
        elif self._psb is not None and kind in _NOT_IN_PSB:
            walker.offset = at
            self._lose("a PSB has no PSBEND", self._psb - self._base)
        elif kind in (Kind.TNT, Kind.TIP) and self._is_branch(kind, at):
            self._follow_one(kind, at, size)
        elif kind in self._address_handlers:
            address = packets.expand(self._data[at], payload, walker.last_ip)
            if address is not None:
                walker.last_ip = address
            self._address_handlers[kind](address)
        elif kind in self._handlers:
            self._handlers[kind](payload)

    def _is_branch(self, kind: Kind, at: int) -> bool:
        has_target = kind is Kind.TNT or self._data[at] >> 5 != 0
        return self.walker.is_running and self._interrupted is None and has_target

    def _follow_one(self, kind: Kind, at: int, size: int) -> None:
        walker = self.walker
        self._is_claimed, self._item_size, walker.offset = False, 0, at
        walker.follow(self._data, at + size)
        if walker.offset == at and not walker.is_full:
            raise mismatch(
                self._table, walker.ip, "has an indirect branch where the trace has none"
            )
        if kind is Kind.TIP and walker.offset > at:
            self._change_mode()

    def _refill(self) -> None:
        part, rest = next(self._parts, None), self._data[self.walker.offset : self._end]
        if part is None:
            self._leave(State.ADRIFT)
            self.is_done = True
            return
        if part.loss:
            self._is_quiet, rest = False, b""
            self._fail(part.loss, 0, State.ADRIFT)
        self._data, self._end = rest + part.data + _PADDING, len(rest) + len(part.data)
        self._base, self.walker.offset = part.offset - len(rest), 0

    def _on_psb(self, payload: int) -> None:
        if self._state is State.ADRIFT:
            self._enter(State.DISABLED)
        self._forget_packets()
        self._psb, self.walker.last_ip = self._base + self.walker.offset - LONGEST, 0

    def _on_psb_end(self, payload: int) -> None:
        if self._psb is None:
            return
        is_last, address, self._psb = self._psb >= self._stop, self._psb_ip, None
        self._is_quiet &= self._settings.resumes_early
        if address is not None and self.walker.is_running:
            try:
                straight.walk_to(self.walker, self._table, address)
            except MismatchError as error:
                self._fail(str(error), self.walker.ip, State.UNPLACED)
        if is_last:
            self._leave(State.ADRIFT)
            self.is_done = True
        elif address is None:
            self._leave(State.DISABLED)
        elif self.walker.is_running:
            self._change_mode()
        else:
            self._begin(address)
        self._next_is_32_bit = None

    def _on_mode(self, payload: int) -> None:
        self._next_is_32_bit = not payload & 1
        if not self.walker.is_running:
            self._change_mode()

    def _on_transaction(self, payload: int) -> None:
        self.walker.entry_flags = IN_TRANSACTION * (payload & 1)
        if self._psb is None and self._state is State.ENABLED:
            self._is_abort = bool(payload & 2)
            self._is_claimed = not self._is_abort

    def _on_claim(self, payload: int) -> None:
        self._is_claimed, self._item_size = True, 0

    def _on_block(self, payload: int) -> None:
        self._item_size = 4 if payload & 0x80 else 8

    def _on_position(self, address: int | None) -> None:
        # After MODE.Exec, a FUP says only where the interrupt flag changed.
        stands_alone = self._is_claimed or self._next_is_32_bit is not None
        self._is_claimed = False
        if self._psb is not None:
            self._psb_ip = address
        elif address is None:
            return
        elif self._state is State.UNPLACED:
            self._begin(address)
        elif self.walker.is_running:
            self._reach(address)
            self._change_mode()
            self._interrupted = None if stands_alone else address

    def _reach(self, address: int) -> None:
        try:
            straight.walk_to(self.walker, self._table, address)
        except MismatchError:
            if not (self._is_abort and self._settings.garbles_branch_before_abort):
                raise
            self._begin(address)

    def _on_target(self, address: int | None) -> None:
        source, self._interrupted = self._interrupted, None
        if self._state is State.DISABLED:
            self._on_bits(0)
        elif address is None:
            self._on_disable(None)
        elif self._state is State.UNPLACED:
            self._begin(address)
        elif source is not None:
            self.walker.jump(source, address, BranchType.IRQ.flags | ABORT * self._is_abort)
            self._change_mode()
        self._is_abort = self._is_claimed = False

    def _on_bits(self, payload: int) -> None:
        if self._state is State.DISABLED or self._interrupted is not None:
            self._lose("the trace has a branch where none can be", self.walker.offset - 1)

    def _on_enable(self, address: int | None) -> None:
        # Errata BDM70 and APL12 give a FUP just before, so a stretch may seem to have begun.
        if address is not None:
            self._begin(address)

    def _on_disable(self, address: int | None) -> None:
        if self.walker.is_running and self._interrupted is not None:
            if self._settings.interrupts_vm_entry:
                straight.pass_vm_entry(self.walker, self._table)
        elif self.walker.is_running:
            straight.walk_out(self.walker, self._table, address, self._settings)
        self._leave(State.DISABLED)
        self._change_mode()
        self._forget_packets()

    def _on_overflow(self, payload: int) -> None:
        self._is_quiet, where = False, self._base + self.walker.offset - 2
        message = f"the processor's buffer overflowed at offset {where:#x}, and packets were lost"
        self.is_done = self._psb is not None and self._psb >= self._stop
        if self.is_done:
            return self._leave(State.ADRIFT)
        self._fail(message, 0, State.UNPLACED)
        self._is_quiet = False
        return None

    def _on_tsc(self, payload: int) -> None:
        if clock := self._settings.clock:
            self.walker.set_time(clock.time_of(payload))

    def _on_tma(self, payload: int) -> None:
        """Says how long before the TSC packet the latest MTC period began."""
        settings, walker = self._settings, self.walker
        if payload & _TMA_RESERVED:
            walker.offset += 1  # erratum SKZ84: in a guest, it is garbled and a stray byte follows
        elif settings.clock and settings.crystal_ratio:
            crystal, fast = payload & 0xFFFF, payload >> 24 & 0x1FF
            period, tick = 1 << settings.mtc_shift, settings.clock.tick
            walker.mtc_length = period * settings.crystal_ratio * tick
            walker.mtc_time = -(crystal % period * settings.crystal_ratio + fast) * tick
            walker.mtc = crystal >> settings.mtc_shift
            walker.mtc_mask = (1 << min(_MTC_BITS, _CRYSTAL_BITS - settings.mtc_shift)) - 1

    def _on_cbr(self, payload: int) -> None:
        if self._settings.clock and payload & 255:
            ticks = self._settings.base_ratio / (payload & 255)
            self.walker.cycle_length = ticks * self._settings.clock.tick

    def _change_mode(self) -> None:
        is_32_bit, self._next_is_32_bit = self._next_is_32_bit, None
        if is_32_bit is not None and is_32_bit != self._is_32_bit:
            self._is_32_bit = is_32_bit
            if self.walker.is_running:
                self._begin(self.walker.ip)

    def _catch_up(self) -> None:
        """The code may have changed, and within the kernel so may the thread."""
        walker = self.walker
        if self._state is not State.ENABLED:
            return
        if not walker.is_running:
            if self._thread_at(walker.time) and walker.last_ip >= _KERNEL_START:
                self._enter(State.UNPLACED)
            return
        walker.use(self._table)
        may_switch = walker.ip >= _KERNEL_START and walker.is_settled and self._interrupted is None
        if may_switch and self._thread_at(walker.time) != self._thread:
            self._begin(walker.ip)

    def _begin(self, address: int) -> None:
        walker = self.walker
        self._leave(State.ENABLED)
        self._change_mode()
        self._interrupted, self._is_claimed = None, False
        self._thread = thread = self._thread_at(walker.time)
        if thread is None:
            return walker.forget_calls()
        self._table = self._book.table(thread.pid, self._is_32_bit)
        if self._is_quiet and self._table.block(address) is None:
            return self._enter(State.UNPLACED)
        walker.ip = address
        walker.use(self._table)
        return walker.begin(*thread, CODE_32 * self._is_32_bit)

    def _leave(self, state: State) -> None:
        walker = self.walker
        if walker.is_running and self._thread:
            walker.end()
            self._is_quiet &= not walker.instructions
            self.counts[self._thread.tid] += walker.instructions
            walker.instructions = 0
        self._enter(state)

    def _enter(self, state: State) -> None:
        self._state = state
        self.walker.skips_bits = state is not State.DISABLED
        self.walker.skips_targets = state is State.ENABLED

    def _lose(self, flaw: str, at: int) -> None:
        self._is_quiet = False
        self._fail(f"{flaw}, at offset {self._base + at:#x}", 0, State.ADRIFT)

    def _fail(self, message: str, address: int, state: State | None = None) -> None:
        """Of several errors with no instruction between them, only the first is told."""
        thread = self._thread if self.walker.is_running else self._thread_at(self.walker.time)
        self._leave(state or (State.UNPLACED if self._settings.resumes_early else State.ADRIFT))
        self.walker.forget_calls()
        if state is not State.UNPLACED or not address:
            self._forget_packets()
        if thread and not self._is_quiet:
            self._flush()
            self._out.append(TraceError(self.walker.time, *thread, address, message))
        self._is_quiet = True

    def _flush(self) -> None:
        if batch := self.walker.take():
            self._out.append(batch)


_NOT_IN_PSB = frozenset({Kind.PSB, Kind.TNT, Kind.TIP, Kind.TIP_PGE, Kind.TIP_PGD})
