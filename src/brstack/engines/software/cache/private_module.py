"""The translations of a process's generated or patched code, which no other process runs."""

from brstack.engines.common.procfs import Area
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.source import Module, Placement
from brstack.engines.software.cache.view import CacheView

_SPAN = 1 << 20


class PrivateModule:
    """The translations of code that only one process has.

    Unlike a shared module's, its blocks can be forgotten one by one.
    """

    def __init__(self, view: CacheView) -> None:
        self._view = view
        self.module = Module.at(view.cache.new_module(), layout.HEADROOM, Placement.ADDRESS, True)
        self.addresses = range(0)
        # Those of files whose code it has copied, and does not compare as it runs.
        self.inodes: set[int] = set()
        self._copied_spans: set[int] = set()
        # By inode and load address, the addresses at which it has had files' code.
        self._files: dict[tuple[int, int], range] = {}

    def cover(self, start: int, end: int) -> None:
        if self.addresses:
            start, end = min(start, self.addresses.start), max(end, self.addresses.stop)
        self.addresses = range(start, end)
        self._view.bind(self.module, start, end)

    def note_area(self, area: Area) -> None:
        if area.inode:
            known = self._files.get(file := _file_at(area), range(area.start, area.end))
            self._files[file] = range(min(known.start, area.start), max(known.stop, area.end))

    def had_other_binary(self, area: Area) -> bool:
        """Whether a place there may already stand for code of another file, or of none."""
        if area.inode and _file_at(area) not in self._files:
            return bool(self.copied_parts(area.start, area.end))
        others = (where for file, where in self._files.items() if file != _file_at(area))
        return any(each.start < area.end and area.start < each.stop for each in others)

    def note_copy(self, start: int, end: int) -> None:
        self._copied_spans |= {start & -_SPAN, end & -_SPAN}

    def copied_parts(self, start: int, end: int) -> list[range]:
        """The search for blocks takes time by the byte, and most large mappings are data."""
        parts = (range(max(start, each), min(end, each + _SPAN)) for each in self._copied_spans)
        return list(filter(None, parts))

    def forget(self, part: range) -> bool:
        """Returns whether it had any block there."""
        blocks = self._view.cache.translator.blocks
        return blocks.forget(self.module.place_of(part.start), self.module.place_of(part.stop))

    def forget_at(self, address: int) -> None:
        self._view.cache.translator.blocks.forget_at(self.module.place_of(address))


def _file_at(area: Area) -> tuple[int, int]:
    return area.inode, area.start - area.offset
