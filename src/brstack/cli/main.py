"""The `brstack` command: finds the subcommand, and turns its failures into one line."""

import argparse
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from brstack import __version__
from brstack.cli.terminal import note, showing_progress
from brstack.model.errors import BrstackError, BrstackWarning, UsageError
from brstack.outputs.colour import RED, YELLOW

# Each is a module of this package with `EXAMPLES`, `configure(parser)`, `run(arguments) -> int`,
# and perhaps `rewrite(words)`, for spellings of perf's that argparse cannot read.
COMMANDS = {
    "record": "sample a program's branch stacks into perf.data",
    "trace": "keep every branch that a program takes",
    "count": "count a program's instructions and branches exactly",
    "script": "print a recording's samples as perf does",
    "insns": "list the instructions that a trace executed",
    "calls": "show a trace's call tree",
    "report": "show the hot branches, blocks, loops and calls",
    "annotate": "show a function's source and disassembly, with counts and taken rates",
    "info": "summarise a recording",
    "merge": "sum many recordings into one profile",
    "diff": "compare two recordings or profiles",
    "export": "convert a recording for another tool",
    "optimize": "record a training run, and lay a binary out anew with BOLT",
    "buildid-list": "list the build ids in a recording",
    "doctor": "show what this machine can record, and why",
    "selftest": "check an engine against workloads whose branches are known",
    "completion": "print a script that completes these commands in a shell",
}

_EXAMPLES = """
brstack record -- ./app input
brstack report
brstack annotate
brstack export html -o profile.html
"""
_INTERRUPTED = 130
# These skip the interpreter's tidying up, which is a twentieth of their time on a small file.
_LEAVE_NOTHING_OPEN = ("script", "report", "annotate", "info", "diff", "export")


class _Help(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # To find the terminal's width, argparse would import shutil at every start.
        super().__init__(prog, width=100)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status. With no `argv`, it may end the process."""
    # Imports make many objects and no garbage.
    gc.set_threshold(50_000)
    with warnings.catch_warnings():
        warnings.simplefilter("default", BrstackWarning)
        warnings.showwarning = _show_warning
        try:
            status = _dispatch(sys.argv[1:] if argv is None else argv)
            if sys.stdout:
                sys.stdout.flush()
            if argv is None and sys.argv[1:] and sys.argv[1] in _LEAVE_NOTHING_OPEN:
                os._exit(status)
            return status
        except BrstackError as error:
            note(str(error), RED)
            return error.exit_status
        except BrokenPipeError:
            _drop_output()
            return 0
        except OSError as error:
            subject = f"{error.filename}: " if error.filename else ""
            note(f"{subject}{error.strerror or error}", RED)
            _drop_output()
            return 1
        except MemoryError:
            note("out of memory", RED)
            return 1
        except KeyboardInterrupt:
            return _INTERRUPTED
        finally:
            # At exit, the interpreter would search all that was imported for garbage.
            gc.freeze()


def _dispatch(argv: Sequence[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help", "help"):
        if len(argv) > 1:
            return _dispatch([argv[1], "--help"])
        print("usage: brstack COMMAND [OPTIONS]\n")
        print(*(f"  {command:14}{job}" for command, job in COMMANDS.items()), sep="\n")
        print(f"\n{_examples(_EXAMPLES)}\n\n`brstack COMMAND --help` lists a command's options.")
        return 0 if argv else UsageError.exit_status
    if name in ("-v", "--version", "version"):
        print(f"brstack {__version__}")
        return 0
    if name not in COMMANDS:
        raise UsageError(f"unknown command {name!r}; the commands are {', '.join(COMMANDS)}")
    command = command_module(name)
    parser = _Parser(prog=f"brstack {name}", description=COMMANDS[name], formatter_class=_Help)
    command.configure(parser)
    parser.epilog = "\n\n".join(filter(None, (parser.epilog, _examples(command.EXAMPLES))))
    words = getattr(command, "rewrite", list)(argv[1:])
    with showing_progress(name):
        status: int = command.run(parser.parse_args(words))
    return status


def command_module(name: str) -> ModuleType:
    return importlib.import_module(f"brstack.cli.{name.replace('-', '_')}")


def _examples(lines: str) -> str:
    return "examples:" + lines.rstrip().replace("\n", "\n  ")


def _show_warning(message: Warning | str, *_where: object, **_how: object) -> None:
    note(f"warning: {message}", YELLOW)


def _drop_output() -> None:
    """Keeps the interpreter from failing again when it flushes standard output at exit."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
