"""Groups branches by perf's sort keys."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from brstack.model import branch
from brstack.model.branch import TYPE_BITS, Branch
from brstack.model.errors import UsageError
from brstack.profile.counts import CONTEXT_SHIFT, SOURCE, TARGET
from brstack.profile.symbolizer import IN_SYMBOL, Symbolizer, labels, type_name
from brstack.util.numbering import Numbering
from brstack.util.rows import ALL_BITS, Rows, Tally

Value = str | int | float | None

# What a sample says of all its branches.
SAMPLE_KEYS = ("event", "comm", "pid", "tgid", "cpu")
_ENDS = {"from": SOURCE, "to": TARGET}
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


def detail_mask(keys: Sequence[str]) -> int:
    """The bits of the flag word that these keys need."""
    masks = [FLAG_KEYS[key].mask for key in keys if key in FLAG_KEYS]
    return sum(masks) | (TYPE_BITS if "type" in keys else 0)


class Grouping:
    """Sums edges, a part at a time, into one row for each combination of the keys' values."""

    def __init__(self, keys: Sequence[str], symbolizer: Symbolizer) -> None:
        self._symbolizer = symbolizer
        self._values: Numbering[Value] = Numbering()
        # A symbol or an address takes several columns, so that only those shown need be named.
        self._columns = {
            key: tuple(f"{key}.{name}" for name in IN_SYMBOL) if _is_in_symbol(key) else (key,)
            for key in keys
        }
        self._names = (*chain(*self._columns.values()), "count")
        self._tally = Tally(self._names, ("count",))

    def add(self, edges: Rows, contexts: Sequence[Any] = ()) -> None:
        """Each context is a tuple of the values of the keys that are in SAMPLE_KEYS."""
        columns = [self._column(key, edges, contexts) for key in self._columns]
        self._tally.add(Rows.join(*columns, edges["count"]).named(*self._names))

    def finish(self) -> Rows:
        """The groups, most frequent first."""
        return self._tally.rows().sorted("count", descending=True)

    def note_overloads(self, groups: Rows) -> None:
        for key, columns in self._columns.items():
            if key.startswith("symbol_"):
                self._symbolizer.note_overloads(groups[columns].named(*IN_SYMBOL))

    def values(self, groups: Rows) -> dict[str, Sequence[Value]]:
        """Each key's value in each of the groups."""
        result: dict[str, Sequence[Value]] = {}
        self.note_overloads(groups)
        for key, columns in self._columns.items():
            if key.startswith("symbol_"):
                result[key] = self._symbolizer.function_names(groups[columns].named(*IN_SYMBOL))
            elif key.startswith("addr_"):
                result[key] = self._symbolizer.offset_names(groups[columns].named(*IN_SYMBOL))
            else:
                result[key] = labels(groups[key], self._values.values.__getitem__)
        return result

    def _column(self, key: str, edges: Rows, contexts: Sequence[Any]) -> Rows:
        number, symbolizer = self._values, self._symbolizer
        if key in SAMPLE_KEYS:
            at = [each for each in self._columns if each in SAMPLE_KEYS].index(key)
            numbers = edges["detail"].bits(CONTEXT_SHIFT, ALL_BITS)
            return numbers.map(lambda context: number(contexts[context][at]))
        if key in FLAG_KEYS:
            mask, label = FLAG_KEYS[key]
            flags = edges["detail"].bits(0, mask)
            return flags.map(lambda word: number(label(Branch(0, 0, word))))
        if key == "type":
            return symbolizer.types(edges).map(lambda kind: number(type_name(kind)))
        what, _, end = key.partition("_")
        binary, offset = _ENDS[end]
        if what == "dso":
            return edges[binary].map(lambda each: number(symbolizer.dso(each)))
        if what == "srcline":
            return edges[binary, offset].map(lambda *at: number(symbolizer.source_line(*at)))
        if what == "symbol":
            return symbolizer.functions(edges[binary, offset])
        return symbolizer.locate(edges[binary, offset])[IN_SYMBOL]


def _is_in_symbol(key: str) -> bool:
    return key.startswith(("symbol_", "addr_"))
