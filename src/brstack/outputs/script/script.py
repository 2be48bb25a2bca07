"""Prints a stream of events as `perf script` does."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import TYPE_CHECKING

from brstack.model.description import Description, SampledEvent
from brstack.model.events import Event, Origin, SideBand
from brstack.model.filters import BranchFilter
from brstack.model.runs import RunBatch
from brstack.outputs.script import addresses
from brstack.outputs.script.fields import MEMORY_FIELDS, STACK_FIELDS
from brstack.outputs.script.options import ScriptOptions
from brstack.outputs.script.printer import AddressTexts, LineLayout, Printer
from brstack.outputs.script.ranges import Ranges
from brstack.outputs.script.side_band import record_line
from brstack.outputs.script.stacks import StackWriter
from brstack.util.text import printable

if TYPE_CHECKING:
    from brstack.symbols.spaces import AddressSpaces

_STACKS = STACK_FIELDS - {"brstackinsn"}
_NAMES = frozenset({"sym", "dso", "srcline"})
_NUMBERS = frozenset({"pid", "tid", "cpu", "time", "period", "event", "ip", "brstack"})


def needs_spaces(description: Description, options: ScriptOptions) -> bool:
    """False if only numbers are to be printed, so that mappings and names can be passed over."""
    fields = options.fields
    has_chains = "ip" in fields.named and any("callchain" in e.fields for e in description.events)
    return fields.keeps_usual or has_chains or bool(fields.named - _NUMBERS or options.comms)


class Script:
    """Sets up the printing of one recording, and feeds it the events.

    `describe` gives the recording's description, to which a stream may add events.
    """

    def __init__(
        self,
        describe: Callable[[], Description],
        spaces: "AddressSpaces | None",
        options: ScriptOptions,
        write: Callable[[memoryview], object],
    ) -> None:
        options.fields.check(describe().events)
        self._describe = describe
        self._spaces = spaces
        self._options = options
        self._fields = cache(lambda index: options.fields.of(self._event(index)))
        # Events with the same fields share their texts.
        self._names = cache(partial(addresses.AddressFormatter, options=options))
        self._texts = cache(AddressTexts)
        self._printer = Printer(write, self._stack_writer(write), cache(self._layout), options)

    def print(self, events: Iterable[Event]) -> None:
        """The spaces must be kept up to date with the events."""
        for event in events:
            if isinstance(event, RunBatch):
                self._printer.print_batch(event)
                continue
            self._printer.forget_tasks()
            # What a reader has made up is of a class of its own.
            if isinstance(event, SideBand) and type(event) in self._options.shown_events:
                self._print_side_band(event)

    def _stack_writer(self, write: Callable[[memoryview], object]) -> StackWriter | None:
        fields = self._fields(0)
        if not fields & _STACKS:
            return None
        is_bare = "brstack" in fields and "dso" not in fields
        ranges = None if is_bare or not self._spaces else Ranges(fields, self._spaces)
        leading_space = "brstack" in fields or "brstacksym" not in fields
        return StackWriter(write, ranges, leading_space)

    def _event(self, index: int) -> SampledEvent:
        return self._describe().events[index]

    def _layout(self, index: int) -> LineLayout:
        event, fields = self._event(index), self._fields(index)
        width = max(len(printable(each.name).encode()) for each in self._describe().events)
        name = printable(event.name).encode().rjust(width) + b": " if "event" in fields else b""
        ips = frames = None
        access: addresses.RunText | None = None
        instructions: addresses.RunText | None = None
        if spaces := self._spaces:
            names = self._names(fields, spaces)
            ips = self._texts(names.ip) if "ip" in fields and fields & _NAMES else None
            frames = self._texts(names.frame) if self._has_chain(index) else None
            if not fields.isdisjoint(MEMORY_FIELDS):
                from brstack.outputs.script.access import AccessFormatter

                access = AccessFormatter(event, fields, names, spaces)
            if "brstackinsn" in fields:
                from brstack.outputs.script.instructions import InstructionFormatter

                instructions = InstructionFormatter(self._describe().arch, names, spaces)
        return LineLayout(
            fields,
            task=partial(self._selected_task, index),
            name=name,
            access=access,
            ips=ips,
            frames=frames,
            stack_is_calls=BranchFilter.STACK in event.branch_filter,
            instructions=instructions,
        )

    def _has_chain(self, index: int) -> bool:
        is_wanted = self._options.call_chains and "ip" in self._fields(index)
        return is_wanted and "callchain" in self._event(index).fields

    def _selected_task(self, index: int, pid: int, tid: int) -> tuple[bytes, int] | None:
        options, comm = self._options, self._comm(tid)
        key = self._spaces.of(pid).key if self._spaces else 0
        pid, tid = _signed(pid), _signed(tid)
        selections = (options.pids, pid), (options.tids, tid), (options.comms, comm)
        if any(wanted and value not in wanted for wanted, value in selections):
            return None
        return self._task(index, comm, pid, tid), key

    def _comm(self, tid: int) -> str:
        return self._spaces.comm(tid) if self._spaces else ""

    def _task(self, index: int, comm: str, pid: int, tid: int) -> bytes:
        fields, text = self._fields(index), b""
        if "comm" in fields:
            text = printable(comm).encode().rjust(0 if self._has_chain(index) else 16) + b" "
        if "pid" in fields and "tid" in fields:
            return b"%b%5d/%-5d " % (text, pid, tid)
        if "pid" in fields or "tid" in fields:
            return b"%b%5d " % (text, pid if "pid" in fields else tid)
        return text

    def _print_side_band(self, event: SideBand) -> None:
        origin = event.origin or Origin(0, event.pid, event.tid, 0)
        if not self._options.cpus or origin.cpu in self._options.cpus:
            task = self._task(origin.event, self._comm(event.tid), origin.pid, origin.tid)
            self._printer.print_line(origin.event, task, origin.cpu, event.time, record_line(event))


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
