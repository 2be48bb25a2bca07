"""The results of `diff`."""

from collections.abc import Iterator, Mapping, Sequence

from brstack.outputs.table import Report

_LISTED = 10


class Difference(Report):
    """The result of `diff`: a report whose first rows are those that changed most.

    Of two exact inputs, `only_in_a` and `only_in_b` name the functions that ran in just one, the
    busiest first. `failure` says why the check of `fail_above` failed, and is otherwise empty.
    """

    only_in_a: Sequence[str] | None = None
    only_in_b: Sequence[str] | None = None
    failure = ""

    @property
    def overlap(self) -> float:
        """The sum over all rows of the smaller of the two shares: 1 if equal, 0 if disjoint."""
        return float(self.facts["overlap_percent"] or 0) / 100

    def _notes(self) -> Iterator[str]:
        for side, names in ("a", self.only_in_a), ("b", self.only_in_b):
            if names:
                more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
                yield f"ran only in {side}: {', '.join(names[:_LISTED])}{more}"

    def _json_head(self) -> Mapping[str, object]:
        more = {"only_in_a": self.only_in_a, "only_in_b": self.only_in_b}
        return {**super()._json_head(), **more, "failure": self.failure or None}
