"""Where a recording goes, and what becomes of the file that was there."""

import os
import select
import stat

from brstack.formats.whole_file import probe_beside, writing
from brstack.model.errors import BrstackError, UsageError
from brstack.model.runs import Buffer

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_OWNER_ONLY = 0o600


class OutputFile:
    """The file or stream that a recorder writes to.

    A path that is known to be writable; `-` is standard output.

    Nothing on disk changes until `open`, so an output that is never opened leaves no trace. A
    stream (standard output, a FIFO or a device) is written in place and never renamed.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._descriptor: int | None = None
        with writing(self.path):
            self._descriptor = self._open_stream()
            self.is_stream = self._descriptor is not None
            if not self.is_stream:
                self.path = os.path.realpath(self.path)
                self._probe()

    def open(self) -> int:
        """The descriptor to write to. The first call moves an earlier file to `.old`."""
        if self._descriptor is None:
            if self._holds_data():
                os.replace(self.path, f"{self.path}.old")
            elif os.path.exists(self.path):
                os.unlink(self.path)
            self._descriptor = os.open(self.path, _CREATE, _OWNER_ONLY)
        return self._descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _open_stream(self) -> int | None:
        if self.path == "-":
            if os.isatty(1):
                raise UsageError("will not write a recording to a terminal: redirect the output")
            return os.dup(1)
        try:
            mode = os.stat(self.path).st_mode
        except FileNotFoundError:
            if os.path.basename(self.path):
                return None
            raise
        return None if stat.S_ISREG(mode) else os.open(self.path, os.O_WRONLY | os.O_NOCTTY)

    def _holds_data(self) -> bool:
        return os.path.isfile(self.path) and os.path.getsize(self.path) > 0

    def _probe(self) -> None:
        probe_beside(self.path)
        if self._holds_data() and os.path.isdir(old := f"{self.path}.old"):
            raise BrstackError(f"cannot keep the earlier recording: {old} is a directory")


def send(descriptor: int, data: Buffer) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select((), (descriptor,), ())
