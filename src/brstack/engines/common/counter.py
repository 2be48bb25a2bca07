"""What an engine offers if it can count branches without logging them."""

from typing import Protocol, runtime_checkable

from brstack.engines.common.request import Notify, Request, Sink
from brstack.model.counts import Alias, Counts


class CountSink(Sink, Protocol):
    """Takes totals, between the side band's events. After a `Lost`, the count is short."""

    def write_counts(self, counts: Counts) -> None:
        """Keeps nothing of the buffers, and never raises OSError."""

    def write_alias(self, alias: Alias) -> None: ...


@runtime_checkable
class Counter(Protocol):
    """An engine that counts, once its `check` has passed a request for a complete trace."""

    def count(self, request: Request, sink: CountSink, notify: Notify) -> int:
        """Returns the command's status as a shell reports it."""
