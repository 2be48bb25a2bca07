"""brstack optimize"""

import argparse

from brstack.api.optimize import optimize
from brstack.cli.export import add_inputs, summary
from brstack.cli.main import note
from brstack.engines.choose import ENGINE_NAMES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] BINARY (-- COMMAND... | -i FILE...)"
    parser.add_argument("binary", metavar="BINARY", help="the program or library to optimise")
    parser.add_argument("command", metavar="COMMAND", nargs="*", help="a run to train on")
    add_inputs(parser, "train on this recording or merged profile instead (repeatable)")
    parser.add_argument("-o", "--output", help="the file to write (default: BINARY.bolt)")
    parser.add_argument("-F", "--freq", type=int, metavar="HZ", help="as for record")
    parser.add_argument("--engine", choices=ENGINE_NAMES, default="auto", help="as for record")
    parser.add_argument("--bolt", metavar="PROGRAM", help="the llvm-bolt to run")
    parser.add_argument(
        "--bolt-option",
        dest="bolt_options",
        action="append",
        default=[],
        metavar="OPTION",
        help="pass an option on, as in --bolt-option=-icf (repeatable)",
    )


def run(arguments: argparse.Namespace) -> int:
    result = optimize(
        arguments.binary,
        arguments.command,
        inputs=arguments.inputs,
        output=arguments.output,
        frequency=arguments.freq,
        engine=arguments.engine,
        bolt=arguments.bolt,
        bolt_options=arguments.bolt_options,
    )
    if result.engine:
        note(f"recorded with the {result.engine} engine")
    note(summary(result.profile, arguments.binary))
    note(f"wrote {result.path}")
    return 0
