"""Finds the Intel PT data in a perf.data: the records of what perf calls the AUX area."""

import contextlib
import mmap
import struct
from collections.abc import Iterator
from itertools import islice

from brstack.formats.perf_data import abi
from brstack.formats.perf_data.abi import Record
from brstack.formats.perf_data.header import DataSection, FileHeader, is_pipe_mode
from brstack.model.errors import FormatError

_INTEL_PT = struct.pack("<I", 1)
# perf describes the trace after the events and features, and before any of the kernel's records.
_MOST_BEFORE_INFO = 1 << 15


class AuxFile:
    """A perf.data that may hold an instruction trace.

    `info` holds the words that describe Intel PT, and is empty if the file has none.
    """

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.info, self.flaw = data, b"", ""
        self._is_pipe = is_pipe_mode(data[:16])
        self._begin()
        for kind, record, _ in islice(self.records(), _MOST_BEFORE_INFO):
            if kind == Record.AUXTRACE_INFO and record[8:12] == _INTEL_PT:
                self.info = record[16:]
            if self.info or kind < Record.ATTR:
                break

    @property
    def has_samples_too(self) -> bool:
        pmu = int.from_bytes(self.info[:8], "little")
        others = [attr for attr in self.header.attrs if attr.type != pmu]
        return any((attr.type, attr.config) != abi.DUMMY_EVENT for attr in others)

    def records(self) -> Iterator[tuple[int, bytes, int]]:
        """Each record's type, its bytes, and the offset after it. They add to `header`."""
        at, end, self.flaw = self._begin()
        while at + 8 <= end:
            kind, _, size = struct.unpack_from("<IHH", self.data, at)
            if not 8 <= size <= end - at:
                break
            record, at = self.data[at : at + size], at + size
            yield kind, record, at
            if kind in (Record.COMPRESSED, Record.COMPRESSED2):
                self.flaw = "has compressed records, which were not read: record without -z"
            elif kind >= Record.ATTR:
                with contextlib.suppress(struct.error):
                    at += self.header.obey(kind, memoryview(record))
        if at != end:
            self.flaw = (
                f"is cut short or damaged; its records were read up to offset {min(at, end)}"
            )

    def _begin(self) -> DataSection:
        self.header = FileHeader("<", "perf.data with Intel PT", {})
        if self._is_pipe:
            return DataSection(abi.PIPE_HEADER_SIZE, len(self.data))
        try:
            return self.header.read_file(memoryview(self.data))
        except FormatError:
            return DataSection(0, 0)
