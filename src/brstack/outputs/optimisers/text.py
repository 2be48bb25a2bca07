"""The three text formats. Addresses are bare hexadecimal, and a range includes its end."""

from brstack.profile.one_binary import OUTSIDE, BinaryCounts
from brstack.symbols.elf import Elf
from brstack.util.rows import ALL_BITS, Rows

_PAGE_MASK = ~0xFFF
# llvm-profgen's address for anything outside the binary.
_EXTERNAL = 1


def bolt_text(counts: BinaryCounts, elf: Elf) -> bytes:
    """`B` is a branch. `F` is a range entered from inside its function, and `f` from outside.

    BOLT takes an `f` that begins just after a call as the call's own fall-through.
    """
    ended = counts.traces.where(counts.traces.select(2))
    outside = _in_different_functions(counts, ended.select(0), ended.select(1))
    ranges = ended.select(1, 2, 3)
    return b"".join(
        (
            counts.edges.format(b"B %x %x %d %d\n"),
            ranges.where(outside.between(0, 0)).summed(2).format(b"F %x %x %d\n"),
            ranges.where(outside).summed(2).format(b"f %x %x %d\n"),
        )
    )


def llvm_text(counts: BinaryCounts, elf: Elf) -> bytes:
    """A branch from outside is kept, since it counts towards its function's entries."""
    base = next(segment.address for segment in elf.segments if segment.executable) & _PAGE_MASK
    shifts = _shifts((OUTSIDE, 1, _EXTERNAL - base), (0, ALL_BITS, -base))
    edges = counts.edges.where(counts.edges.select(1))
    return _ranges(counts, shifts) + _table(edges, shifts, b"%x->%x:%d\n")


def autofdo_text(counts: BinaryCounts, elf: Elf) -> bytes:
    shifts = _shifts((0, ALL_BITS, -elf.segments[0].address))
    edges = counts.edges.where(counts.edges.select(1))
    edges = edges.where(edges.select(0))
    no_sampled_addresses = b"0\n"
    return _ranges(counts, shifts) + no_sampled_addresses + _table(edges, shifts, b"%x->%x:%d\n")


def _ranges(counts: BinaryCounts, shifts: Rows) -> bytes:
    # Hardware hides signals, so a range can lead from the interrupted code into a handler. BOLT
    # rejects such a range; these tools would count every function in between as executed.
    ranges = counts.ranges
    strays = _in_different_functions(counts, ranges.select(0), ranges.select(1))
    return _table(ranges.where(strays.between(0, 0)), shifts, b"%x-%x:%d\n")


def _in_different_functions(counts: BinaryCounts, first: Rows, second: Rows) -> Rows:
    return counts.functions(first).differs(counts.functions(second))


def _shifts(*spans: tuple[int, int, int]) -> Rows:
    return Rows.of((word & ALL_BITS for span in spans for word in span), 3)


def _table(rows: Rows, shifts: Rows, template: bytes) -> bytes:
    moved = Rows.join(rows.select(0, 1).shifted(shifts), rows.select(2))
    return b"%d\n" % len(rows) + moved.format(template)
