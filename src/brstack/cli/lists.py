"""Options that take several values: with commas between, or by being repeated."""

import argparse


def add_repeatable(
    parser: argparse._ActionsContainer, *flags: str, dest: str, metavar: str, help: str
) -> None:
    parser.add_argument(*flags, dest=dest, action="append", default=[], metavar=metavar, help=help)


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def numbers(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, words(text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers") from None
