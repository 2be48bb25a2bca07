"""`brstack calls`: show a trace's call tree, its slowest calls, or a backtrace."""

import argparse
import sys

from brstack.api.open_trace import Trace
from brstack.cli.symbol_options import add_symbol_options, symbol_options
from brstack.cli.trace_options import add_trace_options, join_ranges
from brstack.execution.backtrace import backtrace_lines
from brstack.execution.replay import EVERYTHING, ThreadChoice
from brstack.model.errors import UsageError
from brstack.outputs.traces.calls import print_calls

EXAMPLES = """
brstack calls --depth 3
brstack calls --tid 1235 --range 5M:6M
brstack calls --backtrace                 # why it crashed
brstack calls --summary                   # which calls were slow
brstack calls --function parse            # that function's slowest calls
"""

_ANY_DEPTH = 2**60
_ROWS = 20

rewrite = join_ranges


def configure(parser: argparse.ArgumentParser) -> None:
    add_trace_options(parser)
    form = parser.add_mutually_exclusive_group().add_argument
    form(
        "--depth", type=int, default=_ANY_DEPTH, metavar="N", help="fold deeper calls into callers"
    )
    form("--backtrace", action="store_true", help="only the call stack at the end, or at a crash")
    form("--summary", action="store_true", help="each function's calls: number, median and longest")
    form("--function", metavar="NAME", help="one function's longest calls")
    add = parser.add_argument_group("for --summary and --function").add_argument
    add("-s", "--sort", metavar="KEY", help="time (the default), instructions or calls")
    add(
        "--limit",
        type=int,
        metavar="N",
        help=f"show N rows or frames, or all with 0 (default: {_ROWS} rows)",
    )
    add("--format", choices=("text", "csv", "json"), default="text")
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.depth < 1:
        raise UsageError(f"--depth must be more than 0, not {arguments.depth}")
    is_table = arguments.summary or arguments.function is not None
    if not is_table and (arguments.sort or arguments.format != "text"):
        raise UsageError("--sort and --format are for --summary and --function")
    if arguments.limit is not None and not (is_table or arguments.backtrace):
        raise UsageError("--limit is for --summary, --function and --backtrace")
    with Trace(arguments.input, symbol_options(arguments)) as trace:
        choice = ThreadChoice(trace.name, arguments.tid)
        if is_table:
            limit = _ROWS if arguments.limit is None else arguments.limit
            wanted = arguments.function, arguments.tid, arguments.within
            table = trace.call_summary(*wanted, sort=arguments.sort, limit=limit)
            table.write(sys.stdout, arguments.format)
        elif arguments.backtrace:
            _print_backtrace(trace, choice, arguments.within, arguments.limit)
        else:
            execution = trace.execution(choice, arguments.within)
            print_calls(execution, sys.stdout.buffer.write, min(arguments.depth, _ANY_DEPTH))
    return 0


def _print_backtrace(trace: Trace, choice: ThreadChoice, within: range, limit: int | None) -> None:
    if (limit or 0) < 0:
        raise UsageError("a limit must be at least 0")
    end, frames = trace.last_words(choice, None if within.stop == EVERYTHING.stop else within.stop)
    if end:
        print(end)
    print(f"thread {choice.tid}", *backtrace_lines(frames, limit), sep="\n")
