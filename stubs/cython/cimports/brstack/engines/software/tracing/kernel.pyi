from collections.abc import Callable

CLOCK_MONOTONIC: int
SA_RESTART: int
SIGCHLD: int
SYS_futex: int

class timespec:
    tv_sec: int
    tv_nsec: int

class signal_action:
    sa_handler: Callable[[int], None]
    sa_flags: int

def synchronize() -> None: ...
def clock_gettime(clock: int, time: object) -> int: ...
def sigaction(number: int, action: object, previous: object) -> int: ...
def syscall(number: int, *arguments: object) -> int: ...

class siginfo_t:
    si_pid: int
    si_code: int
    si_status: int

SYS_ptrace: int
P_PID: int
CLD_TRAPPED: int

def waitid(kind: int, id: int, info: object, options: int) -> int: ...
def pread(descriptor: int, buffer: object, size: int, offset: int) -> int: ...
def now() -> int: ...
