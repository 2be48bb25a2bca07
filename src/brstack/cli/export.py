"""`brstack export`: convert a recording for another tool."""

import argparse

from brstack.api.export import CHOICES, FORMATS, export
from brstack.api.export.request import ExportResult
from brstack.cli.input_option import add_inputs
from brstack.cli.lists import add_repeatable
from brstack.cli.symbol_options import add_source_option
from brstack.cli.terminal import note
from brstack.cli.trace_options import add_range_option
from brstack.formats.detect import DEFAULT_TRACE

EXAMPLES = """
brstack export html -o profile.html       # one page for a browser
brstack export bolt --binary ./app -o app.profile
brstack export gcc --binary ./app -o app.afdo
brstack export perfetto -i brstack.trace -o timeline.pftrace
"""

_PASSED_ON = "binary tid symfs functions source_folders within layers max_events axis depth"
_PASSED_ON += " gcc_version autofdo_version linker"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("format", choices=FORMATS, metavar="FORMAT", help=", ".join(FORMATS))
    add_inputs(parser, "a recording or merged profile (repeatable; default: perf.data)")
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="the file to write, or -"
    )
    text = "the file to optimise; for other formats, one that has moved (repeatable)"
    add_repeatable(parser, "--binary", dest="binary", metavar="ELF", help=text)
    parser.add_argument("--tid", type=int, help="take only this thread's branches")
    parser.add_argument("--symfs", metavar="DIR", help="look for binaries under this root")
    add = parser.add_argument_group("compilers and linkers").add_argument
    add("--gcc-version", type=int, metavar="N", help="gcc: 11 to 16 (default: the binary's)")
    text = "autofdo: 0.20 means any later one too (default: the installed one's)"
    add("--autofdo-version", choices=CHOICES["autofdo_version"], help=text)
    add("--linker", choices=CHOICES["linker"], help="order (default: lld)")
    group = parser.add_argument_group("html")
    group.add_argument("--functions", type=int, metavar="N", help="annotate the N hottest (50)")
    add_source_option(group)
    group = parser.add_argument_group("complete traces (the default input is brstack.trace)")
    add_range_option(group)
    add = group.add_argument
    add("--layers", metavar="LIST", help="ctf: such as 1, 0,2 or 1- (default: all)")
    add("--axis", choices=CHOICES["axis"], help="perfetto (default: time, if it is known)")
    add("--max-events", type=int, metavar="N", help="ctf (5,000,000) and perfetto (20,000,000)")
    add("-c", "--count", type=int, metavar="N", help="perf: sample after every N-th taken branch")
    add("--depth", type=int, metavar="N", help="perf: the most branches in a sample (32)")


def run(arguments: argparse.Namespace) -> int:
    default = DEFAULT_TRACE if FORMATS[arguments.format].needs_trace else "perf.data"
    inputs = arguments.inputs or [default]
    options = {name: getattr(arguments, name) for name in _PASSED_ON.split()}
    result = export(arguments.format, inputs, arguments.output, period=arguments.count, **options)
    if not result.next_command:
        note(f"wrote {result.number:,} {result.unit}")
    else:
        note(summary(result, arguments.binary[0]))
        if arguments.output != "-":
            note(f"next: {result.next_command}")
    return 0


def summary(result: ExportResult, binary: str) -> str:
    return (
        f"{result.branches:,} of {result.recorded:,} branches "
        f"({result.branches / result.recorded:.0%}) fell in {binary}, on {result.number:,} edges: "
        + ("enough" if result.is_enough else "too few")
    )
