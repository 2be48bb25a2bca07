"""`brstack diff`: compare two recordings or profiles."""

import argparse
import sys

from brstack.api.diff import diff
from brstack.cli.symbol_options import add_symbol_options, symbol_options
from brstack.cli.table_options import add_table_options
from brstack.profile.grouping import PROFILE_KEYS
from brstack.profile.selection import Only

EXAMPLES = """
brstack diff before.data after.data       # one build, edge by edge
brstack diff -s symbol_to old.data new.data  # two builds, by name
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
    add_table_options(parser, limit=str(_ROWS))
    parser.set_defaults(limit=_ROWS)
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    result = diff(
        arguments.first,
        arguments.second,
        sort=arguments.sort,
        limit=arguments.limit,
        only=Only(dsos=arguments.dsos, functions=arguments.symbols),
        symbols=symbol_options(arguments),
    )
    result.write(sys.stdout, arguments.format)
    return 0
