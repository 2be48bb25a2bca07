# cython: boundscheck=False
"""The decoder's inner loop: moves through the code a step for each packet, and writes the runs.

It reads the packets that make up most of a trace itself: TNT, TIP, PAD, MTC and CYC. It never runs
ahead of them.
"""

from typing import TYPE_CHECKING

import cython
from cython.cimports.brstack.formats.intel_pt.packets import expand_ip, ip_size
from cython.cimports.brstack.formats.intel_pt.steps import (
    ARRIVED,
    ARRIVED_BY_RETURN,
    BLOCKS_A_STEP,
    COMPRESSED_RETURN,
    INDIRECT_RETURN,
    MISSED,
    NEEDS_BIT,
    NO_CODE,
    PAUSED,
    TO_ADDRESS,
    TO_INDIRECT_BRANCH,
    Step,
    StepCache,
)
from cython.cimports.brstack.formats.intel_pt.timer import Timer
from cython.cimports.brstack.model.layout import Entry, Header
from cython.cimports.brstack.util.bits import (
    bytearray_start,
    leading_zeros,
    new_bytes,
    trailing_zeros,
    unlikely,
)
from cython.cimports.brstack.util.memo import find
from cython.cimports.cpython.bytearray import PyByteArray_Resize
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.model import runs
from brstack.model.runs import RunBatch
from brstack.symbols.blocks import ProcessImage

if TYPE_CHECKING:  # the compiler has these from walker.pxd
    from cython.cimports.brstack.formats.intel_pt.walker import CALL_RING

_STARTS = cython.declare(uint64_t, runs.STARTS)
_STOPS = cython.declare(uint64_t, runs.STOPS)
_KERNEL = cython.declare(uint64_t, runs.TRACED | runs.CONTIGUOUS | runs.MODE_KERNEL)
_USER = cython.declare(uint64_t, runs.TRACED | runs.CONTIGUOUS | runs.MODE_USER)
# Larger batches would push the steps out of the processor's cache.
_ENTRIES_A_BATCH = cython.declare(uint64_t, 1 << 12)
_RUNS_A_BATCH = cython.declare(uint64_t, 1 << 9)
# So many steps that need no packet can only be a loop of direct jumps.
_ENDLESS = cython.declare(uint64_t, 1 << 12)
# The processor compresses returns to its latest 64 calls.
_CALL_DEPTH = cython.declare(uint64_t, 64)
_SHORTEST_TIMED_RUN = cython.declare(uint64_t, 16)
UNEXPECTED_INDIRECT = "has an indirect branch where the trace has none"


class MismatchError(Exception):
    """The packets cannot be followed through the code."""


class Walker:
    """One processor's position in its packets and its code, and the runs not yet taken."""

    if TYPE_CHECKING:
        run: Header
        calls: cython.pointer[int]
        offset: int
        ip: int
        last_ip: int
        instructions: int
        top: int
        depth: int
        entry_flags: int
        skips_bits: bool
        skips_targets: bool

    def __init__(self, steps: StepCache, cpu: int, keeps_runs: bool) -> None:
        self.steps, self.keeps_runs, self.timer = steps, keeps_runs, Timer(steps.settings)
        self.checks_cyc = steps.settings.overflows_within_cyc
        self.header_storage, self.run_count, self.count = bytearray(), 0, 0
        self.entry_storage = bytearray()
        self.make_room(_ENTRIES_A_BATCH)
        self.run.cpu, self.run.hw_index = cpu, runs.ABSENT
        self.is_running, self.needs_target = False, False
        self.bits, self.bit_count, self.idle_steps = 0, 0, 0

    def is_settled(self) -> cython.bint:
        """Whether every packet so far has been used."""
        return not self.bit_count and not self.needs_target

    def is_full(self) -> cython.bint:
        return self.count >= _ENTRIES_A_BATCH or self.run_count >= _RUNS_A_BATCH

    def use(self, code: ProcessImage) -> None:
        """Steps from before a change to the code are not found again."""
        self.code, self.version = code, code.key << 32 | len(code.changes)

    def begin(self, pid: uint64_t, tid: uint64_t, run_flags: uint64_t) -> None:
        """Starts a stretch of tracing at `ip`."""
        self.run.pid, self.run.tid, self.run.addr = pid, tid, self.ip
        self.run_flags, self.is_running = run_flags, True
        self.cut(_STARTS)

    def end(self) -> None:
        self.cut(_STOPS)
        self.is_running = self.needs_target = False
        self.bit_count = self.idle_steps = 0

    def jump(self, source: uint64_t, target: uint64_t, flags: uint64_t) -> None:
        self.add(source, target, flags)
        self.ip = target

    def take(self) -> RunBatch | None:
        if self.count > self.run.first:
            self.cut(0)
        if not self.run_count:
            return None
        headers = new_bytes(
            bytearray_start(self.header_storage), self.run_count * cython.sizeof(Header)
        )
        PyByteArray_Resize(self.entry_storage, self.count * cython.sizeof(Entry))
        batch, self.entry_storage = RunBatch(headers, self.entry_storage), bytearray()
        self.count = self.run.first = self.run_count = 0
        self.make_room(_ENTRIES_A_BATCH)
        return batch

    def make_room(self, count: uint64_t) -> None:
        """After so many entries, a few more steps must fit."""
        size: uint64_t = (count + 4 * BLOCKS_A_STEP) * cython.sizeof(Entry)
        if size > cython.cast(uint64_t, len(self.entry_storage)):
            # Not zeroed, so that thousands of threads with few branches cost little memory.
            PyByteArray_Resize(self.entry_storage, size)
            self.entries = cython.cast(cython.pointer[Entry], bytearray_start(self.entry_storage))

    def follow(self, data: cython.p_const_uchar, end: uint64_t) -> cython.int:
        """Moves `offset` to the first packet that it leaves. `data` is padded after `end`.

        It also pauses when the batch is full, or the timer's deadline has come.
        """
        at: uint64_t = self.offset
        word: uint64_t = 0
        size: uint64_t
        timer: Timer = self.timer
        while self.count < _ENTRIES_A_BATCH:
            self.offset = at
            if unlikely(self.bit_count != 0) and not self.needs_target:
                self.use_bits()
                continue
            if at >= end:
                break
            memcpy(cython.address(word), data + at, 8)
            first: uint64_t = word & 0xFF
            if not first & 1 and first > 2:  # a short TNT
                if unlikely(not self.is_running or self.needs_target):
                    if self.is_running or not self.skips_bits:
                        break
                    at += 1
                    continue
                self.offset = at = at + 1
                self.bit_count = 62 - leading_zeros(first)
                self.bits = first >> 1 << (64 - self.bit_count)
                self.use_bits_as(first >> 1)
            elif first & 3 == 3:  # CYC
                # Most have one or two bytes, and which it is cannot be predicted.
                is_long: uint64_t = first >> 2 & 1
                size = 1 + is_long
                if unlikely(
                    is_long & (word >> 8 | (word >> 8 & 0xFFFF == 0xF302)) | (at + size > end)
                ):
                    size = self.pass_long_cyc(data + at, end - at)
                    if not size:
                        break
                else:
                    cycles: int64_t = first >> 3 | word >> 4 & 0xFE0 & -is_long
                    timer.elapsed += cycles * timer.cycle_length
                at += size
                self.note_time()
                if timer.elapsed >= timer.allowed:
                    break
            elif first & 31 == 13:  # TIP
                size = ip_size(first)
                if unlikely(not size or at + size >= end):
                    break
                if not self.is_running:
                    if not self.skips_targets:
                        break
                elif not self.needs_target and not self.reach_indirect_branch():
                    continue
                memcpy(cython.address(word), data + at + 1, 8)
                self.last_ip = expand_ip(first, word, self.last_ip)
                if self.needs_target:
                    self.add(self.source, self.last_ip, self.flags)
                    self.ip, self.needs_target = self.last_ip, False
                at += 1 + size
            elif not first:  # PAD
                at = min(at + (trailing_zeros(word | cython.cast(uint64_t, 1) << 63) >> 3), end)
            elif first == 0x59 and at + 2 <= end:  # MTC
                timer.on_mtc(word >> 8 & 0xFF)
                at += 2
                self.note_time()
                if timer.elapsed >= timer.allowed:
                    break
            elif word & 0xFFFF == 0xA302 and at + 8 <= end:  # a long TNT
                if self.is_running and not self.needs_target:
                    self.bit_count = 63 - leading_zeros(word >> 16 | 1)
                    self.bits = word >> 16 << (63 - self.bit_count) << 1
                elif self.is_running or not self.skips_bits:
                    break
                at += 8
            else:
                break
        self.offset = at
        return 0

    def go(self, goal: uint64_t, address: uint64_t) -> cython.int:
        """Moves through code that needs no packets, to where an event took place."""
        if goal == TO_ADDRESS and self.ip == address:
            return 0
        if not self.is_settled():
            raise mismatch(self.code, self.ip, UNEXPECTED_INDIRECT)
        step = self.apply(goal, address)
        for _ in range(_ENDLESS):
            if step[0].ending != PAUSED:
                break
            self.make_room(self.count)
            step = self.apply(goal, address)
        if step[0].ending == ARRIVED_BY_RETURN:
            self.pop()
        elif step[0].ending != ARRIVED:
            self.fail(step, address)
        return 0

    def leads_to(self, address: uint64_t) -> cython.bint:
        """False if the code shows at once that `go` would not get to the address."""
        step = self.steps.learn(self.code, self.version, self.ip, TO_ADDRESS, address)
        return self.is_settled() and step[0].ending < NO_CODE

    def note_time(self) -> cython.int:
        """Ends the open run, so that it has the present time, unless it is very short."""
        if unlikely(self.count - self.run.first >= _SHORTEST_TIMED_RUN):
            self.cut(0)
        return 0

    def use_bits(self) -> cython.int:
        count: uint64_t = self.bit_count if self.bit_count < 8 else 8
        return self.use_bits_as((self.bits >> 1 | cython.cast(uint64_t, 1) << 63) >> (63 - count))

    def use_bits_as(self, goal: uint64_t) -> cython.int:
        """Takes one step. `goal` spells the oldest of the waiting bits."""
        step = self.apply(goal, 0)
        self.bits <<= step[0].bits
        self.bit_count -= step[0].bits
        if step[0].ending == PAUSED and step[0].bits:
            self.idle_steps = 0
            return 0
        return self.finish(step)

    def reach_indirect_branch(self) -> cython.int:
        """Takes one step, and says whether that got there."""
        self.finish(self.apply(TO_INDIRECT_BRANCH, 0))
        return self.needs_target

    def apply(self, goal: uint64_t, address: uint64_t) -> cython.pointer[Step]:
        """Takes a step, all but its ending."""
        cell = find(cython.address(self.steps.memo), self.ip, goal, address, self.version)
        step = cython.cast(cython.pointer[Step], cell[0].values)
        if unlikely(not cell[0].owner):
            step = self.steps.learn(self.code, self.version, self.ip, goal, address)
        self.ip = step[0].next_ip
        self.instructions += step[0].instructions
        # Copying a fixed number, wanted or not, costs less than a mispredicted loop.
        pooled: cython.pointer[uint64_t] = self.steps.pool + step[0].pooled
        calls: uint64_t = step[0].calls
        top: uint64_t = self.top
        index: uint64_t
        self.calls[top + 1 & CALL_RING - 1] = pooled[0]
        self.calls[top + 2 & CALL_RING - 1] = pooled[1]
        if unlikely(calls > 2):
            for index in range(2, calls):
                self.calls[top + 1 + index & CALL_RING - 1] = pooled[index]
        self.top, self.depth = top + calls, min(self.depth + calls, _CALL_DEPTH)
        if self.keeps_runs:
            entry: cython.pointer[Entry] = self.entries + self.count
            memcpy(entry, pooled + calls, 4 * cython.sizeof(Entry))
            if unlikely(step[0].entries > 4 or self.entry_flags != 0):
                memcpy(entry, pooled + calls, step[0].entries * cython.sizeof(Entry))
                for index in range(step[0].entries):
                    entry[index].flags |= self.entry_flags
            self.count += step[0].entries
        return step

    def finish(self, step: cython.pointer[Step]) -> cython.int:
        """Acts on the ending of a step that a TNT or a TIP led to."""
        ending: uint64_t = step[0].ending
        if unlikely(ending == PAUSED or ending > INDIRECT_RETURN):
            self.idle_steps += 1
            return 0 if ending == PAUSED and self.idle_steps < _ENDLESS else self.fail(step, 0)
        self.idle_steps = 0
        if ending == COMPRESSED_RETURN:
            if unlikely(not self.depth):
                return self.fail(step, 0)
            self.ip = self.pop()
            self.add(step[0].source, self.ip, step[0].flags)
            return 0
        pops: uint64_t = (ending == INDIRECT_RETURN) & (self.depth != 0)
        self.top, self.depth = self.top - pops, self.depth - pops
        self.needs_target, self.source, self.flags = True, step[0].source, step[0].flags
        return 0

    def pop(self) -> uint64_t:
        address: uint64_t = self.calls[self.top & CALL_RING - 1]
        self.top, self.depth = self.top - 1, self.depth - (self.depth != 0)
        return address

    def add(self, source: uint64_t, target: uint64_t, flags: uint64_t) -> None:
        entry: cython.pointer[Entry] = self.entries + self.count
        entry[0].source, entry[0].target, entry[0].flags = source, target, flags | self.entry_flags
        self.count += self.keeps_runs

    def pass_long_cyc(self, packet: cython.p_const_uchar, room: uint64_t) -> uint64_t:
        """Returns the size of the CYC packet here, or 0 if there is no whole one."""
        cycles: uint64_t = packet[0] >> 3
        size: uint64_t = 1
        goes_on: uint64_t = packet[0] & 4
        if goes_on and self.checks_cyc and packet[1] == 2 and packet[2] == 0xF3:
            return 1  # an overflow took the place of the rest
        while goes_on and size < 9:
            cycles |= cython.cast(uint64_t, packet[size] >> 1) << (7 * size - 2)
            goes_on = packet[size] & 1
            size += 1
        if goes_on or size > room:
            return 0
        self.timer.elapsed += cycles * self.timer.cycle_length
        return size

    def fail(self, step: cython.pointer[Step], address: uint64_t) -> cython.int:
        if step[0].ending == NO_CODE:
            raise MismatchError(self.code.explain(self.ip))
        what = "has a return that matches no call in the trace"
        if step[0].ending == PAUSED:
            what = "loops for ever"
        elif step[0].ending == NEEDS_BIT:
            what = "has a conditional branch where the trace has none"
        elif step[0].ending == MISSED:
            what = f"does not lead to {address:#x}, where the trace goes on"
        raise mismatch(self.code, step[0].source, what)

    def cut(self, flags: uint64_t) -> cython.int:
        """Ends the open run, and opens the next."""
        if not self.keeps_runs:
            return 0
        run = cython.address(self.run)
        run[0].period = run[0].count = self.count - run[0].first
        run[0].ip = self.ip if flags else self.entries[self.count - 1].target
        run[0].time = self.timer.now()
        run[0].flags = flags | self.run_flags | (_KERNEL if run[0].ip >> 63 else _USER)
        used: uint64_t = self.run_count * cython.sizeof(Header)
        if used == cython.cast(uint64_t, len(self.header_storage)):
            PyByteArray_Resize(self.header_storage, 2 * used + cython.sizeof(Header))
        memcpy(bytearray_start(self.header_storage) + used, run, cython.sizeof(Header))
        self.run_count += 1
        run[0].first, run[0].addr = self.count, run[0].ip
        return 0


def mismatch(code: ProcessImage, address: int, what: str) -> MismatchError:
    where = code.space.dso(address).decode()
    return MismatchError(f"the code at {address:#x} in {where} {what}")
