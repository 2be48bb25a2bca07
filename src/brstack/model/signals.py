"""Linux's signals: their names, and what the kernel says of each one's cause."""

import os
from signal import Signals
from typing import TypeVar

from brstack.model.events import Ending, Signal

_Item = TypeVar("_Item")
_S = Signals
# What an instruction can raise, with the prefix and the names of its codes from 1 up. The numbers
# are the same on every processor that can be recorded.
_FAULTS: dict[int, tuple[str, str]] = {
    _S.SIGILL: ("ILL_", "ILLOPC ILLOPN ILLADR ILLTRP PRVOPC PRVREG COPROC BADSTK BADIADDR"),
    _S.SIGFPE: ("FPE_", "INTDIV INTOVF FLTDIV FLTOVF FLTUND FLTRES FLTINV FLTSUB"),
    _S.SIGSEGV: (
        "SEGV_",
        "MAPERR ACCERR BNDERR PKUERR ACCADI ADIDERR ADIPERR MTEAERR MTESERR CPERR",
    ),
    _S.SIGBUS: ("BUS_", "ADRALN ADRERR OBJERR MCEERR_AR MCEERR_AO"),
}
# These come once their instruction has run.
_TRAPS: dict[int, tuple[str, str]] = {
    _S.SIGTRAP: ("TRAP_", "BRKPT TRACE BRANCH HWBKPT UNK PERF"),
    _S.SIGSYS: ("SYS_", "SECCOMP USER_DISPATCH"),
}
_CHILD: dict[int, tuple[str, str]] = {
    _S.SIGCHLD: ("CLD_", "EXITED KILLED DUMPED TRAPPED STOPPED CONTINUED")
}
_SI_KERNEL = 0x80
SI_TKILL = -6
_SENT = {0: "SI_USER", -1: "SI_QUEUE", SI_TKILL: "SI_TKILL"}
_GENERAL = _SENT | {
    _SI_KERNEL: "SI_KERNEL",
    -2: "SI_TIMER",
    -3: "SI_MESGQ",
    -4: "SI_ASYNCIO",
    -5: "SI_SIGIO",
}
_NAMES = {each.value: each.name for each in Signals}
# A process that one of these kills has crashed.
CRASHES = frozenset({*_FAULTS, *_TRAPS, _S.SIGABRT})


def signal_name(number: int) -> str:
    return _NAMES.get(number, f"signal {number}" if number else "an unknown signal")


def code_name(signal: Signal) -> str:
    """Empty if the code was not recorded."""
    prefix, words = (_FAULTS | _TRAPS | _CHILD).get(signal.number, ("", ""))
    names = _GENERAL | {code: prefix + word for code, word in enumerate(words.split(), 1)}
    return "" if signal.code is None else names.get(signal.code, f"code {signal.code}")


def is_fault(signal: Signal) -> bool:
    """Whether the instruction at its `ip` raised it, and so did not run."""
    return signal.number in _FAULTS and (signal.code is None or signal.code > 0)


def signal_event(
    time: int, ids: tuple[int, int], number: int, ip: int, code: int, first: int
) -> Signal:
    """`first` is the first word of siginfo's union, whose meaning depends on the code."""
    address = first if number in _FAULTS | _TRAPS and 0 < code < _SI_KERNEL else None
    return Signal(time, *ids, number, ip, code, address, first % 2**32 if code in _SENT else None)


def ending_event(time: int, pid: int, wait_status: int) -> Ending:
    if os.WIFSIGNALED(wait_status):
        return Ending(time, pid, 0, os.WTERMSIG(wait_status), os.WCOREDUMP(wait_status))
    return Ending(time, pid, os.WEXITSTATUS(wait_status))


def most_notable(ends: list[tuple[int, int, _Item]], command: int) -> list[_Item]:
    """Of items by pid and signal, the crashes, and then the command if anything else killed it.

    Other processes are killed as a matter of course, as by SIGPIPE.
    """
    crashes = [item for _, signal, item in ends if signal in CRASHES]
    others = [item for pid, signal, item in ends if pid == command and signal not in {0, *CRASHES}]
    return crashes + others
