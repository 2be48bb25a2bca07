"""Groups branches by perf's sort keys."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from brstack.model import branch
from brstack.model.branch import TYPE_BITS, Branch
from brstack.model.errors import UsageError
from brstack.profile.counts import (
    CONTEXT_SHIFT,
    COUNT,
    DETAIL,
    SOURCE,
    SOURCE_BINARY,
    TARGET,
    TARGET_BINARY,
)
from brstack.profile.symbolizer import Numbering, Symbolizer, labels, type_name
from brstack.util.rows import ALL_BITS, Rows, Tally

Value = str | int | float | None

# What a sample says of all its branches.
SAMPLE_KEYS = ("event", "comm", "pid", "tgid", "cpu")
_ENDS = {"from": (SOURCE_BINARY, SOURCE), "to": (TARGET_BINARY, TARGET)}
PLACE_KEYS = tuple(
    f"{what}_{end}" for what in ("dso", "symbol", "addr", "srcline") for end in _ENDS
)


class _Flag(NamedTuple):
    mask: int
    label: Callable[[Branch], Value]


def _prediction(entry: Branch) -> str:
    return "Y" if entry.mispredicted else "N" if entry.predicted else "N/A"


FLAG_KEYS = {
    "mispredict": _Flag(branch.MISPREDICTED | branch.PREDICTED, _prediction),
    "in_tx": _Flag(branch.IN_TRANSACTION, lambda entry: "T" if entry.in_transaction else "."),
    "abort": _Flag(branch.ABORT, lambda entry: "A" if entry.abort else "."),
    "cycles": _Flag(0xFFFF << branch.CYCLES_SHIFT, lambda entry: entry.cycles or None),
    "spec": _Flag(3 << branch.SPECULATION_SHIFT, lambda entry: entry.speculation.name),
    "priv": _Flag(7 << branch.PRIVILEGE_SHIFT, lambda entry: entry.privilege.name),
}

KEYS = (*SAMPLE_KEYS, *PLACE_KEYS, "type", *FLAG_KEYS)
# A merged profile keeps only these.
PROFILE_KEYS = (*PLACE_KEYS, "type")

# In perf's branch view, a plain `dso` or `symbol` is the target's.
_ALIASES = {
    "dso": "dso_to",
    "symbol": "symbol_to",
    "sym": "symbol_to",
    "sym_from": "symbol_from",
    "sym_to": "symbol_to",
    "tid": "pid",
}


def parse_keys(keys: str | Sequence[str], default: Sequence[str]) -> list[str]:
    """As in perf, a list that starts with `+` adds to the default."""
    text = (keys if isinstance(keys, str) else ",".join(keys)).strip().lower()
    words = [*(default if text.startswith("+") else ()), *text.removeprefix("+").split(",")]
    result = list(dict.fromkeys(_ALIASES.get(word.strip(), word.strip()) for word in words))
    for key in result:
        if key not in KEYS:
            raise UsageError(f"unknown sort key {key!r}; the keys are {', '.join(KEYS)}")
    return result


def flag_mask(keys: Sequence[str]) -> int:
    """The bits of the flag word that these keys need."""
    masks = [FLAG_KEYS[key].mask for key in keys if key in FLAG_KEYS]
    return sum(masks) | (TYPE_BITS if "type" in keys else 0)


class Grouping:
    """Sums traces, a part at a time, into one row for each combination of the keys' values."""

    def __init__(self, keys: Sequence[str], places: Symbolizer) -> None:
        self._places = places
        self._values: Numbering[Value] = Numbering()
        self._widths = {key: 3 if key.startswith(("symbol_", "addr_")) else 1 for key in keys}
        self._key_width = sum(self._widths.values())
        self._tally = Tally(self._key_width, self._key_width + 1)

    def add(self, traces: Rows, contexts: Sequence[dict[str, Value]] = ()) -> None:
        columns = [self._column(key, traces, contexts) for key in self._widths]
        self._tally.add(Rows.join(*columns, traces.select(COUNT)))

    def finish(self) -> Rows:
        """The groups, most frequent first. The last column is the count."""
        return self._tally.rows().sorted(self._key_width, descending=True)

    def columns(self, groups: Rows) -> dict[str, Sequence[Value]]:
        """Each key's value in each of the groups."""
        result: dict[str, Sequence[Value]] = {}
        first = 0
        for key, width in self._widths.items():
            words = groups.select(*range(first, first + width))
            first += width
            if key.startswith("symbol_"):
                result[key] = self._places.function_names(words)
            elif key.startswith("addr_"):
                result[key] = self._places.offset_names(words)
            else:
                result[key] = labels(words, self._values.values.__getitem__)
        return result

    def _column(self, key: str, traces: Rows, contexts: Sequence[dict[str, Value]]) -> Rows:
        number = self._values
        if key in SAMPLE_KEYS:
            numbers = traces.select(DETAIL).bits(CONTEXT_SHIFT, ALL_BITS)
            return numbers.map(lambda context: number(contexts[context][key]))
        if key in FLAG_KEYS:
            mask, label = FLAG_KEYS[key]
            flags = traces.select(DETAIL).bits(0, mask)
            return flags.map(lambda word: number(label(Branch(0, 0, word))))
        if key == "type":
            return self._places.types(traces).map(lambda kind: number(type_name(kind)))
        what, _, end = key.partition("_")
        places = traces.select(*_ENDS[end])
        if what == "dso":
            return places.select(0).map(lambda binary: number(self._places.dso(binary)))
        if what == "srcline":
            return places.map(lambda *place: number(self._places.source_line(*place)))
        if what == "symbol":
            return self._places.functions(places)
        return self._places.locate(places).select(0, 1, 2)
