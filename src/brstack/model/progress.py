"""How far long work has got. Nothing is shown unless a command has set `display`."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol, TypeVar

_Item = TypeVar("_Item")
# Most work is over by then, and never pays for a display.
_QUIET_SECONDS = 0.5


class Bar(Protocol):
    n: float

    def update(self, n: float) -> object: ...

    def close(self) -> None: ...


# Takes what is being done, its unit, and how much is done out of a total that may be unknown.
display: Callable[[str, str, int, int | None], Bar] | None = None
_owner = os.getpid()
_is_busy = False


def each(items: Collection[_Item], doing: str, unit: str) -> Iterator[_Item]:
    counted = iter(range(1, len(items) + 1))
    return along(items, doing, unit, len(items), lambda: next(counted))


def along(
    items: Iterable[_Item], doing: str, unit: str, total: int | None, done: Callable[[], int]
) -> Iterator[_Item]:
    """`done` is asked after each item. Work within other work, or in a fork, shows nothing."""
    if display is None or _is_busy or os.getpid() != _owner:
        return iter(items)
    return _shown(items, lambda amount: display(doing, unit, amount, total), done)


def _shown(
    items: Iterable[_Item], begin: Callable[[int], Bar], done: Callable[[], int]
) -> Iterator[_Item]:
    global _is_busy
    _is_busy, bar, due = True, None, time.monotonic() + _QUIET_SECONDS
    try:
        for item in items:
            yield item
            amount = done()
            if bar is not None:
                bar.update(amount - bar.n)
            elif time.monotonic() >= due:
                bar = begin(amount)
    finally:
        _is_busy = False
        if bar is not None:
            bar.close()
