"""Runs the command in the guest, and carries its input, output, signals and status."""

import errno
import os
import select
import struct
from contextlib import suppress

from brstack.engines.common.launch import original_environment
from brstack.engines.emulator.guest.remote import Call, RemoteCalls
from brstack.engines.emulator.program import Program
from brstack.model.errors import CommandError

_CHUNK = 1 << 18
_CLOSE_ON_EXEC, _NONBLOCKING = 0o2000000, 0o4000
_SET_FLAGS, _SET_PIPE_SIZE = 4, 1031
_SIGCHLD, _NO_HANG = 17, 1
# Each look at the command takes the guest's processor from it for a moment.
_LOOK_NANOSECONDS = 50_000_000


class GuestCommand:
    """The recorded command as a process in the guest, which the host starts and then polls.

    `buffer` is twice 256 KB of the mailbox.
    """

    def __init__(self, remote: RemoteCalls, program: Program, buffer: int) -> None:
        self._remote, self._name = remote, program.arguments[0]
        self._buffers = {1: buffer, 2: buffer + _CHUNK}
        self._pending = b""
        self._status = remote.reserve(8)
        # Output that goes to one place shares a pipe, and so keeps its order.
        streams = (0, 1) if _is_same(1, 2) else (0, 1, 2)
        pipes = {stream: self._open_pipe() for stream in streams}
        # Init's end of the pipe for each of our own descriptors.
        self._ends = {stream: ends[stream == 0] for stream, ends in pipes.items()}
        theirs = {stream: ends[stream != 0] for stream, ends in pipes.items()}
        for setting in (_SET_FLAGS, _NONBLOCKING), (_SET_PIPE_SIZE, _CHUNK):
            remote.run([("fcntl", end, *setting) for end in self._ends.values()])
        settings = (b"=".join(setting) for setting in original_environment().items())
        path = os.fsencode(program.files[-1])
        steps: list[Call] = [
            *(("dup3", theirs.get(stream, theirs[1]), stream) for stream in range(3)),
            ("setsid",),
            ("chdir", os.getcwdb()),
            (
                "execve",
                path,
                self._list(*map(os.fsencode, program.arguments)),
                self._list(*settings),
            ),
            ("exit_group", 127),
        ]
        self._exec = remote.place_steps(steps), len(steps) - 2
        closing: list[Call] = [("close", end) for end in theirs.values()]
        self.pid, *_ = remote.run([("clone", _SIGCHLD), *closing], if_first_is_zero=self._exec[0])
        # Without pidfds, the next look finds that it has ended.
        (self._pidfd,) = remote.run([("pidfd_open", self.pid)])

    def send(self, number: int, to_group: bool) -> None:
        self._remote.run([("kill", -self.pid if to_group else self.pid, number)])

    def look(self) -> int | None:
        """Waits a moment for news, and passes it on. Gives the wait status, once there is one."""
        self._take_input()
        remote, ends = self._remote, self._ends
        outputs = [stream for stream in ends if stream]
        watched = [(self._pidfd, select.POLLIN), *((ends[n], select.POLLIN) for n in outputs)]
        watched += [(ends[0], select.POLLOUT)] if self._pending else []
        polled = b"".join(struct.pack("<ih2x", *pair) for pair in watched)
        calls: list[Call] = [
            ("ppoll", polled, len(watched), struct.pack("<2q", 0, _LOOK_NANOSECONDS)),
            ("wait4", -1, self._status, _NO_HANG),
            *(("read", ends[stream], self._buffers[stream], _CHUNK) for stream in outputs),
        ]
        calls += [("write", ends[0], self._pending, len(self._pending))] if self._pending else []
        _, ended, *sizes = remote.run(calls)
        for stream, size in zip(outputs, sizes, strict=False):
            self._give_output(stream, size)
        if self._pending and sizes[-1] == -errno.EPIPE:
            self._pending = b""
            self._close(0)
        elif self._pending:
            self._pending = self._pending[max(sizes[-1], 0) :]
        if ended != self.pid:
            return None
        if failure := -remote.result(*self._exec):
            raise CommandError(f"the guest cannot run {self._name}: {os.strerror(failure)}", 126)
        for stream, size in zip(outputs, sizes, strict=False):
            # The command may have enlarged its pipe, which holds up to a megabyte.
            for _ in range(4 if size == _CHUNK else 0):
                if stream in ends:
                    read = "read", ends[stream], self._buffers[stream], _CHUNK
                    self._give_output(stream, *remote.run([read]))
        return int.from_bytes(remote.read(self._status, 4), "little")

    def _open_pipe(self) -> tuple[int, int]:
        self._remote.call("pipe2", self._status, _CLOSE_ON_EXEC)
        reader, writer = struct.unpack("<2i", self._remote.read(self._status, 8))
        return reader, writer

    def _list(self, *strings: bytes) -> bytes:
        return struct.pack(f"<{len(strings) + 1}Q", *map(self._remote.place, strings), 0)

    def _take_input(self) -> None:
        if self._pending or 0 not in self._ends:
            return
        with suppress(OSError):
            # Reading a terminal from the background would stop us.
            if os.isatty(0) and os.tcgetpgrp(0) != os.getpgrp():
                return
            if not select.select([0], [], [], 0)[0]:
                return
            self._pending = os.read(0, _CHUNK)
        if not self._pending:
            self._close(0)

    def _give_output(self, stream: int, size: int) -> None:
        data = memoryview(self._remote.read(self._buffers[stream], size))
        try:
            while data:
                select.select([], [stream], [])
                with suppress(BlockingIOError):
                    data = data[os.write(stream, data) :]
        except OSError:
            size = 0
        if size == 0:
            self._close(stream)

    def _close(self, stream: int) -> None:
        self._remote.call("close", self._ends.pop(stream))


def _is_same(first: int, second: int) -> bool:
    try:
        return os.path.sameopenfile(first, second)
    except OSError:
        return False
