"""A shared cache as one process has it: where its modules are, and its threads' areas."""

import itertools
from array import array
from collections.abc import Hashable

from brstack.engines.common import libc
from brstack.engines.common.procfs import Area
from brstack.engines.software.backend import state_translation
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.arena import Arena, is_beside_program
from brstack.engines.software.cache.code_cache import CodeCache
from brstack.engines.software.cache.source import Module, Placement
from brstack.stream.logged import SITE

# A thread searches from the last range to the first, so a shared module comes before the private.
_OURS, _PRIVATE, _FIRST_SHARED = 1, 2, 3
_BIASES = (layout.BIASES - layout.RANGES) // 8
_WORDS = layout.RANGE_SIZE // 8
# A file down here is a program that has this address in every process.
_LOW_ADDRESSES = 1 << 31
_EMPTY = bytes(_FIRST_SHARED * layout.RANGE_SIZE)


class CacheView:
    """A cache as one process sees it.

    Make it once the arena has its first data segment. The process's tables are never read.
    """

    def __init__(self, arena: Arena, cache: CodeCache) -> None:
        self.arena, self.base = arena, arena.base
        tables = arena.find_area(0)[1] + arena.thread_size
        self._bytes = libc.view(tables, layout.CONTROL - layout.RANGES)
        self._tables = self._bytes.cast("Q")
        self._areas: list[ThreadArea] = []
        self._idle_areas: list[ThreadArea] = []
        self.use(cache)

    def use(self, cache: CodeCache) -> None:
        """Starts afresh, with no modules. No thread may be in a block."""
        self.cache = cache
        # The module that has each of the ranges, or 0.
        self._ranges = [0] * _FIRST_SHARED
        self._origin_words = array("Q", [0])
        self._origins: bytes | None = None
        self._bytes[: len(_EMPTY)] = _EMPTY
        ours = layout.reach(self.base, self.arena.thread_size)
        self._set_range(_OURS, ours.start, ours.stop, 0)
        self.forget_targets()

    @property
    def origins(self) -> bytes:
        """For each module, what to add to a place to get its address here."""
        if self._origins is None:
            self._origins = self._origin_words.tobytes()
        return self._origins

    @property
    def is_outdated(self) -> bool:
        """The process runs from a copy of the cache that no longer changes."""
        return self.arena.code_id != self.cache.segment.id

    @property
    def is_ready(self) -> bool:
        """Whether a translation can be made, and would reach the process."""
        return self.cache.has_room and not self.is_outdated

    @property
    def can_bind(self) -> bool:
        return len(self._ranges) < layout.MOST_RANGES - 1 or 0 in self._ranges[_FIRST_SHARED:]

    def routine(self, name: str) -> int:
        return self.base + state_translation.ROUTINES[name]

    def holds(self, address: int) -> bool:
        return 0 <= address - self.base < self.arena.end

    def address_of(self, place: int) -> int:
        module = min(place >> layout.MODULE_SHIFT, len(self._origin_words) - 1)
        return (place + self._origin_words[module]) % 2**64

    def branch_at(self, site: int) -> tuple[int, int]:
        """The address and the flags of the branch that a log's entry names."""
        sites = self.cache.translator.sites
        place, _, flags = SITE.unpack_from(sites, site % 2**32 // 2 * SITE.size % len(sites))
        return self.address_of(place), flags

    def bind_file(self, file: Hashable, version: Hashable, area: Area) -> Module:
        """Finds the shared module for a mapping of the file, and binds it."""
        placement = Placement.DISTANCE if is_beside_program(self.base, area) else Placement.NOTHING
        if area.end <= _LOW_ADDRESSES:
            placement = Placement.ADDRESS
        address = area.start * (placement is Placement.ADDRESS)
        variant = version, area.offset, area.end - area.start, placement, address
        # A process can have one file at several addresses.
        numbers = (self.cache.shared_module(file, (variant, n)) for n in itertools.count())
        number = next(each for each in numbers if each not in self._ranges)
        module = Module.at(number, area.start, placement)
        self.bind(module, area.start, area.end)
        return module

    def bind(self, module: Module, start: int, end: int) -> None:
        """Lets threads find the module's code at these addresses. A private one may grow."""
        number, origin = module.number, module.origin
        self._origin_words.frombytes(bytes(8 * max(number + 1 - len(self._origin_words), 0)))
        if self._origin_words[number] != origin:
            self._origin_words[number], self._origins = origin, None
        self._tables[_BIASES + 2 * number] = module.bias
        self._tables[_BIASES + 2 * number + 1] = -module.bias % 2**64
        if module.is_private:
            index = _PRIVATE
        elif 0 in self._ranges[_FIRST_SHARED:]:
            index = self._ranges.index(0, _FIRST_SHARED)
        else:
            index = len(self._ranges)
            self._ranges.append(0)
        self._ranges[index] = number
        self._set_range(index, start, end, -origin % 2**64)

    def unbind(self, module: Module) -> None:
        """Threads that are running must also be stopped, and their targets forgotten again."""
        index = self._ranges.index(module.number)
        self._ranges[index] = self._tables[index * _WORDS + 1] = 0
        self.forget_targets()

    def hear_of_all_remapping(self, is_wanted: bool) -> None:
        """Otherwise threads ask only before they change the mappings of code that is bound."""
        self._tables[1] = is_wanted

    def forget_targets(self) -> None:
        for area in self._areas:
            area.forget_targets()

    def take_area(self) -> ThreadArea | None:
        number = len(self._areas)
        if not self._idle_areas and number < self.arena.thread_count:
            misses = self.routine("unexpected_return"), self.routine("miss")
            self._areas.append(ThreadArea(self.arena, number, misses))
            self._idle_areas.append(self._areas[-1])
        return self._idle_areas.pop() if self._idle_areas else None

    def return_area(self, area: ThreadArea) -> None:
        self._idle_areas.append(area)

    def _set_range(self, index: int, start: int, end: int, to_place: int) -> None:
        """Threads may be searching, so the word that makes the range count is written last."""
        at = index * _WORDS
        self._tables[at + 2], self._tables[at], self._tables[at + 1] = to_place, start, end
        self._tables[0] = len(self._ranges) * layout.RANGE_SIZE
