"""Reads an LLDB trace bundle: a JSON description, with raw buffers and modules beside it."""

import os
import re
import resource
import struct
from collections.abc import Iterator

from brstack.formats.input_file import InputFile
from brstack.formats.intel_pt.flow import Thread
from brstack.formats.intel_pt.reader import (
    Buffer,
    Extent,
    PtReader,
    Switch,
    schedule_of,
    traced_event,
)
from brstack.formats.intel_pt.schema import JsonValue
from brstack.formats.intel_pt.settings import Settings, TscConversion
from brstack.formats.perf_data.abi import Misc, Record
from brstack.model.binary import Binary
from brstack.model.description import Description
from brstack.model.errors import FormatError, LimitError
from brstack.model.events import Comm, Mapping, SideBand
from brstack.model.filters import BranchFilter
from brstack.symbols.elf import open_regular
from brstack.symbols.files import canonical_id
from brstack.symbols.images import Images
from brstack.symbols.options import SymbolOptions

_KERNEL_ADDRESS = 0xFFFFFFFF81000000
# LLDB shows the kernel as this process, with a thread for each processor.
_KERNEL_PID = 1
_LARGEST_DESCRIPTION = 64 << 20
_FEW_THREADS = 256
# How far a module that is not at hand is taken to reach, so that errors can name it.
_UNKNOWN_SIZE = 64 << 20


def read_bundle(source: InputFile, symbols: SymbolOptions) -> PtReader:
    text = bytearray()
    for chunk in source.chunks():
        text += chunk
        if len(text) > _LARGEST_DESCRIPTION:
            raise LimitError(f"{source.name} is JSON, but too large to describe a trace bundle")
    return _Bundle(source, symbols).read(JsonValue.parse(source.name, bytes(text)))


class _Bundle:
    """Gathers a bundle's buffers, threads and mappings from its description."""

    def __init__(self, source: InputFile, symbols: SymbolOptions) -> None:
        self._source, self._symbols, self._images = source, symbols, Images(symbols)
        self._folder = os.path.dirname(os.path.abspath(source.path))
        self._side_band: list[SideBand] = []
        self._threads: dict[Thread, None] = {}
        self._buffers: list[Buffer] = []

    def read(self, root: JsonValue) -> PtReader:
        if root["type"].text() != "intel-pt":
            raise root["type"].error('must be "intel-pt"')
        cpus, kernel, conversion = root["cpus"], root["kernel"], root["tscPerfZeroConversion"]
        settings = Settings(_cpu(root["cpuInfo"]), _clock(conversion) if conversion else None)
        processes = root["processes"].items() if root["processes"] or not kernel else []
        if kernel and processes:
            raise root["processes"].error("must be empty when there is a kernel")
        if kernel and not cpus:
            raise cpus.error("is missing: a kernel is traced by processor")
        if cpus and not conversion:
            raise conversion.error("is missing: cpus need it to tell which thread ran when")
        # Every key is checked before any file is opened.
        pids = [_check_process(process, bool(cpus)) for process in processes]
        # Each mapped buffer keeps a descriptor, and there may be one for each thread.
        if sum(len(process["threads"].items()) for process in processes) > _FEW_THREADS:
            _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        for pid, process in zip(pids, processes, strict=True):
            self._add_process(pid, process, bool(cpus))
        if kernel:
            address = kernel["loadAddress"].address() if kernel["loadAddress"] else _KERNEL_ADDRESS
            self._add_module(_KERNEL_PID, self._path(kernel["file"]), address, b"")
        for cpu in cpus.items() if cpus else []:
            self._add_cpu(cpu, None if kernel else set(pids), settings.clock)
        event = traced_event(BranchFilter.K if kernel else BranchFilter.U)
        description = Description((event,), format="LLDB Intel PT bundle", arch="x86_64")
        parts = self._buffers, self._side_band, list(self._threads)
        return PtReader(description, self._symbols, settings, *parts)

    def _add_process(self, pid: int, process: JsonValue, is_per_cpu: bool) -> None:
        modules = process["modules"].items()
        for module in sorted(modules, key=lambda module: module["loadAddress"].address()):
            path = self._path(module["file"] or module["systemPath"])
            self._add_module(pid, path, module["loadAddress"].address(), _build_id(module["uuid"]))
        for node in process["threads"].items():
            thread = Thread(pid, node["tid"].integer(32))
            if modules:
                name = os.path.basename(modules[0]["systemPath"].text())
                self._side_band.append(Comm(0, *thread, name))
            if node["iptTrace"]:
                self._buffers.append(Buffer(self._extents(node["iptTrace"]), [0], [thread]))
            if node["iptTrace"] or is_per_cpu:
                self._threads[thread] = None

    def _add_module(self, pid: int, path: str, address: int, build_id: bytes) -> None:
        elf = self._images[Binary(build_id, path)].elf
        spans = [(address, _UNKNOWN_SIZE, 0)]
        if elf and elf.segments:
            build_id, bias = elf.build_id, address - min(each.address for each in elf.segments)
            code = (segment for segment in elf.segments if segment.executable)
            spans = [((each.address + bias) % 2**64, each.file_size, each.offset) for each in code]
        self._side_band += (Mapping(0, pid, pid, *span, path, build_id=build_id) for span in spans)

    def _add_cpu(self, cpu: JsonValue, pids: set[int] | None, clock: TscConversion | None) -> None:
        number, extents = cpu["id"].integer(32), self._extents(cpu["iptTrace"])
        switches = list(self._switches(cpu["contextSwitchTrace"]))
        times, threads = schedule_of(switches)
        if switches and clock:
            extents = [each._replace(reference=clock.tsc_at(switches[0].time)) for each in extents]
        if pids is None:
            times, threads = [0], [Thread(_KERNEL_PID, number)]
            self._side_band.append(Comm(0, _KERNEL_PID, number, f"kernel_cpu_{number}"))
        else:
            threads = [thread if thread and thread.pid in pids else None for thread in threads]
        self._threads.update(dict.fromkeys(filter(None, threads)))
        self._buffers.append(Buffer(extents, times, threads, number))

    def _switches(self, node: JsonValue) -> Iterator[Switch]:
        """Each record ends with the thread that it is about, and the time."""
        for file, at, end, *_ in self._extents(node):
            while at < end:
                kind, misc, size = struct.unpack("<IHH", file[at : at + 8].ljust(8, b"\0"))
                if not 8 <= size <= end - at:
                    flaw = f"is cut short or damaged; it was read up to offset {at}"
                    return self._source.report_damage(f"{self._path(node)} {flaw}")
                skip = {Record.SWITCH: 8, Record.SWITCH_CPU_WIDE: 16}.get(kind, size)
                if skip + 16 <= size:
                    pid, tid, time = struct.unpack_from("<IIQ", file, at + skip)
                    yield Switch(time, Thread(pid, tid), bool(misc & Misc.SWITCH_OUT))
                at += size

    def _path(self, node: JsonValue) -> str:
        return os.path.join(self._folder, node.text())

    def _extents(self, node: JsonValue) -> list[Extent]:
        path = self._path(node)
        try:
            with open_regular(path) as file:
                size = os.fstat(file.fileno()).st_size
                if not size:
                    return []
                return [Extent(self._source.map_part(file.fileno()), 0, size)]
        except OSError as error:
            raise node.error(f"names {path}, which cannot be read: {error.strerror}") from None
        except FormatError:
            raise node.error(f"names {path}, which is not a regular file") from None


def _check_process(process: JsonValue, is_per_cpu: bool) -> int:
    pid, triple = process["pid"].integer(32), process["triple"]
    if triple and not re.match(r"x86_64|amd64|i[3-6]86", triple.text()):
        raise triple.error("must name an x86 processor")
    for thread in process["threads"].items():
        thread["tid"].integer(32)
        if thread["iptTrace"] and is_per_cpu:
            raise thread["iptTrace"].error("must be left out when there are cpus")
    for module in process["modules"].items():
        module["systemPath"].text()
        module["loadAddress"].address()
    return pid


def _cpu(info: JsonValue) -> tuple[int, int]:
    vendor = info["vendor"].text()
    family, model = info["family"].integer(16), info["model"].integer(8)
    info["stepping"].integer(8)
    return (family, model) if vendor == "GenuineIntel" else (0, 0)


def _clock(conversion: JsonValue) -> TscConversion:
    multiplier, shift = conversion["timeMult"].integer(32), conversion["timeShift"].integer(6)
    return TscConversion(multiplier, shift, conversion["timeZero"].address())


def _build_id(uuid: JsonValue) -> bytes:
    try:
        found = bytes.fromhex(uuid.text().replace("-", "")) if uuid else b""
    except ValueError:
        raise uuid.error("must be a build id, in hex") from None
    # For a file with no build id, LLDB gives a checksum of four bytes.
    return canonical_id(found) if len(found) > 4 else b""
