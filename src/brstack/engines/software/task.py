"""What the supervisor knows about each thread, and about each address space."""

import time
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from brstack.engines.procfs import Area
from brstack.engines.software import ptrace
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.arena import Arena
from brstack.engines.software.cache.cache import Cache
from brstack.engines.software.codemap import CodeMap
from brstack.engines.software.images import VDSO
from brstack.engines.software.inject import Injection
from brstack.engines.software.output import Output
from brstack.engines.software.ptrace import Registers
from brstack.engines.software.thread_log import ThreadLog
from brstack.model.branch import Branch
from brstack.model.events import Code, Comm


class Release(Enum):
    NO = auto()
    # The supervisor is about to exit, which lets sleeping threads go without waking them.
    ON_EXIT = auto()
    DETACH = auto()


class Space:
    """The threads of a process, and any vfork child, share one."""

    def __init__(self, tid: int, pid: int, watched: bool, output: Output) -> None:
        self.pid = pid
        self.tasks: dict[int, Task] = {}
        self.code = CodeMap(tid, watched, output.is_trace, self)
        self.arena: Arena | None = None
        self.cache: Cache | None = None
        self.padding = 0
        self.injector: Task | None = None
        self.flushing = False
        # Between bursts a call to ptrace would go unseen, so this many more calls are looked at.
        self.calls_to_watch = 0
        # It may call ptrace at any time, so it must be let go when those run out.
        self.may_trace = False
        self.release = Release.NO
        # The status that the last inspection before a burst saw, and whether it had a filter.
        self.status = b""
        self.is_filtered = False
        # Threads kept stopped until an injection or a flush is over.
        self.parked: list[Task] = []
        # Threads kept at the start of a system call until this space has been let go.
        self.waiting: list[Task] = []
        self._output = output

    @property
    def is_occupied(self) -> bool:
        return any(task.inside for task in self.tasks.values())

    @property
    def is_mapped(self) -> bool:
        return self.arena is not None and bool(self.arena.spans or self.arena.calls)

    def touches_cache(self, addresses: range) -> bool:
        spans = self.arena.spans if self.arena else []
        return any(span.start < addresses.stop and addresses.start < span.stop for span in spans)

    def forget_blocks(self, start: int, end: int) -> bool:
        return self.cache is not None and self.cache.translator.blocks.forget(start, end)

    def announce(self, areas: list[tuple[Area, bytes]]) -> None:
        now = self._catch_up()
        for pid in {task.pid for task in self.tasks.values()}:
            for area, build_id in areas:
                self._output.write(area.mapping(now, pid, build_id))
        for area, _ in areas:
            if area.path == VDSO and self._output.is_trace:
                self.keep_code(area.start, self.code.memory.read(area.start, area.end - area.start))

    def keep_code(self, address: int, code: bytes) -> None:
        now = self._catch_up()
        for pid in {task.pid for task in self.tasks.values()}:
            self._output.write(Code(now, pid, address, code))

    def _catch_up(self) -> int:
        """Writes out the runs of the code as it was. Returns a time after them all."""
        logs = [task.log for task in self.tasks.values() if task.log]
        for log in logs:
            log.drain()
            log.flush()
        now = time.monotonic_ns()
        for log in logs:
            log.reader.not_before(now + 1)
        return now


class Wait(NamedTuple):
    """A system call with a timeout, which we have restarted."""

    number: int
    deadline: int
    result: int


class Detour(NamedTuple):
    """A thread that should be in the cache runs natively from `pc`, at most until `deadline`."""

    pc: int
    deadline: int
    reason: str


@dataclass(eq=False)
class Task:
    tid: int
    pid: int
    parent_pid: int
    name: str
    # None until a command that we started has run exec.
    space: Space | None = None
    area: ThreadArea | None = None
    log: ThreadLog | None = None
    # It may be running in the cache. Only a stop, or the kernel's word, clears this.
    inside: bool = False
    stop_wanted: bool = False
    # Job control has stopped it.
    is_suspended: bool = False
    injection: Injection | None = None
    # It has asked to make a watched system call, which it does natively.
    passing: bool = False
    # While it is in a system call that we saw begin, the addresses which that may remap.
    changing: list[range] | None = None
    wait: Wait | None = None
    detour: Detour | None = None
    stepping: Branch | None = None
    # Its stack pointer when a signal was last passed on: a handler runs on another.
    signalled_stack: int | None = None
    signals_in_a_row: int = 0

    @property
    def ids(self) -> tuple[int, int]:
        return self.pid, self.tid

    @property
    def is_undisturbed(self) -> bool:
        """A stop now would have nothing to see to."""
        space = self.space
        if not space or not space.arena or space.arena.calls or space.flushing:
            return False
        is_pending = self.stop_wanted or self.is_suspended or self.signals_in_a_row
        return not (is_pending or self.signalled_stack or self._watches_calls)

    @property
    def _watches_calls(self) -> bool:
        has_task = self.injection or self.passing or self.wait or self.detour
        return bool(
            has_task or self.changing is not None or (self.space and self.space.calls_to_watch)
        )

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

    # Whether threads stay in the cache, so that every watched system call is seen.
    is_continuous: bool

    def add(self, task: Task) -> None: ...

    def remove(self, task: Task) -> None: ...

    def wants(self, task: Task, space: Space, registers: Registers) -> bool: ...

    def begin(self, task: Task, cache: Cache, area: ThreadArea, registers: Registers) -> None:
        """Gives the task a log, if it has none, just before it enters the cache."""

    def end(self, task: Task) -> None:
        """The task has left the cache, or stayed out when it was wanted."""

    def has_waited(self, task: Task, nanoseconds: int) -> None:
        """The task is about to be given a block that it asked for."""

    def waiting_since(self, task: Task) -> int:
        """A time by which the task had begun the system call that it was just stopped in."""

    def tick(self, now: int) -> int:
        """Returns when to tick next."""
