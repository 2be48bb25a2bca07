"""Opens a complete trace, for its instructions, calls and layers."""

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from brstack.api.open import Recording
from brstack.execution.replay import EVERYTHING, Execution, ThreadChoice
from brstack.formats.detect import DEFAULT_TRACE, ThreadReader
from brstack.formats.trace.reader import TraceReader
from brstack.model.errors import BrstackError, FormatError, UsageError
from brstack.model.events import Event
from brstack.symbols.blocks import ProcessImages
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions

if TYPE_CHECKING:
    from array import array

    from brstack.execution.calls import Call
    from brstack.execution.layers import Layer

_REMEDY = "record one with `brstack trace -- COMMAND`"


class Trace(Recording):
    """A recording that holds every branch.

    `tid` is by default the first thread that ran. `within` is a range of its instructions,
    counted from 0. What cannot be decoded is left out, with a warning.
    """

    _WANTS_TRACE = True

    def __init__(
        self, path: str | os.PathLike[str], symbols: SymbolOptions = DEFAULT_OPTIONS
    ) -> None:
        if path != "-" and not os.path.exists(path):
            raise BrstackError(f"there is no {os.fspath(path)}: name a trace with -i, or {_REMEDY}")
        super().__init__(path, symbols._replace(parameters=True))
        if not self.description.is_trace:
            self.close()
            if self.description.undecoded:
                raise FormatError(f"{self.name} {self.description.undecoded}")
            raise FormatError(f"{self.name} has only samples, and is not a trace: {_REMEDY}")

    def count(self, tid: int | None = None) -> int:
        """How many instructions a thread executed."""
        return sum(self.counts(ThreadChoice(self.name, tid)).values())

    def threads(self) -> dict[int, int]:
        """Each thread's id, with the number of its instructions."""
        return self.counts(ThreadChoice(self.name, takes_all=True))

    def addresses(
        self, tid: int | None = None, within: range = EVERYTHING
    ) -> Iterator["array[int]"]:
        """The address of each executed instruction, some thousands at a time."""
        from brstack.outputs.traces.insns import address_arrays

        return address_arrays(self.execution(ThreadChoice(self.name, tid), within))

    def calls(self, tid: int | None = None, within: range = EVERYTHING) -> Iterator["Call"]:
        """Each call as it ends, so callees come before their callers."""
        from brstack.execution.calls import CallStacks

        return CallStacks(self.execution(ThreadChoice(self.name, tid), within)).calls()

    def layers(self, tid: int | None = None, within: range = EVERYTHING) -> list["Layer"]:
        """The layers that `export ctf` writes. Each has a number of `units`, and yields them."""
        from brstack.execution.layers import instruction_layer, layers_from

        return list(
            layers_from(instruction_layer(self.execution(ThreadChoice(self.name, tid), within)))
        )

    def packed_events(self, wants: Callable[[int], bool]) -> Iterator[Event]:
        """Of a trace file, runs come as PackedRuns, and `wants` picks its chunks by number."""
        reader = self.reader
        events = reader.events(wants) if isinstance(reader, TraceReader) else reader.events()
        return self._while_intact(events)

    def execution(self, choice: ThreadChoice, within: range = EVERYTHING) -> Execution:
        if within.step != 1 or not 0 <= within.start < within.stop:
            raise UsageError("a range of instructions must run upwards, by ones, from 0 or more")
        reader = self.reader
        events = (
            reader.events(choice.takes) if isinstance(reader, ThreadReader) else reader.events()
        )
        images = ProcessImages(self.address_spaces(), self.description.arch)
        return Execution(self._while_intact(events), images, choice, within)

    def counts(self, choice: ThreadChoice, within: range = EVERYTHING) -> dict[int, int]:
        if isinstance(self.reader, ThreadReader) and within == EVERYTHING:
            choice.counts.update(self.reader.count(choice.takes, choice.note_error))
            self._source.check_intact()
            choice.conclude()
        else:
            for _ in self.execution(choice, within):
                pass
        chosen = [tid for tid in choice.seen if choice.takes(tid)]
        return {
            tid: len(range(within.start, min(choice.counts[tid], within.stop))) for tid in chosen
        }


def open_trace(
    path: str | os.PathLike[str] = DEFAULT_TRACE, symbols: SymbolOptions = DEFAULT_OPTIONS
) -> Trace:
    """Opens a trace file, an LLDB bundle, or a perf.data that holds Intel PT."""
    return Trace(path, symbols)
