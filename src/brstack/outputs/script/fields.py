"""Which fields `-F` asks for, and which of them each event can print."""

from collections.abc import Sequence
from typing import NamedTuple

from brstack.model.description import NO_TYPE, SampledEvent
from brstack.model.errors import FormatError, UsageError

STACK_FIELDS = frozenset({"brstack", "brstacksym", "brstackoff", "brstackinsn"})
_USUAL = ("comm", "tid", "cpu", "time", "period", "event", "ip", "sym", "symoff", "dso")
MEMORY_FIELDS = ("addr", "data_src", "weight", "ins_lat", "retire_lat")
ALL_FIELDS = (*_USUAL, "pid", "srcline", *sorted(STACK_FIELDS), *MEMORY_FIELDS)
_FIRST_RAW_TYPE = 4
_DUMMY = 1, 9

# What a sample must hold, in any one of these forms, for a field to be printed.
_NEEDS = {
    "pid": ("tid",),
    "tid": ("tid",),
    "cpu": ("cpu",),
    "time": ("time",),
    "ip": ("ip",),
    "addr": ("addr",),
    "data_src": ("data_src",),
    "weight": ("weight", "weight_struct"),
    "ins_lat": ("weight_struct",),
    "retire_lat": ("weight_struct",),
}


class Fields(NamedTuple):
    """Fields asked for by name. With `keeps_usual`, the usual ones not `removed` are added."""

    named: frozenset[str] = frozenset()
    removed: frozenset[str] = frozenset()
    keeps_usual: bool = True

    @classmethod
    def parse(cls, lists: Sequence[str]) -> "Fields":
        """Reads each `-F` in turn: a plain list replaces, and `+field` or `-field` amends."""
        named: set[str] = set()
        removed: set[str] = set()
        keeps_usual = True
        for text in lists:
            words = [word.strip() for word in text.split(",") if word.strip()]
            amendments = sum(word[0] in "+-" for word in words)
            if not words or 0 < amendments < len(words):
                raise UsageError(f"-F {text!r}: give a list of fields, or only +field and -field")
            if not amendments:
                named, removed, keeps_usual = set(), set(), False
            for word in words:
                name = _known(word[1:] if amendments else word)
                (removed if word[0] == "-" else named).add(name)
                (named if word[0] == "-" else removed).discard(name)
        if not keeps_usual:
            for field, base in ("symoff", "sym"), ("srcline", "ip"):
                if field in named and base not in named:
                    raise UsageError(f"the {field} field needs the {base} field too")
        return cls(frozenset(named), frozenset(removed), keeps_usual)

    def check(self, events: Sequence[SampledEvent]) -> None:
        """Refuses a field that was asked for by name if no event has it."""
        for field in sorted(self.named):
            if not any(_holds(event, field) for event in events):
                # perf2bolt looks for these very words.
                raise FormatError(
                    f"Samples for '{events[0].name}' event do not have {_NEEDS[field][0].upper()} "
                    f"attribute set. Cannot print '{field}' field."
                )

    def of(self, event: SampledEvent) -> frozenset[str]:
        usual = (*_USUAL, *MEMORY_FIELDS) if event.type >= _FIRST_RAW_TYPE else _USUAL
        # perf does not ask what the dummy event holds, which only carries mappings and names.
        held = {field for field in usual if _holds(event, field)}
        held |= set(_USUAL) if (event.type, event.config) == _DUMMY else set()
        if event.type == NO_TYPE:
            held &= event.fields | {"sym", "symoff", "dso"}
        return self.named | held - self.removed if self.keeps_usual else self.named


def _holds(event: SampledEvent, field: str) -> bool:
    return field not in _NEEDS or not event.fields.isdisjoint(_NEEDS[field])


def _known(name: str) -> str:
    if name not in ALL_FIELDS:
        raise UsageError(f"unknown field {name!r}; the fields are {', '.join(ALL_FIELDS)}")
    return name
