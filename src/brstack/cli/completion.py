"""`brstack completion`: print a script that completes these commands in a shell."""

import argparse

import shtab

from brstack.cli.main import COMMANDS, command_module

EXAMPLES = """
brstack completion bash > ~/.local/share/bash-completion/completions/brstack
brstack completion zsh > ~/.zfunc/_brstack  # or another folder in $fpath
brstack completion fish > ~/.config/fish/completions/brstack.fish
"""

# What an argument takes, by its name in the help.
_PATHS = {
    **dict.fromkeys(("FILE", "ELF", "IMAGE", "PATH", "PROGRAM", "A", "B"), shtab.FILE),
    **dict.fromkeys(("DIR", "FOLDER"), shtab.DIRECTORY),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def run(arguments: argparse.Namespace) -> int:
    whole = argparse.ArgumentParser(prog="brstack")
    commands = whole.add_subparsers()
    for name, job in COMMANDS.items():
        parser = commands.add_parser(name, help=job, description=job)
        command_module(name).configure(parser)
        for action in parser._actions:
            if action.metavar in _PATHS or action.nargs == argparse.REMAINDER:
                vars(action)["complete"] = _PATHS.get(str(action.metavar), shtab.FILE)
            elif not action.option_strings and not action.choices:
                # With no list of words here, zsh would not offer the options either.
                vars(action)["complete"] = {"zsh": "()"}
    print(shtab.complete(whole, arguments.shell))
    return 0
