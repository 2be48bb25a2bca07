"""Picks the engine that will serve a request."""

import importlib
from typing import Protocol, cast

from brstack.engines.request import Notify, Request, Sink
from brstack.model.description import SampledEvent
from brstack.model.errors import UnsupportedError, UsageError

ENGINE_NAMES = ("auto", "hardware", "software", "emulator")
_IN_ORDER_OF_PREFERENCE = ("hardware", "software")


class Engine(Protocol):
    """What each engine's package offers."""

    NAME: str

    def check(self, request: Request) -> None:
        """Raises UnsupportedError, with the cause and the remedy, before anything starts."""

    def describe(self, request: Request) -> SampledEvent:
        """What the samples will be, for the file's header."""

    def record(self, request: Request, sink: Sink, notify: Notify) -> int:
        """Returns the command's status as a shell reports it."""


class Tracer(Engine, Protocol):
    """An engine whose `check` has passed a request for a complete trace."""

    def trace(self, request: Request, sink: Sink, notify: Notify) -> int:
        """As `record`, but the runs are TRACED ones."""


def choose(request: Request, name: str, notify: Notify) -> Engine:
    """An engine whose `check` has passed. `auto` takes the first, and says which."""
    if name not in ENGINE_NAMES:
        raise UsageError(f"unknown engine {name!r}; the engines are {', '.join(ENGINE_NAMES)}")
    if name != "auto":
        return checked_engine(name, request)
    refusals = []
    for candidate in _IN_ORDER_OF_PREFERENCE:
        if request.complete and candidate == "hardware":
            continue  # Intel PT drops data when it overflows, so it has to be asked for
        try:
            engine = checked_engine(candidate, request)
        except UnsupportedError as error:
            refusals.append(f"{candidate}: {error}")
        else:
            why = " (`brstack doctor` says why)" if refusals else ""
            notify(f"using the {candidate} engine{why}")
            return engine
    raise UnsupportedError("no engine can record this; " + "; ".join(refusals))


def checked_engine(name: str, request: Request) -> Engine:
    if name not in _IN_ORDER_OF_PREFERENCE:
        raise UnsupportedError(f"this version has no {name} engine; use hardware or software")
    engine = cast(Engine, importlib.import_module(f"brstack.engines.{name}"))
    engine.check(request)
    return engine
