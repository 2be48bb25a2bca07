"""Which function a user means, or else what they may have meant."""

import re

from brstack.model.errors import UsageError
from brstack.profile.functions import Function, FunctionStats, FunctionTable
from brstack.symbols.elf_symbols import symbol_address
from brstack.symbols.image import ElfImage

_LISTED = 8
# How many of the hottest functions are searched for inlined code, and at how many places each.
_SEARCHED, _PROBES = 20, 1000


def find_function(functions: FunctionTable, wanted: str | None, dso: str | None) -> FunctionStats:
    """Takes a name, its last components, or an address within. None means the hottest."""
    heats = functions.hottest if dso is None else _within(functions, dso)
    if not heats:
        raise UsageError("the recording has no branches")
    if wanted is None:
        return heats[0]
    name = re.sub(r"(?<=.)\+0x[0-9a-f]+$", "", wanted.strip())
    if re.fullmatch(r"0[xX][0-9a-fA-F]+", name):
        found = [heat for heat in heats if _holds(functions, heat.function, int(name, 16))]
    else:
        names = [(functions.name(heat.function), heat) for heat in heats]
        found = [heat for own, heat in names if own == name]
        found = found or [heat for own, heat in names if _is_short_for(name, own)]
        found = found or _by_alias(functions, name, heats)
    if len(found) > 1:
        listed = "; ".join(_describe(functions, heat) for heat in found[:_LISTED])
        raise UsageError(
            f"{name} could be any of {len(found)} functions, so give an address or --dso: "
            + listed
            + "; ..." * (len(found) > _LISTED)
        )
    if not found:
        raise UsageError(_not_found(functions, name, heats))
    return found[0]


def _within(functions: FunctionTable, dso: str) -> list[FunctionStats]:
    places, binaries = functions.places, _binaries(functions.hottest)
    chosen = {n for n in binaries if dso in (places.image(n).path, places.image(n).short_name)}
    if not chosen:
        listed = ", ".join(list(dict.fromkeys(map(places.dso, binaries)))[:_LISTED])
        raise UsageError(f"no branches were recorded in {dso}; the busiest are {listed}")
    return [heat for heat in functions.hottest if heat.function.binary in chosen]


def _binaries(heats: list[FunctionStats]) -> list[int]:
    return list(dict.fromkeys(heat.function.binary for heat in heats))


def _holds(functions: FunctionTable, function: Function, address: int) -> bool:
    offset = address - functions.address(function.binary, function.start)
    return 0 <= offset < function.end - function.start


def _is_short_for(short: str, name: str) -> bool:
    """`size` is short for `std::vector<int>::size`, `size<int>` and the clone `size.isra.0`."""
    if short not in name:
        return False
    ending = r"(?:<.*>|\[abi:\w+\]|[.@][\w.@]+)?$"
    return not name.endswith("@plt") and bool(re.search(f"(^|::){re.escape(short)}{ending}", name))


def _by_alias(
    functions: FunctionTable, name: str, heats: list[FunctionStats]
) -> list[FunctionStats]:
    """A function is shown under only one of its symbols, and never under a mangled one."""
    addresses = {}
    for binary in _binaries(heats):
        image = functions.places.image(binary)
        if isinstance(image, ElfImage) and image.files.symbols:
            addresses[binary] = symbol_address(image.files.symbols, name.encode(errors="replace"))
    return [
        heat
        for heat in heats
        if (address := addresses.get(heat.function.binary))
        and _holds(functions, heat.function, address)
    ]


def _describe(functions: FunctionTable, heat: FunctionStats) -> str:
    binary, _, start, _ = heat.function
    name, dso = functions.name(heat.function), functions.places.dso(binary)
    return f"{functions.address(binary, start):#x} is {name} in {dso} ({heat.branches:,} branches)"


def _not_found(functions: FunctionTable, name: str, heats: list[FunctionStats]) -> str:
    import difflib

    hottest = [heat.function for heat in heats[:_SEARCHED]]
    if hosts := [functions.name(each) for each in hottest if _inlines(functions, each, name)]:
        return f"{name} was inlined: annotate {' or '.join(hosts[:3])}"
    names = list(dict.fromkeys(functions.name(h.function) for h in heats if h.function.symbol))
    near = [own for own in names if name.lower() in own.lower()][:3]
    if near := near or difflib.get_close_matches(name, names, cutoff=0.7):
        return f"no branches were recorded in {name}; did you mean {' or '.join(near)}?"
    for image in map(functions.places.image, _binaries(heats[:_LISTED])):
        if isinstance(image, ElfImage) and not image.elf and not len(image.symbols):
            return f"cannot look for {name}: {image.why_no_code()}"
    return (
        f"no branches were recorded in {name}: it never ran, was inlined, or has no symbol; "
        f"the hottest functions are {', '.join(map(functions.name, hottest[:3]))}"
    )


def _inlines(functions: FunctionTable, host: Function, name: str) -> bool:
    image = functions.places.image(host.binary)
    probes = range(host.start, host.end, max((host.end - host.start) // _PROBES, 2))
    inlined = {frame.function for position in probes for frame in image.frames(position)[:-1]}
    return any(_is_short_for(name, each) for each in inlined)
