# cython: boundscheck=False
"""The supervisor's one place to wait: for a thread's request, a ptrace stop, or a timeout."""

import cython
from cython.cimports.brstack.engines.software.tracing import kernel
from cython.cimports.libc.stdint import int64_t, uint32_t

from brstack.engines.software.cache import layout

_FUTEX_WAIT = cython.declare(cython.int, 0)
_FUTEX_WAKE = cython.declare(cython.int, 1)
_HELD = cython.declare(uint32_t, layout.Reason.HELD)
_ASLEEP = cython.declare(cython.int, (layout.Slot.ASLEEP - layout.Slot.REQUEST) // 4)
_NUDGED = cython.declare(cython.int, (layout.Slot.NUDGED - layout.Slot.REQUEST) // 4)

# A signal handler can reach only globals, and a process has only one supervisor.
_asleep = cython.declare(cython.p_uint, cython.NULL)
_child_changed = cython.declare(cython.bint, False)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _on_child_signal(number: cython.int) -> cython.void:
    global _child_changed
    _child_changed = True
    _asleep[0] = 0


@cython.final
@cython.cclass
class Doorbell:
    """How threads in the cache get the supervisor's attention.

    Threads cannot write to the control page, so it polls their slots, or sleeps until woken.
    """

    _mailboxes: bytearray

    def __init__(self, control_page: int) -> None:
        global _asleep
        asleep: cython.size_t = control_page + layout.SUPERVISOR_ASLEEP
        _asleep = cython.cast(cython.p_uint, asleep)
        self._mailboxes = bytearray()
        kernel.handle(kernel.SIGCHLD, _on_child_signal)

    def watch(self, mailboxes: bytes) -> None:
        """Takes the addresses of all the REQUEST slots that may ring."""
        self._mailboxes = bytearray(mailboxes)

    def take_child_signal(self) -> bool:
        global _child_changed
        # Clearing a flag that was read as clear could wipe out a signal that came in between.
        if not _child_changed:
            return False
        _child_changed = False
        kernel.synchronize()
        return True

    def wait(self, spin: int64_t, timeout: int64_t) -> list[int]:
        """Returns the addresses of the slots that hold a request. Times are in nanoseconds."""
        start: int64_t = kernel.now()
        slots = cython.cast(cython.p_ulong, cython.cast(cython.p_char, self._mailboxes))
        count: cython.Py_ssize_t = len(self._mailboxes) // 8
        with cython.nogil:  # the output's thread may have work
            while not _has_work(slots, count):
                if kernel.now() - start >= min(spin, timeout):
                    _sleep(slots, count, timeout - (kernel.now() - start))
                    break
        found = []
        index: cython.Py_ssize_t
        for index in range(count):
            if _asks(slots[index]):
                found.append(slots[index])
        return found


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _sleep(slots: cython.p_ulong, count: cython.Py_ssize_t, timeout: int64_t) -> cython.void:
    if timeout > 0:
        limit = cython.declare(kernel.timespec)
        limit.tv_sec, limit.tv_nsec = timeout // 1_000_000_000, timeout % 1_000_000_000
        _asleep[0] = 1
        if not _has_work(slots, count):
            kernel.syscall(kernel.SYS_futex, _asleep, _FUTEX_WAIT, 1, cython.address(limit))
        _asleep[0] = 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _has_work(slots: cython.p_ulong, count: cython.Py_ssize_t) -> cython.bint:
    kernel.synchronize()
    index: cython.Py_ssize_t
    for index in range(count):
        if _asks(slots[index]):
            return True
    return _child_changed


@cython.cfunc
@cython.nogil
@cython.inline
@cython.exceptval(check=False)
def _asks(mailbox: cython.size_t) -> cython.bint:
    request = cython.cast(cython.p_uint, mailbox)
    return (request[0] != 0 and request[0] != _HELD) or request[_NUDGED] != 0


def fence() -> None:
    """What the supervisor has written is seen before it reads on."""
    kernel.synchronize()


def answer(mailbox: cython.size_t) -> None:
    """Lets the thread go on."""
    request = cython.cast(cython.p_uint, mailbox)
    kernel.synchronize()
    request[0] = 0
    kernel.synchronize()
    if request[_ASLEEP]:
        kernel.syscall(kernel.SYS_futex, request, _FUTEX_WAKE, 1)
