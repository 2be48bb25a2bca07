"""`brstack count`: count a program's instructions and branches exactly."""

import argparse
import sys

from brstack.api.count_job import CountJob, CountResult, run_count
from brstack.cli.command_options import add_cache_option, cache_of, command_of
from brstack.cli.emulator_options import add_emulator_options, with_emulator_options
from brstack.cli.lists import numbers
from brstack.cli.terminal import note
from brstack.engines.choose import ENGINE_NAMES
from brstack.engines.common.request import Request
from brstack.formats.whole_file import check_writable, write_whole
from brstack.util.text import printable

EXAMPLES = """
brstack count -- ./app input
brstack count -R -o new.brprof -- ./app   # repeatably, and for diff --fail-above
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "brstack count [OPTIONS] [-p PID] [-- COMMAND...]"
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="write a profile of every edge and range")
    add("-R", "--fixed-addresses", action="store_true", help="turn address randomisation off")
    add("-p", "--pid", type=numbers, default=(), metavar="PID,...", help="running processes")
    add("--duration", type=float, metavar="SECONDS", help="with -p, stop after this long")
    add("--format", choices=("text", "json"), default="text")
    add("--totals", metavar="FILE", help="print to this, not standard error; `-` is output")
    add("--engine", choices=ENGINE_NAMES, default="auto", help="hardware is Intel PT, through perf")
    add_cache_option(parser)
    add_emulator_options(parser)
    add("command", nargs=argparse.REMAINDER, help="with -p, it only sets the duration")


def run(arguments: argparse.Namespace) -> int:
    request = Request(
        command_of(arguments),
        pids=arguments.pid,
        duration=arguments.duration,
        fixed_addresses=arguments.fixed_addresses,
    )
    request = with_emulator_options(request, arguments)
    if arguments.totals is not None:
        check_writable(arguments.totals)
    cache = "" if arguments.output is None else cache_of(arguments)
    is_json = arguments.format == "json"
    job = CountJob(request, arguments.output, arguments.engine, cache)
    result = run_count(job, (lambda text: None) if is_json else note)
    text = _json(result) if is_json else _text(result, request)
    if arguments.totals is not None:
        write_whole(arguments.totals, text.encode(), sync=False)
    elif sys.stderr:
        sys.stderr.write(text)
    return result.status


def _json(result: CountResult) -> str:
    import json

    return json.dumps(result._asdict()) + "\n"


def _text(result: CountResult, request: Request) -> str:
    subject = f"'{printable(' '.join(request.command))}'"
    if request.pids:
        subject = f"process {','.join(map(str, request.pids))}"
    lines = [f" {'Short' if result.is_short else 'Exact'} counts for {subject}:", ""]
    for name, number in zip(result._fields[:4], result, strict=False):
        lines.append(f"{number:18,}      {name.replace('_', ' ')}")
    return "\n" + "\n".join(lines) + "\n\n"
