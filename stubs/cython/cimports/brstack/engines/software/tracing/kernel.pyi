from collections.abc import Callable

CLOCK_MONOTONIC: int
SIGCHLD: int
SYS_futex: int
SYS_ptrace: int
SYS_timer_create: int
SYS_timer_settime: int
last_error: int

class timespec:
    tv_sec: int
    tv_nsec: int

class itimerspec:
    it_value: timespec

class sigevent:
    sigev_signo: int

class sigjmp_buf: ...

def synchronize() -> None: ...
def handle(number: int, handler: Callable[[int], None]) -> None: ...
def sigsetjmp(place: sigjmp_buf, with_mask: int) -> int: ...
def siglongjmp(place: sigjmp_buf, value: int) -> None: ...
def syscall(number: int, *arguments: object) -> int: ...
def now() -> int: ...
