"""Reads `-e`: the event whose overflow triggers each sample, spelled as perf spells it."""

import re
from typing import NamedTuple

from brstack.engines.hardware.host import Pmu, number_list, read_setting
from brstack.formats.perf_data.event_names import GENERIC_NAMES
from brstack.model.errors import UnsupportedError, UsageError
from brstack.model.filters import BranchFilter

_HARDWARE = 0
_GENERIC = {name: config for config, name in enumerate(GENERIC_NAMES[_HARDWARE].split())}
_GENERIC |= {"cpu-cycles": _GENERIC["cycles"], "branch-instructions": _GENERIC["branches"]}
_CONFIGS = ("config", "config1", "config2")
_LEVELS = {"u": BranchFilter.U, "k": BranchFilter.K, "h": BranchFilter.HV}
_SYNTAX = re.compile(
    r"(?:(?P<pmu>\w+)/(?P<terms>[\w=,.-]+)/:?|(?P<name>[\w.-]+)(?::|$))(?P<modifiers>\w*)"
)


class Encoding(NamedTuple):
    """The numbers in a perf_event_attr that select an event on one PMU."""

    pmu: Pmu
    type: int
    config: int
    config1: int = 0
    config2: int = 0


class Trigger(NamedTuple):
    """The event that triggers samples, such as `cycles:u`, with an encoding for each kind of core.

    `precisions` are the values of precise_ip to try, best first.
    """

    name: str
    encodings: tuple[Encoding, ...]
    levels: BranchFilter
    precisions: tuple[int, ...]


def parse_event(text: str, pmus: tuple[Pmu, ...]) -> Trigger:
    match = _SYNTAX.fullmatch(text)
    if not match:
        raise UsageError(f"cannot read {text!r} as one event: give NAME, rHEX or PMU/TERMS/")
    modifiers = match["modifiers"]
    if set(modifiers) - set("ukhpP") or modifiers.count("p") > 3:
        raise UsageError(f"cannot read the modifiers of {text!r}: give u, k, h, p, pp, ppp or P")
    if match["pmu"]:
        chosen = [pmu for pmu in pmus if pmu.name == match["pmu"]]
        if not chosen:
            names = ", ".join(pmu.name for pmu in pmus)
            raise UnsupportedError(f"{match['pmu']} is not a core PMU here; there is {names}")
        encodings = [_from_terms(match["terms"], chosen[0])]
    else:
        encodings = [_from_name(match["name"], pmu, len(pmus) > 1) for pmu in pmus]
    levels = BranchFilter(sum(level for letter, level in _LEVELS.items() if letter in modifiers))
    precisions = (3, 2, 1, 0) if "P" in modifiers else (modifiers.count("p"),)
    return Trigger(text, tuple(encodings), levels, precisions)


def _from_name(name: str, pmu: Pmu, is_hybrid: bool) -> Encoding:
    if name in _GENERIC:
        return Encoding(pmu, _HARDWARE, _GENERIC[name] | (pmu.type << 32 if is_hybrid else 0))
    if re.fullmatch(r"r[0-9a-fA-F]{1,16}", name):
        return Encoding(pmu, pmu.type, int(name[1:], 16))
    if name in ("cpu-clock", "task-clock"):
        raise UnsupportedError(f"the kernel gives {name} no branch stack: use -e cycles")
    if not read_setting(f"{pmu.folder}/events/{name}"):
        raise UsageError(
            f"unknown event {name!r}: give a generic one such as cycles or branches, one in "
            f"{pmu.folder}/events, or the encoding that `perf list --details` shows"
        )
    return _from_terms(name, pmu)


def _from_terms(terms: str, pmu: Pmu) -> Encoding:
    words = dict.fromkeys(_CONFIGS, 0)
    for term in terms.split(","):
        for part in (read_setting(f"{pmu.folder}/events/{term}") or term).split(","):
            field, _, value = part.partition("=")
            place = f"{field}:0-63" if field in words else _format_of(field, pmu)
            word, _, bits = place.partition(":")
            if word not in words:
                raise UsageError(f"{pmu.name} has no event or field {field!r}")
            words[word] |= _deposit(part, value or "1", number_list(bits))
    return Encoding(pmu, pmu.type, *words.values())


def _format_of(field: str, pmu: Pmu) -> str:
    return read_setting(f"{pmu.folder}/format/{field}")


def _deposit(term: str, digits: str, bits: tuple[int, ...]) -> int:
    """Spreads a number over a field's bits, which need not be adjacent."""
    try:
        value = int(digits, 16 if digits.lower().startswith("0x") else 10)
    except ValueError:
        raise UsageError(f"{term} needs a number") from None
    if value >> len(bits):
        raise UsageError(f"{term} does not fit in {len(bits)} bits")
    return sum((value >> index & 1) << bit for index, bit in enumerate(bits))
