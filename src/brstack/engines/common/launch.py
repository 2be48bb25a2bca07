"""Starts the command to record as a shell would, and passes signals on to it."""

import errno
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from types import TracebackType
from typing import NoReturn, Self

from brstack.engines.common import libc
from brstack.model.errors import CommandError, UnsupportedError

# All that would end the recorder, and that only another process would send it.
ENDING_SIGNALS: frozenset[int] = frozenset(
    {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
    | {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGIO, signal.SIGPWR}
    | {signal.SIGSTKFLT, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)}
)
_SENT_BY_KERNEL = 0x80
_CURRENT_PERSONALITY, _ADDR_NO_RANDOMIZE = 0xFFFF_FFFF, 0x40000


def shell_status(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def sent_by_terminal(info: signal.struct_siginfo) -> bool:
    """The terminal signals the whole process group, so the command has had its own copy."""
    return info.si_code == _SENT_BY_KERNEL and info.si_signo != signal.SIGHUP


class HeldSignals:
    """Keeps signals from ending the recorder; its loop collects them with `take`."""

    def __init__(self, numbers: frozenset[int] = ENDING_SIGNALS) -> None:
        # One that has a handler, or is ignored as under nohup, stays so. But a script's `&` ignores
        # SIGINT, and scripts end a recording with it all the same.
        spoken_for = {n for n in numbers if signal.getsignal(n) != signal.SIG_DFL}
        self._numbers = numbers - (spoken_for - {signal.SIGINT})

    def __enter__(self) -> Self:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        return self

    def take(self) -> signal.struct_siginfo | None:
        return signal.sigtimedwait(self._numbers, 0)

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        while self.take():
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


class Command:
    """A child that waits, just before exec, until `start`. Make it before holding signals."""

    def __init__(self, arguments: tuple[str, ...], fixed_addresses: bool = False) -> None:
        """`fixed_addresses` turns address randomisation off, for its descendants too."""
        self.name = arguments[0]
        gate, self._gate = os.pipe()
        self._failure, failure = os.pipe()
        environment = original_environment()
        with _without_randomisation() if fixed_addresses else nullcontext():
            self.pid = os.fork()
            if self.pid == 0:
                os.close(self._gate)
                _run(arguments, environment, gate, failure)
        os.close(gate)
        os.close(failure)

    def start(self) -> None:
        os.write(self._gate, b"go")
        os.close(self._gate)

    def abandon(self) -> None:
        """Ends a command that was never started."""
        os.close(self._gate)
        os.close(self._failure)
        os.waitpid(self.pid, 0)

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(self.pid, number)

    def finish(self, wait_status: int) -> int:
        """The status that a shell would report, once the child has been reaped."""
        with open(self._failure, "rb") as pipe:
            failure = pipe.read()
        if not failure:
            return shell_status(wait_status)
        if failure[0] == errno.ENOENT:
            raise CommandError(f"{self.name}: command not found")
        raise CommandError(f"cannot run {self.name}: {os.strerror(failure[0])}", 126)


@cache
def original_environment() -> dict[bytes, bytes]:
    """The command's environment."""
    # Not os.environ: Python adds LC_CTYPE to that when it starts in the C locale.
    with open("/proc/self/environ", "rb") as file:
        settings = (setting.partition(b"=") for setting in file.read().split(b"\0"))
        return {name: value for name, _, value in settings if name}


def replace_environment(new: dict[bytes, bytes]) -> None:
    """For the command, and for finding it. The recorder has started, so is not affected."""
    for environment in original_environment(), os.environb:
        environment.clear()
        environment.update(new)


@contextmanager
def _without_randomisation() -> Iterator[None]:
    """A child that is forked meanwhile inherits that."""
    try:
        before = libc.personality(_CURRENT_PERSONALITY)
        libc.personality(before | _ADDR_NO_RANDOMIZE)
    except OSError as error:
        raise UnsupportedError(
            f"cannot turn address randomisation off ({error.strerror}); "
            "the container's seccomp profile must allow personality(ADDR_NO_RANDOMIZE)"
        ) from None
    try:
        yield
    finally:
        libc.personality(before)


def _run(
    arguments: tuple[str, ...], environment: dict[bytes, bytes], gate: int, failure: int
) -> NoReturn:
    try:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        if os.read(gate, 2):
            try:
                os.execvpe(arguments[0], arguments, environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC or not _is_script(arguments[0]):
                    raise
                os.execve("/bin/sh", ("sh", "-c", '"$0" "$@"', *arguments), environment)
    except OSError as error:
        os.write(failure, bytes([error.errno or errno.EINVAL]))
    finally:
        os._exit(127)


def _is_script(name: str) -> bool:
    import shutil

    with open(shutil.which(name) or name, "rb") as file:
        return b"\0" not in file.readline(256)
