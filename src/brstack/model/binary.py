"""Which file a branch lies in, in a form that outlives the process that mapped it."""

from typing import NamedTuple


class Binary(NamedTuple):
    """Identifies a program, library or kernel that was recorded.

    A recorded image. For the kernel itself, `base` is the address where offset 0 was seen.

    Text that gives names but no addresses makes each function a binary of its own, with a `symbol`.
    A `checksum` stands in for a build id that the linker left out.
    """

    build_id: bytes
    path: str
    in_kernel: bool = False
    deleted: bool = False
    base: int = 0
    symbol: str = ""
    checksum: bytes = b""

    @property
    def identity(self) -> tuple[bytes, str, str]:
        """Equal for copies of one build, under any name."""
        counts_from = self.path if self.in_kernel and self.path.startswith("[kernel") else ""
        return (
            self.build_id or self.checksum,
            counts_from if self.build_id else self.path,
            self.symbol,
        )


# Binary 0 of every profile. Its offsets are run-time addresses.
UNKNOWN = Binary(b"", "[unknown]")
