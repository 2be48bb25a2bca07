"""Takes hold of the process to record, or says why that cannot be done."""

import os
from contextlib import suppress

from brstack.engines import procfs
from brstack.engines.launch import Command
from brstack.engines.software import libc
from brstack.engines.software.backend import syscalls
from brstack.engines.software.tracing import inject, permission, ptrace, unsupported
from brstack.engines.software.tracing.identity import has_own_filter
from brstack.engines.software.tracing.tracees import Tracees
from brstack.model.errors import BrstackError, UnsupportedError


def seize_command(tracees: Tracees, command: Command) -> None:
    try:
        ptrace.seize(command.pid)
    except OSError:
        reason = permission.explain_refusal(command.pid, is_child=True)
        raise UnsupportedError(f"cannot trace {command.name}: {reason}") from None
    tracees.adopt(command.pid, command.pid, None)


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


def seize_process(tracees: Tracees, pid: int) -> None:
    """Seizing stops no thread. If this fails, exiting lets go of those that were seized."""
    try:
        _seize_threads(tracees, pid)
    except (ProcessLookupError, FileNotFoundError):
        raise BrstackError(f"process {pid} exited while brstack was attaching to it") from None


def _seize_threads(tracees: Tracees, pid: int) -> None:
    tracees.is_attached = True
    space = None
    seen: set[int] = set()
    # A thread that is not seized yet may start another.
    while new := [tid for tid in procfs.threads(pid) if tid not in seen]:
        seen.update(new)
        for tid in new:
            with suppress(ProcessLookupError, FileNotFoundError):
                if not procfs.is_kernel_worker(tid) and _seize(pid, tid):
                    if space is None:
                        _check_recordable(pid, tid, tracees.mode.is_continuous)
                        space = tracees.new_space(tid, pid)
                    task = tracees.adopt(tid, pid, space)
                    if len(space.tasks) == 1:
                        tracees.look_for_writers(task, space)
                    if tracees.mode.is_continuous:
                        task.interrupt()
    if space is None:
        raise ProcessLookupError


def _seize(pid: int, tid: int) -> bool:
    try:
        ptrace.seize(tid)
    except PermissionError:
        status = procfs.status(tid)
        if status["State"][0] in "ZX" or int(status["TracerPid"]) == os.getpid():
            return False
        reason = permission.explain_refusal(tid, is_child=False)
        raise UnsupportedError(f"cannot attach to process {pid}: {reason}") from None
    return True


def _check_recordable(pid: int, tid: int, is_continuous: bool) -> None:
    reason = unsupported.of_program(tid, is_continuous)
    if not reason and has_own_filter(procfs.status(tid)):
        reason = None if permission.may_suspend_seccomp() else f"{inject.FILTERED}; run as root"
    if reason:
        raise UnsupportedError(f"cannot record process {pid}: {reason}")
