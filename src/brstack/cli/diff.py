"""`brstack diff`: compare two recordings or profiles."""

import argparse
import sys

from brstack.api.diff import VIEWS, diff
from brstack.cli.first_difference import add_first_options, run_first
from brstack.cli.symbol_options import add_symbol_options, symbol_options
from brstack.cli.table_options import add_table_options
from brstack.cli.terminal import note
from brstack.outputs.colour import RED
from brstack.profile.grouping import PROFILE_KEYS
from brstack.profile.selection import Only

EXAMPLES = """
brstack diff before.data after.data       # one build, edge by edge
brstack diff -s symbol_to old.data new.data  # two builds, by name
brstack diff --fail-above 1 old.brprof new.brprof  # two counts, in CI
brstack diff --first good.trace bad.trace # where two runs part
"""

_ROWS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", nargs="?", default="perf.data.old", metavar="A")
    parser.add_argument("second", nargs="?", default="perf.data", metavar="B")
    parser.add_argument(
        "-s",
        "--sort",
        metavar="KEYS",
        help=f"compare groups by name, which works across builds: {', '.join(PROFILE_KEYS)}",
    )
    add = parser.add_argument
    add("--view", choices=VIEWS, help="`functions` compares the instructions of two counts")
    add(
        "--fail-above",
        type=percentage,
        metavar="PERCENT",
        help="fail if those grew by more than this",
    )
    add("--exclusive", action="store_true", help="only what ran in just one of two exact inputs")
    add_first_options(parser)
    add_table_options(parser, limit=str(_ROWS))
    parser.set_defaults(limit=_ROWS)
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.wants_first or arguments.tid is not None:
        return run_first(arguments)
    result = diff(
        arguments.first,
        arguments.second,
        view=arguments.view,
        fail_above=arguments.fail_above,
        exclusive=arguments.exclusive,
        sort=arguments.sort,
        limit=arguments.limit,
        only=Only(dsos=arguments.dsos, functions=arguments.symbols),
        symbols=symbol_options(arguments),
    )
    result.write(sys.stdout, arguments.format)
    if result.failure:
        sys.stdout.flush()
        note(result.failure, RED)
    return 1 if result.failure else 0


def percentage(text: str) -> float:
    return float(text.removesuffix("%"))
