"""Compares how two profiles share out their branches, for `diff`."""

from typing import NamedTuple

from brstack.model.embedded import EmbeddedFiles
from brstack.profile.counts import BinaryNumbers, FunctionNames, Profile, add_names
from brstack.util.rows import VALUE, Rows


class Overlap(NamedTuple):
    """How alike two tables of counts are."""

    # The sum over all keys of the smaller of the two shares, from 0 to 1.
    value: float
    # Each key, with its `count_a` and `count_b`. Those whose share moved most come first.
    rows: Rows
    totals: tuple[int, int]


def overlap(first: Rows, second: Rows) -> Overlap:
    """Takes two tables of a key and then a `count`, neither of them empty."""
    key = first.columns[:-1]
    rows = Rows.join(first[key], count_a=first["count"], count_b=_zeros(first))
    rows += Rows.join(second[key], count_a=_zeros(second), count_b=second["count"])
    rows = rows.summing("count_a", "count_b")
    totals = first.total("count"), second.total("count")
    scale = totals[0] * totals[1]
    # Whole numbers keep the result exact, so that equal profiles overlap by exactly 1.
    moves = [abs(a * totals[1] - b * totals[0]) for a, b in rows["count_a", "count_b"]]
    ranks = Rows.of([(move << 62) // scale for move in moves])
    rows = Rows.join(rows, rank=ranks).sorted("rank", descending=True)
    return Overlap(1 - sum(moves) / (2 * scale), rows, totals)


def _zeros(rows: Rows) -> Rows:
    return Rows(VALUE, bytearray(8 * len(rows)))


def with_common_binaries(*profiles: Profile) -> list[Profile]:
    """The same profiles, with one list of binaries.

    A binary whose id only one of them recorded is matched by its path.
    """
    ids = {b.path: b.build_id for profile in profiles for b in profile.binaries if b.build_id}
    numbers, embedded, results = BinaryNumbers(), EmbeddedFiles(), []
    names: FunctionNames = {}
    for profile in profiles:
        known = [
            b if b.build_id or b.checksum else b._replace(build_id=ids.get(b.path, b""))
            for b in profile.binaries
        ]
        results.append(numbers.renumbered(profile._replace(binaries=tuple(known))))
        embedded.update(profile.embedded)
        add_names(names, profile)
    binaries = results[-1].binaries
    return [each._replace(binaries=binaries, embedded=embedded, names=names) for each in results]
