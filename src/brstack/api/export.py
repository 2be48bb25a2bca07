"""Converts recordings for other tools."""

import os
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from brstack.analysis.binary import BinaryCounts, counts_in
from brstack.api.export_trace import TRACE_FORMATS, TraceOptions, Written, check_options
from brstack.api.open import Recording
from brstack.api.profile import as_names, load_profile
from brstack.formats.whole_file import check_writable, whole_file, write_whole
from brstack.model.errors import UsageError, warn
from brstack.outputs.optimisers import checks, text, tools
from brstack.symbols.elf import Elf
from brstack.symbols.options import SymbolOptions

Path = str | os.PathLike[str]


class Export(NamedTuple):
    """`branches` of the `recorded` ones fell in the binary. About `needed` give the full gain."""

    branches: int
    recorded: int
    edges: int
    needed: int
    next_command: str

    @property
    def is_enough(self) -> bool:
        return self.branches >= self.needed


class _Optimiser(NamedTuple):
    check: Callable[[Elf], None]
    text: Callable[[BinaryCounts, Elf], bytes]
    next_command: Callable[[Elf, str], str]


_OPTIMISERS = {
    "bolt": _Optimiser(checks.check_for_bolt, text.bolt_text, tools.after_bolt),
    "llvm": _Optimiser(checks.check_for_llvm, text.llvm_text, tools.after_llvm),
    "autofdo": _Optimiser(checks.check_for_autofdo, text.autofdo_text, tools.after_autofdo),
}


def _parquet(recording: Recording, output: str, tid: int | None) -> None:
    from brstack.outputs.parquet import write_parquet

    if tid is not None:
        raise UsageError("export parquet takes no --tid: select on the table's tid column")
    rows = recording.to_arrow(names=True)
    with whole_file(output) as file:
        write_parquet(rows, file)


FORMATS = (*_OPTIMISERS, "html", "parquet", *TRACE_FORMATS)


def export(
    format: str,
    inputs: Path | Sequence[Path],
    output: Path,
    *,
    binary: Path | None = None,
    tid: int | None = None,
    within: range | None = None,
    layers: str | None = None,
    max_events: int | None = None,
    axis: Literal["time", "instructions"] | None = None,
    period: int | None = None,
    depth: int | None = None,
    symfs: Path | None = None,
    functions: int | None = None,
    source_folders: Path | Sequence[Path] = (),
) -> Export | Written | None:
    """Does what `brstack export` does. `-` is standard output.

    `bolt`, `llvm` and `autofdo` need `binary`, and give the result of `export_counts`. The other
    formats take one recording, and `binary` is then a file that has moved since it was made.
    `html` also sums several, and annotates the hottest `functions`. The arguments from `within`
    to `depth` are for complete traces; `within` is `--range`, and `period` is `-c`.
    """
    if format not in FORMATS:
        raise UsageError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    paths, output = as_names(inputs), os.fspath(output)
    binaries = (os.fspath(binary),) if binary else ()
    options = TraceOptions(within, layers, max_events, axis, period, depth)
    check_options(format, options)
    if format != "html" and (functions is not None or source_folders):
        raise UsageError("--functions and --source are only for export html")
    if format != "intel-pt":  # that is a folder
        check_output(output, [*paths, *binaries])
    if format in _OPTIMISERS:
        if not binary:
            raise UsageError(f"export {format} needs --binary ELF: the file to optimise")
        return export_counts(format, paths, output, binary, tid)
    symbols = SymbolOptions(os.fspath(symfs) if symfs else None, binaries=binaries)
    if format == "html":
        from brstack.api.export_html import export_html

        shown = export_html(paths, output, tid, symbols, as_names(source_folders), functions)
        return Written(shown, "annotated functions")
    if len(paths) != 1:
        raise UsageError(f"export {format} takes one recording, not {len(paths)}")
    if format in TRACE_FORMATS:
        from brstack.api.traces import Trace

        with Trace(paths[0], symbols) as trace:
            return TRACE_FORMATS[format].write(trace, output, tid, options)
    with Recording(paths[0], symbols) as recording:
        _parquet(recording, output, tid)
    return None


def export_counts(
    format: str, paths: Sequence[Path], output: str, binary: Path, tid: int | None = None
) -> Export:
    """Writes one binary's counts, summed over recordings and merged profiles.

    What would give the optimiser an empty profile raises UsageError, and a weak one warns.
    """
    optimiser = _OPTIMISERS[format]
    with Elf.open(binary) as elf:
        optimiser.check(elf)
        profile = load_profile(paths, tid=tid)
        if tid is not None and not profile.samples:
            raise UsageError(f"the recording has no samples of thread {tid}")
        checks.check_profile(profile)
        counts = counts_in(profile, binary)
        checks.check_counts(counts, elf)
        if format != "bolt":
            checks.check_source_lines(counts, elf)
        elif not checks.has_relocations(elf) and not checks.is_bolted(elf):
            warn(
                f"{elf.name} has no relocations, so BOLT cannot move its functions: "
                f"{checks.RELOCATIONS_CURE}"
            )
        write_whole(output, optimiser.text(counts, elf), sync=False)
        command = optimiser.next_command(elf, output)
    needed = checks.branches_needed(counts)
    return Export(counts.branches, profile.branches, len(counts.edges), needed, command)


def check_output(output: str, inputs: Sequence[Path]) -> None:
    for path in inputs:
        if os.path.isfile(output) and os.path.isfile(path) and os.path.samefile(output, path):
            raise UsageError(f"will not write over the input {os.fspath(path)}: choose another -o")
    check_writable(output)
