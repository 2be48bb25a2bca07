"""Writes a stream of events as perf.data."""

import contextlib
import os
import sys
from collections.abc import Callable
from functools import partial

from brstack.formats import saved_names
from brstack.formats.background import Background
from brstack.formats.output_file import OutputFile, send
from brstack.formats.perf_data import accuracy_record, checksum_record, encode
from brstack.formats.perf_data.abi import Feature, Record
from brstack.formats.perf_data.attr import Attr
from brstack.formats.perf_data.contents import ContentsWriter
from brstack.formats.perf_data.encode_samples import SampleEncoder
from brstack.model.description import Description
from brstack.model.errors import UnsupportedError
from brstack.model.events import KERNEL_PID, Code, Event, Mapping, SideBand
from brstack.model.runs import Buffer, RunBatch
from brstack.stream.accuracy import AccuracyMeter

_FLUSH_SIZE = 1 << 18


class Writer:
    """Writes a perf.data file that perf can read.

    A sink that records one event: in pipe mode to a stream, and otherwise in file mode.

    The header counts the data after every flush, so the file opens even if this process is killed.
    Once a write has failed, later ones raise the same error, and `close` does not. With a
    `background`, that does the writing, and a failure shows a little later. With a `meter`, the
    file ends with that's estimate of its accuracy. `ending` gives any bytes to follow a finished
    file's trailer.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        description: Description,
        *,
        build_ids: bool = True,
        background: Background | None = None,
        meter: AccuracyMeter | None = None,
        ending: Callable[[], bytes] = bytes,
    ) -> None:
        if sys.byteorder != "little":
            raise UnsupportedError("recordings can be written only on little-endian machines")
        (event,) = description.events
        self.output = OutputFile(path)
        self.samples = 0
        self.failure: OSError | None = None
        self._attr = Attr.of(event)
        self._encoder = SampleEncoder(self._attr)
        self._sections = encode.features(description, self._attr)
        self._wants_build_ids = build_ids
        self._build_ids: dict[str, bytes] = {}
        self._contents = ContentsWriter()
        self._pending = bytearray()
        self.background, self.meter = background, meter
        self._ending = ending
        self._taken = self._written = 0
        self._round_is_empty = True
        self._closed = False
        self._data_offset = 0
        if self.output.is_stream:
            self._pending += encode.pipe_header(self._attr, self._sections, event.name)
        else:
            self._data_offset = len(encode.file_header(self._attr, 0, {}))

    @property
    def size(self) -> int:
        """The bytes of data taken so far."""
        return (self._written if self.failure else self._taken) + len(self._pending)

    def write(self, event: Event) -> None:
        if self.failure:
            raise self.failure
        self._round_is_empty = False
        if isinstance(event, RunBatch):
            self.samples += len(event)
            if self.meter:
                self.meter.add(event)
            self._pending += self._contents.take_code()
            records = self._encoder.encode(event)
            if len(records) >= _FLUSH_SIZE:
                self._flush()
                self._put(records)
                return
            self._pending += records
        elif isinstance(event, SideBand):
            inline = isinstance(event, Mapping) and not self._list_build_id(event)
            self._pending += encode.side_band(event, self._attr, inline)
        elif isinstance(event, Code):
            self._contents.add_code(event)
        if len(self._pending) >= _FLUSH_SIZE:
            self._flush()

    def end_round(self) -> None:
        if self.failure:
            raise self.failure
        if not self._round_is_empty:
            self._pending += encode.record(Record.FINISHED_ROUND)
            self._round_is_empty = True
            self._flush()

    def close(self) -> None:
        """Finishes the file. If it is not whole, `failure` says why."""
        if self._closed:
            return
        if self.meter and not self.failure:
            self._pending += accuracy_record.pack(self.meter.accuracy())
        if self.output.is_stream and not self.failure:
            self._pending += saved_names.as_records(self._ending())
        with contextlib.suppress(OSError):
            self._flush()
        self._catch_up()
        try:
            if not self.output.is_stream:
                self._finish_file()
        except OSError as error:
            self.failure = self.failure or error
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Stops without finishing. Before the first round ends, this leaves the disk as it was."""
        self._closed = True
        self._catch_up()
        self.output.close()

    def _list_build_id(self, mapping: Mapping) -> bool:
        """Adds to the table. False if that gives the path another id, as after a rebuild."""
        self._pending += self._contents.add_mapping(mapping)
        self._pending += checksum_record.pack(mapping) if mapping.checksum else b""
        if not (self._wants_build_ids or mapping.contents) or not mapping.build_id:
            return True
        if mapping.path not in self._build_ids:
            self._build_ids[mapping.path] = mapping.build_id
            in_kernel = mapping.pid == KERNEL_PID
            path = "[kernel.kallsyms]" if mapping.path.startswith("[kernel.") else mapping.path
            entry = encode.build_id_record(path, mapping.build_id, in_kernel)
            self._sections[Feature.BUILD_ID] = self._sections.get(Feature.BUILD_ID, b"") + entry
            if self.output.is_stream:
                self._pending += entry
        return self._build_ids[mapping.path] == mapping.build_id

    def _flush(self) -> None:
        pending, self._pending = self._pending, bytearray()
        if pending:
            self._put(pending)

    def _catch_up(self) -> None:
        if self.background:
            with contextlib.suppress(OSError):  # `failure` has it
                self.background.finish()

    def _put(self, records: Buffer) -> None:
        self._taken += len(records)
        if self.background:
            self.background.add(partial(self._store, bytes(records)), len(records))
        else:
            self._store(records)

    def _store(self, records: Buffer) -> None:
        try:
            descriptor = self.output.open()
            if self.output.is_stream:
                send(descriptor, records)
                self._written += len(records)
            else:
                self._append(descriptor, records)
        except OSError as error:
            self.failure = error
            raise

    def _append(self, descriptor: int, records: Buffer) -> None:
        end = self._data_offset + self._written
        if not self._written:
            self._write_header(descriptor, {})
        try:
            _write_at(descriptor, records, end)
            self._written += len(records)
        except OSError:
            trailer_size = len(encode.file_trailer(self._sections, 0))
            room = os.fstat(descriptor).st_size - end - trailer_size
            self._written += _whole_records(records, room)
            raise
        finally:
            self._write_header(descriptor, {})

    def _finish_file(self) -> None:
        descriptor = self.output.open()
        if not self._written:
            # perf takes a file with no data for one whose recorder was killed.
            self._append(descriptor, encode.record(Record.FINISHED_ROUND))
        end = self._data_offset + self._written
        trailer = encode.file_trailer(self._sections, end)
        try:
            _write_at(descriptor, trailer, end)
            self._write_header(descriptor, self._sections)
            end += len(trailer)
            _write_at(descriptor, ending := self._ending(), end)
            end += len(ending)
        finally:
            os.ftruncate(descriptor, end)

    def _write_header(self, descriptor: int, sections: dict[int, bytes]) -> None:
        _write_at(descriptor, encode.file_header(self._attr, self._written, sections), 0)


def _write_at(descriptor: int, data: Buffer, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)


def _whole_records(records: Buffer, room: int) -> int:
    """The size of the leading records that fit in `room` bytes."""
    end = 0
    while end < len(records):
        size = int.from_bytes(records[end + 6 : end + 8], "little")
        if end + size > room:
            break
        end += size
    return end
