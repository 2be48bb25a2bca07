"""Reads the Intel PT buffers of a perf.data, with the records that say who ran, and what code."""

import contextlib
import mmap
import re
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from brstack.formats.input_file import InputFile
from brstack.formats.intel_pt.flow import Thread
from brstack.formats.intel_pt.packets import PSB_BYTES
from brstack.formats.intel_pt.reader import (
    Buffer,
    Extent,
    PtReader,
    Switch,
    schedule_of,
    traced_event,
)
from brstack.formats.intel_pt.settings import Settings, TscConversion
from brstack.formats.perf_data.abi import AttrFlag, Misc, Record
from brstack.formats.perf_data.attr import Attr
from brstack.formats.perf_data.auxiliary import AuxFile
from brstack.formats.perf_data.side_band import DECODED_TYPES, SideBandDecoder, c_string
from brstack.model.errors import FormatError
from brstack.model.events import Comm, Mapping, SideBand
from brstack.model.filters import BranchFilter
from brstack.symbols.options import SymbolOptions
from brstack.symbols.space import Space

_NO_CPU = 2**32 - 1
_TRUNCATED = 1
_LOST = "packets were lost because perf's buffer was full; give perf a larger one with -m"
# The words of the AUXTRACE_INFO record. Older versions of perf write fewer.
_INFO = "pmu shift multiplier zero has_zero tsc_bit _ _ snapshot _ _ mtc_bits ratio_n ratio_d _"
_INFO_NAMES = (*_INFO.split(), "base_ratio", "filter_size")
_NUMBER = "(0x[0-9a-f]{1,16}|[1-9][0-9]{0,19}|0)"
_FILTER = re.compile(f"filter {_NUMBER}/{_NUMBER}(?:@([^ ,]+))?")


def read_auxtrace(source: InputFile, file: AuxFile, symbols: SymbolOptions) -> PtReader:
    words = struct.unpack(f"<{len(_INFO_NAMES)}Q", file.info[:136].ljust(136, b"\0"))
    info = dict(zip(_INFO_NAMES, words, strict=True))
    records = _Records(file)
    if flaw := records.read():
        source.report_damage(f"{source.name} {flaw}")
    attr = next((attr for attr in file.header.attrs if attr.type == info["pmu"]), None)
    if attr is None:
        raise FormatError(f"{source.name} has Intel PT data, but no event that recorded it")
    levels = BranchFilter(0) if attr.flags & AttrFlag.EXCLUDE_USER else BranchFilter.U
    levels |= BranchFilter(0) if attr.flags & AttrFlag.EXCLUDE_KERNEL else BranchFilter.K
    description = file.header.description._replace(events=(traced_event(levels),), arch="x86_64")
    settings = _settings(info, attr, file.header.cpuid, c_string(file.info[136:]))
    buffers = list(records.buffers(bool(info["snapshot"]), settings.clock is not None))
    side_band = sorted(records.side_band, key=lambda event: event.time)
    return PtReader(description, symbols, settings, buffers, side_band)


def _settings(info: dict[str, int], attr: Attr, cpuid: str, filters: str) -> Settings:
    model = re.match(r"GenuineIntel[,-](\d{1,3})[,-](\d{1,3})", cpuid)
    clock = TscConversion(info["multiplier"] % 2**32, info["shift"] % 64, info["zero"])
    mtc_bits = info["mtc_bits"] or 1
    ranges = [(int(at, 0), int(size, 0), path) for at, size, path in _FILTER.findall(filters)]
    return Settings(
        cpu=(int(model[1]), int(model[2])) if model else (0, 0),
        clock=clock if info["has_zero"] and attr.config & info["tsc_bit"] else None,
        crystal_ratio=info["ratio_n"] / info["ratio_d"] if info["ratio_d"] else 0,
        mtc_shift=(attr.config & info["mtc_bits"]) // (mtc_bits & -mtc_bits) % 16,
        base_ratio=info["base_ratio"],
        resumes_early=True,
        is_filtered_out=partial(_is_outside, ranges) if ranges else None,
    )


def _is_outside(ranges: list[tuple[int, int, str]], space: Space, address: int) -> bool:
    """A range with a path counts offsets in that file, and one without is in the kernel."""
    region = space.find(address)
    place = (region.file_offset(address), region.image.path) if region else (0, None)
    return not any(
        0 <= (place[0] if path else address) - start < size and path in ("", place[1])
        for start, size, path in ranges
    )


class _Records:
    """Sorts a file's records into side band, context switches, losses and pieces of buffers."""

    def __init__(self, file: AuxFile) -> None:
        self.side_band: list[SideBand] = []
        self._file = file
        self._decoders: dict[int, SideBandDecoder] = {}
        self._pids: dict[int, int] = {}
        # By processor, or by thread if the processor is _NO_CPU.
        self._switches: defaultdict[int, list[Switch]] = defaultdict(list)
        self._losses: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
        self._pieces: defaultdict[tuple[int, int], list[tuple[int, Extent]]] = defaultdict(list)

    def read(self) -> str:
        """Returns what is wrong with the file, if anything."""
        handlers: dict[int, Callable[[bytes], None]] = {
            **dict.fromkeys(DECODED_TYPES, self._add_side_band),
            **dict.fromkeys((Record.SWITCH, Record.SWITCH_CPU_WIDE), self._add_switch),
            Record.ITRACE_START: self._add_switch,
            Record.AUX: self._add_loss,
        }
        for kind, record, end in self._file.records():
            with contextlib.suppress(struct.error, IndexError):
                if kind == Record.AUXTRACE:
                    size, offset, reference, _, tid, cpu = struct.unpack_from("<3Q3I", record, 8)
                    size = min(size, len(self._file.data) - end)
                    extent = Extent(self._file.data, end, size, reference=reference)
                    self._pieces[_buffer_key(cpu, tid)].append((offset, extent))
                elif kind in handlers:
                    handlers[kind](record)
        return self._file.flaw

    def buffers(self, is_snapshot: bool, has_times: bool) -> Iterator[Buffer]:
        for (cpu, tid), pieces in self._pieces.items():
            extents = list(_joined(pieces, sorted(self._losses[cpu, tid]), is_snapshot))
            if cpu == _NO_CPU:
                yield Buffer(extents, [0], [Thread(self._pids.get(tid, tid), tid)])
                continue
            if not has_times:
                raise FormatError(
                    "Intel PT recorded by processor needs timestamps to tell threads apart: "
                    "record with tsc, or with --per-thread"
                )
            times, threads = schedule_of(self._switches[cpu])
            # The kernel runs on between one thread's switch out and the next one's switch in.
            for at in range(1, len(threads)):
                threads[at] = threads[at] or threads[at - 1]
            threads[0] = next(filter(None, threads), Thread(0, 0))
            yield Buffer(extents, times, threads, cpu)

    def _decoder(self, record: bytes) -> SideBandDecoder:
        header = self._file.header
        index = header.event_of_id.get(int.from_bytes(record[-8:], "little"), 0)
        if index not in self._decoders:
            self._decoders[index] = SideBandDecoder(0, header.attrs[index], "<")
        return self._decoders[index]

    def _add_side_band(self, record: bytes) -> None:
        event = self._decoder(record).decode(record)
        if isinstance(event, Comm | Mapping) and event.pid >= 0:
            self._pids[event.tid] = event.pid
        if event:
            self.side_band.append(event._replace(origin=None))

    def _add_switch(self, record: bytes) -> None:
        kind, misc = struct.unpack_from("<IH", record)
        time, origin = self._decoder(record).trailer(record)
        if origin and min(origin.pid, origin.tid) >= 0:
            is_out = kind != Record.ITRACE_START and bool(misc & Misc.SWITCH_OUT)
            self._pids[origin.tid] = origin.pid
            self._switches[origin.cpu].append(Switch(time, Thread(origin.pid, origin.tid), is_out))

    def _add_loss(self, record: bytes) -> None:
        offset, size, flags = struct.unpack_from("<3Q", record, 8)
        _, origin = self._decoder(record).trailer(record)
        if flags & _TRUNCATED and origin:
            self._losses[_buffer_key(origin.cpu % 2**32, origin.tid)].add(offset + size)
            self._losses[_buffer_key(_NO_CPU, origin.tid)].add(offset + size)


def _buffer_key(cpu: int, tid: int) -> tuple[int, int]:
    return cpu, tid if cpu == _NO_CPU else 0


def _joined(
    pieces: list[tuple[int, Extent]], losses: list[int], is_snapshot: bool
) -> Iterator[Extent]:
    """The pieces without perf's padding and without overlaps, cut wherever packets were lost."""
    loss = ""
    for index, (offset, extent) in enumerate(pieces):
        following = pieces[index + 1][0] - offset if index + 1 < len(pieces) else extent.size
        goes_on = 0 <= extent.size - following < 8 and not is_snapshot
        size, done = following if goes_on else extent.size, 0
        if is_snapshot and index:
            done = _overlap(pieces[index - 1][1], extent)
            loss = "" if done else "the time between two snapshots was not traced"
        first, last = (bisect_right(losses, offset + bound) for bound in (done, size))
        for cut in (at - offset for at in losses[first:last]):
            yield extent._replace(start=extent.start + done, size=cut - done, loss=loss)
            done, loss = cut, _LOST
        if done < size:
            yield extent._replace(start=extent.start + done, size=size - done, loss=loss)
            loss = ""
        loss = loss if goes_on else _LOST


def _overlap(old: Extent, new: Extent) -> int:
    """How much of a snapshot was in the one before. A PSB with its timestamp is unique."""
    file: mmap.mmap = new.file
    first = file.find(PSB_BYTES, new.start, new.start + new.size)
    again = file.rfind(file[first : first + 64], old.start, old.start + old.size)
    if first < 0 or again < 0:
        return 0
    repeated = file[again : old.start + old.size]
    # The old one may end with padding where the new one has packets.
    for size in range(len(repeated), len(repeated) - 8, -1):
        if file[first : first + size] == repeated[:size]:
            return min(first - new.start + size, new.size)
    return 0
