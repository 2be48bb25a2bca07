"""Takes hold of the process to record, or says why that cannot be done."""

import os
from collections.abc import Callable
from contextlib import suppress

from brstack.engines.common import libc, procfs
from brstack.engines.common.launch import Command
from brstack.engines.software.backend import syscalls
from brstack.engines.software.tracing import (
    images,
    inject,
    permission,
    ptrace,
    syscall_restart,
    unsupported,
)
from brstack.engines.software.tracing.group_witness import GroupWitness
from brstack.engines.software.tracing.identity import has_own_filter
from brstack.engines.software.tracing.task import Task, TracedSpace
from brstack.engines.software.tracing.tracees import Tracees
from brstack.model.errors import BrstackError, UnsupportedError

_PR_SET_CHILD_SUBREAPER = 36
_ATTEMPTS = 4


def seize_command(tracees: Tracees, command: Command) -> Task:
    try:
        seize(command.pid)
    except OSError:
        reason = permission.explain_refusal(command.pid, is_child=True)
        raise UnsupportedError(f"cannot trace {command.name}: {reason}") from None
    return tracees.adopt(command.pid, command.pid, None)


def process_of(pid: int) -> int:
    try:
        return int(procfs.status(pid)["Tgid"])
    except OSError:
        raise BrstackError(f"there is no process {pid}") from None


def join_ipc_namespace(pid: int) -> None:
    """A process in a container can map only the shared memory that was made there."""
    namespace = f"/proc/{pid}/ns/ipc"
    # A failure here is explained when the process is seized, or is first to be recorded.
    with suppress(OSError):
        if not os.path.samefile(namespace, "/proc/self/ns/ipc"):
            with open(namespace, "rb") as file:
                libc.syscall(syscalls.SETNS, file.fileno(), 0, 0)


def take_process(tracees: Tracees, pid: int) -> None:
    """For one that the user has named. If this fails, exiting lets go of what was seized."""
    tracees.is_attached = True
    try:
        tid = next(each for each in procfs.threads(pid) if procfs.stat(pid, each).state not in "ZX")
        status = procfs.status(tid)
        if status["TracerPid"] != "0" or status.get("Kthread") == "1":
            raise PermissionError
        space = tracees.meet(tid, pid)
        if has_own_filter(status) and not permission.may_suspend_seccomp():
            space.refusal = f"{inject.FILTERED}; run as root"
        if space.refusal:
            raise UnsupportedError(f"cannot record process {pid}: {space.refusal}")
        for area in procfs.areas(tid, executable_only=True):
            images.file_of(tid, area)  # each file is parsed once, and no thread is waiting yet
        if tracees.mode.is_continuous:
            for task in seize_threads(tracees, pid, space):
                if task.harm_of_stop() is syscall_restart.Harm.LATE:
                    task.asleep_since = syscall_restart.asleep_since(task.tid)
                task.interrupt()
    except PermissionError:
        reason = permission.explain_refusal(pid, is_child=False)
        raise UnsupportedError(f"cannot attach to process {pid}: {reason}") from None
    except (ProcessLookupError, FileNotFoundError, StopIteration):
        raise BrstackError(f"process {pid} exited while brstack was attaching to it") from None


def take_descendants(tracees: Tracees, pid: int) -> None:
    """For exact mode. Those that it starts from now on come by themselves."""
    with suppress(OSError):
        for child in procfs.children(pid):
            if child not in tracees.spaces and child != os.getpid():
                try:
                    is_ours = int(procfs.status(child)["TracerPid"]) == os.getpid()
                    if not (is_ours or unsupported.borrows_memory(child)):
                        take_process(tracees, child)
                except UnsupportedError as error:
                    tracees.output.warn(str(error))
                except (BrstackError, OSError):
                    continue
                take_descendants(tracees, child)


def seize_threads(tracees: Tracees, pid: int, space: TracedSpace) -> list[Task]:
    """Seizing stops no thread."""
    tasks, seen = [], set(tracees.tasks)
    # A thread that is not seized yet may start another.
    while new := [tid for tid in procfs.threads(pid) if tid not in seen]:
        seen.update(new)
        for tid in new:
            with suppress(ProcessLookupError, FileNotFoundError):
                if not procfs.stat(pid, tid).is_kernel_worker and seize(tid):
                    tasks.append(tracees.adopt(tid, pid, space))
    return tasks


def seize(tid: int) -> bool:
    """Returns False for a thread that has exited or is about to, or is ours already."""
    for _ in range(_ATTEMPTS):
        try:
            ptrace.seize(tid)
            return True
        except TimeoutError:  # or we were only kept off the processor
            if int(procfs.status(tid)["TracerPid"]) == os.getpid():
                return True
        except PermissionError:
            status = procfs.status(tid)
            if status["State"][0] in "ZX" or int(status["TracerPid"]) == os.getpid():
                return False
            raise
    return False


def adopt_orphans(witness: GroupWitness) -> Callable[[], list[int]]:
    """A daemon leaves its parent, and could not be found again. This makes us its next.

    Returns a function that lists those that we have taken in.
    """
    libc.syscall(syscalls.PRCTL, _PR_SET_CHILD_SUBREAPER, 1, 0)
    earlier = set(procfs.children(os.getpid()))
    return lambda: list(set(procfs.children(os.getpid())) - earlier - {witness.pid})
