"""The name that perf gives an event whose file does not name it."""

from brstack.formats.perf_data.abi import AttrFlag
from brstack.formats.perf_data.attr import Attr

_HARDWARE, _SOFTWARE, _RAW = 0, 1, 4
GENERIC_NAMES = {
    _HARDWARE: "cycles instructions cache-references cache-misses branches branch-misses "
    "bus-cycles stalled-cycles-frontend stalled-cycles-backend ref-cycles",
    _SOFTWARE: "cpu-clock task-clock page-faults context-switches cpu-migrations minor-faults "
    "major-faults alignment-faults emulation-faults dummy",
}
_LEVELS = {"k": AttrFlag.EXCLUDE_KERNEL, "u": AttrFlag.EXCLUDE_USER, "h": AttrFlag.EXCLUDE_HV}
_SIDES = {"H": AttrFlag.EXCLUDE_HOST, "G": AttrFlag.EXCLUDE_GUEST}


def default_name(attr: Attr) -> str:
    known = GENERIC_NAMES.get(attr.type, "").split()
    if attr.config < len(known):
        name = known[attr.config]
    elif attr.type == _RAW:
        name = f"raw {attr.config:#x}"
    else:
        return f"unknown attr type: {attr.type}"
    modifiers = _modifiers(attr.flags)
    return f"{name}:{modifiers}" if modifiers else name


def _modifiers(flags: int) -> str:
    def included(exclusions: dict[str, int]) -> str:
        return "".join(letter for letter, excluded in exclusions.items() if not flags & excluded)

    restricted = flags & sum(_LEVELS.values())
    precision = "p" * (flags >> AttrFlag.PRECISE_SHIFT & 3)
    names_sides = bool(flags & AttrFlag.EXCLUDE_GUEST) == bool(restricted or precision)
    sides = included(_SIDES) if names_sides or flags & AttrFlag.EXCLUDE_HOST else ""
    return (included(_LEVELS) if restricted else "") + precision + sides
