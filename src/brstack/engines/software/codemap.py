"""Knows where a process's code lies, hands out copies of it, and notices when it changes."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from iced_x86 import Decoder

from brstack.engines import procfs
from brstack.engines.procfs import Area
from brstack.engines.software import rseq
from brstack.engines.software.cache.layout import PAGE
from brstack.engines.software.cache.source import LONGEST_BLOCK, Source, Witness
from brstack.engines.software.images import VDSO, image_of
from brstack.engines.software.memory import Memory, ProcFile
from brstack.symbols.elf import load_bias

_CHUNK = 1 << 14
_VOLATILE_CHUNK = 1 << 10
_SPAN = 1 << 20
_MOST_CHUNKS = 512
# How far before a critical section its descriptor's address may be taken.
_ARMING_DISTANCE = 256
_INT3 = b"\xcc"
# In the top byte of a pagemap entry: pages that are absent, or still the file's own.
_UNTOUCHED = bytes(byte for byte in range(256) if byte & 0x20 or not byte & 0xC0)


@dataclass(eq=False)
class Region:
    """Executable areas that adjoin, so that an instruction may lie across them."""

    areas: tuple[Area, ...]
    start: int
    end: int
    volatile: bool
    witness: Witness | None = None
    chunks: dict[int, Source] = field(default_factory=dict)
    # The pages that have been copied.
    lowest: int = 1 << 64
    highest: int = 0


class Listener(Protocol):
    def announce(self, areas: list[tuple[Area, bytes]]) -> None:
        """Takes newly seen areas, with their build ids."""

    def forget_blocks(self, start: int, end: int) -> bool: ...

    def keep_code(self, address: int, code: bytes) -> None: ...


class CodeMap:
    """`watched` says that every change of mappings is passed to `forget` as it happens.

    Otherwise `check` looks for changes, and code is trusted only where that can see them.
    """

    def __init__(self, tid: int, watched: bool, is_trace: bool, listener: Listener) -> None:
        self.memory = Memory(tid)
        self.announced: set[Area] = set()
        self.keep_code = listener.keep_code
        self._tid = tid
        self.is_watched, self._is_trace = watched, is_trace
        self._announce, self._forget_blocks = listener.announce, listener.forget_blocks
        self._regions: list[Region] = []
        self._copied_spans: set[int] = set()
        self._sections: set[range] = set()
        self._new_sections: set[range] = set()
        self._status = b""
        self._faults: list[bytes] = []

    def learn(self, tid: int, address: int) -> None:
        """Looks for code at an address that a thread has reached."""
        self.take_new_sections()
        if self._region(address):
            return
        self._tid = tid
        for areas in _adjoining(self._read_areas()):
            if areas[0].start <= address < areas[-1].end:
                self._drop_regions(areas[0].start, areas[-1].end)
                self._regions.insert(0, self._new_region(areas))

    def forget(self, start: int, end: int) -> bool:
        """Returns whether we knew of any code in the range."""
        self._sections = {each for each in self._sections if not start <= each.start < end}
        # The search for blocks takes time by the byte, and most large mappings are data.
        spans = ((max(start, each), min(end, each + _SPAN)) for each in self._copied_spans)
        found = [self._forget_blocks(first, last) for first, last in spans if first < last]
        return self._drop_regions(start, end) or any(found)

    def forget_around(self, address: int) -> None:
        region = self._region(address)
        self.forget(*((region.start, region.end) if region else (address, address + 1)))

    def is_volatile(self, address: int) -> bool:
        region = self._region(address)
        return region is None or region.volatile

    def check(self, tid: int, status: bytes, faults: list[bytes]) -> None:
        """Forgets code that was remapped, made writable or written to since the last check.

        `status` changes with the size of the process's code, and `faults` with each page fault.
        """
        self._tid = tid
        if status != self._status and self._regions:
            current = set(self._read_areas())
            for region in list(self._regions):
                if not current.issuperset(region.areas):
                    self._drop_regions(region.start, region.end)
        has_faulted = faults != self._faults
        self._status, self._faults = status, faults
        for region in list(self._regions) if has_faulted else ():
            if self._is_patched(region, region.lowest, region.highest):
                self._drop_regions(region.start, region.end)

    def source(self, address: int) -> Source | None:
        region = self._region(address)
        if region is None:
            return None
        if region.volatile:
            return self._copy(region, address, _VOLATILE_CHUNK)
        start = address & -_CHUNK
        source = region.chunks.get(start)
        if source is None:
            if len(region.chunks) == _MOST_CHUNKS:
                region.chunks.clear()
            # Between bursts, another library may have taken this one's place.
            source = self._copy(region, start, _CHUNK) if self._is_still_there(region) else None
            if source is None or not self._is_still_there(region):
                self._status = b""  # so that the next check reads the mappings
                return None
            if not self.is_watched and self._is_patched(region, start, source.end):
                region.volatile = True
                return self.source(address)
            region.chunks[start] = source
            region.lowest = min(region.lowest, start)
            region.highest = max(region.highest, source.end)
        return source if address < source.end else None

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

    def take_new_sections(self) -> None:
        """Those that translation came upon."""
        while self._new_sections:
            self.add_section(self._new_sections.pop())

    def add_section(self, section: range) -> None:
        if section not in self._sections:
            self.forget(section.start, section.stop)
            self._sections.add(section)

    def _region(self, address: int) -> Region | None:
        for region in self._regions:
            if region.start <= address < region.end:
                return region
        return None

    def _drop_regions(self, start: int, end: int) -> bool:
        dropped = [each for each in self._regions if each.start < end and start < each.end]
        for region in dropped:
            self._regions.remove(region)
            if not self.is_watched and region.highest:
                self._forget_blocks(region.start, region.end)
        return bool(dropped)

    def _read_areas(self) -> list[Area]:
        areas = procfs.areas(self._tid, executable_only=True)
        if new := [area for area in areas if area not in self.announced]:
            self._announce(
                [(area, image_of(self._tid, area, self.memory).build_id) for area in new]
            )
        self.announced = set(areas)
        return areas

    def _new_region(self, areas: tuple[Area, ...]) -> Region:
        volatile = any(
            area.permissions != "r-xp" or area.path.startswith("/memfd:") for area in areas
        )
        region = Region(areas, areas[0].start, areas[-1].end, volatile)
        for area in areas:
            image = image_of(self._tid, area, self.memory)
            bias = load_bias(image.segments, area.start, area.end - area.start, area.offset)
            if bias is None:
                continue
            sections = (rseq.section_at(self.memory, bias + each) for each in image.descriptors)
            self._sections.update(filter(None, sections))
            if not self.is_watched and image.build_id_address and len(image.build_id) >= 8:
                value = int.from_bytes(image.build_id[:8], "little")
                region.witness = Witness(bias + image.build_id_address, value)
        if not self.is_watched:
            self._limit_trust(region)
        return region

    def _limit_trust(self, region: Region) -> None:
        """A library can be replaced at any time. Only one with a build id can be told apart."""
        first, witness = region.areas[0], region.witness
        if len(region.areas) > 1:
            region.volatile = True
        elif first.path == VDSO or first.inode == self._program_inode:
            region.witness = None
        elif witness is None or not self._is_still_there(region):
            region.volatile = True
        if region.volatile:
            region.witness = None

    def _is_still_there(self, region: Region) -> bool:
        witness = region.witness
        return witness is None or self.memory.words(witness.address, 1)[0] == witness.value

    @cached_property
    def _program_inode(self) -> int:
        return procfs.program_inode(self._tid)

    @cached_property
    def _pagemap(self) -> ProcFile:
        return ProcFile(self._tid, "pagemap")

    def _is_patched(self, region: Region, start: int, end: int) -> bool:
        """A page of a file that has been written to is no longer the file's."""
        start, end = max(start, region.start), min(end + LONGEST_BLOCK, region.end)
        if start >= end or region.areas[0].path == VDSO:
            return False
        entries = self._pagemap.read(start // PAGE * 8, (end - start + PAGE - 1) // PAGE * 8)
        return bool(entries[7::8].translate(None, _UNTOUCHED))

    def _copy(self, region: Region, start: int, size: int) -> Source | None:
        end = min(start + size, region.end)
        start = max(start, region.start)
        if any("r" not in area.permissions for area in region.areas):
            return None
        code = self.memory.read(start, min(end + LONGEST_BLOCK, region.end) - start)
        for section in self._sections:
            # Nothing translates a breakpoint, so a block ends where the section begins.
            first, last = max(section.start - start, 0), min(section.stop - start, len(code))
            if first < last:
                code = code[:first] + _INT3 * (last - first) + code[last:]
        if not code:
            return None
        self._copied_spans |= {start & -_SPAN, start + len(code) & -_SPAN}
        end = min(end, start + len(code))
        is_unfiled = self._is_trace and (
            region.volatile
            or any(area.path.endswith(" (deleted)") for area in region.areas)
            or self._is_patched(region, start, end)
        )
        decoder = Decoder(64, code)
        return Source(start, end, code, decoder, region.volatile, region.witness, is_unfiled)


def _adjoining(areas: list[Area]) -> list[tuple[Area, ...]]:
    cuts = [i for i, area in enumerate(areas) if i == 0 or areas[i - 1].end != area.start]
    return [tuple(areas[i:j]) for i, j in itertools.pairwise([*cuts, len(areas)])]
