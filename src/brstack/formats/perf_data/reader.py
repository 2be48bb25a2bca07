"""Reads perf.data: a file, a pipe, or the directory that `perf record --threads` writes."""

import mmap
import os
import re
from collections.abc import Callable, Iterator
from functools import partial

from brstack.formats.input_file import InputFile
from brstack.formats.perf_data import abi
from brstack.formats.perf_data.header import DataSection, FileHeader, byte_order, is_pipe_mode
from brstack.formats.perf_data.walk import DamageError, Steps, Walk
from brstack.model.description import Description
from brstack.model.embedded import EmbeddedFiles
from brstack.model.errors import FormatError, warn
from brstack.model.events import Event

# The kernel dates a record a moment before it takes a place in the ring, in nanoseconds.
_RING_DISORDER = 10_000_000


class PerfDataReader:
    """The `Reader` for perf.data."""

    def __init__(self, source: InputFile) -> None:
        self._source = source
        self._order = byte_order(source.start) or "<"
        self._is_pipe_mode = is_pipe_mode(source.start)
        is_streamed = self._is_pipe_mode and not (source.is_regular or source.is_mapped)
        self._map = None if is_streamed else source.map()
        # Forked processes can each read a mapped file, passing over one another's batches.
        self.mapped_size = len(self._map) if self._map else 0
        self.embedded = EmbeddedFiles()
        self._build_ids: dict[str, bytes] = {}
        self._first_pass: tuple[Walk, Iterator[None]] | None = self._begin()

    @property
    def description(self) -> Description:
        return self._header.description

    def events(self, wants: Callable[[int], bool] | None = None) -> Iterator[Event]:
        """A batch whose number `wants` refuses comes out empty, at little cost."""
        walk, steps = self._first_pass or self._begin()
        self._first_pass = None
        walk.decoder.wants = wants
        complete = self._header.checksums.complete
        yield from map(complete, walk.ready())
        for _ in steps:
            if self._map:
                self._source.progress = walk.walked, self.mapped_size
            yield from map(complete, walk.ready())
        yield from map(complete, walk.decoder.finish())
        name = self._source.name
        if skipped := walk.decoder.skipped:
            self._source.report_damage(f"{name} has {skipped} damaged records, which were skipped")
        for flaw in self._header.flaws:
            warn(f"{name} {flaw}")
        if self.description.undecoded:
            warn(f"{name} {self.description.undecoded}")
        elif walk.has_trace and self._map is None and not walk.decoder.store.samples_seen:
            warn(
                f"{name} holds an instruction trace, which is read only from a plain file: save it"
            )
        if walk.overflowed and (late := walk.decoder.order.late):
            warn(f"{name}: {late} records lie too far from their place to come out in time order")

    def _begin(self) -> tuple[Walk, Iterator[None]]:
        form = "perf.data pipe" if self._is_pipe_mode else "perf.data"
        self._header = FileHeader(self._order, form, self._build_ids, self.embedded)
        try:
            if self._map is None or self._is_pipe_mode:
                return self._begin_pipe()
            data = self._header.read_file(memoryview(self._map))
        except FormatError as error:
            raise FormatError(f"{self._source.name} {error}") from None
        self._header.look_for_trace(memoryview(self._map)[data.start : data.end])
        walk = Walk(self._header)
        steps = self._mapped(walk, self._source.name, self._map, data)
        lanes = self._lanes(walk) if self._header.is_directory or data.flaw else []
        self._header.is_directory = self._header.is_directory or bool(lanes)
        return walk, _in_step(walk, [steps, *lanes]) if lanes else steps

    def _begin_pipe(self) -> tuple[Walk, Iterator[None]]:
        walk, name, start = Walk(self._header), self._source.name, abi.PIPE_HEADER_SIZE
        if self._map is None:
            steps = self._reporting(name, walk.streamed(self._source.chunks(start), start))
        else:
            steps = self._mapped(walk, name, self._map, DataSection(start, len(self._map)))
        # A pipe describes its events in records, all of which precede the first sample.
        for _ in steps:
            if walk.decoder.store.samples_seen or walk.is_full:
                break
        if not self._header.attrs:
            raise FormatError("ends before it describes any event")
        return walk, steps

    def _lanes(self, walk: Walk) -> list[Iterator[None]]:
        """The steps through each processor's file."""
        folder, base = os.path.split(self._source.path)
        names = os.listdir(folder or ".") if base == "data" else []
        lanes = []
        for name in sorted(filter(partial(re.fullmatch, r"data\.[0-9]+"), names), key=_number):
            path = os.path.join(folder, name)
            if os.path.isfile(path) and os.path.getsize(path):
                with open(path, "rb") as file:
                    mapped = self._source.map_part(file.fileno())
                self.mapped_size += len(mapped)
                lanes.append(self._mapped(walk, path, mapped, DataSection(0, len(mapped))))
        if self._header.is_directory and not names:
            warn(f"{self._source.name} is only the header of a recording: give its directory")
        return lanes

    def _mapped(self, walk: Walk, name: str, file: mmap.mmap, data: DataSection) -> Iterator[None]:
        return self._reporting(name, walk.mapped(file, data.start, data.end), data)

    def _reporting(
        self, name: str, steps: Steps, data: DataSection | None = None
    ) -> Iterator[None]:
        """Runs the steps, and warns if the records did not end where and as they should."""
        flaw = data.flaw if data else ""
        try:
            end = yield from steps
            is_whole = not data or end == data.end
        except DamageError as damage:
            end, is_whole = damage.offset, False
        if flaw or not is_whole:
            flaw = flaw or "is cut short or damaged"
            self._source.report_damage(f"{name} {flaw}; its records were read up to offset {end}")


def _number(name: str) -> int:
    return int(name.removeprefix("data."))


def _in_step(walk: Walk, lanes: list[Iterator[None]]) -> Iterator[None]:
    """Always reads the file that is furthest behind in time. Each is in order by itself."""
    order = walk.decoder.order
    reached = dict.fromkeys(lanes, 0)
    while reached:
        lane = min(reached, key=reached.__getitem__)
        order.release(max(0, reached[lane] - _RING_DISORDER))
        waiting = len(order)
        if next(lane, lane) is lane:
            del reached[lane]
        elif len(order) > waiting:
            reached[lane] = order.latest_added
        yield
