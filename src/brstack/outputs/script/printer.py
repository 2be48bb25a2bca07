# cython: boundscheck=False, infer_types=True
"""Lays out the samples of a batch, all but their branch stacks."""

from collections.abc import Callable

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.outputs.script.plan import PlannedStack
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start
from cython.cimports.brstack.util.digits import put_number
from cython.cimports.brstack.util.memo import Cell, Memo, claim, clear, find, release
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.model import runs
from brstack.model.runs import MODE_KERNEL, MODE_USER, Buffer, RunBatch
from brstack.outputs.script.addresses import AddressText, RunText, TaskText
from brstack.outputs.script.options import ScriptOptions
from brstack.outputs.script.stacks import StackWriter

_PLAN_RUNS = cython.declare(int64_t, 1024)
_FLUSH_SIZE = cython.declare(int64_t, 4 << 20)
_MOST_TEXT = cython.declare(int64_t, 32 << 20)
_MOST_ADDRESSES = cython.declare(uint64_t, 250_000)
_TASK_SLOTS = cython.declare(uint64_t, 1024)
_HALF = cython.declare(uint64_t, 0xFFFFFFFF)
_FIRST_CONTEXT = cython.declare(uint64_t, runs.FIRST_CONTEXT)
_USER_CONTEXT = cython.declare(uint64_t, runs.USER_CONTEXT)
_KERNEL_CONTEXT = cython.declare(uint64_t, runs.KERNEL_CONTEXT)
_KERNEL = cython.declare(uint64_t, MODE_KERNEL)
_USER = cython.declare(uint64_t, MODE_USER)


@cython.final
@cython.cclass
class AddressTexts:
    """Remembers the text of addresses, each under a key for the mappings that gave it meaning."""

    _format: AddressText
    _memo: Memo
    texts: bytearray

    def __init__(self, format: AddressText) -> None:
        self._format, self.texts = format, bytearray()
        clear(cython.address(self._memo))

    def __dealloc__(self) -> None:
        release(cython.address(self._memo))

    @cython.cfunc
    @cython.inline
    def find(
        self, pid: uint64_t, key: uint64_t, mode: uint64_t, address: uint64_t
    ) -> cython.pointer[Cell]:
        """A cell whose values are the text's place in `texts`, and its size."""
        memo = cython.address(self._memo)
        cell = find(memo, address, key, mode, True)
        if not cell[0].owner:
            if len(self.texts) > _MOST_TEXT or self._memo.used >= _MOST_ADDRESSES:
                self.texts = bytearray()
                clear(memo)
            text: bytes = self._format(pid, mode, address)
            cell = claim(memo, address, key, mode, True)
            cell[0].values[0], cell[0].values[1] = len(self.texts), len(text)
            append(self.texts, bytes_start(text), len(text))
        return cell


@cython.final
@cython.cclass
class LineLayout:
    """How one event's samples are printed. Parts that are None are left out."""

    task: TaskText
    has_cpu: cython.bint
    has_time: cython.bint
    has_period: cython.bint
    name: bytes
    access: RunText | None
    has_ip: cython.bint
    # None where the ip is a bare number.
    ips: AddressTexts
    frames: AddressTexts
    stack_is_calls: cython.bint
    instructions: RunText | None

    def __init__(
        self,
        fields: frozenset[str],
        *,
        task: TaskText,
        name: bytes,
        access: RunText | None,
        ips: AddressTexts | None,
        frames: AddressTexts | None,
        stack_is_calls: bool,
        instructions: RunText | None,
    ) -> None:
        self.task = task
        self.has_cpu = "cpu" in fields
        self.has_time = "time" in fields
        self.has_period = "period" in fields
        self.name = name
        self.access = access
        self.has_ip = "ip" in fields
        self.ips = cython.cast(AddressTexts, ips)
        self.frames = cython.cast(AddressTexts, frames)
        self.stack_is_calls = stack_is_calls
        self.instructions = instructions


@cython.final
@cython.cclass
class _Task:
    """What holds for one thread's samples of one event, until the next mapping or name."""

    era: uint64_t
    pid: uint64_t
    tid: uint64_t
    event: uint64_t
    layout: LineLayout
    is_wanted: cython.bint
    text: bytes
    key: uint64_t


@cython.final
@cython.cclass
class Printer:
    """Prints a line for each sample of a batch.

    Writes through `stacks` if that is given, which sets each run's stack into its line.
    """

    _write: Callable[[memoryview], object]
    _stacks: StackWriter | None
    _layout_of: Callable[[int], LineLayout]
    _cpus: frozenset[int]
    _times: tuple[tuple[int, int], ...]
    _nanoseconds: cython.bint
    _max_stack: int64_t
    _tasks: list[_Task]
    _era: uint64_t
    _buffer: bytearray
    _used: int64_t
    _plan: bytearray
    _planned: int64_t

    def __init__(
        self,
        write: Callable[[memoryview], object],
        stacks: StackWriter | None,
        layout_of: Callable[[int], LineLayout],
        options: ScriptOptions,
    ) -> None:
        self._write, self._stacks, self._layout_of = write, stacks, layout_of
        self._cpus, self._times = options.cpus, options.times
        self._nanoseconds, self._max_stack = options.nanoseconds, options.max_stack
        self._tasks = [_Task() for _ in range(_TASK_SLOTS)]
        self._era = 1
        self._buffer = bytearray(4096)
        self._plan = bytearray(cython.sizeof(PlannedStack) * _PLAN_RUNS)

    def forget_tasks(self) -> None:
        self._era += 1

    def print_batch(self, batch: RunBatch) -> None:
        header_bytes: Bytes = batch.headers
        entry_bytes: Bytes = batch.entries
        chain_bytes: Bytes = batch.chains
        headers = cython.cast(cython.pointer[Header], cython.address(header_bytes[0]))
        entries = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        chains = cython.cast(cython.pointer[uint64_t], cython.address(chain_bytes[0]))
        plan = cython.cast(cython.pointer[PlannedStack], bytearray_start(self._plan))
        selects: cython.bint = bool(self._cpus or self._times)
        index: int64_t
        for index in range(len(batch)):
            run = headers + index
            task = self._task(run)
            if not task.is_wanted or (selects and not self._is_selected(run)):
                continue
            layout = task.layout
            self._put(task.text)
            if layout.has_cpu or layout.has_time:
                self._put_moment(layout, run[0].cpu, run[0].time)
            if layout.has_period:
                self._put_number(run[0].period, 10, ord(" "), b" ")
            self._put(layout.name)
            if layout.access is not None:
                self._put(layout.access(batch, index))
            if layout.frames is not None:
                self._put_chain(task, run, chains + run[0].chain_first, entries + run[0].first)
            elif layout.ips is not None:
                self._put_place(layout.ips, task, run[0].flags & 7, run[0].ip)
            elif layout.has_ip:
                self._used += put_number(self._room(17), run[0].ip, 16, 17, ord(" "))
            step = plan + self._planned
            step[0].text_at, step[0].first, step[0].count = self._used, run[0].first, run[0].count
            step[0].pid, step[0].key = run[0].pid, task.key
            self._planned += 1
            if layout.instructions is not None:
                self._put(layout.instructions(batch, index))
            self._put(b"\n")
            if self._used >= _FLUSH_SIZE or self._planned == _PLAN_RUNS:
                self._flush(batch.entries)
        self._flush(batch.entries)

    def print_line(self, event: int, task: bytes, cpu: int, time: int, rest: bytes) -> None:
        self._put(task)
        self._put_moment(self._layout_of(event), cpu & _HALF, time)
        self._put(rest)
        self._flush(b"")

    def _flush(self, entries: Buffer) -> None:
        used, planned, self._used, self._planned = self._used, self._planned, 0, 0
        if self._stacks is None or not planned:
            self._write(memoryview(self._buffer)[:used])
        else:
            self._stacks.write(self._buffer, used, self._plan, planned, entries)

    @cython.cfunc
    @cython.inline
    def _task(self, run: cython.pointer[Header]) -> _Task:
        task: _Task = self._tasks[(run[0].tid + 61 * run[0].event) & _TASK_SLOTS - 1]
        is_same = task.pid == run[0].pid and task.tid == run[0].tid and task.event == run[0].event
        if task.era != self._era or not is_same:
            task.layout = self._layout_of(run[0].event)
            found = task.layout.task(run[0].pid, run[0].tid)
            task.is_wanted = found is not None
            task.text, task.key = found or (b"", 0)
            task.era, task.event = self._era, run[0].event
            task.pid, task.tid = run[0].pid, run[0].tid
        return task

    @cython.cfunc
    def _is_selected(self, run: cython.pointer[Header]) -> cython.bint:
        if self._cpus and run[0].cpu not in self._cpus:
            return False
        for first, last in self._times:
            if cython.cast(uint64_t, first) <= run[0].time <= cython.cast(uint64_t, last):
                return True
        return not self._times or not run[0].time

    @cython.cfunc
    @cython.inline
    def _room(self, size: int64_t) -> cython.p_char:
        """The end of the text, with space for this much more."""
        if self._used + size > len(self._buffer):
            self._buffer += bytes(size + len(self._buffer))
        return bytearray_start(self._buffer) + self._used

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-1)
    def _put(self, text: bytes) -> cython.int:
        if len(text):
            out = self._room(len(text))
            if len(text) == 1:
                out[0] = bytes_start(text)[0]
            else:
                memcpy(out, bytes_start(text), len(text))
            self._used += len(text)
        return 0

    @cython.cfunc
    def _put_number(
        self, number: uint64_t, width: int64_t, pad: int64_t, then: bytes
    ) -> cython.void:
        self._used += put_number(self._room(32), number, 10, width, pad)
        self._put(then)

    @cython.cfunc
    def _put_moment(self, layout: LineLayout, cpu: uint64_t, time: uint64_t) -> cython.void:
        if layout.has_cpu and cpu & _HALF == _HALF:
            self._put(b"[-01] ")
        elif layout.has_cpu:
            self._put(b"[")
            self._put_number(cpu, 3, ord("0"), b"] ")
        if layout.has_time:
            self._put_number(time // 1_000_000_000, 5, ord(" "), b".")
            if self._nanoseconds:
                self._put_number(time % 1_000_000_000, 9, ord("0"), b": ")
            else:
                self._put_number(time % 1_000_000_000 // 1000, 6, ord("0"), b": ")

    @cython.cfunc
    def _put_chain(
        self,
        task: _Task,
        run: cython.pointer[Header],
        chain: cython.pointer[uint64_t],
        stack: cython.pointer[Entry],
    ) -> cython.void:
        self._put(b"\n")
        frames = task.layout.frames
        mode: uint64_t = _USER
        room: int64_t = self._max_stack
        at: int64_t
        for at in range(cython.cast(int64_t, run[0].chain_count)):
            if chain[at] == _USER_CONTEXT and task.layout.stack_is_calls and run[0].count:
                # The hardware's call stack stands for the user's part of the chain.
                self._put_place(frames, task, _USER, stack[run[0].count - 1].target)
                for at in range(cython.cast(int64_t, run[0].count)):
                    self._put_place(frames, task, _USER, stack[run[0].count - 1 - at].source)
                return
            if chain[at] >= _FIRST_CONTEXT:
                mode = _USER * (chain[at] == _USER_CONTEXT) + _KERNEL * (
                    chain[at] == _KERNEL_CONTEXT
                )
            elif room > 0:
                self._put_place(frames, task, mode, chain[at])
                room -= 1

    @cython.cfunc
    def _put_place(
        self, texts: AddressTexts, task: _Task, mode: uint64_t, address: uint64_t
    ) -> cython.void:
        cell = texts.find(task.pid, task.key, mode, address)
        size: int64_t = cell[0].values[1]
        memcpy(self._room(size), bytearray_start(texts.texts) + cell[0].values[0], size)
        self._used += size
