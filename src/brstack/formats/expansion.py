"""How far packed data may grow before it is taken for a compression bomb."""

from typing import NamedTuple

from brstack.model.errors import LimitError


class Expansion(NamedTuple):
    """A limit on how far compressed input may grow.

    Data may come to `free` bytes, plus `ratio` times the bytes that it was made from.
    """

    free: int
    ratio: int

    def check(self, packed: int, unpacked: int, subject: str) -> None:
        if unpacked > self.free + self.ratio * packed:
            raise LimitError(
                f"{subject} unpacks to over {self.ratio:,} times its size, like a compression bomb"
            )


# For what passes through memory, and for what must stay there.
STREAMED = Expansion(256 << 20, 1000)
HELD = Expansion(16 << 20, 200)
