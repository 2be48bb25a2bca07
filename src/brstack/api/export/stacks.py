"""`export pprof` and `export folded`: call stacks, for other viewers."""

import gzip
from collections.abc import Callable, Iterator
from itertools import islice

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.function_profile import load_stacks
from brstack.formats.whole_file import whole_file


def export_folded(request: ExportRequest) -> ExportResult:
    from brstack.outputs.folded import folded_lines

    lines = folded_lines(
        load_stacks(request.only_input, request.symbols, request.tid, by_address=False)
    )
    with whole_file(request.output, sync=False) as file:
        return ExportResult(_write(file.write, lines), "stacks")


def export_pprof(request: ExportRequest) -> ExportResult:
    from brstack.outputs.pprof import Pprof

    profile = Pprof(load_stacks(request.only_input, request.symbols, request.tid, by_address=True))
    with (
        whole_file(request.output, sync=False) as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
    ):
        number = _write(packed.write, profile.samples())
        _write(packed.write, profile.tables())
    return ExportResult(number, "stacks")


def _write(write: Callable[[bytes], object], parts: Iterator[bytes]) -> int:
    """Returns how many parts there were."""
    number = 0
    while block := list(islice(parts, 256)):
        write(b"".join(block))
        number += len(block)
    return number
