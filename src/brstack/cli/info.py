"""`brstack info`: summarise a recording."""

import argparse

from brstack.api.info import info
from brstack.cli.input_option import add_input_option, input_path
from brstack.cli.symbol_options import add_symbol_options, symbol_options

EXAMPLES = """
brstack info
brstack info brstack.trace --format json
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", metavar="FILE", help="a recording or merged profile")
    add_input_option(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")
    add_symbol_options(parser)


def run(arguments: argparse.Namespace) -> int:
    path, is_json = arguments.path or input_path(arguments), arguments.format == "json"
    summary = info(path, symbols=symbol_options(arguments), instructions=is_json)
    print(summary.to_json() if is_json else summary)
    return 0
