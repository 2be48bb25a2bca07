"""`brstack annotate`: show a function's source and disassembly, with counts."""

import argparse
import sys

from brstack.api.annotate import annotate
from brstack.cli.input_option import add_input_option, input_path
from brstack.cli.symbol_options import add_source_option, add_symbol_options, symbol_options

EXAMPLES = """
brstack annotate                          # the hottest function
brstack annotate deflate --dso gzip
brstack annotate 0x4c10 -i brstack.trace  # by address, in a stripped binary
FORCE_COLOR=1 brstack annotate main | less -RS
"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("function", nargs="?", metavar="FUNCTION", help="a name or address (default: the hottest)")
    add_input_option(parser)
    add("-d", "--dso", "--dsos", metavar="NAME", help="the binary that holds the function")
    add("--tid", type=int, help="count only this thread's branches")
    add("--all", action="store_true", help="also list long stretches that were not seen to run")
    add("--format", choices=("text", "json"), default="text")
    add_source_option(parser)
    add("--stdio", "--stdio2", action="store_true", help=argparse.SUPPRESS)
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    listing = annotate(
        arguments.function,
        input_path(arguments),
        dso=arguments.dso,
        tid=arguments.tid,
        source_folders=arguments.source_folders,
        symbols=symbol_options(arguments),
    )
    # Not every locale has the arrows.
    with open(1, "w", encoding=sys.stdout.encoding, errors="replace", closefd=False) as output:
        listing.write(output, arguments.format, everything=arguments.all)
    return 0
