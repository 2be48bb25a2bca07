# cython: boundscheck=False
"""Seizes a thread, without the risk of waiting for ever.

ptrace waits for an exec in the thread's process to finish. That exec waits for the process's other
threads to die, and those that we trace wait for us. The kernel restarts the call after any signal,
so a timer's handler has to jump out of it.
"""

import errno
import os
import signal

import cython
from cython.cimports.brstack.engines.software.tracing import kernel
from cython.cimports.libc.string import memset

_SEIZE = cython.declare(cython.long, 0x4206)
_TIMER_SIGNAL = cython.declare(cython.int, signal.SIGURG)
_PATIENCE_NS = cython.declare(cython.long, 20_000_000)

_escape = cython.declare(kernel.sigjmp_buf)
_is_waiting = cython.declare(cython.bint, False)
_timer = cython.declare(cython.int, -1)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _on_timer(number: cython.int) -> cython.void:
    if _is_waiting:
        kernel.siglongjmp(_escape, 1)


@cython.cfunc
def _set_timer(nanoseconds: cython.long) -> cython.void:
    global _timer
    if _timer < 0:
        kernel.handle(_TIMER_SIGNAL, _on_timer)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [_TIMER_SIGNAL])
        event = cython.declare(kernel.sigevent)
        memset(cython.address(event), 0, cython.sizeof(event))
        event.sigev_signo = _TIMER_SIGNAL
        made = cython.address(_timer)
        kernel.syscall(kernel.SYS_timer_create, kernel.CLOCK_MONOTONIC, cython.address(event), made)
    times = cython.declare(kernel.itimerspec)
    memset(cython.address(times), 0, cython.sizeof(times))
    times.it_value.tv_nsec = nanoseconds
    kernel.syscall(kernel.SYS_timer_settime, _timer, 0, cython.address(times), cython.NULL)


def seize(tid: cython.long, options: cython.long) -> None:
    """Raises TimeoutError if it has given up, which may be just after it succeeded."""
    global _is_waiting
    if kernel.sigsetjmp(_escape, 1):
        _is_waiting = False
        raise OSError(errno.ETIMEDOUT, "it is running exec")
    _set_timer(_PATIENCE_NS)
    _is_waiting = True
    kernel.synchronize()
    failure: cython.int = 0
    if kernel.syscall(kernel.SYS_ptrace, _SEIZE, tid, cython.NULL, options):
        failure = kernel.last_error
    _is_waiting = False
    _set_timer(0)
    if failure:
        raise OSError(failure, os.strerror(failure))
