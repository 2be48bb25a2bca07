"""Finds restartable sequences. The kernel aborts only the original, so a copy must never run."""

from brstack.engines.software.tracing import ptrace
from brstack.engines.software.tracing.memory import Memory

_LONGEST = 4096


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
