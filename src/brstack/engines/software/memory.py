"""A traced process's memory, and its files under /proc."""

import os
import struct


class ProcFile:
    """A file that is read often enough to keep open."""

    def __init__(self, tid: int, name: str, flags: int = os.O_RDONLY) -> None:
        self.descriptor = -1
        self.descriptor = os.open(f"/proc/{tid}/{name}", flags)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)

    def read(self, offset: int = 0, size: int = 4096) -> bytes:
        return os.pread(self.descriptor, size, offset)


class Memory(ProcFile):
    def __init__(self, tid: int) -> None:
        super().__init__(tid, "mem", os.O_RDWR)

    def read(self, offset: int = 0, size: int = 4096) -> bytes:
        """As much as is mapped, which may be nothing."""
        try:
            return super().read(offset, size)
        except (OSError, OverflowError):
            return b""

    def words(self, address: int, count: int) -> tuple[int, ...]:
        """Those that are not mapped read as 0."""
        return struct.unpack(f"{count}Q", self.read(address, 8 * count).ljust(8 * count, b"\0"))

    def write(self, address: int, data: bytes) -> None:
        """Writes even to code, of which the process then has a private copy."""
        os.pwrite(self.descriptor, data, address)

    def write_word(self, address: int, value: int) -> None:
        self.write(address, value.to_bytes(8, "little"))
