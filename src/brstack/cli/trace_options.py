"""The options of the commands that read a complete trace."""

import argparse
import re
from collections.abc import Sequence

from brstack.formats.detect import DEFAULT_TRACE

_FACTORS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9}
_NO_END = 2**63
_BOUND = r"(?:(-?\d{1,18})([KMG]?))?"


def add_trace_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        default=DEFAULT_TRACE,
        metavar="FILE",
        help=f"a trace, an LLDB bundle or a perf.data with Intel PT (default: {DEFAULT_TRACE})",
    )
    parser.add_argument("--tid", type=int, help="the thread (default: the first that ran)")
    add_range_option(parser, range(_NO_END))


def add_range_option(parser: argparse._ActionsContainer, default: range | None = None) -> None:
    parser.add_argument(
        "--range",
        dest="within",
        type=_instruction_range,
        default=default,
        metavar="START:END",
        help="only these instructions of a thread, counted from 0, such as 5M:6M or :1000; "
        "--range=-20: gives the last 20",
    )


def join_ranges(words: Sequence[str]) -> list[str]:
    """argparse would take the `-20:` of `--range -20:` for an option."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--range"] and ":" in word:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _instruction_range(text: str) -> range:
    found = re.fullmatch(f"{_BOUND}:{_BOUND}", text.strip().upper())
    if found:
        start = int(found[1] or 0) * _FACTORS[found[2] or ""]
        end = min(int(found[3] or _NO_END) * _FACTORS[found[4] or ""], _NO_END)
        if start < end or end < 0 <= start:
            return range(start, end)
    raise argparse.ArgumentTypeError(f"{text!r} is not a range of instructions, such as 5M:6M")
