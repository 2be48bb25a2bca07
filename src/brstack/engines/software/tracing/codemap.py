"""Knows where a process's code lies, which module each part is, and when it changes.

Code that is just as its file has it belongs to a shared module, which is translated from the file
and never from a process. All other code belongs to the process's private module.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol

from brstack.engines import procfs
from brstack.engines.procfs import Area
from brstack.engines.software.backend import machine_code
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.arena import is_beside_program
from brstack.engines.software.cache.source import (
    BYTES_AFTER,
    BYTES_BEFORE,
    Module,
    Placement,
    Source,
    Witness,
)
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.tracing import rseq
from brstack.engines.software.tracing.file_writers import FileId, FileWriters
from brstack.engines.software.tracing.images import VDSO, CodeFile, OwnVdso, file_of
from brstack.engines.software.tracing.memory import Memory
from brstack.symbols.elf import load_bias

# Generated code is seldom whole functions, and may be stale before it runs.
_VOLATILE_BYTES = 1 << 10
_SPAN = 1 << 20
# How far before a critical section its descriptor's address may be taken.
_ARMING_DISTANCE = 256

_Files = dict[Area, CodeFile | OwnVdso | None]


class Region(NamedTuple):
    """Executable areas that adjoin, so that an instruction may lie across them."""

    areas: tuple[Area, ...]
    start: int
    end: int
    file: CodeFile | OwnVdso | None
    module: Module
    volatile: bool = False
    witness: Witness | None = None


class Listener(Protocol):
    def announce(self, areas: list[tuple[Area, bytes]]) -> None:
        """Takes newly seen areas, with their build ids."""

    def keep_code(self, address: int, code: bytes) -> None: ...

    def evict(self) -> None:
        """Brings threads out of the blocks that they are in."""

    def remappings(self, tid: int) -> list[range]:
        """What threads other than this one are about to remap."""


class CodeMap:
    """`watched` says that every change of mappings is passed to `forget` as it happens.

    Otherwise `check` looks for changes, and code is trusted only where that can see them.
    """

    def __init__(
        self, tid: int, watched: bool, is_trace: bool, writers: FileWriters, listener: Listener
    ) -> None:
        self.memory = Memory(tid)
        self.is_watched, self._is_trace = watched, is_trace
        self.keep_code = listener.keep_code
        # It has made nothing executable after mapping it, so no file's page can have been patched.
        self.is_pristine = False
        self._tid, self._writers, self._listener = tid, writers, listener
        self._view: CacheView | None = None
        self._announced: set[Area] = set()
        self._regions: list[Region] = []
        # The cache whose module numbers the regions have.
        self._cache: object = None
        self._private: Module | None = None
        self._private_range = range(0)
        self._private_spans: set[int] = set()
        self._private_files: set[int] = set()
        # Files that were opened for writing while it had them mapped; or all of its code.
        self._distrusted: set[int] = set()
        self._is_written = False
        self._sections: set[range] = set()
        self._new_sections: set[range] = set()
        self._status = b""
        self._faults: list[bytes] = []

    def inherit(self, parent: "CodeMap") -> None:
        """A forked child has its parent's shared modules, where its parent has them."""
        self._announced = parent._announced
        self.is_pristine = parent.is_pristine
        self._distrusted, self._sections = set(parent._distrusted), set(parent._sections)
        if self.is_watched:
            self._regions = [each for each in parent._regions if not each.module.is_private]
            self._cache = parent._cache

    def use(self, view: CacheView | None) -> None:
        """Takes a view that has no modules yet, or none when the cache is taken away."""
        if view is None or view.cache is not self._cache:
            self._regions = []
        self._view, self._cache = view, view and view.cache
        self._private, self._private_range, self._private_spans = None, range(0), set()
        for region in self._regions if view else ():
            self.view.bind(region.module, region.start, region.end)

    @property
    def view(self) -> CacheView:
        assert self._view
        return self._view

    def translate(self, tid: int, address: int, indirect: bool) -> int:
        """The offset of the entry for an address that a thread has reached, or else 0."""
        while self._new_sections:
            self.add_section(self._new_sections.pop())
        region = self._region(address) or self._learn(tid, address)
        if region is None:
            return 0
        view = self.view
        translator = view.cache.translator
        return translator.entry_of((address - region.module.origin) % 2**64, indirect) or (
            translator.translate(self, self._source(region, address), view.base, address, indirect)
        )

    def forget(self, start: int, end: int) -> bool:
        """Returns whether we knew of any code in the range."""
        if self._sections:
            self._sections = {each for each in self._sections if not start <= each.start < end}
        found = self._drop(lambda region: region.start < end and start < region.end)
        return self._forget_private(start, end) or found

    def forget_around(self, address: int) -> None:
        region = self._region(address)
        self.forget(*((region.start, region.end) if region else (address, address + 1)))

    def forget_stale(self, address: int) -> None:
        """A thread has found that the code here is not what was translated."""
        region = self._region(address)
        if self._private and (region is None or region.volatile):
            place = (address - self._private.origin) % 2**64
            self.view.cache.translator.blocks.forget_at(place)
        else:
            self.forget_around(address)

    def forget_all(self) -> None:
        self._drop(lambda region: True)
        self._retire_private()

    def distrust_file(self, file: FileId) -> None:
        """Some process can now write to the file."""
        is_private = file[1] in self._private_files
        if self._drop(lambda region: _is_fixed_by(region, file)) or is_private:
            self._distrusted.add(file[1])
        if is_private:
            self._private_files.remove(file[1])
            self._retire_private()

    def distrust_all(self) -> None:
        """Some process can now write to any of this one's memory."""
        if not self._is_written:
            self._is_written, self.is_pristine = True, False
            self.forget_all()

    def check(self, tid: int, status: bytes, faults: list[bytes]) -> None:
        """Forgets code that was remapped, made writable or written to since the last check.

        `status` changes with the size of the process's code, and `faults` with each page fault.
        """
        self._tid = tid
        has_faulted = faults != self._faults
        # A library of the same size, and with the same build id, may have taken another's place.
        may_differ = has_faulted and any(region.witness for region in self._regions)
        if self._regions and (may_differ or status != self._status):
            current = set(self._read_areas())
            self._drop(lambda region: not current.issuperset(region.areas))
        self._status, self._faults = status, faults
        if has_faulted:
            self._drop(lambda region: not region.volatile and self._is_patched(region.areas[0]))

    def arms_critical_section(self, address: int, operand: int) -> bool:
        section = rseq.section_at(self.memory, operand)
        if section is None or not 0 < section.start - address < _ARMING_DISTANCE:
            return False
        if section not in self._sections:
            self._new_sections.add(section)
        return True

    def leads_to_critical_section(self, address: int) -> bool:
        sections = self._sections | self._new_sections
        return any(each.start - _ARMING_DISTANCE < address < each.stop for each in sections)

    def add_section(self, section: range) -> None:
        if section not in self._sections:
            self.forget(section.start, section.stop)
            self._sections.add(section)

    def _region(self, address: int) -> Region | None:
        regions = self._regions
        for index, region in enumerate(regions):
            if region.start <= address < region.end:
                if index:  # the next is likely to be in the same
                    regions.insert(0, regions.pop(index))
                return region
        return None

    def _learn(self, tid: int, address: int) -> Region | None:
        """Finds the region for an address, and while at it all that can be shared."""
        self._tid = tid
        view = self.view
        # Nothing may be remapped unseen between the reading of the mappings and their binding.
        view.hear_of_all_remapping(True)
        try:
            remapped = self._listener.remappings(tid)
            known = {region.areas for region in self._regions}
            files = self._read_areas()
            for areas in _adjoining(list(files)):
                start, end = areas[0].start, areas[-1].end
                is_wanted = start <= address < end and end <= 1 << layout.MODULE_SHIFT
                is_eager = self.is_watched and areas[0].inode and areas not in known
                if is_wanted or is_eager:
                    is_steady = not any(each.start < end and start < each.stop for each in remapped)
                    self._add_region(areas, files, is_wanted, is_steady)
        finally:
            view.hear_of_all_remapping(False)
        return self._region(address)

    def _add_region(
        self, areas: tuple[Area, ...], opened: _Files, is_wanted: bool, is_steady: bool
    ) -> None:
        first, start, end = areas[0], areas[0].start, areas[-1].end
        if any("r" not in area.permissions for area in areas):
            return
        files = [opened[area] or file_of(self._tid, area) for area in areas]
        witness = None
        for area, file in zip(areas, files, strict=True):
            self._writers.note_code(area)
            witness = self._read_image(area, file) if file else None
        volatile = not is_steady or self._is_written or not all(map(self._is_fixed, areas, files))
        file = files[0]
        is_shared = bool(file and len(areas) == 1 and not volatile and self._can_share(first, file))
        if not self.is_watched:
            # A library can be replaced at any time. Only one with a build id can be told apart.
            if first.path == VDSO or first.inode == procfs.program_inode(self._tid):
                witness = None
            elif (
                witness is None or self.memory.words(witness.address, 1)[0] % 2**32 != witness.value
            ):
                is_shared = False
            volatile = not is_shared
        if not (is_shared or is_wanted):
            return
        self._drop(lambda region: region.start < end and start < region.end)
        if file and is_shared:
            module = self._bind_shared(first, file)
            witness = None if self.is_watched else witness
            self._regions.append(Region(areas, start, end, file, module, False, witness))
        else:
            self._regions.append(Region(areas, start, end, file, self._cover(start, end), volatile))
            self._private_files.update(area.inode for area in areas if not volatile)

    def _read_image(self, area: Area, file: CodeFile | OwnVdso) -> Witness | None:
        """Notes the file's critical sections, and returns its witness."""
        image = file.image
        if self.is_watched and not image.descriptors:
            return None
        bias = load_bias(image.segments, area.start, area.end - area.start, area.offset)
        if bias is None:
            return None
        sections = (rseq.section_at(self.memory, bias + each) for each in image.descriptors)
        self._sections.update(filter(None, sections))
        if not image.build_id_address or len(image.build_id) < 4:
            return None
        return Witness(bias + image.build_id_address, int.from_bytes(image.build_id[:4], "little"))

    def _is_fixed(self, area: Area, file: CodeFile | OwnVdso | None) -> bool:
        """Whether the area's bytes cannot change without a system call that we would see."""
        if area.permissions != "r-xp" or area.path.startswith("/memfd:"):
            return False
        return area.inode not in self._distrusted and not (
            file and self._writers.may_write(file.id, area)
        )

    def _can_share(self, area: Area, file: CodeFile | OwnVdso) -> bool:
        if not self.view.can_bind or (self._is_trace and area.path.endswith(" (deleted)")):
            return False
        if any(area.start <= each.start < area.end for each in self._sections):
            return False
        if area.path == VDSO and not self.is_pristine:
            size = area.end - area.start - machine_code.LARGEST_STUB
            return self.memory.read(area.start, size) == file.read(0, size)
        return self.is_pristine or not self._is_patched(area)

    def _bind_shared(self, area: Area, file: CodeFile | OwnVdso) -> Module:
        view = self.view
        placement = Placement.DISTANCE if is_beside_program(view.base, area) else Placement.NOTHING
        if area.end <= 1 << 31:
            placement = Placement.ADDRESS
        address = area.start * (placement is Placement.ADDRESS)
        variant = file.modified, area.offset, area.end - area.start, placement, address
        # A process can have one file at several addresses.
        numbers = (view.cache.shared_module(file.id, (variant, n)) for n in itertools.count())
        module = Module.at(
            next(each for each in numbers if not view.is_bound(each)), area.start, placement
        )
        if self._private_range.start < area.end and area.start < self._private_range.stop:
            self._forget_private(area.start, area.end)
            view.forget_targets()
        view.bind(module, area.start, area.end)
        return module

    def _cover(self, start: int, end: int) -> Module:
        """Widens the private module."""
        if self._private is None:
            self._private = Module.at(
                self.view.cache.new_module(), layout.HEADROOM, Placement.ADDRESS, True
            )
        else:
            start, end = min(start, self._private_range.start), max(end, self._private_range.stop)
        self._private_range = range(start, end)
        self.view.bind(self._private, start, end)
        return self._private

    def _drop(self, is_gone: Callable[[Region], bool]) -> bool:
        dropped = list(filter(is_gone, self._regions))
        for region in dropped:
            self._regions.remove(region)
        for region in dropped:
            if region.module.is_private:
                if not self.is_watched:
                    self._forget_private(region.start, region.end)
            elif self._view:
                self._view.unbind(region.module)
                self._listener.evict()
        return bool(dropped)

    def _forget_private(self, start: int, end: int) -> bool:
        # The search for blocks takes time by the byte, and most large mappings are data.
        spans = ((max(start, each), min(end, each + _SPAN)) for each in self._private_spans)
        overlaps = [(first, last) for first, last in spans if first < last]
        if not overlaps or not self._private:
            return False
        if self.view.is_outdated:  # its threads would not see their blocks change
            self._retire_private()
            return True
        blocks, origin = self.view.cache.translator.blocks, self._private.origin
        found = [blocks.forget((a - origin) % 2**64, (b - origin) % 2**64) for a, b in overlaps]
        return any(found)

    def _retire_private(self) -> None:
        if self._private:
            self.view.unbind(self._private)
            self._listener.evict()
        self._regions = [each for each in self._regions if not each.module.is_private]
        self._private, self._private_range, self._private_spans = None, range(0), set()

    def _read_areas(self) -> _Files:
        """The executable areas, with the files of those that are new."""
        areas = procfs.areas(self._tid, executable_only=True)
        files: _Files = {area: None for area in areas if not self.view.holds(area.start)}
        new = {area: file_of(self._tid, area) for area in files if area not in self._announced}
        if new:
            self._listener.announce(
                [(area, file.image.build_id if file else b"") for area, file in new.items()]
            )
        self._announced = set(files)
        return files | new

    def _is_patched(self, area: Area) -> bool:
        return area.path != VDSO and self.memory.has_own_pages(self._tid, area.start, area.end)

    def _source(self, region: Region, address: int) -> Source:
        before, after = (0, _VOLATILE_BYTES) if region.volatile else (BYTES_BEFORE, BYTES_AFTER)
        start, end = max(address - before, region.start), min(address + after, region.end)
        module = region.module
        if region.file and not module.is_private:
            code = region.file.read(start - region.start + region.areas[0].offset, end - start)
            return Source(start, code, module, region.start, region.end, False, region.witness)
        code = self.memory.read(start, end - start)
        for section in self._sections:
            # Nothing translates a breakpoint, so a block ends where the section begins.
            first, last = max(section.start - start, 0), min(section.stop - start, len(code))
            if first < last:
                code = code[:first] + machine_code.BREAKPOINT * (last - first) + code[last:]
        self._private_spans |= {start & -_SPAN, end & -_SPAN}
        is_unfiled = self._is_trace and (
            region.volatile
            or any(area.path.endswith(" (deleted)") for area in region.areas)
            or self.memory.has_own_pages(self._tid, start, end)
        )
        return Source(
            start, code, module, region.start, region.end, region.volatile, None, is_unfiled
        )


def _is_fixed_by(region: Region, file: FileId) -> bool:
    return region.file is not None and region.file.id == file and not region.volatile


def _adjoining(areas: list[Area]) -> list[tuple[Area, ...]]:
    cuts = [i for i, area in enumerate(areas) if i == 0 or areas[i - 1].end != area.start]
    return [tuple(areas[i:j]) for i, j in itertools.pairwise([*cuts, len(areas)])]
