"""Opens a recording for reading."""

import os
from collections.abc import Iterator
from typing import Self

from brstack.formats.detect import reader_for
from brstack.formats.input_file import InputFile
from brstack.model.description import Description
from brstack.model.errors import FormatError
from brstack.model.events import Event
from brstack.model.runs import Run, RunBatch
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions


class Recording:
    """A recording, read as a stream in time order and in bounded memory.

    Each way of iterating starts from the beginning. A pipe can be iterated only once.
    """

    def __init__(
        self, path: str | os.PathLike[str], symbols: SymbolOptions = DEFAULT_OPTIONS
    ) -> None:
        self._source = InputFile(path)
        self._symbols = symbols
        self.name = self._source.name
        try:
            self._reader = reader_for(self._source)
        except BaseException:
            self.close()
            raise

    @property
    def description(self) -> Description:
        """The events, the machine, the command line and the build ids."""
        return self._reader.description

    @property
    def damage(self) -> list[str]:
        """The warnings so far that mean that part of the recording was not read."""
        return self._source.damage

    def events(self) -> Iterator[Event]:
        """Batches of runs, and between them the mappings, names, forks, exits and losses."""
        return self._reader.events()

    def batches(self) -> Iterator[RunBatch]:
        """The samples, some thousands of branches at a time. A batch is the caller's to keep."""
        return (event for event in self.events() if isinstance(event, RunBatch))

    def __iter__(self) -> Iterator[Run]:
        """Each sample as Python objects: convenient, and far slower than `batches`."""
        return (run for batch in self.batches() for run in batch)

    def require_branches(self) -> None:
        """Raises FormatError if no event's samples hold branch stacks."""
        if not any("brstack" in event.fields for event in self.description.events):
            raise FormatError(
                f"{self.name} has no branch stacks: record some with `brstack record -- COMMAND` "
                "or `perf record -b`"
            )

    def close(self) -> None:
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open(
    path: str | os.PathLike[str] = "perf.data", symbols: SymbolOptions = DEFAULT_OPTIONS
) -> Recording:
    """Opens perf.data or the text of `perf script`, compressed or not. `-` is standard input.

    `symbols` says where to look for the recorded binaries, when names are asked for.
    """
    return Recording(path, symbols)
