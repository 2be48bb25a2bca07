"""Reads the text of `perf script`, which is already in time order."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from brstack.formats.input_file import InputFile
from brstack.formats.perf_script.entries import EntryParser
from brstack.formats.perf_script.lines import Start, read_record, read_start
from brstack.formats.perf_script.named import NamedEntries, has_named_entries, split_first_name
from brstack.formats.perf_script.samples import Collector
from brstack.model.description import Description
from brstack.model.errors import FormatError
from brstack.model.events import Event

_LONGEST_LINE = 16 << 20
_LONGEST_CHAIN = 1 << 13
# How far to look for a first branch, and then for any sign that this is perf's text.
_LOOK_AHEAD = 32 << 20
_MOST_STRANGE_LINES = 1000
_MOST_REPEATS = 1 << 24
_FIRST_ENTRY = re.compile(rb"0x(?<![^ ]0x)[0-9a-fA-F]{1,16}(?:/0x| ?\()")
_FRAME = re.compile(rb"\t *([0-9a-f]{1,16})(?: |$)")
# Source lines, the lines of brstackinsn, and what perf says on standard error.
_REMARK = re.compile(
    rb"  \S*(?::\d+|\])(?: \(inlined\))?$|\t|Warning:|Processed \d+ events|Check IO|No kallsyms"
)
_NO_START = Start()


class PerfScriptReader:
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
        parser = _Parser(self._source, self._collector)
        steps = parser.steps()
        for _ in steps:
            is_strange = self._collector.is_empty and parser.strange_lines > _MOST_STRANGE_LINES
            if self._collector.has_entries or parser.offset > _LOOK_AHEAD or is_strange:
                break
        if self._collector.is_empty:
            raise FormatError(
                f"{self._source.name} is neither perf.data nor the text of `perf script`"
            )
        return steps


class _Parser:
    """A sample is a first line, perhaps lines of frames, and then perhaps a line of entries."""

    def __init__(self, source: InputFile, collector: Collector) -> None:
        self.offset = self.strange_lines = 0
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

    def steps(self) -> Iterator[None]:
        try:
            yield from self._steps()
        except FormatError as error:
            raise FormatError(f"{self._source.name} {error}") from None
        if self.strange_lines and not self._collector.is_empty:
            self._source.report_damage(
                f"{self._source.name} has {self.strange_lines} lines that are cut short or are not "
                f"perf's, which were skipped; the first is {self._first_strange}"
            )

    def _steps(self) -> Iterator[None]:
        number = 0
        for lines in self._lines():
            for line in lines:
                number += 1
                if not self._read(line.rstrip(b"\r\n")):
                    self.strange_lines += 1
                    where = f"line {number}, at offset {self.offset}"
                    self._first_strange = self._first_strange or where
                self.offset += len(line)
                if self._copies:
                    (count, sample), self._copies = self._copies, None
                    for _ in range(count):
                        self._collector.add_sample(*sample)
                        yield
            self._collector.flush()
            yield
        self._end_sample()
        self._collector.flush()

    def _lines(self) -> Iterator[list[bytes]]:
        chunks = self._source.chunks(3 * self._source.start.startswith(codecs.BOM_UTF8))
        if self._source.start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            chunks = map(str.encode, codecs.iterdecode(chunks, "utf-16", "replace"))
        rest = b""
        for chunk in chunks:
            lines = (rest + chunk).splitlines(keepends=True)
            rest = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
            if len(rest) > _LONGEST_LINE:
                raise FormatError(
                    f"is not perf's text: a line is longer than {_LONGEST_LINE} bytes"
                )
            yield lines
        yield [rest]

    def _read(self, line: bytes) -> bool:
        """False if the line makes no sense."""
        if line.startswith((b"#", b"//", b";")):
            return True
        if first := _FIRST_ENTRY.search(line):
            entries = self._entries.entries(line.rstrip(), first.start())
            if entries is not None:
                self._begin_stack(read_start(line[: max(first.start() - 1, 0)], True))
                self._end_sample(entries)
                return True
        before, is_record, record = line.partition(b"PERF_RECORD_")
        if is_record:
            self._end_sample()
            if event := read_record(record, read_start(before)):
                self._collector.add_record(event)
            return bool(event) or not record.startswith((b"MMAP", b"COMM", b"FORK", b"EXIT"))
        if has_named_entries(line):
            return not first and self._read_named(line)
        return not first and self._read_plain(line)

    def _read_named(self, line: bytes) -> bool:
        before, text = split_first_name(line)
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
        if line.isdigit():
            if len(line) > 20 or int(line) > _MOST_REPEATS:
                raise FormatError(f"repeats a sample more than {_MOST_REPEATS} times")
            self._repeats = int(line)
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
