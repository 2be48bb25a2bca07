"""`brstack insns`: list the instructions that a trace executed."""

import argparse
import sys

from brstack.api.open_trace import Trace
from brstack.cli.symbol_options import add_symbol_options, symbol_options
from brstack.cli.trace_options import add_trace_options, join_ranges
from brstack.execution.replay import EVERYTHING, ThreadChoice
from brstack.model.errors import UsageError
from brstack.outputs.traces.insns import print_addresses, print_listing

EXAMPLES = """
brstack insns --range :1000 --lines       # the first thousand, with source lines
brstack insns --range=-20: --lines        # the last twenty, up to a crash
brstack insns --count --all               # how many each thread executed
"""

rewrite = join_ranges


def configure(parser: argparse.ArgumentParser) -> None:
    add_trace_options(parser)
    parser.add_argument("--all", action="store_true", help="every thread; with --count, a table")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--raw", action="store_true", help="one address a line, and nothing else")
    form("--count", action="store_true", help="only their number: of all threads, by default")
    form("--lines", action="store_true", help="add source files and lines")
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.all and arguments.tid is not None:
        raise UsageError("give --tid or --all, not both")
    with Trace(arguments.input, symbol_options(arguments)) as trace:
        # A range is of one thread's instructions.
        takes_all = arguments.all or (arguments.count and arguments.within == EVERYTHING)
        choice, write = ThreadChoice(trace.name, arguments.tid, takes_all), sys.stdout.buffer.write
        if arguments.count:
            counts = trace.counts(choice, arguments.within)
            if arguments.all:
                sys.stdout.writelines(f"{tid} {count}\n" for tid, count in counts.items())
            else:
                print(sum(counts.values()))
        elif arguments.raw:
            print_addresses(trace.execution(choice, arguments.within), write)
        else:
            print_listing(trace.execution(choice, arguments.within), write, arguments.lines)
    return 0
