"""The options that `record` and `trace` have for the emulator engine."""

import argparse

from brstack.engines.common.request import Request


def add_emulator_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("under QEMU").add_argument
    add("--sysroot", metavar="FOLDER", help="where another processor's libraries are")
    add("--kernel", metavar="IMAGE", help="boot this kernel, and run the command in the guest")
    add("--copy", action="append", default=[], metavar="PATH", help="give the guest this too")
    add("--append", default="", metavar="WORDS", help="add to the guest kernel's command line")


def with_emulator_options(request: Request, arguments: argparse.Namespace) -> Request:
    return request.emulated(arguments.sysroot, arguments.kernel, arguments.copy, arguments.append)
