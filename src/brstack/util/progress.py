"""How far long work has got. Nothing is shown unless a command has set `display`."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol, TypeVar

_Item = TypeVar("_Item")
# Most work is over by then, and never pays for a bar.
_QUIET_SECONDS = 0.5


class Bar(Protocol):
    """What is needed of a progress bar."""

    n: float

    def update(self, n: float) -> object: ...

    def close(self) -> None: ...


# Takes what is being done, its unit, and how much is done out of a total that may be unknown.
display: Callable[[str, str, int, int | None], Bar] | None = None
_owner = os.getpid()
_is_busy = False
_bar: Bar | None = None


def is_shown() -> bool:
    return _bar is not None


def each(items: Collection[_Item], doing: str, unit: str) -> Iterator[_Item]:
    numbers = iter(range(1, len(items) + 1))
    return along(items, doing, unit, lambda _: (next(numbers), len(items)))


def along(
    items: Iterable[_Item], doing: str, unit: str, after: Callable[[_Item], tuple[int, int | None]]
) -> Iterator[_Item]:
    """`after` gives the amount done and the total. Work within other work shows nothing."""
    if (begin := display) is None or _is_busy or os.getpid() != _owner:
        return iter(items)
    return _shown(items, after, lambda done, total: begin(doing, unit, done, total))


def _shown(
    items: Iterable[_Item],
    after: Callable[[_Item], tuple[int, int | None]],
    begin: Callable[[int, int | None], Bar],
) -> Iterator[_Item]:
    global _is_busy, _bar
    _is_busy, due = True, time.monotonic() + _QUIET_SECONDS
    try:
        for item in items:
            yield item
            done, total = after(item)
            if _bar is not None:
                _bar.update(done - _bar.n)
            elif time.monotonic() >= due and os.getpid() == _owner:
                _bar = begin(done, total)
    finally:
        if _bar is not None:
            _bar.close()
        _is_busy, _bar = False, None
