"""`brstack report`: show the hot functions, branches, blocks, loops and calls."""

import argparse
import sys

from brstack.api.report import VIEWS, report
from brstack.cli.input_option import add_input_option, input_path
from brstack.cli.lists import numbers, words
from brstack.cli.symbol_options import add_symbol_options, symbol_options
from brstack.cli.table_options import add_table_options
from brstack.profile.grouping import KEYS
from brstack.profile.selection import Only

EXAMPLES = """
brstack report
brstack report --view functions           # each one's instructions and calls
brstack report --view loops -d app        # trip counts, in one binary
brstack report -s symbol_from,type --format csv
"""

_SCREENFUL = 40


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_input_option(parser)
    add("--view", choices=VIEWS, default="branches")
    add(
        "-s",
        "--sort",
        metavar="KEYS",
        help=f"group the branches view by: {', '.join(KEYS)}; "
        "or rank functions by: own, inclusive, calls",
    )
    add_table_options(parser, limit=f"{_SCREENFUL} on a terminal, otherwise all")
    add("--percent-limit", type=float, default=0, metavar="P", help="hide rows under P percent")
    add("-c", "--comms", type=words, default=(), metavar="LIST", help="only these commands")
    add("--pid", type=numbers, default=(), metavar="LIST", help="only these processes")
    add("--tid", type=numbers, default=(), metavar="LIST", help="only these threads")
    add("--event", action="append", default=[], metavar="NAME", help="only this event's samples")
    add("--path-length", type=int, default=4, metavar="N", help="branches in a path (default: 4)")
    # What perf needs to be told is always so here.
    assumed = "-b", "--branch-stack", "-n", "--show-nr-samples", "--stdio"
    add(*assumed, action="store_true", help=argparse.SUPPRESS)
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    limit = arguments.limit
    if limit is None and arguments.format == "text" and sys.stdout.isatty():
        limit = _SCREENFUL
    result = report(
        input_path(arguments),
        arguments.view,
        sort=arguments.sort,
        limit=limit,
        percent_limit=arguments.percent_limit,
        only=Only(
            arguments.event,
            arguments.comms,
            arguments.pid,
            arguments.tid,
            arguments.dsos,
            arguments.symbols,
        ),
        path_length=arguments.path_length,
        symbols=symbol_options(arguments),
    )
    result.write(sys.stdout, arguments.format)
    return 0
