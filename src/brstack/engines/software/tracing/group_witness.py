"""Tells a signal that was sent to the recorder's whole process group from one for it alone."""

import os
import signal
from contextlib import suppress

from brstack.engines.common import procfs


class GroupWitness:
    """An idle process in the group, with every signal blocked. It ends when the recorder does."""

    def __init__(self) -> None:
        self._input, self._lifeline = os.pipe()
        self._start()

    def take(self) -> set[int]:
        """The signals that it has been sent since the last call."""
        pending = 0
        with suppress(OSError):
            pending = int(procfs.status(self.pid)["ShdPnd"], 16)
        if pending:
            os.kill(self.pid, signal.SIGKILL)
            self._start()
        return {
            number for number in range(1, pending.bit_length() + 1) if pending >> number - 1 & 1
        }

    def _start(self) -> None:
        self.pid = 0
        streams = [(os.POSIX_SPAWN_DUP2, self._input, each) for each in range(3)]
        with suppress(OSError):  # without it, every signal is passed on
            self.pid = os.posix_spawnp(
                "cat", ["cat"], {}, file_actions=streams, setsigmask=signal.valid_signals()
            )
