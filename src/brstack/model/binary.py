"""Which file a branch lies in, in a form that outlives the process that mapped it."""

from typing import NamedTuple


class Stamp(NamedTuple):
    """What a recording with no build id for a file knows of it. Whatever is not known is 0.

    `offset` and `size` are those of a mapping of its code. The recording was made on this machine
    if `is_local`, and no later than `recorded_by`, in nanoseconds since 1970.
    """

    inode: int = 0
    generation: int = 0
    offset: int = 0
    size: int = 0
    is_local: bool = False
    recorded_by: int = 0


class Binary(NamedTuple):
    """Identifies a program, library or kernel that was recorded.

    A recorded image. For the kernel itself, `base` is the address where offset 0 was seen.

    Text that gives names but no addresses makes each function a binary of its own, with a `symbol`.
    A `checksum` stands in for a build id that the linker left out, and a `stamp` for both.
    `version` counts what stood in its place earlier in the recording: other files at that path, or
    other generated code at those addresses.
    """

    build_id: bytes
    path: str
    in_kernel: bool = False
    deleted: bool = False
    base: int = 0
    symbol: str = ""
    checksum: bytes = b""
    stamp: Stamp | None = None
    version: int = 0

    @property
    def identity(self) -> tuple[bytes, str, str, int]:
        """Equal for copies of one build, under any name."""
        counts_from = self.path if self.in_kernel and self.path.startswith("[kernel") else ""
        return (
            self.build_id or self.checksum,
            counts_from if self.build_id else self.path,
            self.symbol,
            self.version,
        )


# Binary 0 of every profile. Its offsets are run-time addresses.
UNKNOWN = Binary(b"", "[unknown]")
