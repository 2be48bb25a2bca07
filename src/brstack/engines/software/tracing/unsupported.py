"""What a process may do that cannot go together with being recorded.

Each reason completes "... runs unrecorded, because".
"""

import errno

from brstack.engines.common import libc, procfs
from brstack.engines.software.backend import syscalls
from brstack.engines.software.cache.segment import NoSharedMemory
from brstack.engines.software.tracing import images, privileges, ptrace
from brstack.engines.software.tracing.memory import Memory

PRIVILEGED = "it gains privileges (setuid, setgid or file capabilities), which ptrace would deny it"
USES_PTRACE = "it uses ptrace itself"
RSEQ = "a restartable sequence (rseq) cannot run from a copy"
SIGNAL_STORM = "signals come faster than they can be followed"
SHADOW_STACK = "it uses a hardware shadow stack"
TOOK_OUR_MEMORY = "it took the addresses of the code cache"
SHARED_MEMORY_LIMITS = "see kernel.shmmni, kernel.shmall and kernel.shmmax"
LOCKS_MEMORY = "it locks all of its memory, which would take in the code cache"
_SECCOMP = "it installs a seccomp filter, which may forbid our system calls"

_KCMP_VM = 1
_YOUNG_NS = 5_000_000
_LARGE_SEGMENT = 1 << 30
_SHM_REMAP = 0o40000
_PRCTL_OPTIONS = {
    22: _SECCOMP,
    26: "it turns off the time-stamp counter",
    59: "it intercepts its own system calls",
    0x59616D61: USES_PTRACE,
}


class Unrecordable(Exception):
    """Its text is the reason."""


def explain(error: Exception | None) -> str:
    """The reason that goes with what has failed."""
    if isinstance(error, NoSharedMemory):
        return f"there is no room for shared memory ({error.strerror}); {SHARED_MEMORY_LIMITS}"
    if isinstance(error, PermissionError):
        return "its memory cannot be read (it is not dumpable)"
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return "the recorder has too many open files; raise the hard limit of `ulimit -n`"
    return str(error.strerror if isinstance(error, OSError) else error)


def of_program(tid: int, is_continuous: bool) -> str | None:
    with open(f"/proc/{tid}/exe", "rb", buffering=0) as program:
        if program.read(5) == b"\x7fELF\x01":
            return "it is a 32-bit program"
    if not is_continuous and images.links_of(tid).leak_checker:
        return "LeakSanitizer uses ptrace, at a moment that bursts would miss; use -c N"
    return None


def borrows_memory(pid: int) -> bool:
    """Whether it is a vfork child, or so young a fork that it may be if the kernel will not say."""
    process = procfs.stat(pid, pid)
    if not process.is_fresh_fork:
        return False
    try:
        return libc.syscall(syscalls.KCMP, pid, process.parent, _KCMP_VM) == 0
    except OSError:
        return may_exec_soon(pid, process)


def may_exec_soon(pid: int, process: procfs.Stat) -> bool:
    return process.is_fresh_fork and procfs.schedule(pid)[0] < _YOUNG_NS


def of_call(tid: int, number: int, arguments: tuple[int, ...], memory: Memory) -> str | None:
    option = arguments[0] % 2**32
    if number in syscalls.EXECUTING:
        return PRIVILEGED if privileges.are_lost_by_call(tid, number, arguments, memory) else None
    if number == syscalls.PRCTL:
        return _PRCTL_OPTIONS.get(option)
    if number == syscalls.SECCOMP and option < 2:
        return _SECCOMP
    if number == syscalls.ARCH_PRCTL and option == syscalls.ARCH_SHSTK_ENABLE:
        return SHADOW_STACK
    if number == syscalls.PTRACE and option == ptrace.TRACEME:
        return USES_PTRACE
    return USES_PTRACE if clone_flags(number, arguments, memory) & syscalls.CLONE_UNTRACED else None


def traced_by_call(number: int, arguments: tuple[int, ...]) -> int | None:
    attaches = number == syscalls.PTRACE and arguments[0] in (ptrace.ATTACH, ptrace.SEIZE)
    return arguments[1] % 2**32 if attaches else None


def clone_flags(number: int, arguments: tuple[int, ...], memory: Memory) -> int:
    if number == syscalls.CLONE3:
        return memory.words(arguments[0], 1)[0]
    return {
        syscalls.CLONE: arguments[0],
        syscalls.VFORK: syscalls.CLONE_VM | syscalls.CLONE_VFORK,
    }.get(number, 0)


def changed_by_call(tid: int, number: int, arguments: tuple[int, ...]) -> list[range]:
    """The addresses whose mappings a system call may change."""
    start, size, third, fourth, fifth, _ = arguments
    if number not in syscalls.MAPPING or (
        number == syscalls.MMAP and not fourth & syscalls.MAP_FIXED
    ):
        return []
    if number == syscalls.MADVISE and third % 2**32 not in syscalls.DISCARDING:
        return []
    if number == syscalls.SHMAT:
        # The segment's size is not among the arguments.
        return [range(size, size + _LARGE_SEGMENT)] if third & _SHM_REMAP else []
    if number == syscalls.SHMDT:
        try:
            return [
                range(each.start, each.end) for each in procfs.areas(tid) if each.start == start
            ]
        except PermissionError:  # it is no longer dumpable
            return [range(start, start + _LARGE_SEGMENT)]
    changed = [range(start, start + size + -size % 4096)]
    if number == syscalls.MREMAP and fourth & syscalls.MREMAP_FIXED:
        changed.append(range(fifth, fifth + third))
    return changed
