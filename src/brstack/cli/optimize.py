"""`brstack optimize`: record a training run, and lay a binary out anew with BOLT."""

import argparse

from brstack.api.optimize import optimize
from brstack.cli.export import summary
from brstack.cli.input_option import add_inputs
from brstack.cli.terminal import note
from brstack.engines.choose import ENGINE_NAMES

EXAMPLES = """
brstack optimize ./app -- ./app input     # writes ./app.bolt
brstack optimize libwork.so -i fleet.brprof -o fast.so
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] BINARY (-- COMMAND... | -i FILE...)"
    parser.add_argument(
        "words",
        metavar="BINARY -- COMMAND",
        nargs=argparse.REMAINDER,
        help="the program or library to optimise, and a run to train on",
    )
    parser.set_defaults(parser=parser)
    add_inputs(parser, "train on this recording or merged profile instead (repeatable)")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the file to write (default: BINARY.bolt)"
    )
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
    binary, command = _split(arguments)
    result = optimize(
        binary,
        command,
        inputs=arguments.inputs,
        output=arguments.output,
        frequency=arguments.freq,
        engine=arguments.engine,
        bolt=arguments.bolt,
        bolt_options=arguments.bolt_options,
    )
    if result.engine:
        note(f"recorded with the {result.engine} engine")
    note(summary(result.profile, binary))
    note(f"wrote {result.path}")
    return 0


def _split(arguments: argparse.Namespace) -> tuple[str, list[str]]:
    """Reads any options that follow BINARY. argparse alone would drop a `--` from the command."""
    words = arguments.words
    end = words.index("--") if "--" in words else len(words)
    if not end or arguments.parser.parse_args(words[1:end], arguments).words:
        arguments.parser.error("give one BINARY, and the command to train on after --")
    return words[0], words[end + 1 :]
