"""Recognises a recording's format by its content, and opens the right reader."""

from collections.abc import Callable, Iterator
from typing import Protocol, runtime_checkable

from brstack.formats.input_file import InputFile
from brstack.formats.perf_data.auxiliary import AuxFile
from brstack.formats.perf_data.header import byte_order, is_pipe_mode
from brstack.formats.perf_data.reader import PerfDataReader
from brstack.model.description import Description
from brstack.model.errors import FormatError
from brstack.model.events import Event
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions

DEFAULT_TRACE = "brstack.trace"
_OTHER_KINDS = {
    b"BRSTPROF": "a merged profile, with no samples: give its path to `report`, `diff` or `export`",
    b"\x7fELF": "an ELF binary, not a recording",
    b"PAR1": "a Parquet table, not a recording",
    b"PK\3\4": "a zip archive: unpack the recording first",
}


class Reader(Protocol):
    """What every input format offers: a description, and a stream of events in time order."""

    @property
    def description(self) -> Description: ...

    def events(self) -> Iterator[Event]: ...


@runtime_checkable
class ThreadReader(Protocol):
    """A reader of Intel PT, which can also count instructions.

    Follows each instruction anyway, so it saves time by decoding only the threads taken.
    """

    def events(self, takes: Callable[[int], bool] = ...) -> Iterator[Event]: ...

    def count(
        self, takes: Callable[[int], bool], note_error: Callable[[str], None]
    ) -> dict[int, int]:
        """The number of each thread's instructions."""


def reader_for(
    source: InputFile, symbols: SymbolOptions = DEFAULT_OPTIONS, wants_trace: bool = False
) -> Reader:
    """A perf.data with both samples and Intel PT gives its samples, unless a trace is wanted."""
    if order := byte_order(source.start):
        if order == "<" and (source.is_regular or wants_trace or not is_pipe_mode(source.start)):
            file = AuxFile(source.map())
            if file.info and (wants_trace or not file.has_samples_too):
                from brstack.formats.intel_pt.auxtrace import read_auxtrace

                return read_auxtrace(source, file, symbols)
        return PerfDataReader(source)
    # JSON may begin with a byte-order mark and white space.
    if source.head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{"):
        from brstack.formats.intel_pt.bundle import read_bundle

        return read_bundle(source, symbols)
    if source.start.startswith(b"BRSTRACE"):
        from brstack.formats.trace.reader import TraceReader

        return TraceReader(source)
    if not source.start:
        raise FormatError(f"{source.name} is empty")
    for magic, kind in _OTHER_KINDS.items():
        if source.start.startswith(magic):
            raise FormatError(f"{source.name} is {kind}")
    from brstack.formats.perf_script.reader import PerfScriptReader

    return PerfScriptReader(source)
