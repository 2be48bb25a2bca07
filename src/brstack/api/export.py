"""Converts recordings for other tools."""

import os
from collections.abc import Sequence
from typing import Literal

from brstack.api.export_counts import OPTIMISERS, Export, export_counts
from brstack.api.export_trace import TRACE_FORMATS, TraceOptions, Written, check_options
from brstack.api.open import Recording
from brstack.api.profile import Path, as_names
from brstack.formats.whole_file import check_writable, whole_file
from brstack.model.errors import UsageError
from brstack.symbols.options import SymbolOptions

FORMATS = (*OPTIMISERS, "html", "parquet", *TRACE_FORMATS)


def export(
    format: str,
    inputs: Path | Sequence[Path],
    output: Path,
    *,
    binary: Path | Sequence[Path] | None = None,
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
    formats take one recording, and `binary` then names any files that have moved since.
    `html` also sums several, and annotates the hottest `functions`. The arguments from `within`
    to `depth` are for complete traces; `within` is `--range`, and `period` is `-c`.
    """
    if format not in FORMATS:
        raise UsageError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    paths, output = as_names(inputs), os.fspath(output)
    binaries = tuple(as_names(binary or ()))
    options = TraceOptions(within, layers, max_events, axis, period, depth)
    check_options(format, options)
    if format != "html" and (functions is not None or source_folders):
        raise UsageError("--functions and --source are only for export html")
    if format != "intel-pt":  # that is a folder
        check_output(output, [*paths, *binaries])
    if format in OPTIMISERS:
        if len(binaries) != 1:
            raise UsageError(f"export {format} needs --binary ELF, once: the file to optimise")
        return export_counts(format, paths, output, binaries[0], tid)
    symbols = SymbolOptions(os.fspath(symfs) if symfs else None, binaries=binaries)
    if format == "html":
        from brstack.api.export_html import export_html

        shown = export_html(paths, output, tid, symbols, as_names(source_folders), functions)
        return Written(shown, "annotated functions")
    if len(paths) != 1:
        raise UsageError(f"export {format} takes one recording, not {len(paths)}")
    if format in TRACE_FORMATS:
        from brstack.api.open_trace import Trace

        with Trace(paths[0], symbols) as trace:
            return TRACE_FORMATS[format].write(trace, output, tid, options)
    with Recording(paths[0], symbols) as recording:
        _parquet(recording, output, tid)
    return None


def _parquet(recording: Recording, output: str, tid: int | None) -> None:
    from brstack.outputs.parquet import write_parquet

    if tid is not None:
        raise UsageError("export parquet takes no --tid: select on the table's tid column")
    rows = recording.to_arrow(names=True)
    with whole_file(output) as file:
        write_parquet(rows, file)


def check_output(output: str, inputs: Sequence[Path]) -> None:
    for path in inputs:
        if os.path.isfile(output) and os.path.isfile(path) and os.path.samefile(output, path):
            raise UsageError(f"will not write over the input {os.fspath(path)}: choose another -o")
    check_writable(output)
