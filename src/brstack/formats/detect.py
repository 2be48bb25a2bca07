"""Knows a recording's format by its content."""

from collections.abc import Iterator
from typing import Protocol

from brstack.formats.input_file import InputFile
from brstack.formats.perf_data.header import byte_order
from brstack.formats.perf_data.reader import PerfDataReader
from brstack.model.description import Description
from brstack.model.errors import FormatError
from brstack.model.events import Event

_OTHER_KINDS = {
    b"BRSTPROF": "a merged profile, with no samples: give its path to `report`, `diff` or `export`",
    b"\x7fELF": "an ELF binary, not a recording",
    b"PAR1": "a Parquet table, not a recording",
    b"PK\3\4": "a zip archive: unpack the recording first",
}


class Reader(Protocol):
    @property
    def description(self) -> Description: ...

    def events(self) -> Iterator[Event]: ...


def reader_for(source: InputFile) -> Reader:
    if byte_order(source.start):
        return PerfDataReader(source)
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
