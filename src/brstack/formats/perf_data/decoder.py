"""Turns the kernel's records, from a file or a ring, into events in time order."""

import struct
import sys
from collections.abc import Callable, Iterable, Iterator

from brstack.formats.perf_data.attr import Attr
from brstack.formats.perf_data.side_band import DECODED_TYPES, SideBandDecoder
from brstack.formats.perf_data.store import RecordBuffer, RecordStore
from brstack.model.errors import FormatError
from brstack.model.events import Event
from brstack.model.runs import Buffer, RunBatch
from brstack.stream.order import TimeOrder

NATIVE = "<" if sys.byteorder == "little" else ">"


class Decoder:
    """Takes perf's raw records, and gives batches of runs and other events in time order.

    A ring's reader needs only `feed`, `end_round` and `finish`.

    `byte_order` is spelled as in `struct`. `counts` gives the number of the kernel's other records
    by type, and `skipped` the number that could not be decoded.
    """

    def __init__(self, attrs: Iterable[Attr] = (), byte_order: str = NATIVE) -> None:
        self.store = RecordStore(byte_order == ">", DECODED_TYPES)
        self.order = TimeOrder()
        self.counts = self.store.counts
        # As for PerfDataReader.events.
        self.wants: Callable[[int], bool] | None = None
        self._batches = 0
        self._byte_order = byte_order
        self._side_bands: list[SideBandDecoder] = []
        self._skipped = 0
        for attr in attrs:
            self.add_event(attr)

    @property
    def skipped(self) -> int:
        return self._skipped + self.store.samples_skipped

    def add_event(self, attr: Attr, ids: Iterable[int] = ()) -> None:
        index = len(self._side_bands)
        self._side_bands.append(SideBandDecoder(index, attr, self._byte_order))
        self.store.add_event(attr, ids)

    def feed(self, records: Buffer) -> None:
        """Queues whole records of the kernel's. The buffer must not change afterwards."""
        buffer = self.store.open(records, lambda: None)
        end = self.scan(buffer, 0)
        self.store.let_go(buffer)
        if end != len(records):
            raise FormatError(f"no whole record of the kernel's at offset {end}")

    def scan(self, buffer: RecordBuffer, at: int) -> int:
        """Queues records up to one that is not whole or is the tool's, and gives its offset."""
        end, tickets = self.store.scan(buffer, at)
        self.order.add(tickets)
        return end

    def end_round(self) -> Iterator[Event]:
        self.order.end_round()
        return self.ready()

    def finish(self) -> Iterator[Event]:
        self.order.release()
        return self.ready()

    def ready(self) -> Iterator[Event]:
        """The events that have been released from the time order."""
        while self.order.ready:
            is_unwanted = self.wants is not None and not self.wants(self._batches)
            taken = self.store.take(self.order.ready, is_unwanted)
            self._batches += isinstance(taken, RunBatch)
            event = self._decode(*taken) if isinstance(taken, tuple) else taken
            if event is not None:
                yield event

    def _decode(self, index: int, record: bytes) -> Event | None:
        try:
            return self._side_bands[index].decode(record)
        except (struct.error, IndexError):
            self._skipped += 1
            return None
