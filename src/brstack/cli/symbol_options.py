"""The options of every command that prints names."""

import argparse

from brstack.cli.lists import add_repeatable
from brstack.symbols.options import SymbolOptions


def add_symbol_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("names")
    group.add_argument("--symfs", metavar="DIR", help="look for binaries under this root")
    text = "a binary or debug file that has moved, matched by build id (repeatable)"
    add_repeatable(group, "--binary", dest="binaries", metavar="ELF", help=text)
    group.add_argument("-k", "--vmlinux", metavar="ELF", help="the recorded kernel's image")
    group.add_argument("--kallsyms", metavar="FILE", help="a copy of its /proc/kallsyms")
    group.add_argument(
        "--demangle",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="show C++ and Rust names as in the source",
    )


def add_source_option(parser: argparse._ActionsContainer) -> None:
    text = "look for source files in this folder too (repeatable)"
    add_repeatable(parser, "--source", dest="source_folders", metavar="DIR", help=text)


def symbol_options(arguments: argparse.Namespace) -> SymbolOptions:
    return SymbolOptions(
        arguments.symfs,
        arguments.vmlinux,
        arguments.kallsyms,
        arguments.demangle,
        tuple(arguments.binaries),
    )
