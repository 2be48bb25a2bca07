"""What llvm-profgen will make of each address of a binary, when it unwinds a sample."""

import os
from enum import IntFlag

from brstack.model.branch import CALLS, RETURNS
from brstack.outputs.optimisers.text import EXTERNAL, PAGE_MASK
from brstack.profile.one_binary import BinaryCounts
from brstack.symbols.elf import SHF_EXECINSTR, Elf
from brstack.symbols.spaces import AddressSpaces
from brstack.util.rows import ALL_BITS, Rows
from brstack.util.text import printable


class Fact(IntFlag):
    CALLS = 1
    RETURNS = 2
    BEGINS_FUNCTION = 4
    # A function's first two instructions, a return, or the instruction before a return.
    IN_PROLOGUE_OR_EPILOGUE = 8


class CodeFacts:
    """`spaces` must be set to those of the recording that is being read."""

    spaces: AddressSpaces

    def __init__(self, counts: BinaryCounts, elf: Elf) -> None:
        self._counts, self._image = counts, counts.image
        # llvm-profgen does not read the PLT.
        code = (s for s in elf.sections if s.flags & SHF_EXECINSTR and ".plt" not in s.name)
        self._sections = sorted((s.offset, s.offset + s.size, s.address) for s in code)

    def extent(self, pid: int, address: int) -> tuple[int, int, bool, int]:
        """The first and last address of some code around this one, and whether it is the binary's.

        If so, the last number is how far that code lies above its addresses in the ELF file.
        """
        first, last, region = self.spaces.of(pid).extent(address)
        if region is not None and region.image.binary.identity == self._counts.binary.identity:
            for start, end, linked in self._sections:
                start, end = region.base + start & ALL_BITS, region.base + end & ALL_BITS
                if address < start:
                    last = min(last, start - 1)
                elif address >= end:
                    first = max(first, end)
                else:
                    return max(first, start), min(last, end - 1), True, start - linked & ALL_BITS
        return first, last, False, 0

    def fact(self, address: int) -> int:
        """The `Fact`s of the instruction at an ELF address, with its size shifted left by 8."""
        (offset,) = self._counts.offsets(Rows.of([address])).words
        instruction = self._image.instruction(offset, "")
        if address == EXTERNAL or instruction is None:
            return 0
        start = self._image.symbols.start(self._image.symbols.find(offset))
        first = self._image.instruction(start, "")
        following = self._image.instruction(offset + instruction.size, "")
        is_early = offset in (start, start + (first.size if first else 0))
        is_late = instruction.type in RETURNS or bool(following and following.type in RETURNS)
        return int(
            instruction.size << 8
            | Fact.CALLS * (instruction.type in CALLS)
            | Fact.RETURNS * (instruction.type in RETURNS)
            | Fact.BEGINS_FUNCTION * (offset == start)
            | Fact.IN_PROLOGUE_OR_EPILOGUE * (is_early or is_late)
        )


def mapping_line(elf: Elf) -> bytes:
    """Tells llvm-profgen that the code lay at the ELF file's own addresses."""
    code = next(segment for segment in elf.segments if segment.executable)
    start, name = code.address & PAGE_MASK, printable(os.path.basename(elf.name))
    place = f"{start:#x}({code.address + code.file_size - start:#x}) @ {code.offset & PAGE_MASK:#x}"
    return f"PERF_RECORD_MMAP2 1/1: [{place} 00:00 0 0]: r-xp /{name}\n".encode()
