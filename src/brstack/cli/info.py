"""`brstack info`"""

import argparse

from brstack.api.info import info
from brstack.cli.symbol_options import add_symbol_options, symbol_options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", metavar="FILE", help="a recording or merged profile")
    parser.add_argument("-i", "--input", default="perf.data", metavar="FILE", help="the same")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    summary = info(arguments.path or arguments.input, symbols=symbol_options(arguments))
    print(summary.to_json() if arguments.format == "json" else summary)
    return 0
