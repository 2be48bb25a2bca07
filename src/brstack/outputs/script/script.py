"""Prints a stream of events as `perf script` does."""

from collections.abc import Callable, Iterable
from functools import cache, partial

from brstack.model.description import Description, SampledEvent
from brstack.model.events import Event, Origin, SideBand
from brstack.model.filters import BranchFilter
from brstack.model.runs import RunBatch
from brstack.model.text import printable
from brstack.outputs.script import spelling
from brstack.outputs.script.fields import MEMORY_FIELDS
from brstack.outputs.script.options import ScriptOptions
from brstack.outputs.script.printer import AddressTexts, Layout, Printer, RunSpeller
from brstack.outputs.script.side_band import record_line
from brstack.symbols.spaces import AddressSpaces


class Script:
    """`describe` gives the recording's description, to which a stream may add events."""

    def __init__(
        self,
        describe: Callable[[], Description],
        spaces: AddressSpaces,
        options: ScriptOptions,
        write: Callable[[memoryview], object],
    ) -> None:
        options.fields.check(describe().events)
        self._describe = describe
        self._spaces = spaces
        self._options = options
        self._fields = cache(lambda index: options.fields.of(self._event(index)))
        self._places = cache(partial(spelling.Places, options=options))
        # Events with the same fields share their texts.
        self._texts = cache(AddressTexts)
        self._branch_end = cache(spelling.branch_end)
        self._printer = Printer(write, cache(self._layout), spaces, options)

    def print(self, events: Iterable[Event]) -> None:
        """`spaces` must be kept up to date with the events."""
        try:
            for event in events:
                if isinstance(event, RunBatch):
                    self._printer.print_batch(event)
                    continue
                self._printer.forget_tasks()
                if isinstance(event, SideBand) and isinstance(event, self._options.shown_events):
                    self._print_side_band(event)
        finally:
            self._printer.flush()

    def _event(self, index: int) -> SampledEvent:
        return self._describe().events[index]

    def _layout(self, index: int) -> Layout:
        event, fields = self._event(index), self._fields(index)
        places = self._places(fields)
        width = max(len(printable(each.name).encode()) for each in self._describe().events)
        name = printable(event.name).encode().rjust(width) + b": " if "event" in fields else b""
        has_stack = not fields.isdisjoint(("brstack", "brstacksym", "brstackoff"))
        end = self._branch_end(fields) if has_stack else None
        access: RunSpeller | None = None
        instructions: RunSpeller | None = None
        if not fields.isdisjoint(MEMORY_FIELDS):
            from brstack.outputs.script.access import AccessSpeller

            access = AccessSpeller(event, fields, places, self._spaces)
        if "brstackinsn" in fields:
            from brstack.outputs.script.instructions import InstructionSpeller

            instructions = InstructionSpeller(self._describe().arch, places, self._spaces)
        return Layout(
            fields,
            task=partial(self._selected_task, index),
            name=name,
            access=access,
            ips=self._texts(places.ip) if "ip" in fields else None,
            frames=self._texts(places.frame) if self._has_chain(index) else None,
            stack_is_calls=BranchFilter.STACK in event.branch_filter,
            ends=self._texts(end) if end else None,
            instructions=instructions,
        )

    def _has_chain(self, index: int) -> bool:
        is_wanted = self._options.call_chains and "ip" in self._fields(index)
        return is_wanted and "callchain" in self._event(index).fields

    def _selected_task(self, index: int, pid: int, tid: int) -> bytes | None:
        options, comm = self._options, self._spaces.comm(tid)
        pid, tid = _signed(pid), _signed(tid)
        selections = (options.pids, pid), (options.tids, tid), (options.comms, comm)
        if any(wanted and value not in wanted for wanted, value in selections):
            return None
        return self._task(index, comm, pid, tid)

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
            task = self._task(origin.event, self._spaces.comm(event.tid), origin.pid, origin.tid)
            self._printer.print_line(origin.event, task, origin.cpu, event.time, record_line(event))


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
