"""Notes and progress bars, on standard error."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from brstack.outputs.colour import paint, wants_colour
from brstack.util import progress
from brstack.util.text import printable

# These print as they go, so a bar would mix with their text, or with a pager's.
_STREAMING = ("script", "insns", "calls")
_CLEAR_LINE = "\r\x1b[K"
_LONGEST_LABEL = 40


def note(message: str, style: str = "") -> None:
    """Tells the user something, on one line."""
    if sys.stderr:
        name = paint("brstack:", style) if wants_colour(sys.stderr) else "brstack:"
        print(f"{_CLEAR_LINE * progress.is_shown()}{name} {printable(message)}", file=sys.stderr)


@contextmanager
def showing_progress(command: str) -> Iterator[None]:
    if os.isatty(2) and os.environ.get("TERM") != "dumb":
        progress.display = _bar if command not in _STREAMING or _prints_to_file() else None
    try:
        yield
    finally:
        progress.display = None


def _prints_to_file() -> bool:
    return bool(sys.stdout) and stat.S_ISREG(os.fstat(1).st_mode)


def _bar(doing: str, unit: str, done: int, total: int | None) -> progress.Bar:
    from tqdm import tqdm

    # Its thread would be in the way of the commands that fork.
    tqdm.monitor_interval = 0
    return tqdm(
        desc=printable(doing)[:_LONGEST_LABEL],
        initial=done,
        total=total,
        unit=unit if unit == "B" else f" {unit}",
        unit_scale=total is None or unit == "B",
        miniters=0,
        dynamic_ncols=True,
        leave=False,
    )
