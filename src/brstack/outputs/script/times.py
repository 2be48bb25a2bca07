"""Reads `--time`."""

import re
from collections.abc import Callable

from brstack.model.errors import UsageError
from brstack.stream.order import END_OF_TIME

_SECONDS = r"(?:[0-9]{1,10}(?:\.[0-9]{0,9})?)?"
_PERCENT = r"([0-9]{1,3}(?:\.[0-9]+)?)%"


def parse_times(text: str, extent: Callable[[], tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """`extent` gives the first and last sample's time, which only percentages need."""
    if "%" in text:
        shares = [_share(part.strip(), text) for part in text.split(",")]
        first, last = extent()
        spans = [[first + round(share * (last - first)) for share in pair] for pair in shares]
        return tuple((start, end - (start < end < last)) for start, end in spans)
    return tuple(_span(part, text) for part in re.sub(r", +(?=[^, ]*( |$))", ",", text).split())


def _span(part: str, text: str) -> tuple[int, int]:
    match = re.fullmatch(f"({_SECONDS})(?:,({_SECONDS}))?", part)
    if not match:
        raise _refusal(text)
    start, end = _nanoseconds(match[1]), _nanoseconds(match[2] or "") or END_OF_TIME
    if start > end:
        raise UsageError(f"--time {text!r} ends before it starts")
    return start, end


def _nanoseconds(seconds: str) -> int:
    whole, _, fraction = seconds.partition(".")
    return int(whole + fraction.ljust(9, "0"))


def _share(part: str, text: str) -> tuple[float, float]:
    if match := re.fullmatch(f"{_PERCENT}-{_PERCENT}", part):
        start, end = float(match[1]), float(match[2])
    elif match := re.fullmatch(_PERCENT + "(?:/([0-9]{1,9}))?", part):
        size, number = float(match[1]), int(match[2] or 1)
        start, end = size * (number - 1), size * number
    else:
        raise _refusal(text)
    if not 0 <= start <= end <= 100:
        raise UsageError(f"--time {text!r} is not within 0% to 100%")
    return start / 100, end / 100


def _refusal(text: str) -> UsageError:
    return UsageError(f"--time {text!r}: give START,STOP in seconds, or 10%/2, or 0%-10%")
