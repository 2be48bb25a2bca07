"""Traces with Intel PT: the installed perf records it, and its packets are then decoded."""

import mmap
import os
import resource
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from itertools import takewhile

from brstack.engines.common import launch, procfs
from brstack.engines.common.output import Output
from brstack.engines.common.request import Notify, Request, Sink
from brstack.formats.detect import reader_for
from brstack.formats.input_file import InputFile
from brstack.model.description import SampledEvent
from brstack.model.errors import BrstackError, CommandError, FormatError, UnsupportedError, warn
from brstack.model.events import Code, Event, Mapping, TraceError
from brstack.model.filters import BranchFilter
from brstack.symbols.files import VDSO
from brstack.symbols.spaces import AddressSpaces

NAME = "hardware"
PMU = "/sys/bus/event_source/devices/intel_pt"
# The sizes of each CPU's two buffers: for mappings and switches, and at most for packets.
_SIDE_BAND_SIZE, _LARGEST_AUX_SIZE = 256 << 10, 4 << 20
_CAP_IPC_LOCK = 1 << 14


def check(request: Request) -> None:
    if not os.path.isdir(PMU):
        raise UnsupportedError(
            "this machine has no Intel PT, or its hypervisor hides it; use --engine software"
        )
    if not shutil.which("perf"):
        raise UnsupportedError(
            "perf records Intel PT, and it is not on the PATH; install linux-perf"
        )
    if request.duration and request.command:
        raise UnsupportedError("perf traces until the command ends; drop --duration")
    if request.command and not shutil.which(request.command[0]):
        raise CommandError(f"{request.command[0]}: command not found")


def describe(request: Request) -> SampledEvent:
    return SampledEvent(branch_filter=BranchFilter.ANY | BranchFilter.U | BranchFilter.SAVE_TYPE)


def trace(request: Request, sink: Sink, notify: Notify) -> int:
    with tempfile.TemporaryDirectory(prefix="brstack-") as folder:
        path = f"{folder}/perf.data"
        status = _run(perf_command(request, path))
        if not os.path.exists(path) or not os.path.getsize(path):
            raise BrstackError(f"perf recorded nothing, and ended with status {status}")
        notify(f"decoding {os.path.getsize(path) / 1e6:.1f} MB of Intel PT")
        errors, output = [], Output(sink)
        for event in takewhile(lambda _: not output.has_failed, _events(path)):
            output.write(event)
            errors += [event.message] if isinstance(event, TraceError) else []
    if errors:
        warn(f"the trace has {len(errors):,} gaps; the first is because {errors[0]}")
    return status if request.command and not request.pids else 0


def perf_command(request: Request, path: str) -> tuple[str, ...]:
    words = ["perf", "record", "--event=intel_pt//u", "--no-buildid-cache", f"--output={path}"]
    words.append(f"--mmap-pages={_SIDE_BAND_SIZE >> 10}K,{_aux_size() >> 10}K")
    if request.pids:
        words.append(f"--pid={','.join(map(str, request.pids))}")
    command = ("sleep", str(request.duration)) if request.duration else request.command
    return (*words, "--", *command) if command else tuple(words)


def _aux_size() -> int:
    """The largest packet buffer that this user may lock on every CPU.

    Left to itself, perf gives an ordinary user 128 KiB, which fills in about a millisecond.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    may_lock_all = int(procfs.status(os.getpid())["CapEff"], 16) & _CAP_IPC_LOCK
    if may_lock_all or limit == resource.RLIM_INFINITY or _setting("paranoid") < 0:
        return _LARGEST_AUX_SIZE
    allowed = (_setting("mlock_kb") << 10) + limit // (os.cpu_count() or 1)
    room = max(allowed - _SIDE_BAND_SIZE - mmap.PAGESIZE, 2 * mmap.PAGESIZE)
    return min(1 << room.bit_length() - 1, _LARGEST_AUX_SIZE)


def _setting(name: str) -> int:
    with open(f"/proc/sys/kernel/perf_event_{name}") as file:
        return int(file.read())


def _run(arguments: tuple[str, ...]) -> int:
    perf = launch.Command(arguments)
    with launch.HeldSignals() as signals:
        perf.start()
        while not (ended := os.waitpid(perf.pid, os.WNOHANG))[0]:
            if (info := signals.take()) and not launch.sent_by_terminal(info):
                perf.send(signal.SIGTERM)
            time.sleep(0.02)
    return perf.finish(ended[1])


def _events(path: str) -> Iterator[Event]:
    """The file's events, with what a trace needs to be read on another machine."""
    source = InputFile(path)
    try:
        reader = reader_for(source, wants_trace=True)
        if not reader.description.is_trace:
            raise FormatError("perf's recording has no Intel PT data")
        build_ids = reader.description.build_ids
        spaces = AddressSpaces(build_ids)
        for event in reader.events():
            if not isinstance(event, Mapping):
                yield event
                continue
            yield event._replace(build_id=event.build_id or build_ids.get(event.path, b""))
            if event.path == VDSO:
                spaces.apply(event)
                code = spaces.of(event.pid).code(event.start, event.size)
                yield Code(event.time, event.pid, event.start, code)
    finally:
        source.close()
