"""`annotate`: shows one function's source and disassembly, with counts."""

import os
from collections.abc import Iterable

from brstack.api.function_profile import load_functions
from brstack.api.paths import Path, as_names
from brstack.model.errors import warn
from brstack.outputs.listing import Listing
from brstack.profile.annotation import Annotator
from brstack.profile.counts import Profile
from brstack.profile.naming import find_function
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions
from brstack.symbols.sources import SourceFiles


def annotate(
    function: str | None = None,
    source: Path | Iterable[Path] | Profile = "perf.data",
    *,
    dso: Path | None = None,
    tid: int | None = None,
    source_folders: Path | Iterable[Path] = (),
    symbols: SymbolOptions = DEFAULT_OPTIONS,
) -> Listing:
    """Annotates a function from recordings, traces, merged profiles or a Profile.

    `function` is a name or an ELF address such as "0x1139", and by default the hottest one. `dso`
    says which binary it is in. `source_folders` hold source files that have moved.
    """
    files = SourceFiles(as_names(source_folders))
    _, functions = load_functions(source, symbols, tid)
    stats = find_function(functions, function, None if dso is None else os.fspath(dso))
    listing = Listing._make(Annotator(functions, files)(stats))
    files.warn()
    if stats not in functions.hottest:
        warn(f"{listing.name} was not seen to run; code inlined from it counts in its callers")
    elif not listing.executed:
        warn(f"all counts are 0: no stack holds two branches in a row around {listing.name}'s code")
    has_lines = any(each.source for block in listing.blocks for each in block.instructions)
    if not has_lines and not functions.symbolizer.image(stats.function.binary).has_unread_lines:
        warn(f"no source lines for {listing.name}: build with -g, or give --binary a debug file")
    return listing
