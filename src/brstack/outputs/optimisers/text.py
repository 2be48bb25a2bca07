"""Writes the text profiles that BOLT, llvm-profgen and AutoFDO read.

Addresses are bare hexadecimal, and a range includes its end.
"""

from brstack.profile.one_binary import OUTSIDE, BinaryCounts
from brstack.symbols.elf import Elf
from brstack.util.rows import ALL_BITS, Rows, shift_table

PAGE_MASK = ~0xFFF
# llvm-profgen's address for anything outside the binary.
EXTERNAL = 1


def bolt_text(counts: BinaryCounts, elf: Elf) -> bytes:
    """`B` is a branch. `F` is a range entered from inside its function, and `f` from outside.

    BOLT takes an `f` that begins just after a call as the call's own fall-through.
    """
    entered = counts.entered_ranges
    from_outside = _in_different_functions(counts, entered["source"], entered["start"])
    ranges = entered["start", "end", "count"]
    return b"".join(
        (
            counts.edges.format(b"B %x %x %d %d\n"),
            ranges.where(from_outside.equals(0)).summing("count").format(b"F %x %x %d\n"),
            ranges.where(from_outside).summing("count").format(b"f %x %x %d\n"),
        )
    )


def llvm_text(counts: BinaryCounts, elf: Elf) -> bytes:
    """A branch from outside is kept, since it counts towards its function's entries."""
    base = next(segment.address for segment in elf.segments if segment.executable) & PAGE_MASK
    shifts = shift_table([(OUTSIDE, 1, EXTERNAL - base), (0, ALL_BITS, -base)])
    return _ranges(counts, shifts) + _edges(counts.edges, shifts)


def autofdo_text(counts: BinaryCounts, elf: Elf, is_old: bool) -> bytes:
    """AutoFDO takes file offsets. Before 0.20 it took distances from the lowest address."""
    if is_old:
        shifts = shift_table([(0, ALL_BITS, -elf.segments[0].address)])
    else:
        shifts = shift_table((s.address, s.file_size, s.offset - s.address) for s in elf.segments)
    edges = counts.edges.where(counts.edges["source"])
    no_sampled_addresses = b"0\n"
    return _ranges(counts, shifts) + no_sampled_addresses + _edges(edges, shifts)


def _edges(edges: Rows, shifts: Rows) -> bytes:
    edges = edges.where(edges["target"])
    moved = Rows.join(edges["source", "target"].shifted(shifts), edges["count"])
    return b"%d\n" % len(moved) + moved.format(b"%x->%x:%d\n")


def _ranges(counts: BinaryCounts, shifts: Rows) -> bytes:
    # Hardware hides signals, so a range can lead from the interrupted code into a handler. BOLT
    # rejects such a range; these tools would count every function in between as executed.
    ranges = counts.ranges
    ranges = ranges.where(_in_different_functions(counts, ranges["start"], ranges["end"]).equals(0))
    moved = Rows.join(ranges["start", "end"].shifted(shifts), ranges["count"])
    return b"%d\n" % len(moved) + moved.format(b"%x-%x:%d\n")


def _in_different_functions(counts: BinaryCounts, first: Rows, second: Rows) -> Rows:
    return counts.functions(first).differs(counts.functions(second))
