"""`script`: prints a recording's samples as `perf script` does."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from brstack.api.open import Filter, Recording
from brstack.api.paths import Path, as_names
from brstack.model.errors import FormatError, UsageError
from brstack.model.events import Comm, Exit, Fork, Lost, Mapping
from brstack.model.filters import BranchFilter, keeps_every_branch
from brstack.outputs.script.fields import STACK_FIELDS, Fields
from brstack.outputs.script.options import ScriptOptions
from brstack.outputs.script.script import Script, needs_spaces
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions

if TYPE_CHECKING:
    from brstack.outputs.script.ordered_workers import OrderedWorker

SHOWN_EVENTS = {"mmap": (Mapping,), "task": (Comm, Fork, Exit), "lost": (Lost,)}
_PIPE_SIZE = 1 << 20
_LARGE_FILE = 16 << 20
_USUAL_WORKERS, _MOST_WORKERS = 3, 16


def script(
    source: Path = "perf.data",
    output: Path | BinaryIO = "-",
    *,
    fields: str | Sequence[str] = (),
    branch_filter: Filter = None,
    pids: Iterable[int] = (),
    tids: Iterable[int] = (),
    comms: Iterable[str] = (),
    cpus: Iterable[int] = (),
    time: str | None = None,
    show_events: Iterable[str] = (),
    nanoseconds: bool = False,
    call_chains: bool = True,
    max_stack: int = 127,
    inline: bool = False,
    full_source_path: bool = False,
    jobs: int | None = None,
    symbols: SymbolOptions = DEFAULT_OPTIONS,
) -> None:
    """Writes perf's text to a path, to `-` for standard output, or to a binary file object.

    `fields` is one value of `-F`, or several. `show_events` takes `mmap`, `task` and `lost`.
    Several processes may share the work, unless `output` is a file object.
    """
    chosen = Fields.parse([fields] if isinstance(fields, str) else fields)
    if isinstance(branch_filter, str):
        branch_filter = BranchFilter.parse(branch_filter)
    with _opened(output, source) as file, Recording(source, symbols) as recording:
        if chosen.named & STACK_FIELDS or branch_filter:
            recording.require_branches()
        if "brstackinsn" in chosen.named:
            _require_contiguous(recording, branch_filter)
        options = ScriptOptions(
            chosen,
            *(frozenset(pids), frozenset(tids), frozenset(comms), frozenset(cpus)),
            times=_times(time, recording) if time else (),
            shown_events=sum(map(_event_types, show_events), ()),
            nanoseconds=nanoseconds,
            call_chains=call_chains,
            max_stack=min(max_stack, 1 << 16),
            inlined_frames=bool(inline),
            full_source_paths=full_source_path,
        )
        is_serial = branch_filter or file is output
        workers = 1 if is_serial else _workers(recording, chosen, jobs)
        _print(recording, options, branch_filter, file, workers)


def _opened(output: Path | BinaryIO, source: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    if not isinstance(output, str | os.PathLike):
        return contextlib.nullcontext(output)
    if output != "-":
        from brstack.formats.whole_file import check_writable, whole_file

        check_writable(os.fspath(output), as_names(source))
        return whole_file(os.fspath(output))
    with contextlib.suppress(OSError):
        fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    if sys.stdout:
        sys.stdout.flush()
    # Under PYTHONUNBUFFERED, sys.stdout.buffer may write only a part of what it is given.
    return open(1, "wb", closefd=False)


def _print(
    recording: Recording, options: ScriptOptions, wanted: Filter, output: BinaryIO, workers: int
) -> None:
    spaces = recording.address_spaces() if needs_spaces(recording.description, options) else None
    printer = partial(Script, lambda: recording.description, spaces, options)
    if workers < 2:
        return printer(output.write).print(recording.samples(wanted, spaces))
    from brstack.outputs.script.ordered_workers import print_in_order

    def print_share(worker: "OrderedWorker") -> None:
        printer(worker.write).print(recording.share(worker.wants, spaces, worker.in_turn))

    print_in_order(print_share, workers, output)


def _workers(recording: Recording, fields: Fields, jobs: int | None) -> int:
    size = recording.shareable_size
    # The width of data_src depends on all the samples before, as do a filter's totals.
    if not size or any("data_src" in fields.of(event) for event in recording.description.events):
        return 1
    if jobs or size <= _LARGE_FILE:
        return min(jobs or 1, _MOST_WORKERS)
    from brstack.util.workers import usable_cores

    return min(usable_cores(), _USUAL_WORKERS)


def _event_types(word: str) -> tuple[type, ...]:
    if word not in SHOWN_EVENTS:
        raise UsageError(f"cannot show {word!r} events; there are {', '.join(SHOWN_EVENTS)}")
    return SHOWN_EVENTS[word]


def _times(text: str, recording: Recording) -> tuple[tuple[int, int], ...]:
    from brstack.outputs.script.times import parse_times

    def extent() -> tuple[int, int]:
        """The times of the first and the last sample."""
        first = last = 0
        for batch in recording.batches():
            first = first or batch.header(0).time
            last = batch.header(len(batch) - 1).time
        return first, max(first, last)

    return parse_times(text, extent)


def _require_contiguous(recording: Recording, wanted: BranchFilter | None) -> None:
    events = [event for event in recording.description.events if "brstack" in event.fields]
    filters = [wanted or BranchFilter.ANY, *(event.branch_filter for event in events)]
    if not all(map(keeps_every_branch, filters)):
        raise FormatError("brstackinsn needs every branch: record with `-b` or `-j any`")
