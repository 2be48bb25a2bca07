"""Finds restartable sequences. The kernel aborts only the original, so a copy must never run."""

from collections.abc import Iterable

from brstack.engines.software.backend import machine_code
from brstack.engines.software.tracing import ptrace
from brstack.engines.software.tracing.memory import Memory

_LONGEST = 4096
# How far before a critical section its descriptor's address may be taken.
_ARMING_DISTANCE = 256


def section_at(memory: Memory, descriptor: int) -> range | None:
    """The code that a `struct rseq_cs` covers, if that is what lies at the address."""
    version_and_flags, start, size, abort = memory.words(descriptor, 4)
    is_descriptor = version_and_flags & 0xFFFF_FFF8_FFFF_FFFF == 0 and 0 < size < _LONGEST
    if is_descriptor and start and abs(abort - start) < 1 << 31:
        return range(start, start + size)
    return None


def armed_section(tid: int, memory: Memory) -> range | None:
    """The section that a stopped thread last told the kernel about."""
    area = ptrace.rseq_area(tid)
    descriptor = memory.words(area + 8, 1)[0] if area else 0
    return section_at(memory, descriptor) if descriptor else None


class CriticalSections:
    """Those that are known in one process."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.known: set[range] = set()
        # Translation has come upon these, and may already have copied them.
        self.found: set[range] = set()

    def read(self, descriptors: Iterable[int]) -> None:
        self.known.update(filter(None, (section_at(self._memory, each) for each in descriptors)))

    def forget(self, start: int, end: int) -> None:
        self.known -= {each for each in self.known if start <= each.start < end}

    def is_armed_at(self, address: int, operand: int) -> bool:
        """Whether the instruction at `address` takes the address of a descriptor."""
        section = section_at(self._memory, operand)
        if section is None or not 0 < section.start - address < _ARMING_DISTANCE:
            return False
        self.found |= {section} - self.known
        return True

    def any_follows(self, address: int) -> bool:
        sections = self.known | self.found
        return any(each.start - _ARMING_DISTANCE < address < each.stop for each in sections)

    def any_starts_in(self, start: int, end: int) -> bool:
        return any(start <= each.start < end for each in self.known)

    def hidden(self, code: bytes, start: int) -> bytes:
        """Nothing translates a breakpoint, so a block of this code ends where a section begins."""
        for section in self.known:
            first, last = max(section.start - start, 0), min(section.stop - start, len(code))
            if first < last:
                code = code[:first] + machine_code.BREAKPOINT * (last - first) + code[last:]
        return code
