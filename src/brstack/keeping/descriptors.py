"""Holds files open for later, without starving the engine of descriptors."""

import errno
import os
import resource

from brstack.engines.common.process_files import path_of


class Held:
    """Keeps a file or folder within reach after it is deleted, or its container has gone.

    It takes over an O_PATH descriptor, and raises OSError if half of those allowed are in use.
    """

    _descriptor = -1

    def __init__(self, descriptor: int) -> None:
        if descriptor > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            os.close(descriptor)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self._descriptor = descriptor
        self.path = path_of(descriptor)

    @classmethod
    def at(cls, path: str) -> "Held":
        return cls(os.open(path, os.O_PATH))

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
