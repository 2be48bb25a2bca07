"""brstack export"""

import argparse

from brstack.api.export import FORMATS, Export, export
from brstack.cli.main import note


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("format", choices=FORMATS)
    add_inputs(parser, "a recording or merged profile (repeatable; default: perf.data)")
    parser.add_argument("-o", "--output", required=True, help="the file to write, or -")
    parser.add_argument("--binary", metavar="ELF", help="the program or library to optimise")
    parser.add_argument("--tid", type=int, help="take only this thread's branches")


def add_inputs(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument(
        "-i", "--input", dest="inputs", action="append", default=[], metavar="FILE", help=text
    )


def run(arguments: argparse.Namespace) -> int:
    inputs = arguments.inputs or ["perf.data"]
    result = export(
        arguments.format, inputs, arguments.output, binary=arguments.binary, tid=arguments.tid
    )
    if result:
        note(summary(result, arguments.binary))
        if arguments.output != "-":
            note(f"next: {result.next_command}")
    return 0


def summary(result: Export, binary: str) -> str:
    return (
        f"{result.branches:,} of {result.recorded:,} branches "
        f"({result.branches / result.recorded:.0%}) fell in {binary}, on {result.edges:,} edges: "
        + ("enough" if result.is_enough else "too few")
    )
