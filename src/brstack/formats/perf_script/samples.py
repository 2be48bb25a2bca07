"""Gathers the samples and records of a text into events, filling in what the text leaves out."""

import os
import struct

from brstack.formats.perf_script.lines import Start
from brstack.model.description import NO_TYPE, Description, SampledEvent
from brstack.model.errors import LimitError
from brstack.model.events import KERNEL_PID, Comm, Event, Fork, Lost, Mapping, SideBand
from brstack.model.filters import BranchFilter
from brstack.model.runs import ABSENT, CONTIGUOUS, ENTRY, HEADER, MODE_KERNEL, MODE_USER, RunBatch

_BATCH_SIZE = 1 << 18
_MOST_EVENTS = 1024
_ID_MASK = 0xFFFFFFFF
_OPTIONAL_FIELDS = "comm", "tid", "cpu", "time", "period", "event", "ip"


class Collector:
    """Builds batches and events from parsed lines, and works out the recording's description."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.has_entries = False
        self.is_empty = True
        self._indices: dict[bytes, int] = {}
        self._fields: set[str] = set()
        self._has_chains = False
        self._comms: dict[int, bytes] = {}
        self._processes: dict[int, int] = {}
        self._mapped: set[int] = set()
        self._latest_mapped = 0
        self._headers, self._entries, self._chains = bytearray(), bytearray(), bytearray()

    @property
    def description(self) -> Description:
        fields = self._fields | {"brstack"} if self.has_entries else self._fields
        fields = fields | {"callchain", "ip"} if self._has_chains else fields
        held = frozenset(fields)
        events = (
            SampledEvent(
                os.fsdecode(name) or "unknown", BranchFilter.ANY, type=NO_TYPE, fields=held
            )
            for name in self._indices or [b""]
        )
        return Description(tuple(events), format="perf script text")

    def process_of(self, start: Start) -> int:
        """A sample that names no known process belongs to the one whose mappings were shown."""
        if start.pid is not None:
            return start.pid
        if start.tid is None:
            return self._latest_mapped
        only = self._latest_mapped if len(self._mapped) == 1 else start.tid
        return self._processes.get(start.tid, only)

    def add_record(self, event: SideBand) -> None:
        self.flush()
        self.events.append(event)
        self.is_empty = False
        if isinstance(event, Lost) or (isinstance(event, Mapping) and event.symbol):
            return
        self._processes[event.tid] = self._processes[event.pid] = event.pid
        if isinstance(event, Mapping) and event.pid != KERNEL_PID:
            self._mapped.add(event.pid)
            self._latest_mapped = event.pid
        elif isinstance(event, Comm):
            self._comms[event.tid] = os.fsencode(event.name)
        elif isinstance(event, Fork):
            self._comms[event.tid] = self._comms.get(event.parent_tid, b"")

    def add_sample(self, start: Start, chain: list[int], entries: bytes) -> None:
        comm, _, tid, cpu, time, period, event, ip = start
        pid = self.process_of(start)
        tid = pid if tid is None else tid
        if comm and self._comms.get(tid) != comm:
            self.flush()
            self._comms[tid] = comm
            self.events.append(Comm(time or 0, pid, tid, os.fsdecode(comm)))
        if event not in self._indices:
            self._add_event(start)
        ip = chain[0] if chain else ip or 0
        self._headers += HEADER.pack(
            time or 0,
            pid & _ID_MASK,
            tid & _ID_MASK,
            ABSENT if cpu is None or cpu < 0 else cpu,
            self._indices[event],
            ip,
            1 if period is None else period,
            0,
            CONTIGUOUS | (MODE_KERNEL if ip >> 63 else MODE_USER),
            ABSENT,
            len(self._entries) // ENTRY.size,
            len(entries) // ENTRY.size,
            len(self._chains) // 8,
            len(chain),
        )
        if entries:
            self._entries += entries
            self.has_entries = True
        if chain:
            self._chains += struct.pack(f"={len(chain)}Q", *chain)
            self._has_chains = True
        if len(self._headers) + len(self._entries) + len(self._chains) >= _BATCH_SIZE:
            self.flush()

    def flush(self) -> None:
        if self._headers:
            self.events.append(RunBatch(self._headers, self._entries, self._chains))
            self._headers, self._entries, self._chains = bytearray(), bytearray(), bytearray()

    def _add_event(self, start: Start) -> None:
        if len(self._indices) >= _MOST_EVENTS:
            raise LimitError(f"the text names more than {_MOST_EVENTS:,} events")
        self._indices[start.event] = len(self._indices)
        self._fields.update(
            name for name in _OPTIONAL_FIELDS if getattr(start, name) not in (None, b"")
        )
        self.is_empty = False
