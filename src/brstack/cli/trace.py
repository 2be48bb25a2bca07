"""`brstack trace`: keep every branch that a program takes."""

import argparse
import os
import sys

from brstack.api.trace_job import TraceJob, TraceResult, run_trace
from brstack.cli.command_options import add_cache_option, cache_of, command_of
from brstack.cli.emulator_options import add_emulator_options, with_emulator_options
from brstack.cli.lists import numbers
from brstack.cli.terminal import note
from brstack.engines.choose import ENGINE_NAMES
from brstack.engines.common.request import Request
from brstack.formats.detect import DEFAULT_TRACE

EXAMPLES = """
brstack trace -- ./app input
brstack trace --function parse -- ./app   # only the calls of one function
brstack trace --last 16M -- ./crashes     # what led up to the end
"""

_MOST_CRASHES = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "brstack trace [OPTIONS] [-p PID] [-- COMMAND...]"
    add = parser.add_argument
    add("-o", "--output", default=DEFAULT_TRACE, metavar="FILE", help="`-` is standard output")
    add("-p", "--pid", type=numbers, default=(), metavar="PID,...", help="running processes")
    add("--duration", type=float, metavar="SECONDS", help="stop tracing after this long")
    add("--function", metavar="NAME", help="keep only the calls of this function, with callees")
    add("--last", metavar="SIZE", help="keep only the end of the trace, such as 64M")
    add("--engine", choices=ENGINE_NAMES, default="auto", help="hardware is Intel PT, through perf")
    add_cache_option(parser)
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")
    add_emulator_options(parser)
    add("command", nargs=argparse.REMAINDER, help="with -p, it only sets the duration")


def run(arguments: argparse.Namespace) -> int:
    request = Request(command_of(arguments), pids=arguments.pid, duration=arguments.duration)
    request = with_emulator_options(request, arguments)
    choices = arguments.output, arguments.engine, arguments.function, arguments.last
    notify = (lambda text: None) if arguments.quiet else note
    result = run_trace(TraceJob(request, *choices, tuple(sys.argv), cache_of(arguments)), notify)
    where = "standard output" if result.path == "-" else result.path
    notify(
        f"the {result.engine} engine wrote {result.branches:,} branches "
        f"({result.size / 1e6:.2f} MB) to {where}"
    )
    if result.killed and not arguments.quiet:
        _tell_of_crashes(result)
    return result.status


def _tell_of_crashes(result: TraceResult) -> None:
    from brstack.api.open_trace import Trace
    from brstack.model.signals import signal_name

    if result.path == "-" or not os.path.isfile(result.path):
        for pid, _, signal in result.killed[:_MOST_CRASHES]:
            note(f"pid {pid} was killed by {signal_name(signal)}")
    else:
        with Trace(result.path) as trace:
            for end in trace.crashes()[:_MOST_CRASHES]:
                note(str(end))
    more = len(result.killed) - _MOST_CRASHES
    if more > 0:
        note(f"{more:,} more processes were killed: `brstack info` lists them")
    note("see how it got there with `brstack calls --backtrace` and `brstack insns --range=-20:`")
