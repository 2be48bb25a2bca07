"""Finds the function that a user's name or address means, or says what they may have meant."""

import re
from collections.abc import Iterator

from brstack.model.errors import UsageError
from brstack.profile.functions import Function, FunctionProfile, FunctionStats
from brstack.symbols.image import ElfImage

_LISTED = 8
# How many of the hottest functions are searched for inlined code, and at how many places each.
_SEARCHED, _PROBES = 20, 1000
_ADDRESS = re.compile(r"0[xX][0-9a-fA-F]+")
_EXECUTABLE = 4  # SHF_EXECINSTR


def find_function(functions: FunctionProfile, wanted: str | None, dso: str | None) -> FunctionStats:
    """Takes a name, its last components, or an address within. None means the hottest.

    A function that was not seen to run matches only if no other does.
    """
    candidates = functions.hottest if dso is None else _within(functions, dso)
    if not candidates:
        raise UsageError("the recording has no branches")
    if wanted is None:
        return candidates[0]
    name = re.sub(r"(?<=.)\+0x[0-9a-f]+$", "", wanted.strip())
    found = _matching(functions, name, candidates)
    if not found:
        hottest = [stats.function for stats in candidates[:_SEARCHED]]
        if hosts := [functions.name(each) for each in hottest if _inlines(functions, each, name)]:
            raise UsageError(f"{name} was inlined: annotate {' or '.join(hosts[:3])}")
        unseen = {f for binary in _binaries(candidates) for f in _likely(functions, binary, name)}
        found = _matching(functions, name, [FunctionStats(f, 0, 0, 0, 0) for f in sorted(unseen)])
    if len(found) > 1:
        listed = "; ".join(_describe(functions, stats) for stats in found[:_LISTED])
        raise UsageError(
            f"{name} could be any of {len(found)} functions, so give an address or --dso: "
            + listed
            + "; ..." * (len(found) > _LISTED)
        )
    if not found:
        raise UsageError(_not_found(functions, name, candidates))
    return found[0]


def _matching(
    functions: FunctionProfile, name: str, candidates: list[FunctionStats]
) -> list[FunctionStats]:
    if _ADDRESS.fullmatch(name):
        return [stats for stats in candidates if _holds(functions, stats.function, int(name, 16))]
    return _by_name(functions, name, candidates)


def _likely(functions: FunctionProfile, binary: int, name: str) -> Iterator[Function]:
    """Those of a binary's functions that the name might mean: demangling all would be slow."""
    image = functions.symbolizer.image(binary)
    code = [each for each in image.elf.segments if each.executable] if image.elf else []
    if _ADDRESS.fullmatch(name):
        offsets = [int(name, 16) - each.address + each.offset for each in code]
    else:
        # A mangled name holds the last word of its function's own name, unless that is an operator.
        plain = re.split(r"\boperator\b|[<(\[]", name.replace("(anonymous namespace)", ""))[0]
        word = "".join(re.findall(r"\w+", plain)[-1:]).encode(errors="replace")
        symbols = image.symbols
        offsets = [
            symbols.start(symbol)
            for symbol in range(1, len(symbols) + 1 if code else 0)
            if word in b" ".join(symbols.aliases(symbol))
        ]
    # Variables have symbols too, and may share a segment with the code.
    sections = image.elf.sections if image.elf else ()
    spans = [(each.offset, each.size) for each in sections if each.flags & _EXECUTABLE]
    spans = spans or [(each.offset, each.file_size) for each in code]
    for offset in offsets:
        if any(0 <= offset - start < size for start, size in spans):
            yield functions.at(binary, offset)


def _within(functions: FunctionProfile, dso: str) -> list[FunctionStats]:
    symbolizer, binaries = functions.symbolizer, _binaries(functions.hottest)
    chosen = {
        n for n in binaries if dso in (symbolizer.image(n).path, symbolizer.image(n).short_name)
    }
    if not chosen:
        listed = ", ".join(list(dict.fromkeys(map(symbolizer.dso, binaries)))[:_LISTED])
        raise UsageError(f"no branches were recorded in {dso}; the busiest are {listed}")
    return [stats for stats in functions.hottest if stats.function.binary in chosen]


def _binaries(candidates: list[FunctionStats]) -> list[int]:
    return list(dict.fromkeys(stats.function.binary for stats in candidates))


def _holds(functions: FunctionProfile, function: Function, address: int) -> bool:
    return any(
        0 <= address - functions.address(binary, start) < end - start
        for binary, _, start, end in functions.parts(function)
    )


def _is_short_for(short: str, name: str) -> bool:
    """`size` is short for `std::vector<int>::size`, `size<int>` and the clone `size.isra.0`."""
    if short not in name:
        return False
    ending = r"(?:<.*>|\[abi:\w+\]|[.@][\w.@]+)?$"
    return not name.endswith("@plt") and bool(re.search(f"(^|::){re.escape(short)}{ending}", name))


def _by_name(
    functions: FunctionProfile, name: str, candidates: list[FunctionStats]
) -> list[FunctionStats]:
    """The name that is shown comes first, then any other of a function's, then a short form."""
    if found := [stats for stats in candidates if functions.name(stats.function) == name]:
        return found
    spellings = functions.symbolizer.spellings
    known = [
        (stats, {own for part in functions.parts(stats.function) for own in spellings(*part[:2])})
        for stats in candidates
    ]
    return [stats for stats, names in known if name in names] or [
        stats for stats, names in known if any(_is_short_for(name, own) for own in names)
    ]


def _describe(functions: FunctionProfile, stats: FunctionStats) -> str:
    binary, symbol, start, _ = stats.function
    symbolizer = functions.symbolizer
    name = symbolizer.signature(binary, symbol) if symbol else functions.name(stats.function)
    dso = symbolizer.dso(binary)
    return f"{functions.address(binary, start):#x} is {name} in {dso} ({stats.branches:,} branches)"


def _not_found(functions: FunctionProfile, name: str, candidates: list[FunctionStats]) -> str:
    import difflib

    names = list(dict.fromkeys(functions.name(h.function) for h in candidates if h.function.symbol))
    near = [own for own in names if name.lower() in own.lower()][:3]
    if near := near or difflib.get_close_matches(name, names, cutoff=0.7):
        return f"found no function {name}; did you mean {' or '.join(near)}?"
    for image in map(functions.symbolizer.image, _binaries(candidates[:_LISTED])):
        if isinstance(image, ElfImage) and not image.elf and not len(image.symbols):
            return f"cannot look for {name}: {image.why_no_code()}"
    hottest = ", ".join(functions.name(stats.function) for stats in candidates[:3])
    return (
        f"found no function {name}: it may have been inlined, have no symbol, or lie in a binary "
        f"that never ran; the hottest functions are {hottest}"
    )


def _inlines(functions: FunctionProfile, host: Function, name: str) -> bool:
    image = functions.symbolizer.image(host.binary)
    probes = range(host.start, host.end, max((host.end - host.start) // _PROBES, 2))
    inlined = {frame.function for offset in probes for frame in image.frames(offset)[:-1]}
    return any(_is_short_for(name, each) for each in inlined)
