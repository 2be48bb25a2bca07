"""Opens a recording for reading."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

from brstack.formats import saved_names
from brstack.formats.detect import ThreadReader, reader_for
from brstack.formats.input_file import InputFile
from brstack.formats.perf_data.reader import PerfDataReader
from brstack.model.binary import Stamp
from brstack.model.description import Description
from brstack.model.embedded import EmbeddedFiles
from brstack.model.errors import FormatError, UsageError, warn
from brstack.model.events import Event, TraceError
from brstack.model.filters import BranchFilter
from brstack.model.runs import Run, RunBatch
from brstack.symbols.options import DEFAULT_OPTIONS, SymbolOptions
from brstack.util import progress

if TYPE_CHECKING:
    import pyarrow

    from brstack.stream.filter import RunFilter
    from brstack.symbols.images import Images
    from brstack.symbols.spaces import AddressSpaces

Filter = str | BranchFilter | None
_LARGE_FILE = 16 << 20


class Location(NamedTuple):
    """What an address means: the result of `Recording.locate`.

    `dso` is the binary's path, and `offset` counts from the symbol. What is not known is None.
    """

    dso: str | None
    symbol: str | None
    offset: int | None


class Recording:
    """A recording, read as a stream in time order and in bounded memory.

    Each way of iterating starts from the beginning. A pipe can be iterated only once.
    """

    _WANTS_TRACE = False

    def __init__(
        self, path: str | os.PathLike[str], symbols: SymbolOptions = DEFAULT_OPTIONS
    ) -> None:
        self._source = InputFile(path)
        self._symbols = symbols
        self._spaces: AddressSpaces | None = None
        # Those of the latest address spaces, once names have been asked for.
        self._images: Images | None = None
        self.name = self._source.name
        try:
            self.reader = reader_for(self._source, symbols, self._WANTS_TRACE)
        except BaseException:
            self.close()
            raise

    @property
    def description(self) -> Description:
        """The events, the machine, the command line and the build ids."""
        return self.reader.description

    @property
    def damage(self) -> list[str]:
        """The warnings so far that mean that part of the recording was not read."""
        return self._source.damage

    def events(
        self, branch_filter: Filter = None, spaces: "AddressSpaces | None" = None
    ) -> Iterator[Event]:
        """Batches of runs, and between them the mappings, names, forks, exits and losses.

        `spaces`, from `address_spaces`, is kept up to date with the events given so far.
        """
        return self._refined(self.reader.events(), branch_filter, spaces)

    def samples(
        self, branch_filter: Filter = None, spaces: "AddressSpaces | None" = None
    ) -> Iterator[Event]:
        """As `events`, but a complete trace comes as consecutive stacks of 32 branches."""
        return self._refined(self.reader.events(), branch_filter, spaces, as_samples=True)

    @property
    def shareable_size(self) -> int:
        """The bytes of a recording that forked processes can share out; otherwise 0."""
        return self.reader.mapped_size if isinstance(self.reader, PerfDataReader) else 0

    def share(
        self,
        wants: Callable[[int], bool],
        spaces: "AddressSpaces | None" = None,
        watch: Callable[[Iterator[Event]], Iterator[Event]] = iter,
    ) -> Iterator[Event]:
        """A shareable recording's events. A batch is empty unless `wants` takes its number.

        `watch` passes on the batches as they are numbered. Later they may be divided.
        """
        assert isinstance(self.reader, PerfDataReader)
        return self._refined(watch(self.reader.events(wants)), None, spaces)

    def batches(self, branch_filter: Filter = None) -> Iterator[RunBatch]:
        """The samples, some thousands of branches at a time. A batch is the caller's to keep.

        `branch_filter` is spelled as for `record -j`. With `save_type` in it, branches that
        were recorded without a type get one from the binary's code.
        """
        self._spaces = self.address_spaces()
        events = self.events(branch_filter, self._spaces)
        return (event for event in events if isinstance(event, RunBatch))

    def __iter__(self) -> Iterator[Run]:
        """Each sample as Python objects: convenient, and far slower than `batches`."""
        return (run for batch in self.batches() for run in batch)

    def locate(self, pid: int, address: int) -> Location:
        """Names an address, as it was mapped for the latest batch or run."""
        region = self._latest_spaces().of(int(pid)).find(address)
        if region is None:
            return Location(None, None, None)
        image, offset = region.image, region.file_offset(address)
        symbol = image.symbols.find(offset)
        if not symbol:
            return Location(image.path, None, None)
        name = image.symbols.name(symbol).decode()
        return Location(image.path, name, offset - image.symbols.start(symbol))

    def comm(self, tid: int) -> str:
        """A thread's name, as it was for the latest batch or run."""
        return self._latest_spaces().comm(int(tid))

    def to_arrow(
        self, branch_filter: Filter = None, *, names: bool = False
    ) -> "pyarrow.RecordBatchReader":
        """A stream of rows, one for each branch, for pandas, Polars or DuckDB.

        `names` adds the thread's name, and the symbol and binary at each end.
        """
        from brstack.outputs.arrow import branch_rows

        self.require_branches()
        spaces = self.address_spaces() if names else None
        events = self.events(branch_filter, spaces)
        return branch_rows(events, lambda: self.description, spaces)

    def address_spaces(self) -> "AddressSpaces":
        """A new, empty set of processes that finds names as this recording was told to."""
        from brstack.symbols.spaces import AddressSpaces

        if self.shareable_size > _LARGE_FILE:
            from brstack.util.heap import use_huge_pages

            use_huge_pages()
        about = self.description
        spaces = AddressSpaces(
            about.build_ids, self._symbols, about.os_release, self._embedded, self._stamp()
        )
        self._images = spaces.images
        return spaces

    def _stamp(self) -> Stamp | None:
        """None for a bundle, whose author has named its files."""
        about, here = self.description, os.uname()
        if about.format.endswith("bundle"):
            return None
        is_local = (about.hostname, about.os_release) == (here.nodename, here.release)
        is_file = self._source.path != "-" and os.path.isfile(self._source.path)
        written = os.stat(self._source.path).st_mtime_ns if is_file else 0
        # An emulated machine has inodes of its own.
        return Stamp(is_local=is_local and about.engine != "emulator", recorded_by=written)

    @cached_property
    def _embedded(self) -> EmbeddedFiles:
        reader = self.reader
        embedded = reader.embedded if isinstance(reader, PerfDataReader) else EmbeddedFiles()
        saved_names.read(self._source, embedded)
        return embedded

    def require_branches(self) -> None:
        """Raises FormatError if no event's samples hold branch stacks."""
        if not any("brstack" in event.fields for event in self.description.events):
            if self.description.undecoded:
                raise FormatError(f"{self.name} {self.description.undecoded}")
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

    def _while_intact(self, events: Iterator[Event]) -> Iterator[Event]:
        for event in self._with_progress(events):
            if not self._source.check_intact():
                return
            yield event
        self._source.check_intact()

    def _with_progress(self, events: Iterator[Event]) -> Iterator[Event]:
        doing, branches = f"reading {os.path.basename(self.name)}", 0

        def decoded(event: Event) -> tuple[int, None]:
            nonlocal branches
            branches += event.entry_count if isinstance(event, RunBatch) else 0
            return branches, None

        # Intel PT lies in several places at once.
        if progress.display and isinstance(self.reader, ThreadReader):
            return progress.along(events, doing, "branches", decoded)
        return progress.along(events, doing, "B", lambda _: self._source.progress)

    def _refined(
        self,
        events: Iterator[Event],
        branch_filter: Filter,
        spaces: "AddressSpaces | None",
        as_samples: bool = False,
    ) -> Iterator[Event]:
        events = self._while_intact(events)
        if isinstance(branch_filter, str):
            branch_filter = BranchFilter.parse(branch_filter)
        if self.description.is_trace:
            # A call stays open across runs, so a trace's call stacks are kept as a recorder would.
            stack = (branch_filter or BranchFilter.ANY) & BranchFilter.STACK
            if as_samples or stack:
                from brstack.stream import from_trace

                events = from_trace.as_samples(events, branch_filter=stack or BranchFilter.ANY)
            events = _warning_of_errors(events, self.name)
        elif self._images and self._is_timed_like_jitdump:
            from brstack.symbols.reuse import with_reuses

            events = with_reuses(events, spaces.images if spaces else self._images)
        if branch_filter is None and spaces is None:
            return events
        spaces = spaces or self.address_spaces()
        events = _followed(events, spaces)
        if branch_filter is None:
            return events
        from brstack.stream.filter import RunFilter

        self.require_branches()
        machine = self.description.arch or os.uname().machine
        return _filtered(events, RunFilter(branch_filter, spaces, machine))

    @property
    def _is_timed_like_jitdump(self) -> bool:
        """A stream is no good, as its runtime may still be writing."""
        is_whole = self._source.is_regular or self._source.is_mapped
        return is_whole and all(event.is_monotonic for event in self.description.events)

    def _latest_spaces(self) -> "AddressSpaces":
        if self._spaces is None:
            raise UsageError("names are known only while or after iterating over runs or batches")
        return self._spaces


def _warning_of_errors(events: Iterator[Event], name: str) -> Iterator[Event]:
    for event in events:
        yield event
        if isinstance(event, TraceError):
            warn(f"branches are missing from {name}: {event.message}")
            break
    yield from events


def _followed(events: Iterator[Event], spaces: "AddressSpaces") -> Iterator[Event]:
    for event in events:
        if not isinstance(event, RunBatch):
            spaces.apply(event)
        yield event


def _filtered(events: Iterator[Event], run_filter: "RunFilter") -> Iterator[Event]:
    for event in events:
        yield run_filter.apply(event) if isinstance(event, RunBatch) else event
    run_filter.warn()


def open(
    path: str | os.PathLike[str] = "perf.data", symbols: SymbolOptions = DEFAULT_OPTIONS
) -> Recording:
    """Opens perf.data or the text of `perf script`, compressed or not. `-` is standard input.

    `symbols` says where to look for the recorded binaries, when names are asked for.
    """
    return Recording(path, symbols)
