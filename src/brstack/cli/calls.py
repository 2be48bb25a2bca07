"""`brstack calls`: show a trace's call tree."""

import argparse
import sys

from brstack.api.open_trace import Trace
from brstack.cli.symbol_options import add_symbol_options, symbol_options
from brstack.cli.trace_options import add_trace_options
from brstack.execution.replay import ThreadChoice
from brstack.model.errors import UsageError
from brstack.outputs.traces.calls import print_calls

EXAMPLES = """
brstack calls --depth 3
brstack calls --tid 1235 --range 5M:6M
"""

_ANY_DEPTH = 2**60


def configure(parser: argparse.ArgumentParser) -> None:
    add_trace_options(parser)
    parser.add_argument(
        "--depth", type=int, default=_ANY_DEPTH, metavar="N", help="fold deeper calls into callers"
    )
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.depth < 1:
        raise UsageError(f"--depth must be more than 0, not {arguments.depth}")
    with Trace(arguments.input, symbol_options(arguments)) as trace:
        execution = trace.execution(ThreadChoice(trace.name, arguments.tid), arguments.within)
        print_calls(execution, sys.stdout.buffer.write, min(arguments.depth, _ANY_DEPTH))
    return 0
