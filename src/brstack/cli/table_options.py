"""The options that `report` and `diff` share."""

import argparse

from brstack.cli.lists import words
from brstack.outputs.table import FORMATS


def add_table_options(parser: argparse.ArgumentParser, limit: str) -> None:
    parser.add_argument("--format", choices=FORMATS, default="text")
    parser.add_argument(
        "--limit", type=int, metavar="N", help=f"show N rows, or all with 0 (default: {limit})"
    )
    parser.add_argument(
        "-d",
        "--dsos",
        type=words,
        default=(),
        metavar="LIST",
        help="only branches with an end in these binaries",
    )
    parser.add_argument(
        "-S",
        "--symbols",
        type=words,
        default=(),
        metavar="LIST",
        help="only branches with an end in these functions",
    )
