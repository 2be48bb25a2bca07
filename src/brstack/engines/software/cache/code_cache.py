"""The translations that all of one user's recorded processes share."""

import ctypes
from collections import deque
from collections.abc import Hashable
from typing import TYPE_CHECKING

from brstack.engines.common import libc
from brstack.engines.software.backend import Translator
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.segment import SharedSegment
from brstack.engines.software.cache.source import Module

if TYPE_CHECKING:
    from brstack.engines.software.cache.counter_table import CounterTable

_GROWTH = 4
_MOST_MODULES = layout.MOST_MODULES - layout.MOST_RANGES
_MOST_SPARES = 16


class CodeCache:
    """The translated code that one user's processes share.

    It grows by moving to a larger copy of its segment.

    A process can go on running from the old one, which no longer changes, until it needs more code.
    """

    def __init__(self, thread_size: int, table: "CounterTable | None" = None) -> None:
        """With a table, its code counts branches. Otherwise it logs them."""
        self._thread_size, self.is_counting = thread_size, table is not None
        self.segment = SharedSegment(layout.FIRST_CODE)
        self.translator = Translator(table)
        self.translator.writer.use(self.segment.address, layout.BLOCKS, self.segment.size)
        self.translator.write_routines()
        self._modules: dict[Hashable, dict[Hashable, int]] = {}
        self._module_count = self._exit_count = 0
        self._spares: deque[SharedSegment] = deque(maxlen=_MOST_SPARES)

    @property
    def has_room(self) -> bool:
        """For one more translation, and for all the modules that a process could bring."""
        return self._module_count < _MOST_MODULES and self.translator.has_room

    def make_room(self) -> bool:
        """Returns False if it is full for good."""
        old = self.segment
        if not self.translator.has_room and old.size < layout.MOST_CODE:
            self.segment = SharedSegment(min(old.size * _GROWTH, layout.MOST_CODE))
            ctypes.memmove(self.segment.address, old.address, old.size)
            self.translator.writer.use(self.segment.address, old.size, self.segment.size)
        return self.has_room

    def read(self, offset: int, size: int) -> bytes:
        return bytes(libc.view(self.segment.address, self.segment.size)[offset : offset + size])

    def new_module(self) -> int:
        self._module_count += 1
        return self._module_count

    def shared_module(self, file: Hashable, variant: Hashable) -> int:
        """The same number for all who ask with the same file and variant."""
        variants = self._modules.setdefault(file, {})
        if variant not in variants:
            variants[variant] = self.new_module()
        return variants[variant]

    def note_module(self, pid: int, module: Module, start: int, end: int) -> None:
        """A process has the module's code at these addresses."""

    def retire(self, file: Hashable) -> None:
        """The file may be about to change."""
        self._modules.pop(file, None)

    def write_exits(self, count: int) -> None:
        """For processes with up to so many thread areas."""
        for number in range(self._exit_count, count):
            self.translator.write_exit(number)
        self._exit_count = max(self._exit_count, count)

    def process_segment(self) -> SharedSegment:
        """For a process's tables and first thread. A used one saves most of its page faults."""
        for segment in self._spares:
            if segment.attachments == 1:
                self._spares.remove(segment)
                return segment
        return SharedSegment(layout.CONTROL - layout.thread_area(0, self._thread_size))

    def is_spare(self, segment: SharedSegment) -> bool:
        return segment in self._spares

    def keep_spare(self, segment: SharedSegment) -> None:
        self._spares.append(segment)
