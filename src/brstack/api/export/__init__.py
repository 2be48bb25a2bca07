"""`export`: converts recordings for other tools. FORMATS is the registry of what it can write."""

import importlib
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from brstack.api.export.request import ExportOptions, ExportRequest, ExportResult
from brstack.api.paths import Path, as_names
from brstack.formats.whole_file import check_writable
from brstack.model.errors import UsageError
from brstack.symbols.options import SymbolOptions


class Format(NamedTuple):
    """One thing that `export` can write."""

    # A module of this package, imported only when it is used, and its function from an
    # ExportRequest to an ExportResult.
    module: str
    function: str
    # The fields of ExportOptions that it takes.
    options: tuple[str, ...] = ()
    # Whether the command's default input is brstack.trace, and not perf.data.
    needs_trace: bool = False
    writes_folder: bool = False


FORMATS = {
    "bolt": Format("optimisers", "export_bolt"),
    "gcc": Format("optimisers", "export_gcc", ("gcc_version",)),
    "llvm": Format("optimisers", "export_llvm"),
    "llvm-contexts": Format("optimisers", "export_llvm_contexts"),
    "autofdo": Format("optimisers", "export_autofdo", ("autofdo_version",)),
    "order": Format("optimisers", "export_order", ("linker",)),
    "html": Format("html", "export_html", ("functions", "source_folders")),
    "pprof": Format("stacks", "export_pprof"),
    "folded": Format("stacks", "export_folded"),
    "lcov": Format("lcov", "export_lcov"),
    "parquet": Format("parquet", "export_parquet"),
    "ctf": Format("traces", "export_ctf", ("within", "layers", "max_events"), needs_trace=True),
    "perfetto": Format(
        "traces", "export_perfetto", ("within", "axis", "max_events"), needs_trace=True
    ),
    "callgrind": Format("callgrind", "export_callgrind", needs_trace=True),
    "perf": Format("traces", "export_perf", ("period", "depth"), needs_trace=True),
    "intel-pt": Format("traces", "export_intel_pt", needs_trace=True, writes_folder=True),
}
CHOICES = {
    "axis": ("time", "instructions"),
    "autofdo_version": ("0.19", "0.20"),
    "linker": ("lld", "mold"),
}
_COMMAND_LINE_NAMES = {"within": "range", "period": "count", "source_folders": "source"}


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
    gcc_version: int | None = None,
    autofdo_version: Literal["0.19", "0.20"] | None = None,
    linker: Literal["lld", "mold"] | None = None,
) -> ExportResult:
    """Does what `brstack export` does. `-` is standard output.

    The formats from `bolt` to `order` need `binary`, the file to optimise. For the others,
    that names any files that have moved. Those and `html` can sum several inputs. The arguments
    from `within` to `depth` are for complete traces; `within` is `--range`, and `period` is `-c`.
    """
    if format not in FORMATS:
        raise UsageError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    chosen, folders = FORMATS[format], as_names(source_folders) or None
    options = ExportOptions(functions, folders, within, layers, max_events, axis, period, depth)
    options = options._replace(
        gcc_version=gcc_version, autofdo_version=autofdo_version, linker=linker
    )
    _check_options(format, options)
    binaries = tuple(as_names(binary or ()))
    symbols = SymbolOptions(os.fspath(symfs) if symfs else None, binaries=binaries)
    request = ExportRequest(format, as_names(inputs), os.fspath(output), symbols, tid, options)
    if not chosen.writes_folder:
        check_writable(request.output, [*request.inputs, *binaries])
    module = importlib.import_module(f"{__name__}.{chosen.module}")
    result: ExportResult = getattr(module, chosen.function)(request)
    return result


def _check_options(format: str, options: ExportOptions) -> None:
    for name, value in options._asdict().items():
        option = _COMMAND_LINE_NAMES.get(name, name.replace("_", "-"))
        if value is not None and name not in FORMATS[format].options:
            raise UsageError(f"export {format} takes no --{option}")
        if isinstance(value, int) and not 0 < value < 2**60:
            raise UsageError(f"--{option} must be more than 0 and less than 2^60, not {value}")
        if value is not None and value not in CHOICES.get(name, (value,)):
            raise UsageError(f"the {option} is {' or '.join(CHOICES[name])}, not {value!r}")
