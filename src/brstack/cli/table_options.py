"""The options that `report` and `diff` share."""

import argparse

from brstack.cli.lists import words
from brstack.outputs.table import FORMATS


def add_table_options(parser: argparse.ArgumentParser, limit: str) -> None:
    parser.add_argument("--format", choices=FORMATS, default="text")
    parser.add_argument(
        "--limit", type=int, metavar="N", help=f"show N rows, or all with 0 (default: {limit})"
    )
    for flags, what in (("-d", "--dsos"), "binaries"), (("-S", "--symbols"), "functions"):
        text = f"only branches with an end in these {what}"
        parser.add_argument(*flags, type=words, default=(), metavar="LIST", help=text)
