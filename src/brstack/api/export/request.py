"""What every export is given, and what it gives back."""

from typing import Literal, NamedTuple

from brstack.model.errors import UsageError
from brstack.symbols.options import SymbolOptions


class ExportOptions(NamedTuple):
    """The options that only some formats take. None means that one was not given."""

    functions: int | None = None
    source_folders: list[str] | None = None
    # A range of each thread's instructions.
    within: range | None = None
    layers: str | None = None
    max_events: int | None = None
    axis: Literal["time", "instructions"] | None = None
    period: int | None = None
    depth: int | None = None
    gcc_version: int | None = None
    autofdo_version: Literal["0.19", "0.20"] | None = None
    linker: Literal["lld", "mold"] | None = None


class ExportRequest(NamedTuple):
    """One use of `export`. The output is known to be writable, and `-` is standard output."""

    format: str
    inputs: list[str]
    output: str
    # `--binary` and `--symfs`.
    symbols: SymbolOptions
    tid: int | None = None
    options: ExportOptions = ExportOptions()

    @property
    def only_input(self) -> str:
        """For a format that cannot sum several."""
        if len(self.inputs) != 1:
            raise UsageError(f"export {self.format} takes one recording, not {len(self.inputs)}")
        return self.inputs[0]


class ExportResult(NamedTuple):
    """What an export wrote: a `number` of some `unit`, such as 31 events."""

    number: int
    unit: str
    # The rest is for optimisers. `branches` of the `recorded` ones fell in the binary.
    branches: int = 0
    recorded: int = 0
    # About this many give the full gain.
    needed: int = 0
    next_command: str = ""

    @property
    def is_enough(self) -> bool:
        return self.branches >= self.needed
