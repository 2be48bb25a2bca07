"""Reads the text of `perf script`, which is already in time order."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from brstack.formats.input_file import InputFile
from brstack.formats.perf_script.entries import EntryParser
from brstack.formats.perf_script.lines import Start, read_record, read_start
from brstack.formats.perf_script.named import NamedEntries, has_named_entries
from brstack.formats.perf_script.samples import Collector
from brstack.model.description import Description
from brstack.model.errors import FormatError, LimitError
from brstack.model.events import Event

_LONGEST_LINE = 16 << 20
_LONGEST_CHAIN = 1 << 13
# How far to look for a first branch, and then for any sign that this is perf's text.
_LOOK_AHEAD = 64 << 20
_MOST_STRANGE_LINES = 1000
_MOST_REPEATED_BYTES = 1 << 32
# A line or a sample takes about as much work as this many bytes.
_LEAST_WORK = 100
_FIRST_ENTRY = re.compile(rb"0x(?<![^ ]0x)[0-9a-fA-F]{1,16}(?:/0x| ?\()")
_MOST_FALSE_ENTRIES = 4
_RECORD = re.compile(rb"PERF_RECORD_(?=[A-Z])")
_FRAME = re.compile(rb"\t *([0-9a-f]{1,16})(?: |$)")
# Source lines, the lines of brstackinsn, and what perf says on standard error.
_REMARK = re.compile(
    rb"  \S*(?::\d+|\])(?: \(inlined\))?$|\t|Warning:|Processed \d+ events|Check IO|No kallsyms"
)
_NO_START = Start()


class PerfScriptReader:
    """The `Reader` for the text of `perf script`."""

    def __init__(self, source: InputFile) -> None:
        self._source = source
        self._first_pass: Iterator[None] | None = self._begin()

    @property
    def description(self) -> Description:
        return self._collector.description

    def events(self) -> Iterator[Event]:
        steps, self._first_pass = self._first_pass or self._begin(), None
        ready = self._collector.events
        for _ in chain([None], steps, [None]):
            yield from ready
            ready.clear()

    def _begin(self) -> Iterator[None]:
        self._collector = Collector()
        parser = _LineParser(self._source, self._collector)
        steps = parser.steps()
        for _ in steps:
            is_strange = self._collector.is_empty and parser.strange_lines > _MOST_STRANGE_LINES
            if self._collector.has_entries or parser.work > _LOOK_AHEAD or is_strange:
                break
        if self._collector.is_empty:
            raise FormatError(
                f"{self._source.name} is neither perf.data nor the text of `perf script`"
            )
        return steps


class _LineParser:
    """A sample is a first line, perhaps lines of frames, and then perhaps a line of entries."""

    def __init__(self, source: InputFile, collector: Collector) -> None:
        self.strange_lines = self._number = self._offset = self._repeated_bytes = 0
        self._source = source
        self._collector = collector
        self._entries = EntryParser()
        self._named = NamedEntries(self._entries.flags)
        self._first_strange = ""
        self._start = _NO_START
        self._chain: list[int] = []
        self._repeats = 1
        # Further copies of the latest sample, in llvm-profgen's aggregated text.
        self._copies: tuple[int, tuple[Start, list[int], bytes]] | None = None

    @property
    def work(self) -> int:
        return self._offset + _LEAST_WORK * self._number + self._repeated_bytes

    def steps(self) -> Iterator[None]:
        yield from self._steps()
        if self.strange_lines and not self._collector.is_empty:
            self._source.report_damage(
                f"{self._source.name} has {self.strange_lines} lines that are cut short or are not "
                f"perf's, which were skipped; the first is {self._first_strange}"
            )

    def _steps(self) -> Iterator[None]:
        for lines in self._lines():
            self._source.admit(self._offset + _LEAST_WORK * (self._number + len(lines)))
            for line in lines:
                self._number += 1
                # Files that were joined have a byte-order mark each.
                if not self._read(line.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)):
                    self.strange_lines += 1
                    where = f"line {self._number}, at offset {self._offset}"
                    self._first_strange = self._first_strange or where
                self._offset += len(line)
                if self._copies:
                    yield from self._add_copies()
            self._collector.flush()
            yield
        self._end_sample()
        yield from self._add_copies()
        self._collector.flush()

    def _add_copies(self) -> Iterator[None]:
        if not self._copies:
            return
        (count, (start, frames, entries)), self._copies = self._copies, None
        self._repeated_bytes += count * (_LEAST_WORK + 8 * len(frames) + len(entries))
        if self._repeated_bytes > _MOST_REPEATED_BYTES:
            raise LimitError(f"{self._source.name} repeats its samples to more than 4 GB")
        for _ in range(count):
            self._collector.add_sample(start, frames, entries)
            yield

    def _lines(self) -> Iterator[list[bytes]]:
        chunks = self._source.chunks()
        if self._source.start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            chunks = map(str.encode, codecs.iterdecode(chunks, "utf-16", "replace"))
        rest = bytearray()
        for chunk in chunks:
            if len(rest) > _LONGEST_LINE:
                raise LimitError(
                    f"{self._source.name} is not perf's text: a line is longer than 16 MB"
                )
            if b"\n" not in chunk and b"\r" not in chunk:
                rest += chunk
                continue
            lines = b"".join((rest, chunk)).splitlines(keepends=True)
            rest = bytearray(b"" if lines[-1].endswith(b"\n") else lines.pop())
            yield lines
        yield bytes(rest).splitlines()

    def _read(self, line: bytes) -> bool:
        """False if the line makes no sense."""
        if line.startswith((b"#", b"//", b";")):
            return True
        first = found = _FIRST_ENTRY.search(line)
        for _ in range(_MOST_FALSE_ENTRIES):
            if not found:
                break
            entries = self._entries.entries(line.rstrip(), found.start())
            if entries is not None:
                self._begin_stack(read_start(line[: max(found.start() - 1, 0)], True))
                self._end_sample(entries)
                return True
            # A name can look like the start of an entry, but then no target follows it.
            found = _FIRST_ENTRY.search(line, found.end())
            if found and b"/0x" in line[: found.start()]:
                break
        if has_named_entries(line):
            return self._read_named(line)
        if marker := _RECORD.search(line):
            record = line[marker.end() :]
            self._end_sample()
            if event := read_record(record, read_start(line[: marker.start()])):
                self._collector.add_record(event)
            return bool(event) or not record.startswith((b"MMAP", b"COMM", b"FORK", b"EXIT"))
        return not first and self._read_plain(line)

    def _read_named(self, line: bytes) -> bool:
        before, text = self._named.split_first_name(line)
        self._begin_stack(read_start(before))
        found = self._named.read(text, self._collector.process_of(self._start))
        if found is None:
            self._start, self._chain = _NO_START, []
            return False
        for mapping in found[1]:
            self._collector.add_record(mapping)
        self._end_sample(found[0])
        return True

    def _read_plain(self, line: bytes) -> bool:
        """Reads a line with no entries."""
        if frame := _FRAME.match(line):
            if len(self._chain) < _LONGEST_CHAIN and not line.endswith(b"(inlined)"):
                self._chain.append(int(frame[1], 16))
            return True
        if _REMARK.match(line):
            return True
        if self._chain or line.strip():
            self._end_sample()
        # perf pads a task's id to five columns, and ends it with one space.
        if (word := line.rstrip()).isdigit() and (len(word) < 5 or line != word + b" "):
            self._repeats = int(word[:20])
        elif line.strip():
            self._start = start = read_start(line)
            return _is_sample(start) or line.endswith(b" ")
        return True

    def _begin_stack(self, start: Start) -> None:
        """Entries continue the sample before them, unless their line has first fields too."""
        # A source line before the entries reads as a thread's name.
        is_named = start.comm and not self._chain and not _is_sample(self._start)
        if start[1:] != _NO_START[1:] or is_named:
            self._end_sample()
            self._start = start

    def _end_sample(self, entries: bytes = b"") -> None:
        if entries or self._chain or _is_sample(self._start):
            sample = self._start, self._chain, entries
            if self._repeats == 1:
                self._collector.add_sample(*sample)
            else:
                self._copies = self._repeats, sample
            self._chain, self._repeats = [], 1
        self._start = _NO_START


def _is_sample(start: Start) -> bool:
    return start.time is not None or start.ip is not None
