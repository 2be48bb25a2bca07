"""`brstack optimize`: count a training run, and lay binaries out anew with BOLT."""

import argparse
import os

from brstack.api.optimize import debug_file_of, optimize
from brstack.cli.export import summary
from brstack.cli.input_option import add_inputs
from brstack.cli.lists import add_repeatable
from brstack.cli.terminal import note
from brstack.engines.choose import ENGINE_NAMES

EXAMPLES = """
brstack optimize ./app -- ./app input     # writes ./app.bolt
brstack optimize app libwork.so -o fast --strip -- make check
brstack optimize libwork.so -i fleet.brprof -o fast.so
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] BINARY... (-- COMMAND... | -i FILE...)"
    parser.add_argument(
        "words",
        metavar="BINARY... -- COMMAND",
        nargs=argparse.REMAINDER,
        help="the programs and libraries to optimise, and a run to train on",
    )
    parser.set_defaults(parser=parser)
    add_inputs(parser, "train on this count, recording or merged profile instead (repeatable)")
    text = "the file to write, or for several binaries the folder (default: BINARY.bolt)"
    parser.add_argument("-o", "--output", metavar="PATH", help=text)
    text = "strip the output, which `strip` would break, and keep all of it in OUTPUT.debug"
    parser.add_argument("--strip", action="store_true", help=text)
    text = "an earlier output that was recorded, if it has moved (repeatable)"
    add_repeatable(parser, "--optimized", dest="optimized", metavar="ELF", help=text)
    text = "sample the command, as record does, instead of counting it exactly"
    parser.add_argument("-F", "--freq", type=int, metavar="HZ", help=text)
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
    binaries, command = _split(arguments)
    takes_folder = len(binaries) > 1 or os.path.isdir(arguments.output or "")
    made = optimize(
        binaries if takes_folder else binaries[0],
        command,
        inputs=arguments.inputs,
        output=arguments.output,
        frequency=arguments.freq,
        engine=arguments.engine,
        bolt=arguments.bolt,
        bolt_options=arguments.bolt_options,
        strip=arguments.strip,
        optimized=arguments.optimized or (),
    )
    results = made if isinstance(made, list) else [made]
    if engine := results[0].engine:
        note(f"recorded with the {engine} engine")
    for binary, result in zip(binaries, results, strict=True):
        note(summary(result.profile, binary))
        note(f"wrote {result.path}" + arguments.strip * f" and {debug_file_of(result.path)}")
    cure = "do not strip it again" if arguments.strip else "use --strip instead"
    note(f"GNU strip makes BOLT's output crash: {cure}")
    return 0


def _split(arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    """Reads any options among the binaries. argparse alone would drop a `--` from the command."""
    words, binaries = arguments.words, []
    end = words.index("--") if "--" in words else len(words)
    rest = words[:end]
    while rest:
        binaries.append(rest[0])
        rest = arguments.parser.parse_args(rest[1:], arguments).words
    if not binaries:
        arguments.parser.error("give a BINARY, and the command to train on after --")
    return binaries, words[end + 1 :]
