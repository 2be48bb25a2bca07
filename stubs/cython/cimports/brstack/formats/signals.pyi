from collections.abc import Callable

import cython

SIGBUS: int
SA_SIGINFO: int
PROT_READ: int
MAP_PRIVATE: int
MAP_ANONYMOUS: int
MAP_FIXED: int

class SignalInfo:
    si_addr: cython.p_void

class Action:
    sa_sigaction: Callable[[int, cython.pointer[SignalInfo], cython.p_void], None]
    sa_flags: int

def sigaction(number: int, new: cython.pointer[Action], old: cython.pointer[Action]) -> int: ...
def raise_signal(number: int) -> int: ...
def map_memory(
    start: cython.p_void, size: int, access: int, flags: int, file: int, offset: int
) -> cython.p_void: ...
