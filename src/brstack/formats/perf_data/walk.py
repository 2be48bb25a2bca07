"""One pass over a perf.data's records, in bounded memory."""

import contextlib
import mmap
import struct
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial

from brstack.formats.expansion import STREAMED
from brstack.formats.perf_data.abi import Record
from brstack.formats.perf_data.decoder import Decoder
from brstack.formats.perf_data.header import FileHeader
from brstack.model.events import Event
from brstack.model.runs import Buffer

_WINDOW = 4 << 20
_POPULATE_READ = 22
_LARGEST_PAGE = 2 << 20
# What may wait for its turn in time: bytes in memory, bytes of a mapped file, and records.
_MOST_BYTES = 96 << 20
_MOST_MAPPED_BYTES = 160 << 20
_MOST_RECORDS = 3 << 20
# zstd can expand its input 30,000 times, so it gets little at once.
_COMPRESSED_STEP = 1024

# Each step takes in some more records. The result is the offset at which they ended.
Steps = Generator[None, None, int]


class DamageError(Exception):
    """No record can be read from this offset on."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class Walk:
    """Feeds a decoder from mapped files and streams, and acts on the tool's own records."""

    def __init__(self, header: FileHeader) -> None:
        self.decoder = Decoder(byte_order=header.order)
        self.overflowed = self.has_trace = False
        self.walked = 0
        self._header = header
        self._record_header = struct.Struct(f"{header.order}I2xH")
        self._mapped_bytes = self._copied_bytes = 0
        for attr, ids in zip(header.attrs, header.ids, strict=True):
            self.decoder.add_event(attr, ids)

    @property
    def is_full(self) -> bool:
        return self._copied_bytes > _MOST_BYTES or len(self.decoder.order) > _MOST_RECORDS

    def ready(self) -> Iterator[Event]:
        yield from self.decoder.ready()
        while self.is_full and len(self.decoder.order):
            self.overflowed = True
            self.decoder.order.release_half()
            yield from self.decoder.ready()

    def mapped(self, file: mmap.mmap, at: int, end: int) -> Steps:
        """Stops short of `end` if the last record is not whole."""
        view, inflater = memoryview(file)[:end], _Inflater(self)
        while at < end:
            window = view[at : at + _WINDOW]
            _bring_in(file, at, at + len(window))
            evict = partial(_evict, file, at, at + len(window))
            # A window that there is no room to keep is brought in again when its turn comes.
            kept = len(window) if self._mapped_bytes < _MOST_MAPPED_BYTES else 0
            self._mapped_bytes += kept
            done = partial(self._unmap, kept, evict)
            used = yield from self._consume(window, at, done, inflater)
            if not kept:
                evict()
            if not used or at + used > end:
                break
            at += used
            self.walked += used
            yield
        inflater.finish(at)
        return at

    def streamed(self, chunks: Iterable[bytes], at: int) -> Steps:
        """Raises DamageError if the last record is not whole."""
        inflater = _Inflater(self)
        joiner = _Joiner(self, at, inflater)
        for chunk in chunks:
            yield from joiner.push(chunk)
        joiner.finish()
        inflater.finish(joiner.offset)
        return joiner.offset

    def copied(self, data: bytes, offset: int, inflater: "_Inflater | None") -> Steps:
        self._copied_bytes += len(data)
        return self._consume(memoryview(data), offset, partial(self._free, len(data)), inflater)

    def _unmap(self, size: int, evict: Callable[[], None]) -> None:
        self._mapped_bytes -= size
        evict()

    def _free(self, size: int) -> None:
        self._copied_bytes -= size

    def _consume(
        self, data: memoryview, offset: int, done: Callable[[], None], inflater: "_Inflater | None"
    ) -> Steps:
        """The result exceeds the data's size if a record's payload goes on beyond it."""
        buffer = self.decoder.store.open(data, done)
        try:
            at = 0
            while (at := self.decoder.scan(buffer, at)) + 8 <= len(data):
                kind, size = self._record_header.unpack_from(data, at)
                if size < 8:
                    raise DamageError(offset + at)
                if at + size > len(data):
                    break
                record = data[at : at + size]
                if kind == Record.FINISHED_ROUND:
                    if not self._header.is_directory:
                        self.decoder.order.end_round()
                elif kind in (Record.COMPRESSED, Record.COMPRESSED2) and inflater:
                    yield from inflater.push(self._compressed_part(kind, record), offset + at)
                else:
                    with contextlib.suppress(struct.error):
                        size += self._obey(kind, record)
                at += size
                if at > len(data):
                    break
            return at
        finally:
            self.decoder.store.let_go(buffer)

    def _compressed_part(self, kind: int, record: memoryview) -> memoryview:
        if kind == Record.COMPRESSED:
            return record[8:]
        size = int.from_bytes(record[8:16], "big" if self._header.order == ">" else "little")
        return record[16 : 16 + size]

    def _obey(self, kind: int, record: memoryview) -> int:
        payload_size = self._header.obey(kind, record)
        self.has_trace |= kind == Record.AUXTRACE
        if kind == Record.ATTR:
            self.decoder.add_event(self._header.attrs[-1], self._header.ids[-1])
        return payload_size


class _Joiner:
    """Puts together records that arrive in arbitrary pieces."""

    def __init__(self, walk: Walk, offset: int, inflater: "_Inflater | None") -> None:
        self.offset = offset
        self._walk = walk
        self._inflater = inflater
        self._rest = b""
        self._to_skip = 0

    def push(self, piece: bytes) -> Iterator[None]:
        skipped = min(self._to_skip, len(piece))
        self._to_skip -= skipped
        self.offset += skipped
        if data := self._rest + piece[skipped:]:
            used = yield from self._walk.copied(data, self.offset, self._inflater)
            self._rest, self._to_skip = data[used:], max(0, used - len(data))
            self.offset += min(used, len(data))
            yield

    def finish(self) -> None:
        if self._rest or self._to_skip:
            raise DamageError(self.offset)


class _Inflater:
    """A file's compressed records are one zstd stream, which holds more records."""

    def __init__(self, walk: Walk) -> None:
        self._joiner = _Joiner(walk, 0, None)
        self._decompress: Callable[[Buffer], bytes] | None = None
        self._packed = 0

    def push(self, data: memoryview, offset: int) -> Iterator[None]:
        import zstandard

        if self._decompress is None:
            stream = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
            self._decompress = stream.decompress
        try:
            for at in range(0, len(data), _COMPRESSED_STEP):
                piece = data[at : at + _COMPRESSED_STEP]
                self._packed += len(piece)
                yield from self._joiner.push(self._decompress(piece))
                STREAMED.check(self._packed, self._joiner.offset, "the recording")
        except (zstandard.ZstdError, DamageError):
            raise DamageError(offset) from None

    def finish(self, offset: int) -> None:
        try:
            self._joiner.finish()
        except DamageError:
            raise DamageError(offset) from None


def _bring_in(file: mmap.mmap, start: int, end: int) -> None:
    """One call is cheaper than a fault for every few pages. Linux before 5.14 refuses it."""
    start -= start % mmap.PAGESIZE
    with contextlib.suppress(OSError):
        file.madvise(_POPULATE_READ, start, end - start)


def _evict(file: mmap.mmap, start: int, end: int) -> None:
    """Takes pages out of this process's memory. They come back if they are touched again."""
    start -= start % _LARGEST_PAGE
    end -= end % _LARGEST_PAGE
    if start < end:
        file.madvise(mmap.MADV_DONTNEED, start, end - start)
