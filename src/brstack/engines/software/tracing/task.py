"""What the supervisor knows about each thread, and about each address space."""

import mmap
import time
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple, Protocol

from brstack.engines.common.output import Output
from brstack.engines.common.procfs import Area
from brstack.engines.software.backend import Registers, state_translation, syscalls
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.arena import Arena
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.source import Module
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.tracing import ptrace, syscall_restart
from brstack.engines.software.tracing.boot import Boot
from brstack.engines.software.tracing.codemap import CodeMap
from brstack.engines.software.tracing.doorbell import fence
from brstack.engines.software.tracing.file_writers import FileWriters
from brstack.engines.software.tracing.identity import Identity
from brstack.engines.software.tracing.images import VDSO
from brstack.engines.software.tracing.inject import Injection
from brstack.engines.software.tracing.storms import SignalStorms
from brstack.engines.software.tracing.syscall_restart import Harm
from brstack.model.branch import Branch
from brstack.model.events import Code, Comm


class Release(Enum):
    NO = auto()
    # The supervisor is about to exit, which lets sleeping threads go without waking them.
    ON_EXIT = auto()
    DETACH = auto()


class TracedSpace:
    """An address space. The threads of a process, and any vfork child, share one."""

    def __init__(
        self, tid: int, pid: int, watched: bool, output: Output, writers: FileWriters
    ) -> None:
        self.pid = pid
        self.tasks: dict[int, Task] = {}
        self.code = CodeMap(tid, watched, output.is_trace, writers, self)
        self.identity: Identity | None = None
        # It has just been made by a fork or an exec, and has yet to run.
        self.is_newborn = False
        self.arena: Arena | None = None
        self.view: CacheView | None = None
        # It has changed its user or its limits, and must leave its cache for another.
        self.is_moving = False
        self.padding = range(0)
        self.injector: Task | None = None
        self.release = Release.NO
        # When its release could last stop a thread.
        self.left_alone_since = 0
        # Under bursts: the status that the last inspection saw, and why there may be no more.
        self.status: dict[str, str] = {}
        self.refusal = ""
        # Under bursts: it has put something of its own where the cache was.
        self.has_lost_cache = False
        # Threads kept stopped until an injection or a move is over.
        self.parked: list[Task] = []
        # Threads kept at the start of a system call until this space has been let go.
        self.waiting: list[Task] = []
        self._output = output

    @property
    def is_occupied(self) -> bool:
        return any(task.inside for task in self.tasks.values())

    @property
    def is_mapped(self) -> bool:
        return self.arena is not None and bool(self.arena.span or self.arena.calls)

    @property
    def is_alive(self) -> bool:
        """False once its process has exited or run exec."""
        return self.code.memory.is_alive

    def inherit(self, parent: "TracedSpace") -> None:
        self.code.inherit(parent.code)
        if self.code.is_watched and parent.arena:
            self.arena, self.padding = parent.arena.fork(), parent.padding
            self.identity = parent.identity

    def close(self) -> None:
        """Lets go of its files at once: an open one can keep a folder from being removed."""
        del self.code

    def touches_cache(self, addresses: range) -> bool:
        span = self.arena.span if self.arena else range(0)
        return span.start < addresses.stop and addresses.start < span.stop

    def note_call(self, number: int, arguments: tuple[int, ...]) -> None:
        if number in (syscalls.MPROTECT, syscalls.PKEY_MPROTECT) and arguments[2] & mmap.PROT_EXEC:
            self.code.trust.is_pristine = False

    def evict(self) -> None:
        for task in self.tasks.values():
            if task.inside and not task.is_evicted and self._may_be_in_block(task):
                task.is_evicted = True
                task.interrupt()

    def remappings(self, tid: int) -> list[range]:
        others = [task for task in self.tasks.values() if task.tid != tid]
        fence()
        areas = (task.area for task in others if task.area and task.inside)
        changing = (each for task in others for each in task.changing or ())
        return [*changing, *(range(each[Slot.REMAP_START], each[Slot.REMAP_END]) for each in areas)]

    def _may_be_in_block(self, task: "Task") -> bool:
        """If not, it will look its next block up, in tables that it has not refilled since."""
        area = task.area
        if not (area and self.view) or area[Slot.LEFT]:
            return False
        if self.is_moving and self.view.cache.is_counting:
            return True  # even asleep, it holds one of this cache's counters
        stamp = area[Slot.STAMP]
        with suppress(OSError):
            call = syscall_restart.blocked_call(task.tid)
            if call and state_translation.is_programs_call(call[2] - self.view.base):
                area.forget_targets()
                fence()
                return area[Slot.STAMP] != stamp
        return True

    def announce(self, areas: list[tuple[Area, bytes]]) -> None:
        now = self.catch_up()
        for pid in {task.pid for task in self.tasks.values()}:
            for area, build_id in areas:
                self._output.write(area.mapping(now, pid, build_id))
        for area, _ in areas:
            if area.path == VDSO and self._output.is_trace:
                self.keep_code(area.start, self.code.memory.read(area.start, area.end - area.start))

    def note_module(self, module: Module, start: int, end: int) -> None:
        assert self.view
        self.view.cache.note_module(self.pid, module, start, end)

    def keep_code(self, address: int, code: bytes) -> None:
        now = self.catch_up()
        for pid in {task.pid for task in self.tasks.values()}:
            self._output.write(Code(now, pid, address, code))

    def catch_up(self) -> int:
        """Writes out the runs of the code as it was. Returns a time after them all."""
        logs = [task.log for task in self.tasks.values() if task.log]
        for log in logs:
            log.drain()
            log.flush()
        now = time.monotonic_ns()
        for log in logs:
            log.not_before(now + 1)
        return now


class Wait(NamedTuple):
    """A system call with a timeout, which we have restarted."""

    number: int
    deadline: int
    result: int


class NativeRun(NamedTuple):
    """A thread that should be in the cache runs natively from `pc`, at most until `deadline`."""

    pc: int
    deadline: int
    reason: str


class Log(Protocol):
    """The supervisor's end of what a thread records: a `ThreadLog`, or its `ThreadCounts`."""

    # The next instruction that the thread will run, while that is known.
    pc: int | None

    @property
    def backlog(self) -> int:
        """The bytes that wait in its ring."""

    def drain(self, most: int = ...) -> None: ...

    def take_out(self, departure: state_translation.Departure, registers: Registers) -> None: ...

    def resume_at(self, pc: int) -> None: ...

    def unwind(self) -> None: ...

    def add(self, branch: Branch) -> None: ...

    def return_from_handler(self) -> None: ...

    def mark_gap(self) -> None: ...

    def flush(self) -> bool: ...

    def not_before(self, time: int) -> None: ...


class Task:
    """A thread."""

    # None until a command that we started has run exec.
    space: TracedSpace | None = None
    # Why it has no space, if it should have.
    failure: OSError | None = None
    area: ThreadArea | None = None
    log: Log | None = None
    # It may be running in the cache. Only a stop, or the kernel's word, clears this.
    inside: bool = False
    # It may be in a block that no longer counts, and has been interrupted for that.
    is_evicted: bool = False
    # If it was started from the cache, and has yet to stop, where the program has it begin.
    birth_pc: int = 0
    stop_wanted: bool = False
    # Job control has stopped it.
    is_suspended: bool = False
    injection: Injection | None = None
    boot: Boot | None = None
    # It has asked to make a watched system call, which it does natively.
    passing: bool = False
    # While it is in a system call that we saw begin, the addresses which that may remap.
    changing: list[range] | None = None
    wait: Wait | None = None
    # If it was asleep in a call with a timeout when it was seized, since when.
    asleep_since: int = 0
    native_run: NativeRun | None = None
    stepping: Branch | None = None
    # Its stack pointer when a signal was last passed on: a handler runs on another.
    signalled_stack: int | None = None

    def __init__(self, tid: int, pid: int, parent_pid: int, name: str) -> None:
        self.tid, self.pid, self.parent_pid, self.name = tid, pid, parent_pid, name
        self.storms = SignalStorms()

    @property
    def ids(self) -> tuple[int, int]:
        return self.pid, self.tid

    @property
    def _watches_calls(self) -> bool:
        has_task = self.injection or self.passing or self.wait or self.native_run
        return bool(has_task or self.changing is not None)

    def harm_of_stop(self) -> Harm:
        with suppress(OSError):
            if self.space:
                return syscall_restart.harm_of_stop(self.tid, self.space.code.memory)
        return Harm.NONE

    def note_name(self, name: str, output: Output) -> None:
        if name != self.name:
            self.name = name
            output.write(Comm(time.monotonic_ns(), *self.ids, name))

    def interrupt(self) -> None:
        self.stop_wanted = True
        with suppress(ProcessLookupError):
            ptrace.interrupt(self.tid)

    def resume(self, signal_number: int = 0) -> None:
        if self.stop_wanted:
            # Any stop uses up an interruption, so ask again until the thread has settled.
            self.interrupt()
        with suppress(ProcessLookupError):
            ptrace.resume(self.tid, signal_number, until_syscall=self._watches_calls)

    def stop_again(self) -> None:
        """Takes a stopped thread to its next stop, before it can run any code."""
        self.stop_wanted = True
        self.resume()


class Mode(Protocol):
    """Decides when threads run in the cache, and how their branches are sampled."""

    # Whether threads stay in the cache. If not, they are traced only while they visit it.
    is_continuous: bool

    def follow(self, parent: Task, child: Task) -> None:
        """A thread has started another, or has become another by running exec."""

    def remove(self, task: Task) -> None: ...

    def wants(self, task: Task, space: TracedSpace) -> bool:
        """Whether a stopped thread should go on in the cache."""

    def begin(self, task: Task, view: CacheView, area: ThreadArea, registers: Registers) -> None:
        """Gives the task a log, if it has none, just before it enters the cache."""

    def extend(self, task: Task, space: TracedSpace) -> bool:
        """The task has spent its budget. Returns whether it has been given more."""

    def end(self, task: Task) -> None:
        """The task is about to lose its log."""

    def note_event(self, task: Task) -> None:
        """The task has been stopped for a signal."""

    def cut_short(self, task: Task, reason: str) -> None:
        """If the task is only visiting the cache, it should not go back in."""

    def tick(self, now: int) -> int:
        """Returns when to tick next."""
