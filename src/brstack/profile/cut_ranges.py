"""Joins the ranges that an engine had to count in pieces."""

from collections import Counter, defaultdict

from brstack.util.rows import ALL_BITS, Rows, shift_table


def joined(pieces: Rows, ranges: Rows, landings: Rows) -> Rows:
    """The ranges, with each piece put before one that starts at its next byte, or else left whole.

    Both have a `binary`, `start`, `end` and `count`. `landings` are the places that branches led
    to, with their counts: so many of the ranges that start there go on from no piece.
    """
    if not len(pieces):
        return ranges
    after = pieces["end"].shifted(shift_table([(0, ALL_BITS, 1)]))
    joints = Rows.join(pieces["binary"], start=after).summing()

    def at_joints(rows: Rows) -> Rows:
        _, numbers = (joints + rows[rows.columns[:2]].named(*joints.columns)).distinct()
        return Rows(("is_there",), numbers.data[8 * len(joints) :]).between(0, len(joints) - 1)

    ends: defaultdict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    is_joint = at_joints(ranges)
    for binary, start, end, count in ranges.where(is_joint):
        ends[binary, start][end] += count
    landed = {row[:2]: row[2] for row in landings.where(at_joints(landings)).summing("count")}
    # From the highest down, so that what a piece goes on to is already whole.
    for binary, start, end, count in pieces.sorted("end", descending=True):
        own, following = ends[binary, start], ends[binary, end + 1]
        linked = max(min(count, following.total() - landed.get((binary, end + 1), 0)), 0)
        own[end] += count - linked
        for last, times in following.items():
            moved = min(linked, times)
            following[last] -= moved
            own[last] += moved
            linked -= moved
    rows = ((*place, end, n) for place, each in ends.items() for end, n in each.items() if n)
    new = Rows.of((word for row in rows for word in row), ranges.columns)
    return ranges.where(is_joint.equals(0)) + new
