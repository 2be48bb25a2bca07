"""Names the frames of a call stack, as a debugger's backtrace does."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

from brstack.model.events import Backtrace
from brstack.symbols.space import Space
from brstack.util.text import printable

_USUAL_LIMIT = 100


class BacktraceFrame(NamedTuple):
    """A place in the code, with all that is known of it. The rest is empty or 0.

    `address` is where the frame would go on, and lies `offset` bytes into its symbol. With no
    symbol, that is its address in the binary. One that `is_inlined` is part of the next frame.
    """

    address: int
    binary: str = ""
    function: str = ""
    offset: int = 0
    file: str = ""
    line: int = 0
    is_inlined: bool = False

    def __str__(self) -> str:
        place = (
            f"{self.function}+{self.offset:#x}"
            if self.function
            else f"{self.offset or self.address:#x}"
        )
        place = f"{self.function} (inlined)" if self.is_inlined else place
        binary = self.binary and self.binary.rpartition("/")[2] + "`"
        source = self.file and f" at {self.file.rpartition('/')[2]}:{self.line}"
        return printable(binary + place + source)


def frames_at(space: Space, address: int, is_return: bool = False) -> list[BacktraceFrame]:
    """One frame, after any that are inlined in it. A return address is named by its call."""
    within = (address - is_return) % 2**64
    if (region := space.find(within)) is None:
        return [BacktraceFrame(address)]
    _, _, name, start = space.symbol_extent(within)
    whole = BacktraceFrame(address, space.dso(within).decode())
    if start is not None:
        whole = whole._replace(function=name.decode(), offset=(address - start) % 2**64)
    elif linked := region.image.address_of(region.file_offset(within)):
        whole = whole._replace(offset=linked + is_return)
    sources = space.frames(within)
    inlined = (
        BacktraceFrame(address, whole.binary, each.function, 0, each.file, each.line, True)
        for each in sources[:-1]
    )
    if sources:
        whole = whole._replace(file=sources[-1].file, line=sources[-1].line)
    return [*inlined, whole]


def place_at(space: Space, address: int) -> BacktraceFrame:
    """An instruction's symbol, with its own line of source."""
    frames = frames_at(space, address)
    return frames[-1]._replace(file=frames[0].file, line=frames[0].line)


def named_stack(space: Space, stack: Iterable[tuple[int, bool]]) -> list[BacktraceFrame]:
    """Takes each address, innermost first, and whether it is a return address."""
    named = cache(lambda address, is_return: frames_at(space, address, is_return))
    return [frame for each in stack for frame in named(*each)]


def recorded_stack(space: Space, recorded: Backtrace) -> list[BacktraceFrame]:
    addresses = struct.unpack_from(f"<{len(recorded.addresses) // 8}Q", recorded.addresses)
    return named_stack(space, zip(addresses, map(bool, recorded.are_returns), strict=False))


def backtrace_lines(frames: Sequence[BacktraceFrame], limit: int | None = None) -> Iterator[str]:
    """A line for each frame. Beyond `limit`, unless it is 0, those in the middle are left out."""
    shown = min(_USUAL_LIMIT if limit is None else limit or len(frames), len(frames))
    hidden = range(shown - shown // 2, len(frames) - shown // 2)
    for number in chain(range(hidden.start), range(hidden.stop, len(frames))):
        yield f"#{number:<3} {frames[number].address:#018x}  {frames[number]}"
        if hidden and number + 1 == hidden.start:
            yield f"({len(hidden):,} more frames)"
