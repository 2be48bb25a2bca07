"""The `-i` option, as perf has it."""

import argparse
import os
import stat

from brstack.cli.lists import add_repeatable


def add_input_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        metavar="FILE",
        help="the recording; `-` is standard input (default: that if it is a pipe, else perf.data)",
    )
    # perf needs this to read another user's file, so the tools that call it pass it.
    parser.add_argument("-f", "--force", action="store_true", help=argparse.SUPPRESS)


def add_inputs(parser: argparse.ArgumentParser, text: str) -> None:
    add_repeatable(parser, "-i", "--input", dest="inputs", metavar="FILE", help=text)


def input_path(arguments: argparse.Namespace) -> str:
    path: str | None = arguments.input
    if path is None:
        return "-" if stat.S_ISFIFO(os.fstat(0).st_mode) else "perf.data"
    return path
