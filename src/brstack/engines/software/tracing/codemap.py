"""Knows where a process's code lies, which module each part is, and when it changes.

Code that is just as its file has it belongs to a shared module, which is translated from the file
and never from a process. All other code belongs to the process's private module.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

from brstack.engines.common import procfs
from brstack.engines.common.procfs import Area
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.private_module import PrivateModule
from brstack.engines.software.cache.source import BYTES_AFTER, BYTES_BEFORE, Module, Source, Witness
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.tracing.file_writers import FileId, FileWriters
from brstack.engines.software.tracing.images import CodeFile, MappedFile, file_of
from brstack.engines.software.tracing.memory import Memory
from brstack.engines.software.tracing.rseq import CriticalSections
from brstack.engines.software.tracing.trust import CodeTrust, Trust, bias_of, is_replaceable

# Generated code is seldom whole functions, and may be stale before it runs.
_VOLATILE_BYTES = 1 << 10

_Files = dict[Area, MappedFile | None]


class CodeRegion(NamedTuple):
    """Executable areas that adjoin, so that an instruction may lie across them."""

    areas: tuple[Area, ...]
    start: int
    end: int
    module: Module
    # Only a shared module is read from a file.
    file: MappedFile | None = None
    volatile: bool = False
    witness: Witness | None = None


class Listener(Protocol):
    def announce(self, areas: list[tuple[Area, bytes]]) -> None:
        """Takes newly seen areas, with their build ids."""

    def note_module(self, module: Module, start: int, end: int) -> None: ...

    def keep_code(self, address: int, code: bytes) -> None: ...

    def evict(self) -> None:
        """Brings threads out of the blocks that they are in."""

    def remappings(self, tid: int) -> list[range]:
        """What threads other than this one are about to remap."""


class CodeMap:
    """Where one process's code lies, and which module each part belongs to.

    `watched` says that every change of mappings is passed to `forget` as it happens.

    Otherwise `check` looks for changes, and code is trusted only where that can see them.
    """

    def __init__(
        self, tid: int, watched: bool, is_trace: bool, writers: FileWriters, listener: Listener
    ) -> None:
        self.memory = Memory(tid)
        self.trust = CodeTrust(self.memory, writers)
        self.sections = CriticalSections(self.memory)
        self.is_watched, self._is_trace = watched, is_trace
        self.keep_code, self.arms_critical_section = listener.keep_code, self.sections.is_armed_at
        self._tid, self._listener = tid, listener
        self._view: CacheView | None = None
        self._announced: set[Area] = set()
        self._regions: list[CodeRegion] = []
        # The cache whose module numbers the regions have.
        self._cache: object = None
        self._private: PrivateModule | None = None
        self._faults = 0

    @property
    def view(self) -> CacheView:
        assert self._view
        return self._view

    def inherit(self, parent: "CodeMap") -> None:
        """A forked child has its parent's shared modules, where its parent has them."""
        self._announced, self.sections.known = parent._announced, set(parent.sections.known)
        self.trust.inherit(parent.trust)
        if self.is_watched:
            self._regions = [each for each in parent._regions if each.file]
            self._cache = parent._cache

    def use(self, view: CacheView | None) -> None:
        """Takes a view that has no modules yet, or none when the cache is taken away."""
        if view is None or view.cache is not self._cache:
            self._regions = []
        self._view, self._cache, self._private = view, view and view.cache, None
        for region in self._regions:
            self.view.bind(region.module, region.start, region.end)

    def translate(self, tid: int, address: int, indirect: bool) -> int:
        """The offset of the entry for an address that a thread has reached, or else 0."""
        while self.sections.found:
            self.add_section(self.sections.found.pop())
        self._tid = tid
        region = self._region(address) or self._learn(address)
        if region is None:
            return 0
        view = self.view
        translator = view.cache.translator
        return translator.entry_of(region.module.place_of(address), indirect) or (
            translator.translate(self, self._source(region, address), view.base, address, indirect)
        )

    def region_at(self, tid: int, address: int, may_learn: bool) -> CodeRegion | None:
        """To learn of new code may drain the logs and stop other threads."""
        self._tid = tid
        return self._region(address) or (self._learn(address) if may_learn else None)

    def forget(self, start: int, end: int) -> bool:
        """Returns whether we knew of any code in the range."""
        self.sections.forget(start, end)
        found = self._drop(lambda region: region.start < end and start < region.end)
        return self._forget_private(start, end) or found

    def forget_around(self, address: int) -> None:
        region = self._region(address)
        self.forget(*((region.start, region.end) if region else (address, address + 1)))

    def forget_stale(self, address: int) -> None:
        """A thread has found that the code here is not what was translated."""
        region = self._region(address)
        if self._private and (region is None or region.volatile):
            self._private.forget_at(address)
        else:
            self.forget_around(address)

    def forget_all(self) -> None:
        self._drop(lambda region: True)
        self._retire_private()

    def distrust_file(self, file: FileId) -> None:
        """Some process can now write to the file."""
        is_private = self._private is not None and file[1] in self._private.inodes
        if self._drop(lambda each: each.file is not None and each.file.id == file) or is_private:
            self.trust.written_inodes.add(file[1])
        if is_private:
            self._retire_private()

    def distrust_all(self) -> None:
        """Some process can now write to any of this one's memory."""
        if not self.trust.is_exposed:
            self.trust.is_exposed, self.trust.is_pristine = True, False
            self.forget_all()

    def check(self, tid: int, has_resized: bool, faults: int) -> None:
        """Forgets code that was remapped, made writable or written to since the last check.

        `has_resized` is about the size of the process's code. `faults` counts its page faults.
        """
        self._tid = tid
        has_faulted = faults != self._faults
        # A library of the same size, and with the same build id, may have taken another's place.
        may_differ = has_faulted and any(region.witness for region in self._regions)
        if self._regions and (may_differ or has_resized):
            current = set(self._read_areas())
            self._drop(lambda region: not current.issuperset(region.areas))
        self._faults = faults
        self._drop(lambda region: self._has_changed(region, has_faulted))

    def add_section(self, section: range) -> None:
        if section not in self.sections.known:
            self.forget(section.start, section.stop)
            self.sections.known.add(section)

    def _has_changed(self, region: CodeRegion, has_faulted: bool) -> bool:
        file = region.file
        if file and file.has_changed:
            self.trust.written_inodes.add(region.areas[0].inode)
            return True
        return bool(
            file and has_faulted and self.trust.is_patched(self._tid, region.areas[0], file)
        )

    def _region(self, address: int) -> CodeRegion | None:
        regions = self._regions
        for index, region in enumerate(regions):
            if region.start <= address < region.end:
                if index:  # the next is likely to be in the same
                    regions.insert(0, regions.pop(index))
                return region
        return None

    def _learn(self, address: int) -> CodeRegion | None:
        """Finds the region for an address, and while at it all that can be shared."""
        view = self.view
        # Nothing may be remapped unseen between the reading of the mappings and their binding.
        view.hear_of_all_remapping(True)
        try:
            remapped = self._listener.remappings(self._tid)
            known = {region.areas for region in self._regions}
            files = self._read_areas()
            for areas in _adjoining(list(files)):
                start, end = areas[0].start, areas[-1].end
                is_wanted = start <= address < end <= 1 << layout.MODULE_SHIFT
                is_eager = self.is_watched and len(areas) == 1 and areas not in known
                if (is_wanted or is_eager) and all("r" in area.permissions for area in areas):
                    is_steady = not any(each.start < end and start < each.stop for each in remapped)
                    self._add_region(areas, files, is_wanted, is_steady)
        finally:
            view.hear_of_all_remapping(False)
        return self._region(address)

    def _add_region(
        self, areas: tuple[Area, ...], files: _Files, is_wanted: bool, is_steady: bool
    ) -> None:
        start, end = areas[0].start, areas[-1].end
        trusts = set() if is_steady else {Trust.VOLATILE}
        for area in areas:
            file = files[area] or file_of(self._tid, area)
            trusts.add(self.trust.of(self._tid, area, file))
            if file and file.image.descriptors and (bias := bias_of(area, file)) is not None:
                self.sections.read(bias + each for each in file.image.descriptors)
        is_shared = len(areas) == 1 and trusts == {Trust.AS_FILED} and self._can_share(area)
        witness = None
        if file and is_shared and not self.is_watched and is_replaceable(self._tid, area):
            witness = self.trust.witness_of(area, file)
            is_shared = witness is not None
        if not (is_shared or is_wanted):
            return
        self._drop(lambda region: region.start < end and start < region.end)
        if file and is_shared:
            if self._private and self._private.copied_parts(start, end):
                self._forget_private(start, end)
                self.view.forget_targets()
            if isinstance(file, CodeFile) and not self.is_watched:
                file.unpin(self._tid)
            module = self.view.bind_file(file.id, file.modified, area)
            region = CodeRegion(areas, start, end, module, file, False, witness)
        else:
            volatile = Trust.VOLATILE in trusts or not self.is_watched
            private = self._private_for(areas)
            private.cover(start, end)
            private.inodes.update(area.inode for area in areas if not volatile)
            region = CodeRegion(areas, start, end, private.module, None, volatile)
        self._regions.append(region)
        self._listener.note_module(region.module, start, end)

    def _private_for(self, areas: tuple[Area, ...]) -> PrivateModule:
        """Counts are summed by place, so for those a place must keep its binary."""
        old, is_counting = self._private, self.view.cache.is_counting
        if old and is_counting and any(map(old.had_other_binary, areas)):
            self._retire_private()
        self._private = self._private or PrivateModule(self.view)
        for area in areas if is_counting else ():
            self._private.note_area(area)
        return self._private

    def _can_share(self, area: Area) -> bool:
        # A trace must carry the code of a file that is gone, and a copy hides critical sections.
        is_gone = self._is_trace and area.path.endswith(" (deleted)")
        has_sections = self.sections.any_starts_in(area.start, area.end)
        return self.view.can_bind and not (is_gone or has_sections)

    def _drop(self, is_gone: Callable[[CodeRegion], bool]) -> bool:
        dropped = list(filter(is_gone, self._regions))
        for region in dropped:
            self._regions.remove(region)
        for region in dropped:
            if region.file and self._view:
                self._view.unbind(region.module)
                self._listener.evict()
            elif not self.is_watched:
                self._forget_private(region.start, region.end)
        return bool(dropped)

    def _forget_private(self, start: int, end: int) -> bool:
        private = self._private
        if not private or not (parts := private.copied_parts(start, end)):
            return False
        if self.view.is_outdated:  # its threads would not see their blocks change
            self._retire_private()
            return True
        return sum(map(private.forget, parts)) > 0

    def _retire_private(self) -> None:
        if self._private:
            self.view.unbind(self._private.module)
            self._listener.evict()
        self._regions, self._private = [each for each in self._regions if each.file], None

    def _read_areas(self) -> _Files:
        """The executable areas, with the files of those that are new."""
        areas = procfs.areas(self._tid, executable_only=True)
        files: _Files = {area: None for area in areas if not self.view.holds(area.start)}
        new = {area: file_of(self._tid, area) for area in files if area not in self._announced}
        if new:
            ids = [(area, file.image.build_id if file else b"") for area, file in new.items()]
            self._listener.announce(ids)
        self._announced = set(files)
        return files | new

    def _source(self, region: CodeRegion, address: int) -> Source:
        before, after = (0, _VOLATILE_BYTES) if region.volatile else (BYTES_BEFORE, BYTES_AFTER)
        start, end = max(address - before, region.start), min(address + after, region.end)
        bounds = region.module, region.start, region.end
        if region.file:
            code = region.file.read(start - region.start + region.areas[0].offset, end - start)
            return Source(start, code, *bounds, False, region.witness)
        assert self._private
        self._private.note_copy(start, end)
        is_unfiled = self._is_trace and (
            region.volatile
            or any(area.path.endswith(" (deleted)") for area in region.areas)
            or self.memory.has_own_pages(self._tid, start, end)
        )
        code = self.sections.hidden(self.memory.read(start, end - start), start)
        return Source(start, code, *bounds, region.volatile, None, is_unfiled)


def _adjoining(areas: list[Area]) -> list[tuple[Area, ...]]:
    cuts = [i for i, area in enumerate(areas) if i == 0 or areas[i - 1].end != area.start]
    return [tuple(areas[i:j]) for i, j in itertools.pairwise([*cuts, len(areas)])]
