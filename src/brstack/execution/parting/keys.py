"""Gives each span's branch a key that is the same in any run, wherever its code was loaded."""

import re
import struct
from collections.abc import Collection
from functools import cache, lru_cache

from brstack.execution.span import Span
from brstack.execution.stack_effects import is_called
from brstack.model.branch import RETURNS
from brstack.symbols.image import Image
from brstack.symbols.space import Space
from brstack.symbols.spellings import spellings

# Their branches depend on where things happen to lie in memory, or on the time. Generated code
# has no address that two runs share.
_RESTLESS = re.compile(r"ld(-|64\.|\.so)|libc[.-]|libpthread[.-]|\[|perf-\d+\.map$")
_MOST_ENDS = 1 << 16
# A binary's build id or name, and an offset in it.
Place = tuple[bytes | str, int]


class BranchKeys:
    """A branch counts if it has an end in the chosen code. With no choice, that is all but libc."""

    def __init__(self, dsos: Collection[str], functions: Collection[str]) -> None:
        self._dsos = dsos
        self._functions = [name.encode(errors="surrogateescape") for name in functions]
        self._chosen = cache(self._is_chosen)
        self._ends = lru_cache(_MOST_ENDS)(self._end)

    def of(self, spans: list[Span]) -> bytes:
        return struct.pack(f"={len(spans)}q", *map(self._key, spans))

    def _key(self, span: Span) -> int:
        if span.branch is None:
            return 0
        source, leaves = self._ends(span.space, span.branch.source)
        target, enters = self._ends(span.space, span.branch.target)
        if not leaves and not enters:
            return 0
        # Whatever other code does, it is to blame neither for its calls nor for being returned to.
        is_back = not enters and span.branch.type in RETURNS
        return hash((leaves and source, not is_back and target)) or 1

    def _end(self, space: Space, address: int) -> tuple[Place, bool]:
        region = space.find(address)
        if region is None:
            return ("", address), False
        image, offset = region.image, region.file_offset(address)
        symbol = image.symbols.find(offset) if self._functions else 0
        return place_of(space, address), self._chosen(image, symbol)

    def _is_chosen(self, image: Image, symbol: int) -> bool:
        if self._dsos and image.path not in self._dsos and image.short_name not in self._dsos:
            return False
        if self._functions:
            names = spellings(image.symbols, image.symbols.whole(symbol)) if symbol else ()
            return any(is_called(name, wanted) for name in names for wanted in self._functions)
        return bool(self._dsos) or not _RESTLESS.match(image.short_name)


def place_of(space: Space, address: int) -> Place:
    region = space.find(address)
    if region is None:
        return "", address
    image = region.image
    if image.path.startswith("/tmp/perf-"):
        return "generated", 0
    return image.build_id or image.short_name, region.file_offset(address)
