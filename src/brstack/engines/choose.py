"""Picks the engine that will record: the one that the user named, or the best that can."""

import importlib
from typing import Protocol, cast

from brstack.engines.common.request import Notify, Request, Sink, TraceSink
from brstack.model.description import SampledEvent
from brstack.model.errors import UnsupportedError, UsageError

ENGINE_NAMES = ("auto", "hardware", "software", "emulator")
_IN_ORDER_OF_PREFERENCE = ("hardware", "software", "emulator")
_NOT_EXACT = "it cannot count taken branches exactly, so give -c an event, such as -e cycles"


class Engine(Protocol):
    """One way to record branches. Each engine's package is itself an object of this shape."""

    NAME: str

    def check(self, request: Request) -> None:
        """Raises UnsupportedError, with the cause and the remedy, before anything starts."""

    def describe(self, request: Request) -> SampledEvent:
        """What the samples will be, for the file's header."""

    def record(self, request: Request, sink: Sink, notify: Notify) -> int:
        """Returns the command's status as a shell reports it."""


class Tracer(Engine, Protocol):
    """An engine that records every branch, once `check` has passed a request for that."""

    def trace(self, request: Request, sink: TraceSink, notify: Notify) -> int:
        """As `record`, but the runs are TRACED ones."""


class Emulator(Tracer, Protocol):
    """An engine that runs the command on a machine other than this one."""

    def system(self, request: Request) -> tuple[str, str]:
        """What `uname -m` and `uname -r` give the command. The second is empty for the host's."""


def choose(request: Request, name: str, notify: Notify) -> Engine:
    """The named engine, if it can honour the request. `auto` takes the first that can."""
    if name not in ENGINE_NAMES:
        raise UsageError(f"unknown engine {name!r}; the engines are {', '.join(ENGINE_NAMES)}")
    if name != "auto":
        return checked_engine(name, request)
    if reason := _needs_emulator(request):
        engine = checked_engine("emulator", request)
        notify(f"using the emulator engine, because of {reason}")
        return engine
    refusals, why = [], ""
    for candidate in _IN_ORDER_OF_PREFERENCE:
        if request.complete and candidate == "hardware":
            continue  # Intel PT drops data when it overflows, so it has to be asked for
        if candidate == "emulator" and _software_works_here():
            break  # a request that it refused is better corrected than run ten times slower
        try:
            engine = checked_engine(candidate, request)
        except UnsupportedError as error:
            refusals.append(f"{candidate}: {error}")
            why = why or " (`brstack doctor` says why)"
            continue
        if candidate == "hardware" and request.period and not request.event:
            # A period that suits exact mode would be a storm of interrupts if it counted cycles.
            refusals.append(f"hardware: {_NOT_EXACT}")
            why = ", because -c without -e counts taken branches exactly"
            continue
        notify(f"using the {candidate} engine{why}")
        return engine
    raise UnsupportedError("no engine can record this; " + "; ".join(refusals))


def checked_engine(name: str, request: Request) -> Engine:
    """That engine, or an UnsupportedError that says why it cannot honour the request."""
    if name != "emulator" and (reason := _needs_emulator(request)):
        raise UnsupportedError(f"only the emulator engine can record this, because of {reason}")
    if name != "software" and not request.inherit:
        raise UnsupportedError("only the software engine can leave out a process's descendants")
    module = "intel_pt" if name == "hardware" and request.complete else name
    engine = cast(Engine, importlib.import_module(f"brstack.engines.{module}"))
    engine.check(request)
    return engine


def _needs_emulator(request: Request) -> str:
    """The part of the request that only the emulator can honour, or an empty string."""
    options = request.kernel, request.sysroot, request.copies, request.kernel_arguments
    for name, value in zip(("--kernel", "--sysroot", "--copy", "--append"), options, strict=True):
        if value == "" and name != "--append":
            raise UsageError(f"{name} was given an empty path")
        if value:
            return name
    if not request.command or request.is_attached:
        return ""
    from brstack.engines.emulator.program import is_foreign

    return "the program's processor" if is_foreign(request.command) else ""


def _software_works_here() -> bool:
    try:
        checked_engine("software", Request())
    except UnsupportedError:
        return False
    return True
