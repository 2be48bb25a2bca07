"""What a perf.data says about itself, in its header or, in a pipe, in the tool's records."""

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from brstack.formats import saved_names
from brstack.formats.perf_data import abi, accuracy_record, checksum_record, contents
from brstack.formats.perf_data.abi import Feature, Misc, Record
from brstack.formats.perf_data.attr import Attr
from brstack.formats.perf_data.event_names import default_name
from brstack.formats.perf_data.side_band import c_string
from brstack.model.description import Accuracy, Description
from brstack.model.embedded import EmbeddedFiles
from brstack.model.errors import FormatError, LimitError

_BYTE_ORDERS = {abi.MAGIC: "<", abi.MAGIC[::-1]: ">", b"PERFFILE": "<"}
_SMALLEST_ATTR = 64
_BUILD_ID_PATH = 36
# By PERF_AUXTRACE_*.
_TRACE_KINDS = {
    1: "Intel PT",
    2: "Intel BTS",
    3: "Arm CoreSight ETM",
    4: "Arm SPE",
    5: "s390 CPU-measurement",
    6: "HiSilicon PTT",
}
_MOST_EVENTS = 1 << 14
_MOST_IDS = 1 << 21
_MOST_WORDS = 1 << 20
_MOST_BEFORE_TRACE = 256
_LONGEST_STRING = 1 << 20
_STRINGS = {
    Feature.HOSTNAME: "hostname",
    Feature.OS_RELEASE: "os_release",
    Feature.VERSION: "version",
    Feature.ARCH: "arch",
    Feature.CPU_DESCRIPTION: "cpu",
    Feature.CPUID: "cpuid",
}


def byte_order(start: bytes) -> str | None:
    """The order of the perf.data that starts so, as `struct` spells it; None for other files."""
    return _BYTE_ORDERS.get(start[:8])


def is_pipe_mode(start: bytes) -> bool:
    return start[8:16] == struct.pack(f"{byte_order(start)}Q", abi.PIPE_HEADER_SIZE)


class DataSection(NamedTuple):
    """Where a file's records lie. `flaw` completes the sentence `The file ...`, or is empty."""

    start: int
    end: int
    flaw: str = ""


class FileHeader:
    """Gathers what a perf.data says of its events, machine and binaries.

    A damaged optional section is passed over: the samples matter more.
    """

    def __init__(
        self,
        order: str,
        form: str,
        build_ids: dict[str, bytes],
        embedded: EmbeddedFiles | None = None,
    ) -> None:
        self.order = order
        self.attrs: list[Attr] = []
        self.ids: list[tuple[int, ...]] = []
        self.event_of_id: dict[int, int] = {}
        self.build_ids = build_ids
        self.is_directory = False
        # Each completes the sentence `The file ...`.
        self.flaws: list[str] = []
        self._aux_trace = ""
        self.checksums = checksum_record.Checksums()
        self._form = form
        self._contents = contents.ContentsReader(embedded or EmbeddedFiles())
        self._saved_names = saved_names.RecordReader(embedded or EmbeddedFiles())
        self._id_count = 0
        self._names: dict[int, str] = {}
        self._strings: dict[str, str] = {}
        self._command_line: tuple[str, ...] = ()
        self._accuracy = Accuracy()
        self._description: Description | None = None

    @property
    def description(self) -> Description:
        self._description = self._description or self._describe()
        return self._description

    @property
    def cpuid(self) -> str:
        return self._strings.get("cpuid", "")

    def read_file(self, file: memoryview) -> DataSection:
        if len(file) < abi.FILE_HEADER_SIZE:
            raise FormatError(f"ends inside its header, at offset {len(file)}")
        size, stride, attrs, attrs_size, start, length, marker = self._unpack("7Q", file, 8)
        if not _SMALLEST_ATTR + 16 <= stride <= attrs_size:
            raise FormatError("has a damaged header, which describes no event")
        if attrs + attrs_size > len(file):
            raise FormatError(f"ends before its events are described, at offset {len(file)}")
        for at in range(attrs, attrs + attrs_size - stride + 1, stride):
            offset, ids_size = self._unpack("QQ", file, at + stride - 16)
            self.add_event(file[at : at + stride - 16], file[offset : offset + ids_size])
        start, end = min(start, len(file)), start + length
        if marker == abi.UNFINISHED or not length:
            return DataSection(start, len(file), "was left unfinished by its recorder")
        if end > len(file):
            return DataSection(start, len(file), "is cut short")
        whole = size < abi.FILE_HEADER_SIZE or self._read_features(file, end)
        flaw = f"has every sample, but its trailer is cut short at offset {len(file)}"
        return DataSection(start, end, "" if whole else flaw)

    def look_for_trace(self, records: memoryview) -> None:
        """A trace is described near the start, and a command may refuse before it reads that."""
        at = 0
        for _ in range(_MOST_BEFORE_TRACE):
            if at + 16 > len(records):
                return
            kind, size = self._unpack("I2xH", records, at)
            if kind == Record.AUXTRACE_INFO:
                self.obey(kind, records[at : at + 16])
            if kind in (Record.AUXTRACE_INFO, Record.SAMPLE) or not size:
                return
            at += size

    def obey(self, kind: int, record: memoryview) -> int:
        """Acts on one of the tool's records, and gives the size of the payload that follows it."""
        body = record[8:]
        if kind == Record.AUXTRACE:
            return self._unpack("Q", body)[0]
        if kind == Record.TRACING_DATA:
            # perf's data follows the record, and simpleperf's is inside it.
            (size,) = self._unpack("I", body)
            return 0 if size <= len(body) - 4 else size
        if kind == Record.AUXTRACE_INFO:
            self._aux_trace = _TRACE_KINDS.get(self._unpack("I", body)[0], "an unknown kind of")
            self._description = None
        elif kind == Record.ATTR:
            self.add_attr_record(body)
        elif kind == Record.FEATURE:
            self.add_feature(self._unpack("Q", body)[0], body[8:])
        elif kind == Record.EVENT_UPDATE:
            self.add_update(body)
        elif kind == Record.BUILD_ID:
            self._read_build_ids(record)
        return 0

    def add_event(self, attr: memoryview, ids: memoryview) -> None:
        self._id_count += len(ids) // 8
        if len(self.attrs) >= _MOST_EVENTS or self._id_count > _MOST_IDS:
            raise LimitError(f"the recording has over {_MOST_EVENTS:,} events or {_MOST_IDS:,} ids")
        (size,) = self._unpack("I", attr, 4)
        self.attrs.append(Attr.unpack(bytes(attr[: min(size or _SMALLEST_ATTR, 256)]), self.order))
        self.ids.append(self._unpack(f"{len(ids) // 8}Q", ids))
        self.event_of_id.update(dict.fromkeys(self.ids[-1], len(self.ids) - 1))
        self._description = None

    def add_attr_record(self, body: memoryview) -> None:
        size = max(self._unpack("I", body, 4)[0], _SMALLEST_ATTR)
        self.add_event(body[:size], body[size:])

    def add_update(self, body: memoryview) -> None:
        kind, event_id = self._unpack("QQ", body)
        if kind in contents.KINDS:
            self._contents.add(body)
        elif kind == saved_names.KIND:
            self._saved_names.add(body)
        elif kind == checksum_record.KIND:
            self.checksums.add(body)
        elif kind == accuracy_record.KIND:
            self._accuracy, self._description = accuracy_record.unpack(body), None
        elif kind == abi.UPDATE_NAME and (event_id in self.event_of_id or len(self.ids) == 1):
            self._names[self.event_of_id.get(event_id, 0)] = c_string(bytes(body[16:]))
            self._description = None

    def add_build_id(self, record: memoryview) -> None:
        misc, _, _, stored, size = struct.unpack_from(f"{self.order}4xHHi20sB", record)
        if misc & Misc.MODE_MASK not in Misc.GUEST_MODES:
            build_id = stored[:size] if misc & Misc.BUILD_ID_SIZE else stored
            path = c_string(bytes(record[_BUILD_ID_PATH:]))
            # The kernel may be listed under the path of its image.
            is_kernel = misc & Misc.MODE_MASK == Misc.KERNEL and "vmlinu" in path.rpartition("/")[2]
            self.build_ids["[kernel.kallsyms]" if is_kernel else path] = build_id

    def add_feature(self, number: int, body: memoryview) -> None:
        self._description = None
        self.is_directory |= number == Feature.DIRECTORY_FORMAT
        with contextlib.suppress(struct.error):
            if number in _STRINGS:
                self._strings[_STRINGS[number]] = self._string(body, 0)[0]
            elif number == Feature.COMMAND_LINE:
                self._command_line = tuple(self._string_list(body))
            elif number == Feature.EVENT_DESCRIPTION:
                self._read_event_names(body)
            elif number == Feature.BUILD_ID:
                self._read_build_ids(body)

    def _read_build_ids(self, table: memoryview) -> None:
        while len(table) > _BUILD_ID_PATH:
            (size,) = self._unpack("H", table, 6)
            if not _BUILD_ID_PATH < size <= len(table):
                break
            self.add_build_id(table[:size])
            table = table[size:]
        flaw = "has a damaged table of build ids, so some binaries are known only by their paths"
        if table and flaw not in self.flaws:
            self.flaws.append(flaw)

    def _read_features(self, file: memoryview, table: int) -> bool:
        """False if some lie beyond the end of the file."""
        # The bitmap is an array of the writer's longs, and every perf records its host's name.
        readings = [
            sum(word << bits * index for index, word in enumerate(self._unpack(words, file, 72)))
            for words, bits in (("4Q", 64), ("8I", 32))
        ]
        present = next((each for each in readings if each >> Feature.HOSTNAME & 1), readings[0])
        numbers = [number for number in range(present.bit_length()) if present >> number & 1]
        if table + 16 * len(numbers) > len(file):
            return False
        whole = True
        for index, number in enumerate(numbers):
            offset, size = self._unpack("QQ", file, table + 16 * index)
            whole &= offset + size <= len(file)
            if offset + size <= len(file) or number == Feature.BUILD_ID:
                self.add_feature(number, file[offset : offset + size])
        return whole

    def _read_event_names(self, body: memoryview) -> None:
        count, attr_size = self._unpack("II", body)
        at = 8
        for index in range(min(count, _MOST_EVENTS)):
            (ids,) = self._unpack("I", body, at + attr_size)
            name, at = self._string(body, at + attr_size + 4)
            self._names.setdefault(index, name)
            at += 8 * ids

    def _string_list(self, body: memoryview) -> Iterator[str]:
        at = 4
        for _ in range(min(self._unpack("I", body)[0], _MOST_WORDS)):
            word, at = self._string(body, at)
            yield word

    def _string(self, body: memoryview, at: int) -> tuple[str, int]:
        end = at + 4 + self._unpack("I", body, at)[0]
        return c_string(bytes(body[at + 4 : end][:_LONGEST_STRING])), end

    def _unpack(self, layout: str, data: memoryview, at: int = 0) -> tuple[int, ...]:
        return struct.unpack_from(self.order + layout, data, at)

    def _describe(self) -> Description:
        version = self._strings.get("version", "")
        ours = re.fullmatch(r"(brstack \S+)(?: \((\w+) engine\))?", version)
        events = (
            attr.describe(self._names.get(index) or default_name(attr))
            for index, attr in enumerate(self.attrs)
        )
        return Description(
            tuple(events),
            engine=(ours[2] or "") if ours else "",
            command_line=self._command_line,
            format="perf.data directory" if self.is_directory else self._form,
            recorder=ours[1] if ours else version and f"perf {version}",
            arch=self._strings.get("arch", ""),
            hostname=self._strings.get("hostname", ""),
            os_release=self._strings.get("os_release", ""),
            cpu=self._strings.get("cpu", ""),
            build_ids=self.build_ids,
            accuracy=self._accuracy,
            aux_trace=self._aux_trace,
        )
