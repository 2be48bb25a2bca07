"""Colour for a terminal."""

import os
from typing import TextIO

BOLD, DIM, RED, GREEN, YELLOW, MAGENTA, CYAN = "1", "2", "31", "32", "33", "35", "36"


def wants_colour(file: TextIO) -> bool:
    """Follows no-color.org and force-color.org."""
    if os.environ.get("NO_COLOR"):
        return False
    is_terminal = file.isatty() and os.environ.get("TERM") != "dumb"
    return is_terminal or bool(os.environ.get("FORCE_COLOR"))


def paint(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if style and text.strip() else text


def leave_plain(text: str, style: str) -> str:
    return text


def heat(percent: float) -> str:
    """perf's thresholds."""
    return RED if percent >= 5 else GREEN if percent >= 0.5 else ""
