"""Writes a stream of events as a trace file."""

import contextlib
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import zstandard

from brstack import __version__
from brstack.formats.background import Background
from brstack.formats.output_file import OutputFile, send
from brstack.formats.trace import layout
from brstack.formats.trace.encoder import LARGEST_CHUNK, ChunkEncoder
from brstack.formats.trace.index import Index, Indexer, Listed
from brstack.formats.trace.layout import CHUNK_HEADER, ChunkHeader
from brstack.model.description import Description
from brstack.model.events import Code, Event
from brstack.model.runs import HEADER, RunBatch
from brstack.stream.logged import LoggedRuns

_MOST_EVENT_BYTES = 1 << 20
# A recorder that is killed loses no more than this.
_SECONDS_A_CHUNK = 1.0
_CHUNKS_IN_LAST = 8
_MOST_WAITING_BYTES = 16 << 20


class TraceWriter:
    """Writes a trace file.

    A sink that keeps events in the order given, and is done with a batch when `write` returns.

    With `last`, it holds that many bytes of the newest branches in memory until `close`. Once a
    write has failed, later ones raise the same error, and `close` does not. `ending` gives any
    bytes to follow the end.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        description: Description,
        last: int | None = None,
        ending: Callable[[], bytes] = bytes,
    ) -> None:
        layout.require_little_endian()
        self.output = OutputFile(path)
        self.failure: OSError | None = None
        # Of what is kept.
        self.branches = self.size = 0
        self._unwritten = layout.pack_description(_completed(description))
        self._last, self._ending = last, ending
        capacity = min(LARGEST_CHUNK, last // _CHUNKS_IN_LAST + 1) if last else LARGEST_CHUNK
        self._encoder = ChunkEncoder(capacity)
        self._compact, self._quick = _compressor(1), _compressor(-40)
        self.background = Background(_MOST_WAITING_BYTES)
        self._events: list[str] = []
        self._event_bytes = 0
        self._chunk_began = time.monotonic()
        self._held: deque[tuple[Listed, ChunkHeader, bytes, bytes]] = deque()
        self._held_size = 0
        self._dropped: list[tuple[Listed, bytes]] = []
        self._indexer = Indexer()
        self._closed = False

    @property
    def index(self) -> Index:
        return self._indexer.index

    def write(self, event: Event) -> None:
        if self.failure:
            raise self.failure
        if isinstance(event, RunBatch):
            done = 0
            while (done := self._encoder.add(event, done)) < len(event):
                self._end_chunk()
        elif isinstance(event, Code) and len(event.data) > _MOST_EVENT_BYTES:
            for at in range(0, len(event.data), _MOST_EVENT_BYTES):
                piece = event.data[at : at + _MOST_EVENT_BYTES]
                self.write(event._replace(address=event.address + at, data=piece))
        else:
            self._indexer.note(event)
            self._events.append(layout.pack_event(self._encoder.runs, event))
            self._event_bytes += len(self._events[-1])
            if self._event_bytes >= _MOST_EVENT_BYTES:
                self._end_chunk()

    def write_logged(self, runs: LoggedRuns) -> None:
        if self.failure:
            raise self.failure
        done = 0
        while (done := self._encoder.add_logged(runs, done)) < len(runs.headers) // HEADER.size:
            self._end_chunk()

    def end_round(self) -> None:
        if self.failure:
            raise self.failure
        if time.monotonic() - self._chunk_began >= _SECONDS_A_CHUNK:
            self._end_chunk()

    def close(self) -> None:
        """Finishes the file. If it is not whole, `failure` says why."""
        if not self._closed and not self.failure:
            with contextlib.suppress(OSError):
                self._end_chunk()
                self.background.finish()
                for listed, events in self._dropped:
                    self._put_chunk(listed, ChunkHeader(events_size=len(events)), events)
                for chunk in self._held:
                    self._put_chunk(*chunk)
                self._put(ChunkHeader(layout.END), self.index.pack(), self._ending())
        self.abandon()

    def abandon(self) -> None:
        """Stops without finishing. Before the first chunk ends, this leaves the disk as it was."""
        self._closed = True
        with contextlib.suppress(OSError):
            self.background.finish()
        self.output.close()

    def _end_chunk(self) -> None:
        encoder = self._encoder
        self._chunk_began = time.monotonic()
        if not encoder.runs and not self._events:
            return
        counts = encoder.runs, encoder.branches, encoder.earliest, encoder.latest
        events = f"[{','.join(self._events)}]".encode() if self._events else b""
        self._events, self._event_bytes = [], 0
        branches: Counter[tuple[int, int]] = Counter()
        for (pid, tid, first), (*_, last) in pairwise([*encoder.turns, (0, 0, encoder.branches)]):
            branches[pid, tid] += last - first
        runs = encoder.take() if encoder.runs else b""
        store = partial(self._store, self._indexer.end_chunk(branches), counts, events, runs)
        self.background.add(store, len(events) + len(runs))

    def _store(
        self, listed: Listed, counts: tuple[int, int, int, int], events: bytes, runs: bytes
    ) -> None:
        events = events and self._compact.compress(events)
        # A program that fills chunks this fast is short of processors: hurry, if the size allows.
        is_urgent = self._last is None and LARGEST_CHUNK // 2 <= len(runs) < 0.8 * counts[1]
        runs = runs and (self._quick if is_urgent else self._compact).compress(runs)
        header = ChunkHeader(layout.CHUNK, len(events), len(runs), *counts)
        if self._last is None:
            self._put_chunk(listed, header, events, runs)
            return
        self._held.append((listed, header, events, runs))
        self._held_size += CHUNK_HEADER.size + len(runs)
        while self._held_size > self._last and len(self._held) > 1:
            listed, _, events, runs = self._held.popleft()
            self._held_size -= CHUNK_HEADER.size + len(runs)
            if events:  # the branches that are kept still need the old mappings and code
                self._dropped.append((listed._replace(branches=Counter()), events))

    def _put_chunk(self, listed: Listed, header: ChunkHeader, *frames: bytes) -> None:
        self.index.chunks[self.size + len(self._unwritten)] = listed
        self._put(header, *frames)

    def _put(self, header: ChunkHeader, *parts: bytes) -> None:
        data = b"".join([self._unwritten, CHUNK_HEADER.pack(*header), *parts])
        self._unwritten = b""
        try:
            send(self.output.open(), data)
        except OSError as error:
            self.failure = error
            raise
        self.size += len(data)
        self.branches += header.branches


def _compressor(level: int) -> zstandard.ZstdCompressor:
    settings = zstandard.ZstdCompressionParameters.from_level(
        level, window_log=22, write_checksum=1
    )
    return zstandard.ZstdCompressor(compression_params=settings)


def _completed(description: Description) -> Description:
    machine = os.uname()
    return description._replace(
        recorder=description.recorder or f"brstack {__version__}",
        arch=description.arch or machine.machine,
        hostname=description.hostname or machine.nodename,
        os_release=description.os_release or machine.release,
    )
