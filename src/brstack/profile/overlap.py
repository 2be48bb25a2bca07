"""Compares how two profiles share out their branches."""

from typing import NamedTuple

from brstack.profile.counts import BinaryNumbers, Profile, renumbered
from brstack.util.rows import Rows


class Overlap(NamedTuple):
    """`value` is the sum over all keys of the smaller of the two shares, from 0 to 1.

    `rows` hold a key and its count in each profile. Those whose share moved most come first.
    """

    value: float
    rows: Rows
    totals: tuple[int, int]


def overlap(first: Rows, second: Rows) -> Overlap:
    """Takes two tables of a key and a count, neither of them empty."""
    width = first.width - 1
    rows = Rows.join(first, _zeros(first)) + Rows.join(
        second.select(*range(width)), _zeros(second), second.select(width)
    )
    rows = rows.summed(width)
    totals = first.total(width), second.total(width)
    scale = totals[0] * totals[1]
    counts = rows.select(width, width + 1)
    # Whole numbers keep the result exact, so that equal profiles overlap by exactly 1.
    moves = [abs(a * totals[1] - b * totals[0]) for a, b in counts]
    ranks = Rows.of([(move << 62) // scale for move in moves])
    rows = Rows.join(rows, ranks).sorted(width + 2, descending=True)
    return Overlap(1 - sum(moves) / (2 * scale), rows.select(*range(width + 2)), totals)


def _zeros(rows: Rows) -> Rows:
    return Rows(1, bytearray(8 * len(rows)))


def with_common_binaries(first: Profile, second: Profile) -> tuple[Profile, Profile]:
    """The same profiles, with one list of binaries.

    A binary whose id only one of them recorded is matched by its path.
    """
    ids = {b.path: b.build_id for b in first.binaries + second.binaries if b.build_id}
    numbers = BinaryNumbers()
    tables = [
        renumbered(
            profile.traces,
            [b._replace(build_id=b.build_id or ids.get(b.path, b"")) for b in profile.binaries],
            numbers,
        )
        for profile in (first, second)
    ]
    binaries = tuple(numbers.binaries)
    return (
        first._replace(binaries=binaries, traces=tables[0]),
        second._replace(binaries=binaries, traces=tables[1]),
    )
