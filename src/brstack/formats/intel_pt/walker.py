# cython: boundscheck=False
"""Follows the code through the packets that make up most of a trace: TNT, TIP, MTC and CYC.

It never runs ahead of the packets. What follows from an address and up to eight bits is worked
out once, as a step, so that a packet usually costs one look-up however many blocks it covers.
"""

import cython
from cython.cimports.brstack.formats.intel_pt.steps import (
    BAD_RETURN,
    COMPRESSED_RETURN,
    CONDITIONAL,
    DIRECT,
    INDIRECT,
    INDIRECT_RETURN,
    MISSING,
    NEEDS_BIT,
    NO_CODE,
    OTHER_INDIRECT,
    PAUSED,
    RETURN,
    RUNS_ON,
    Leg,
    Step,
)
from cython.cimports.brstack.model.layout import Entry, Header
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.bits import (
    bytearray_start,
    bytearray_words,
    bytes_start,
    leading_zeros,
    new_bytes,
)
from cython.cimports.brstack.util.memo import Memo, claim, clear, find, release
from cython.cimports.cpython.bytearray import PyByteArray_Resize
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy, memset

from brstack.model import runs
from brstack.model.branch import BranchType
from brstack.model.runs import RunBatch
from brstack.symbols.blocks import ProcessImage

_CALL, _IND_CALL = BranchType.CALL, BranchType.IND_CALL
_EXITS = {
    None: RUNS_ON,
    BranchType.COND: CONDITIONAL,
    BranchType.UNCOND: DIRECT,
    BranchType.CALL: DIRECT,
    BranchType.RET: RETURN,
}
_FLAGS = {kind: (kind or BranchType.UNKNOWN).flags for kind in (None, *BranchType)}
_STARTS = cython.declare(uint64_t, runs.STARTS)
_STOPS = cython.declare(uint64_t, runs.STOPS)
_KERNEL = cython.declare(uint64_t, runs.TRACED | runs.CONTIGUOUS | runs.MODE_KERNEL)
_USER = cython.declare(uint64_t, runs.TRACED | runs.CONTIGUOUS | runs.MODE_USER)
_BATCH = cython.declare(uint64_t, 1 << 14)
_BLOCKS_A_STEP = cython.declare(uint64_t, 32)
_MOST_STEPS = cython.declare(uint64_t, 1 << 19)
# So many steps that need no packet can only be a loop of direct jumps.
_ENDLESS = cython.declare(uint64_t, 1 << 12)
_SHORTEST_TIMED_RUN = cython.declare(uint64_t, 16)


class MismatchError(Exception):
    """The packets cannot be followed from the walker's address."""


@cython.final
@cython.cclass
class Steps:
    """The steps found so far. The walkers of all processors share them."""

    memo: Memo
    pool: bytearray
    # The return addresses of the step that is being learnt.
    _calls: bytearray

    def __init__(self) -> None:
        self._calls = bytearray(8 * _BLOCKS_A_STEP)
        self.forget()

    def __dealloc__(self) -> None:
        release(cython.address(self.memo))

    @cython.cfunc
    def forget(self) -> cython.void:
        clear(cython.address(self.memo))
        self.pool = bytearray()

    @cython.cfunc
    def learn(
        self, table: ProcessImage, owner: uint64_t, at: uint64_t, key: uint64_t
    ) -> cython.void:
        """`key` holds the bits, oldest highest, below a leading 1."""
        if self.memo.used >= _MOST_STEPS:
            self.forget()
        step = cython.declare(Step)
        memset(cython.address(step), 0, cython.sizeof(Step))
        step.following, step.pooled = at, len(self.pool) // 8
        count: uint64_t = 63 - leading_zeros(key)
        for _ in range(_BLOCKS_A_STEP):
            leg = cython.cast(
                cython.pointer[Leg],
                find(cython.address(self.memo), step.following, 0, 0, owner)[0].values,
            )
            if leg[0].exit == MISSING:
                leg = self._fetch(table, owner, step.following)
            self._pass(cython.address(step), leg, key, count)
            if step.ending or 0 < count == step.bits:
                break
        append(self.pool, bytearray_start(self._calls), 8 * step.calls)
        cell = claim(cython.address(self.memo), at, key, 0, owner)
        memcpy(cell[0].values, cython.address(step), cython.sizeof(Step))

    @cython.cfunc
    def _fetch(self, table: ProcessImage, owner: uint64_t, at: uint64_t) -> cython.pointer[Leg]:
        """A leg is kept as a step is, under the key 0."""
        block = table.block(at)
        cell = claim(cython.address(self.memo), at, 0, 0, owner)
        leg = cython.cast(cython.pointer[Leg], cell[0].values)
        if block is not None:
            _, sizes, end, kind, target, is_far = block
            leg[0].end, leg[0].source, leg[0].target = end, end - sizes[len(sizes) - 1], target or 0
            leg[0].flags, leg[0].instructions = _FLAGS[kind], len(sizes)
            leg[0].exit = OTHER_INDIRECT if is_far else _EXITS.get(kind, OTHER_INDIRECT)
            leg[0].is_call = not is_far and (kind is _IND_CALL or (kind is _CALL and target != end))
        return leg

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def _pass(
        self, step: cython.pointer[Step], leg: cython.pointer[Leg], key: uint64_t, count: uint64_t
    ) -> cython.int:
        kind: cython.int = leg[0].exit
        if kind == MISSING:
            step[0].ending = NO_CODE
            return 0
        has_bit: cython.bint = step[0].bits < count
        bit: cython.bint = has_bit and key >> (count - 1 - step[0].bits) & 1 != 0
        step[0].flags = leg[0].flags
        if (kind == CONDITIONAL and not has_bit) or (kind == RETURN and has_bit and not bit):
            step[0].ending = NEEDS_BIT if kind == CONDITIONAL else BAD_RETURN
            return 0
        step[0].instructions += leg[0].instructions
        step[0].following, step[0].source = leg[0].end, leg[0].source
        step[0].bits += has_bit and kind in (CONDITIONAL, RETURN)
        calls = bytearray_words(self._calls)
        calls[step[0].calls] = leg[0].end
        step[0].calls += leg[0].is_call
        entry = cython.declare(Entry)
        entry.source, entry.target, entry.flags = leg[0].source, leg[0].target, leg[0].flags
        if kind == RETURN and has_bit and step[0].calls:
            step[0].calls -= 1
            entry.target, kind = calls[step[0].calls], DIRECT
        if kind == RETURN:
            step[0].ending = COMPRESSED_RETURN if has_bit else INDIRECT_RETURN
        elif kind == OTHER_INDIRECT:
            step[0].ending = INDIRECT
        elif kind == DIRECT or (kind == CONDITIONAL and bit):
            append(self.pool, cython.address(entry), cython.sizeof(Entry))
            step[0].following = entry.target
            step[0].entries += 1
        return 0


@cython.final
@cython.cclass
class Walker:
    """One processor's position, return stack and time, and the runs not yet taken.

    Outside a stretch, `follow` stops at a TNT or a TIP unless it is told to skip those.
    """

    offset = cython.declare(uint64_t, visibility="public")
    ip = cython.declare(uint64_t, visibility="public")
    last_ip = cython.declare(uint64_t, visibility="public")
    instructions = cython.declare(uint64_t, visibility="public")
    is_running = cython.declare(cython.bint, visibility="readonly")
    skips_bits = cython.declare(cython.bint, visibility="public")
    skips_targets = cython.declare(cython.bint, visibility="public")
    entry_flags = cython.declare(uint64_t, visibility="public")
    # `follow` stops when `time` reaches `until`.
    time = cython.declare(uint64_t, visibility="readonly")
    until = cython.declare(uint64_t, visibility="public")
    # In nanoseconds: the lengths of an MTC period and of a cycle, and two times since the TSC.
    mtc_length = cython.declare(cython.double, visibility="public")
    cycle_length = cython.declare(cython.double, visibility="public")
    mtc_time = cython.declare(cython.double, visibility="public")
    _elapsed: cython.double
    _tsc_time: uint64_t
    # The latest MTC payload, and which of its bits are known.
    mtc = cython.declare(uint64_t, visibility="public")
    mtc_mask = cython.declare(uint64_t, visibility="public")

    _steps: Steps
    _table: ProcessImage
    _owner: uint64_t
    _keeps_runs: cython.bint
    _checks_cyc: cython.bint
    # Bits not yet used, at the top of the word. They wait if a TIP must come first.
    _bits: uint64_t
    _bit_count: uint64_t
    _needs_target: cython.bint
    _source: uint64_t
    _flags: uint64_t
    _idle_steps: uint64_t
    _stack_storage: bytearray
    _stack: cython.pointer[uint64_t]
    _top: uint64_t
    _run: Header
    _run_flags: uint64_t
    _headers: bytearray
    _entry_storage: bytearray
    _entries: cython.pointer[Entry]
    _count: uint64_t

    def __init__(self, steps: Steps, cpu: int, keeps_runs: bool, checks_cyc: bool) -> None:
        self._steps, self._keeps_runs, self._checks_cyc = steps, keeps_runs, checks_cyc
        self._stack_storage, self._headers = bytearray(8 * 64), bytearray()
        self._stack = bytearray_words(self._stack_storage)
        # Not zeroed, so that thousands of threads with few branches cost little memory.
        self._entry_storage, room = bytearray(), _BATCH + 2 * _BLOCKS_A_STEP
        PyByteArray_Resize(self._entry_storage, room * cython.sizeof(Entry))
        self._entries = cython.cast(cython.pointer[Entry], bytearray_start(self._entry_storage))
        self._run.cpu, self._run.hw_index = cpu, runs.ABSENT

    @property
    def is_settled(self) -> bool:
        """Whether every packet so far has been used."""
        return not self._bit_count and not self._needs_target

    @property
    def is_full(self) -> bool:
        return self._count >= _BATCH or len(self._headers) > 1 << 16

    def use(self, table: ProcessImage) -> None:
        """Steps from before a change to the code are not found again."""
        self._table, self._owner = table, table.key << 32 | len(table.changes)

    def begin(self, pid: int, tid: int, run_flags: int) -> None:
        self._run.pid, self._run.tid, self._run.addr = pid, tid, self.ip
        self._run_flags, self.is_running = run_flags, True
        self._cut(_STARTS)

    def end(self) -> None:
        self._cut(_STOPS)
        self.is_running = self._needs_target = False
        self._bit_count = self._idle_steps = 0

    def jump(self, source: uint64_t, target: uint64_t, flags: uint64_t) -> None:
        if self._count == len(self._entry_storage) // cython.sizeof(Entry):
            self._entry_storage += bytes(_BATCH * cython.sizeof(Entry))
            self._entries = cython.cast(cython.pointer[Entry], bytearray_start(self._entry_storage))
        self._add(source, target, flags)
        self.ip = target

    def push(self, address: uint64_t) -> None:
        self._top += 1
        self._stack[self._top & 63] = address

    @cython.ccall
    @cython.exceptval(check=False)
    def pop(self) -> uint64_t:
        """0 if the call is not known."""
        address: uint64_t = self._stack[self._top & 63]
        self._stack[self._top & 63] = 0
        self._top -= 1
        return address

    def forget_calls(self) -> None:
        memset(self._stack, 0, 8 * 64)

    def set_time(self, time: uint64_t) -> None:
        self._tsc_time, self.mtc_mask = time, 0
        self._tick(0)

    def take(self) -> RunBatch | None:
        if self._count > self._run.first:
            self._cut(0)
        if not self._headers:
            return None
        entries = new_bytes(
            bytearray_start(self._entry_storage), self._count * cython.sizeof(Entry)
        )
        batch, self._headers = RunBatch(self._headers, entries), bytearray()
        self._count = self._run.first = 0
        return batch

    def follow(self, data: bytes, end: uint64_t) -> None:
        """Moves `offset` to the first packet that it leaves. `data` is padded after `end`."""
        at: uint64_t = self.offset
        start = cython.cast(cython.p_uchar, bytes_start(data))
        word: uint64_t = 0
        while self._count < _BATCH:
            self.offset = at
            if self._bit_count and not self._needs_target:
                self._step(self._bit_count if self._bit_count < 8 else 8)
                continue
            if at >= end:
                break
            first: uint64_t = start[at]
            if not first & 1 and first > 2:
                if not self._load(first >> 1):
                    break
                at += 1
            elif first & 31 == 13:
                # The sizes of the address's forms, a digit each. Two forms are reserved.
                size: uint64_t = cython.cast(uint64_t, 0x08066420) >> (first >> 5 << 2) & 15
                if not size or at + size >= end or not (self.is_running or self.skips_targets):
                    break
                if self.is_running and not self._needs_target:
                    self._step(0)
                    if not self._needs_target:
                        continue
                memcpy(cython.address(word), start + at + 1, 8)
                self._arrive(word << (64 - 8 * size), size, first >> 5 == 3)
                at += 1 + size
            elif not first:
                at += 1
            elif first == 2 and start[at + 1] == 0xA3 and at + 8 <= end:
                memcpy(cython.address(word), start + at, 8)
                if not self._load(word >> 16 if word >> 16 else 1):
                    break
                at += 8
            else:
                size = self._pass_time(start + at, end - at)
                at += size
                if not size or self.time >= self.until:
                    break
        self.offset = at

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _load(self, marked: uint64_t) -> cython.bint:
        """Takes bits that lie below a leading 1."""
        if not self.is_running or self._needs_target:
            return self.skips_bits and not self.is_running
        self._bit_count = 63 - leading_zeros(marked)
        self._bits = marked << (63 - self._bit_count) << 1
        return True

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _arrive(self, top: uint64_t, size: uint64_t, is_signed: cython.bint) -> cython.void:
        """Takes a TIP's `size` bytes from the top of a word."""
        spare: uint64_t = 64 - 8 * size
        low: uint64_t = top >> spare
        extended = cython.cast(uint64_t, cython.cast(int64_t, top) >> spare)
        updated: uint64_t = self.last_ip ^ (self.last_ip << spare >> spare) | low
        self.last_ip = extended if is_signed else updated
        if self._needs_target:
            self._add(self._source, self.last_ip, self._flags)
            self.ip, self._needs_target = self.last_ip, False

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-1, check=False)
    def _step(self, count: uint64_t) -> cython.int:
        key: uint64_t = (self._bits >> 1 | cython.cast(uint64_t, 1) << 63) >> (63 - count)
        cell = find(cython.address(self._steps.memo), self.ip, key, 0, self._owner)
        if not cell[0].owner:
            self._steps.learn(self._table, self._owner, self.ip, key)
            cell = find(cython.address(self._steps.memo), self.ip, key, 0, self._owner)
        step = cython.cast(cython.pointer[Step], cell[0].values)
        self.ip = step[0].following
        self.instructions += step[0].instructions
        self._bits <<= step[0].bits
        self._bit_count -= step[0].bits
        index: uint64_t
        if self._keeps_runs:
            pooled = bytearray_words(self._steps.pool) + step[0].pooled
            for index in range(step[0].entries):
                self._add(pooled[3 * index], pooled[3 * index + 1], pooled[3 * index + 2])
        if step[0].calls:
            pooled = bytearray_words(self._steps.pool) + (step[0].pooled + 3 * step[0].entries)
            for index in range(step[0].calls):
                self._top += 1
                self._stack[self._top & 63] = pooled[index]
        ending: uint64_t = step[0].ending
        if ending == PAUSED:
            self._idle_steps = 0 if step[0].bits else self._idle_steps + 1
            return 0 if self._idle_steps < _ENDLESS else self._fail(ending)
        self._idle_steps = 0
        if ending == COMPRESSED_RETURN:
            target: uint64_t = self.pop()
            if not target:
                return self._fail(ending)
            self._add(step[0].source, target, step[0].flags)
            self.ip = target
            return 0
        if ending > INDIRECT_RETURN:
            return self._fail(ending)
        if ending == INDIRECT_RETURN:
            self.pop()
        self._needs_target, self._source, self._flags = True, step[0].source, step[0].flags
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def _fail(self, ending: uint64_t) -> cython.int:
        if ending == NO_CODE:
            raise MismatchError(self._table.explain(self.ip))
        if ending == PAUSED:
            raise mismatch(self._table, self.ip, "loops for ever")
        if ending == NEEDS_BIT:
            raise mismatch(
                self._table, self.ip, "has a conditional branch where the trace has none"
            )
        raise mismatch(self._table, self.ip, "has a return that matches no call in the trace")

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _add(self, source: uint64_t, target: uint64_t, flags: uint64_t) -> cython.void:
        entry = self._entries + self._count
        entry[0].source, entry[0].target, entry[0].flags = source, target, flags | self.entry_flags
        self._count += self._keeps_runs

    @cython.cfunc
    def _pass_time(self, packet: cython.p_uchar, room: uint64_t) -> uint64_t:
        """Returns the size of the MTC or CYC packet here, or 0 if there is no whole one."""
        if packet[0] == 0x59 and room >= 2:
            if self.mtc_mask:
                self.mtc_time += ((packet[1] - self.mtc) & self.mtc_mask) * self.mtc_length
                self.mtc, self.mtc_mask = packet[1], 255
                self._tick(self.mtc_time)
            return 2
        if packet[0] & 3 != 3:
            return 0
        cycles: uint64_t = packet[0] >> 3
        size: uint64_t = 1
        goes_on: uint64_t = packet[0] & 4
        if goes_on and self._checks_cyc and packet[1] == 2 and packet[2] == 0xF3:
            return 1  # an overflow took the place of the rest
        while goes_on and size < 9:
            cycles |= cython.cast(uint64_t, packet[size] >> 1) << (7 * size - 2)
            goes_on = packet[size] & 1
            size += 1
        if goes_on or size > room:
            return 0
        self._tick(self._elapsed + cycles * self.cycle_length)
        return size

    @cython.cfunc
    def _tick(self, elapsed: cython.double) -> cython.void:
        self._elapsed = min(max(elapsed, 0.0), 1e18)
        self.time = max(self.time, self._tsc_time + cython.cast(uint64_t, self._elapsed))
        if self._count - self._run.first >= _SHORTEST_TIMED_RUN:
            self._cut(0)

    @cython.cfunc
    def _cut(self, flags: uint64_t) -> cython.void:
        if not self._keeps_runs:
            return
        run = cython.address(self._run)
        run[0].period = run[0].count = self._count - run[0].first
        run[0].ip = self.ip if flags else self._entries[self._count - 1].target
        run[0].time = self.time
        run[0].flags = flags | self._run_flags | (_KERNEL if run[0].ip >> 63 else _USER)
        append(self._headers, run, cython.sizeof(Header))
        run[0].first, run[0].addr = self._count, run[0].ip


def mismatch(table: ProcessImage, address: int, what: str) -> MismatchError:
    where = table.space.dso(address).decode()
    return MismatchError(f"the code at {address:#x} in {where} {what}")
