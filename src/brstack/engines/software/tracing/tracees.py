"""Follows threads and processes as they begin, run exec and end, and lets them go."""

import os
import time
from contextlib import suppress

from brstack.engines.common import procfs
from brstack.engines.common.output import Output
from brstack.engines.software.backend import Registers, state_translation, syscalls
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.tracing import images, privileges, ptrace, unsupported
from brstack.engines.software.tracing.cache_manager import CacheManager
from brstack.engines.software.tracing.endings import Endings
from brstack.engines.software.tracing.file_writers import FileId, FileWriters, writable_descriptors
from brstack.engines.software.tracing.identity import identity_of
from brstack.engines.software.tracing.memory import check_descriptor
from brstack.engines.software.tracing.ptrace import WaitReport
from brstack.engines.software.tracing.task import Mode, Release, Task, TracedSpace
from brstack.model.events import Comm, Exit, Fork, Lost

# At the end, how long to wait for threads that cannot be woken without harm.
_LONGEST_SLEEP_NS = 300_000_000


class Tracees:
    def __init__(self, mode: Mode, caches: CacheManager, output: Output) -> None:
        self.mode, self.caches, self.output = mode, caches, output
        self.tasks: dict[int, Task] = {}
        self.endings = Endings(output)
        # By process. Under bursts, one stays while none of its threads is traced.
        self.spaces: dict[int, TracedSpace] = {}
        self.releasing: set[TracedSpace] = set()
        # Until then, the output must stay untouched: the command may yet fail to start.
        self.has_begun = self.is_attached = self._has_command = False
        # If there are any, only these processes are recorded.
        self.only: tuple[int, ...] = ()
        self._ending = Release.NO
        self._writers = FileWriters(
            lambda: [next(iter(space.tasks), pid) for pid, space in self.spaces.items()]
        )
        # New threads that stopped before their parents did, and when.
        self._unclaimed: dict[int, tuple[WaitReport, float]] = {}

    def adopt(self, tid: int, pid: int, space: TracedSpace | None) -> Task:
        """Takes on a thread that has been seized."""
        task = Task(tid, pid, procfs.stat(pid, tid).parent, procfs.name(tid))
        self.tasks[tid] = task
        if space:
            self.output.write(Comm(time.monotonic_ns(), pid, tid, task.name))
            self._join(task, space)
        return task

    def new_space(self, tid: int, pid: int) -> TracedSpace:
        self.has_begun = True
        space = TracedSpace(tid, pid, self.mode.is_continuous, self.output, self._writers)
        self.forget(pid)
        self.spaces[pid] = space
        if self._ending is not Release.NO:
            self.release(space, self._ending)
        elif self.only and pid not in self.only:
            self.release(space, Release.DETACH)
        return space

    def meet(self, tid: int, pid: int) -> TracedSpace:
        """Makes the space of a process that was running before we came to it."""
        space = self.new_space(tid, pid)
        try:
            check_descriptor(space.code.memory.descriptor)
        except OSError:
            self.forget(pid)
            raise
        space.refusal = unsupported.of_program(tid, self.mode.is_continuous) or ""
        self._look_for_writers(tid, space)
        return space

    def forget(self, pid: int) -> None:
        """Drops a process's space, unless a vfork child is still in it."""
        space = self.spaces.pop(pid, None)
        if space and not space.tasks:
            self._close(space)

    def _close(self, space: TracedSpace) -> None:
        self.caches.close(space)
        space.close()

    def on_stranger(self, report: WaitReport) -> None:
        if report.event == ptrace.STOP:
            self._unclaimed[report.tid] = report, time.monotonic()
        elif report.event == ptrace.EXEC:
            if task := self.on_exec(report.tid):
                task.stop_again()
        else:
            ptrace.resume(report.tid, 0 if report.event else report.signal)

    def on_clone(self, parent: Task, space: TracedSpace) -> WaitReport | None:
        """Returns the child's first stop, if that has come already."""
        tid, registers = ptrace.message(parent.tid), Registers.of(parent.tid)
        registers = self.end_boot(parent, space, registers)
        flags = unsupported.clone_flags(registers.call, registers.arguments, space.code.memory)
        if tid not in self._unclaimed and not os.path.exists(f"/proc/{tid}"):  # killed at birth
            parent.resume()
            return None
        is_thread = flags & syscalls.CLONE_THREAD
        pid, parent_pid = (parent.pid, parent.parent_pid) if is_thread else (tid, parent.pid)
        child = self.tasks[tid] = Task(tid, pid, parent_pid, parent.name)
        if parent.log and self.mode.is_continuous and not is_thread:
            parent.log.drain()  # a reader gives the child the calls that are open by now
        self.output.write(Fork(time.monotonic_ns(), *child.ids, *parent.ids))
        self.mode.follow(parent, child)
        is_from_cache = parent.inside and space.view and space.view.holds(registers.pc)
        if is_from_cache and parent.area:
            child.birth_pc = state_translation.pc_after_call(parent.area)
        try:
            if flags & syscalls.CLONE_VM:
                self._join(child, space)
            else:
                copy = self.new_space(tid, pid)
                copy.inherit(space)
                self._join_newborn(child, copy, not self.is_attached)
        except OSError as error:  # or it has been killed already
            child.failure = error
        # A burst that is over ends before the new thread runs, which a later stop could disturb.
        is_over = is_from_cache and is_thread and not self.mode.wants(parent, space)
        # After a vfork it cannot stop until the child has finished with their memory.
        if is_over or (is_from_cache and flags & syscalls.CLONE_VFORK):
            self.caches.take_out(parent, space, registers)
            registers.give_to(parent.tid)
            parent.stop_wanted = True
        if is_over and space.release is Release.NO:
            self.detach(parent)
        else:
            parent.resume()
        return self._unclaimed.pop(tid, (None,))[0]

    def on_exec(self, pid: int) -> Task | None:
        """Whichever thread ran exec now has the process's id. Returns it, if it is to settle."""
        former = self.tasks.get(ptrace.message(pid))
        task = Task(pid, pid, former.parent_pid if former else 0, procfs.name(pid))
        if pid in self.tasks and self.tasks[pid] is not former:
            self.remove(self.tasks[pid])
        if former:
            if former.inside and former.log and former.area:
                former.log.pc = state_translation.pc_after_call(former.area)
            self.mode.follow(former, task)
            self.remove(former)
        self.tasks[pid] = task
        self.output.write(Comm(time.monotonic_ns(), pid, pid, task.name, is_exec=True))
        try:
            space = self.new_space(pid, pid)
            space.code.trust.is_pristine = self.mode.is_continuous
            self._join_newborn(task, space, True)
            if not self._has_command:
                self._has_command = True
                self._look_for_writers(pid, space)
            if privileges.are_lost(f"/proc/{pid}/exe"):
                self._exec_untraced(task, space)
            elif reason := unsupported.of_program(pid, self.mode.is_continuous):
                self._report_unrecorded(task, reason)
                self.detach(task)
            else:
                return task
        except (ProcessLookupError, FileNotFoundError):
            raise
        except OSError as error:
            task.failure = error
            self.let_go_of_failed(task)
        return None

    def end_boot(self, task: Task, space: TracedSpace, registers: Registers) -> Registers:
        if task.boot:
            registers, has_strayed = self.caches.end_boot(task, space, registers)
            if has_strayed:
                self._report_unrecorded(task, "it could not map the code cache as it started")
        return registers

    def let_go_of_failed(self, task: Task) -> None:
        """For a stopped thread that has never been in the cache."""
        self._report_unrecorded(task, unsupported.explain(task.failure))
        self.detach(task)

    def on_reported_call(self, task: Task, space: TracedSpace, result: int) -> bool:
        """Takes a system call that has returned. Says whether the thread can stay in its cache."""
        assert task.area
        number, task.area[Slot.REPORTED_CALL] = task.area[Slot.REPORTED_CALL] - 1, 0
        if number in syscalls.OPENING:
            self._on_writable(task.tid, space, result)
        elif space.identity:
            with suppress(OSError):
                before, space.identity = space.identity, identity_of(task.tid)
                space.is_moving |= before.cache_key != space.identity.cache_key
                space.is_moving |= before.address_limit != space.identity.address_limit
        return not space.is_moving

    def _look_for_writers(self, tid: int, space: TracedSpace) -> None:
        """For a process whose opens have not all been seen."""
        self._writers.note_mappings(tid)
        for descriptor in writable_descriptors(tid):
            self._on_writable(tid, space, descriptor)

    def check_files(self) -> None:
        """Finds code that some process which is not recorded has written to."""
        for file in images.changed_files():
            self._distrust(file.id)

    def _on_writable(self, tid: int, space: TracedSpace, descriptor: int) -> None:
        target = self._writers.note(tid, descriptor)
        if isinstance(target, int):
            # The id may be one of another namespace's, which most likely means the process itself.
            other = self.tasks.get(target)
            for each in space, other and other.space:
                if each:
                    each.code.distrust_all()
        elif target and self._writers.has_run(target):
            self._distrust(target)

    def _distrust(self, file: FileId) -> None:
        self.caches.retire(file)
        for space in self.spaces.values():
            space.code.distrust_file(file)

    def on_exit(self, task: Task, is_stopped: bool) -> None:
        space, registers = task.space, None
        if is_stopped and space and not task.injection:
            registers = self.end_boot(task, space, Registers.of(task.tid))
            self.caches.take_out(task, space, registers)
        self.endings.on_exit(task, registers)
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
            self.caches.remove(task, space)
        self.endings.write_signal(task)
        self.mode.remove(task)
        del self.tasks[task.tid]
        if space:
            self._wake_waiting(space)
        if space and not space.tasks:
            if self.spaces.get(space.pid) is not space:
                self._close(space)
            elif self.mode.is_continuous:
                self.forget(space.pid)
            elif space.release is not Release.NO:
                self.caches.abandon(space)

    def detach(self, task: Task) -> None:
        with suppress(ProcessLookupError):
            ptrace.detach(task.tid)
        self.remove(task)

    def release(self, space: TracedSpace, how: Release) -> None:
        if space.release is not Release.DETACH:
            space.release = how
        self.releasing.add(space)

    def release_all(self, how: Release) -> None:
        self._ending = how
        for task in self.tasks.values():
            if task.space:
                self.release(task.space, how)

    def give_up(self, task: Task, space: TracedSpace, error: Exception) -> None:
        reason = unsupported.explain(error)
        if space.release is Release.NO:
            self._report_unrecorded(task, reason)
            self.release(space, Release.DETACH)
        elif space.is_mapped and not space.is_occupied:
            self.caches.abandon(space)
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
            if self.caches.request_exit(space) or not space.left_alone_since:
                space.left_alone_since = now
            is_asleep = now - space.left_alone_since > _LONGEST_SLEEP_NS
            # A sleeper may be waiting for the caller. It has been told to leave when it wakes.
            if is_asleep and space.refusal != unsupported.TOOK_OUR_MEMORY:
                self._wake_waiting(space, True)
            is_left = not (
                space.is_mapped or any(task.stop_wanted for task in space.tasks.values())
            )
            is_done = space.release is Release.ON_EXIT and (is_asleep or is_left)
            if not space.tasks or is_done:
                self.releasing.remove(space)

    def drop_unclaimed(self) -> None:
        """Lets go of those whose parents were killed in making them. No report may be waiting."""
        for tid, (_, since) in list(self._unclaimed.items()):
            if time.monotonic() - since > 1:
                del self._unclaimed[tid]
                with suppress(ProcessLookupError):
                    ptrace.detach(tid)

    def _join(self, task: Task, space: TracedSpace) -> None:
        task.space = space
        space.tasks[task.tid] = task

    def _join_newborn(self, task: Task, space: TracedSpace, is_plain: bool) -> None:
        """`is_plain` says that it can have no seccomp filter that its identity does not show."""
        space.is_newborn = is_plain and self.mode.is_continuous
        self._join(task, space)
        try:
            check_descriptor(space.code.memory.descriptor)
        except OSError as error:
            self.give_up(task, space, error)

    def _wake_waiting(self, space: TracedSpace, regardless: bool = False) -> None:
        while space.waiting and (regardless or not space.tasks):
            caller = space.waiting.pop()
            if self.tasks.get(caller.tid) is caller:
                caller.resume()
            else:
                with suppress(ProcessLookupError):
                    ptrace.detach(caller.tid)

    def _exec_untraced(self, task: Task, space: TracedSpace) -> None:
        """The kernel has just withheld the program's privileges. A second exec grants them."""
        self._report_unrecorded(task, unsupported.PRIVILEGED)
        # On to the end of this exec, which sets its result.
        ptrace.resume(task.tid, until_syscall=True)
        os.waitid(os.P_PID, task.tid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        registers = Registers.of(task.tid)
        privileges.exec_again(task.tid, registers, space.code.memory)
        registers.give_to(task.tid)
        self.detach(task)

    def _report_unrecorded(self, task: Task, reason: str) -> None:
        if task.space and task.space.pid == task.pid:
            task.space.refusal = reason
        self.output.write(Lost(time.monotonic_ns(), *task.ids, 1))
        text = f"{task.name} (pid {task.pid}) runs unrecorded, because {reason}"
        self.output.warn(text, like=f"{task.name} {reason}")
