"""Follows threads and processes as they begin, run exec and end, and lets them go."""

import os
import time
from contextlib import suppress

from brstack.engines import procfs
from brstack.engines.software import images, obstacles, ptrace, syscalls
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.housing import Housing
from brstack.engines.software.output import Output
from brstack.engines.software.ptrace import Report
from brstack.engines.software.task import Mode, Release, Space, Task
from brstack.model.events import Comm, Exit, Fork, Lost

# A debugger's child asks to be traced within its first few system calls.
_CALLS_AFTER_FORK = 12
# Watching slows each call down, so it cannot go on for ever.
_CALLS_OF_A_TRACER = 5000


class Family:
    def __init__(self, mode: Mode, housing: Housing, output: Output) -> None:
        self.mode, self.housing, self.output = mode, housing, output
        self.tasks: dict[int, Task] = {}
        self.releasing: set[Space] = set()
        # Until then, the output must stay untouched: the command may yet fail to start.
        self.has_begun = False
        self._ending = Release.NO
        # New threads that stopped before their parents did, and when.
        self._unclaimed: dict[int, int] = {}

    def adopt(self, tid: int, pid: int, space: Space | None) -> Task:
        """Takes on a thread that has been seized."""
        task = Task(tid, pid, int(procfs.status(tid)["PPid"]), procfs.name(tid))
        self.tasks[tid] = task
        if space:
            self.output.write(Comm(time.monotonic_ns(), pid, tid, task.name))
            self._join(task, space)
        return task

    def new_space(self, tid: int, pid: int) -> Space:
        self.has_begun = True
        space = Space(tid, pid, self.mode.is_continuous, self.output)
        if self._ending is not Release.NO:
            self.release(space, self._ending)
        return space

    def on_stranger(self, report: Report) -> None:
        if report.event == ptrace.STOP:
            self._unclaimed[report.tid] = time.monotonic_ns()
        elif report.event == ptrace.EXEC:
            self.on_exec(report.tid)
        else:
            ptrace.resume(report.tid, 0 if report.event else report.signal)

    def on_clone(self, parent: Task, space: Space) -> None:
        tid, registers = ptrace.message(parent.tid), ptrace.registers(parent.tid)
        flags = obstacles.clone_flags(registers.orig_rax, registers.arguments, space.code.memory)
        is_thread = flags & syscalls.CLONE_THREAD
        pid, parent_pid = (parent.pid, parent.parent_pid) if is_thread else (tid, parent.pid)
        child = self.tasks[tid] = Task(tid, pid, parent_pid, parent.name)
        self.output.write(Fork(time.monotonic_ns(), *child.ids, *parent.ids))
        with suppress(OSError):  # it has been killed already, or is not dumpable
            if flags & syscalls.CLONE_VM:
                self._join(child, space)
            else:
                self._join(child, copy := self.new_space(tid, pid))
                copy.code.announced = space.code.announced
        if not is_thread:
            self._watch_for_ptrace(parent, child)
        if not self.mode.is_continuous:
            # Its last burst is over, and after vfork it could not stop to say so.
            self.housing.take_out(parent, space, None)
        parent.resume()
        if self._unclaimed.pop(tid, None):
            child.stop_again()

    def on_exec(self, pid: int) -> None:
        """Whichever thread ran exec, it now has the id of the process."""
        former = self.tasks.get(ptrace.message(pid))
        if pid in self.tasks and self.tasks[pid] is not former:
            self.remove(self.tasks[pid])
        if former:
            if former.inside and former.log and former.area:
                former.log.pc = former.area[Slot.PC] + 2  # just past the system call
            self.remove(former)
        task = self.tasks[pid] = Task(
            pid, pid, former.parent_pid if former else 0, procfs.name(pid)
        )
        self.output.write(Comm(time.monotonic_ns(), pid, pid, task.name, is_exec=True))
        try:
            space = self.new_space(pid, pid)
            self._join(task, space)
            if obstacles.loses_privileges(f"/proc/{pid}/exe"):
                self._exec_untraced(task, space)
            elif reason := obstacles.of_program(pid, self.mode.is_continuous):
                self._report_unrecorded(task, reason)
                self.detach(task)
            elif self.mode.is_continuous:
                task.stop_again()
            else:
                task.resume()
        except PermissionError:
            self.let_go_of_unreadable(task)

    def let_go_of_unreadable(self, task: Task) -> None:
        self._report_unrecorded(task, "its memory cannot be read (it is not dumpable)")
        self.detach(task)

    def on_exit(self, task: Task, is_stopped: bool) -> None:
        if is_stopped and task.space and not task.injection:
            self.housing.take_out(task, task.space, ptrace.registers(task.tid))
        self.remove(task)
        parent = task.parent_pid
        self.output.write(Exit(time.monotonic_ns(), *task.ids, parent, parent))
        if is_stopped:
            ptrace.resume(task.tid)

    def check_name(self, task: Task) -> None:
        with suppress(OSError):
            task.note_name(procfs.name(task.tid), self.output)

    def remove(self, task: Task) -> None:
        space = task.space
        if space:
            self.housing.remove(task, space)
            self.mode.remove(task)
        del self.tasks[task.tid]
        if space:
            self._wake_waiting(space)

    def detach(self, task: Task) -> None:
        with suppress(ProcessLookupError):
            ptrace.detach(task.tid)
        self.remove(task)

    def release(self, space: Space, how: Release) -> None:
        if space.release is not Release.DETACH:
            space.release = how
        self.releasing.add(space)

    def release_all(self, how: Release) -> None:
        self._ending = how
        for task in self.tasks.values():
            if task.space:
                self.release(task.space, how)

    def give_up(self, task: Task, space: Space, error: Exception) -> None:
        reason = str(error.strerror if isinstance(error, OSError) else error)
        if space.release is Release.NO:
            self._report_unrecorded(task, reason)
            self.release(space, Release.DETACH)
            if reason == obstacles.TOOK_OUR_MEMORY:
                self.housing.abandon(space)
        elif space.is_mapped and not space.is_occupied:
            self.housing.abandon(space)
            self.output.warn(f"the code cache stays mapped in {task.name}, because {reason}")

    def let_go_before_call(self, task: Task, caller: Task, reason: str) -> None:
        """`caller` is stopped at the start of a system call, and waits until the task is free."""
        space = task.space
        assert space
        self._report_unrecorded(task, reason)
        if task is caller and task.pid != space.pid:
            self.detach(task)  # a vfork child: its parent cannot stop until it has run exec
            return
        self.release(space, Release.DETACH)
        if task is caller:
            self.remove(task)
        space.waiting.append(caller)
        self._wake_waiting(space)

    def tick(self, now: int) -> None:
        for space in list(self.releasing):
            self.housing.urge_out(space)
            is_done = space.release is Release.ON_EXIT and not space.is_mapped
            if not space.tasks or is_done:
                self.releasing.remove(space)
        for tid, since in list(self._unclaimed.items()):
            if now - since > 10**9:  # its parent was killed as it made it
                del self._unclaimed[tid]
                with suppress(ProcessLookupError):
                    ptrace.detach(tid)

    def _watch_for_ptrace(self, parent: Task, child: Task) -> None:
        """A new process is one that we trace, so it must be let go if its parent wants to."""
        if self.mode.is_continuous or not parent.space or not child.space:
            return
        if images.links_of(parent.tid).ptrace:
            for space in {parent.space, child.space}:
                if not space.may_trace:
                    space.may_trace, space.calls_to_watch = True, _CALLS_OF_A_TRACER
        elif child.space is not parent.space:
            child.space.calls_to_watch = _CALLS_AFTER_FORK

    def _join(self, task: Task, space: Space) -> None:
        self.mode.add(task)
        task.space = space
        space.tasks[task.tid] = task

    def _wake_waiting(self, space: Space) -> None:
        while space.waiting and not space.tasks:
            caller = space.waiting.pop()
            if self.tasks.get(caller.tid) is caller:
                caller.resume()
            else:
                with suppress(ProcessLookupError):
                    ptrace.detach(caller.tid)

    def _exec_untraced(self, task: Task, space: Space) -> None:
        """The kernel has just withheld the program's privileges. A second exec grants them."""
        self._report_unrecorded(task, obstacles.PRIVILEGED)
        ptrace.resume(task.tid, until_syscall=True)  # to the end of this exec, which sets rax
        os.waitid(os.P_PID, task.tid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        registers = ptrace.registers(task.tid)
        obstacles.exec_again(task.tid, registers, space.code.memory)
        ptrace.set_registers(task.tid, registers)
        self.detach(task)

    def _report_unrecorded(self, task: Task, reason: str) -> None:
        self.output.write(Lost(time.monotonic_ns(), *task.ids, 1))
        self.output.warn(f"{task.name} runs unrecorded, because {reason}")
