"""`brstack script`"""

import argparse
import contextlib
import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import BinaryIO

from brstack.api.open import Recording
from brstack.cli.input_option import add_input_option, input_path
from brstack.cli.lists import numbers
from brstack.cli.symbol_options import add_symbol_options, symbol_options
from brstack.formats.perf_data.reader import PerfDataReader
from brstack.model.errors import FormatError
from brstack.model.events import Comm, Exit, Fork, Lost, Mapping
from brstack.model.filters import BranchFilter, keeps_every_branch
from brstack.outputs.script.fields import ALL_FIELDS, STACK_FIELDS, Fields
from brstack.outputs.script.options import ScriptOptions
from brstack.outputs.script.script import Script, needs_spaces

EXAMPLES = """
brstack script -F brstacksym | head
brstack script -F pid,time,brstack -j any_call
perf record -b -o - -- ./app | brstack script
"""

_SHOWN = {"mmap": (Mapping,), "task": (Comm, Fork, Exit), "lost": (Lost,)}
_PIPE_SIZE = 1 << 20
_LARGE_FILE = 16 << 20
_USUAL_WORKERS, _MOST_WORKERS = 3, 16
_MOST_CPUS = 1 << 16


def rewrite(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `-F -period` for an option."""
    result: list[str] = []
    for word in words:
        if result[-1:] in (["-F"], ["--fields"]):
            result[-1] = f"--fields={word}"
        else:
            result.append(word)
    return result


def configure(parser: argparse.ArgumentParser) -> None:
    add_input_option(parser)
    add = parser.add_argument
    add(
        "-F",
        "--fields",
        action="append",
        default=[],
        metavar="LIST",
        help=f"what to print, or +field and -field to amend the default: {', '.join(ALL_FIELDS)}",
    )
    add(
        "-j",
        "--branch-filter",
        metavar="LIST",
        help="keep only these branches; with save_type, find missing types from the binaries",
    )
    for kind, events in _SHOWN.items():
        what = ", ".join(event.__name__.lower() for event in events)
        add(f"--show-{kind}-events", action="store_true", help=f"also print {what} records")
    add("--ns", action="store_true", help="print times to the nanosecond")
    add("-G", "--hide-call-graph", action="store_true", help="print the ip, not the call chain")
    add("--max-stack", type=int, default=127, metavar="N", help="the most frames of a call chain")
    add("--inline", action=argparse.BooleanOptionalAction, help="add inlined frames to call chains")
    add("--full-source-path", action="store_true", help="print srcline with its folder")
    add(
        "--jobs",
        type=int,
        metavar="N",
        help="how many processes share a large file (default: up to 3)",
    )
    add("--no-itrace", action="store_true", help=argparse.SUPPRESS)
    add = parser.add_argument_group("selection").add_argument
    add("--pid", type=numbers, default=(), metavar="LIST", help="only these processes")
    add("--tid", type=numbers, default=(), metavar="LIST", help="only these threads")
    add("-c", "--comms", default="", metavar="LIST", help="only threads of these names")
    add("-C", "--cpu", type=cpu_list, default=(), metavar="LIST", help="such as 0,4-7")
    add("--time", metavar="SPANS", help="START,STOP in seconds; or 10%%/2; or 0%%-10%%")
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    fields = Fields.parse(arguments.fields)
    with Recording(input_path(arguments), symbol_options(arguments)) as recording:
        if fields.named & STACK_FIELDS or arguments.branch_filter:
            recording.require_branches()
        if "brstackinsn" in fields.named:
            _require_contiguous(recording, arguments.branch_filter)
        options = _options(arguments, fields, recording)
        with contextlib.suppress(OSError):
            fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        # Under PYTHONUNBUFFERED, sys.stdout.buffer may write only a part of what it is given.
        with open(1, "wb", closefd=False) as output:
            _print(recording, options, arguments, output)
    return 0


def _print(
    recording: Recording, options: ScriptOptions, arguments: argparse.Namespace, output: BinaryIO
) -> None:
    spaces = recording.address_spaces() if needs_spaces(recording.description, options) else None
    script = partial(Script, lambda: recording.description, spaces, options)
    reader, workers = recording.reader, _workers(recording, options, arguments)
    if workers > 1 and isinstance(reader, PerfDataReader):
        from brstack.outputs.script.turns import Turns

        turns = Turns(workers, output)
        reader.is_unwanted = turns.is_not_mine
        turns.run(partial(script(turns.write).print, turns.taken(recording.samples(None, spaces))))
    else:
        script(output.write).print(recording.samples(arguments.branch_filter, spaces))


def _workers(recording: Recording, options: ScriptOptions, arguments: argparse.Namespace) -> int:
    reader, events = recording.reader, recording.description.events
    size = reader.mapped_size if isinstance(reader, PerfDataReader) else 0
    # A filter's totals, and the width of data_src, depend on all the samples before.
    if (
        not size
        or arguments.branch_filter
        or any("data_src" in options.fields.of(e) for e in events)
    ):
        return 1
    usual = min(len(os.sched_getaffinity(0)), _USUAL_WORKERS) if size > _LARGE_FILE else 1
    wanted: int = arguments.jobs or usual
    return min(wanted, _MOST_WORKERS)


def cpu_list(text: str) -> Iterator[int]:
    spans = [numbers(re.sub(r"(?<=\d)-", ",", word)) for word in text.split(",")]
    return (cpu for span in spans for cpu in range(span[0], min(span[-1] + 1, _MOST_CPUS)))


def _options(arguments: argparse.Namespace, fields: Fields, recording: Recording) -> ScriptOptions:
    times: tuple[tuple[int, int], ...] = ()
    if arguments.time:
        from brstack.outputs.script.times import parse_times

        times = parse_times(arguments.time, lambda: _extent(recording))
    shown = (_SHOWN[kind] for kind in _SHOWN if getattr(arguments, f"show_{kind}_events"))
    return ScriptOptions(
        fields,
        pids=frozenset(arguments.pid),
        tids=frozenset(arguments.tid),
        comms=frozenset(filter(None, arguments.comms.split(","))),
        cpus=frozenset(arguments.cpu),
        times=times,
        shown_events=sum(shown, ()),
        nanoseconds=arguments.ns,
        call_chains=not arguments.hide_call_graph,
        max_stack=min(arguments.max_stack, 1 << 16),
        inlined_frames=bool(arguments.inline),
        full_source_paths=arguments.full_source_path,
    )


def _extent(recording: Recording) -> tuple[int, int]:
    """The times of the first and the last sample."""
    first = last = 0
    for batch in recording.batches():
        first = first or batch.header(0).time
        last = batch.header(len(batch) - 1).time
    return first, max(first, last)


def _require_contiguous(recording: Recording, words: str | None) -> None:
    filters = [
        event.branch_filter for event in recording.description.events if "brstack" in event.fields
    ]
    filters += [BranchFilter.parse(words)] if words else []
    if not all(map(keeps_every_branch, filters)):
        raise FormatError("brstackinsn needs every branch: record with `-b` or `-j any`")
