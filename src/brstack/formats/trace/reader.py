"""Reads a trace file, one chunk at a time."""

from collections.abc import Callable, Collection, Container, Iterator
from functools import cached_property
from itertools import count

import zstandard

from brstack.formats.input_file import InputFile
from brstack.formats.trace import layout
from brstack.formats.trace.decoder import ChunkDecoder
from brstack.formats.trace.index import Index, read_index
from brstack.formats.trace.layout import CHUNK_HEADER, FILE_HEADER, ChunkHeader
from brstack.formats.trace.packed import PackedRuns
from brstack.model.errors import FormatError
from brstack.model.events import Event, Mapping

_PIECE = 1 << 16


class _Stream:
    def __init__(self, pieces: Iterator[bytes], offset: int = 0) -> None:
        # `whole` is where the latest chunk began.
        self.offset = self.whole = offset
        self.event_bytes = 0
        self._pieces = pieces
        self._buffer = bytearray()

    def take(self, size: int) -> bytes:
        if size > layout.LARGEST_PART:
            raise FormatError("a size is impossible")
        while len(self._buffer) < size:
            piece = next(self._pieces, None)
            if piece is None:
                raise EOFError
            self._buffer += piece
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        self.offset += size
        return data

    def header(self) -> ChunkHeader:
        self.whole = self.offset
        return ChunkHeader._make(CHUNK_HEADER.unpack(self.take(CHUNK_HEADER.size)))


class TraceReader:
    """The `Reader` for brstack's own trace files."""

    def __init__(self, source: InputFile) -> None:
        layout.require_little_endian()
        self._source = source
        self._build_ids: dict[str, bytes] = {}
        self._first_pass: _Stream | None = self._begin()

    def events(self, wants: Callable[[int], bool] | None = None) -> Iterator[Event]:
        """With `wants`, which picks chunks by their number, runs come as PackedRuns."""
        stream = self._first_pass or self._begin()
        self._first_pass = None
        decoder = ChunkDecoder(set())
        try:
            for number in count():
                header = stream.header()
                if header.magic == layout.END:
                    return
                yield from self._chunk(header, stream, decoder, number, wants)
        except (EOFError, FormatError, zstandard.ZstdError) as error:
            self._report(error, stream.whole)

    @cached_property
    def index(self) -> Index | None:
        return read_index(self._source.map()) if self._source.is_regular else None

    def events_near_end(
        self, pids: Collection[int], tids: Collection[int], branches: int
    ) -> Iterator[Event]:
        """Some processes' events, and at least so many of some of their threads' last branches.

        Without an index, this is the whole trace. With one, earlier signals may be left out.
        """
        if (index := self.index) is None:
            yield from self.events()
            return
        family, last_chunks = index.with_ancestors(pids), index.last_chunks(tids, branches)
        file, decoder = self._source.map(), ChunkDecoder(set())
        try:
            for offset, listed in index.chunks.items():
                if offset in last_chunks or not family.isdisjoint(listed.pids):
                    starts = range(max(offset, 0), len(file), _PIECE)
                    stream = _Stream((file[at : at + _PIECE] for at in starts), offset)
                    header = stream.header()
                    if offset not in last_chunks:
                        header = header._replace(runs=0, runs_size=0)
                    yield from self._chunk(header, stream, decoder, 0, None, family)
        except (EOFError, FormatError, zstandard.ZstdError) as error:
            self._report(error, offset)

    def _report(self, error: Exception, whole: int) -> None:
        flaw = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
        self._source.report_damage(
            f"{self._source.name} {flaw}; its chunks were read up to offset {whole}"
        )

    def _begin(self) -> _Stream:
        stream = _Stream(self._source.chunks())
        try:
            _, version, size = FILE_HEADER.unpack(stream.take(FILE_HEADER.size))
            if version != layout.VERSION:
                raise FormatError(f"is a trace of version {version}: upgrade brstack to read it")
            description = layout.unpack_description(stream.take(min(size, layout.LARGEST_PART)))
        except EOFError:
            raise FormatError(f"{self._source.name} is cut short within its header") from None
        except FormatError as error:
            raise FormatError(f"{self._source.name} {error}") from None
        self.description = description._replace(build_ids=self._build_ids)
        return stream

    def _chunk(
        self,
        header: ChunkHeader,
        stream: _Stream,
        decoder: ChunkDecoder,
        number: int,
        wants: Callable[[int], bool] | None,
        pids: Container[int] | None = None,
    ) -> Iterator[Event]:
        if header.magic != layout.CHUNK:
            raise FormatError("a chunk does not start where it should")
        events, runs = stream.take(header.events_size), stream.take(header.runs_size)
        text = _decompress(events, layout.LARGEST_PART) if events else b"[]"
        stream.event_bytes += len(text)
        self._source.admit(stream.event_bytes)
        placed = layout.unpack_events(text, pids)
        # Whoever skips a damaged chunk must still stop at it, so each is checked.
        data = _decompress(runs, layout.LARGEST_RUNS) if runs else bytes(layout.SECTION_SIZES.size)
        if is_wanted := not wants or wants(number):
            decoder.load(data)
        done = 0
        for runs_before, event in [*placed, (header.runs, None)]:
            last = min(runs_before, header.runs)
            if wants and done < last:
                yield PackedRuns(decoder if is_wanted else None, number, done, last)
                done = last
            while not wants and decoder.runs < last:
                yield decoder.read(last)
            if isinstance(event, Mapping) and event.build_id:
                self._build_ids.setdefault(event.path, event.build_id)
            if event:
                yield event


def _decompress(frame: bytes, largest: int) -> bytes:
    if not 0 <= zstandard.frame_content_size(frame) <= largest:
        raise FormatError("a size is impossible")
    return zstandard.decompress(frame)
