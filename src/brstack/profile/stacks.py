"""Weighted call stacks, from samples or a trace. Every view and export of stacks starts here."""

from array import array
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from brstack.model.binary import UNKNOWN, Binary
from brstack.model.description import Description, SampledEvent
from brstack.model.errors import warn
from brstack.model.events import Comm, Event, Exit, Fork
from brstack.model.runs import RunBatch
from brstack.profile.call_tree import MOST_NODES, CallTree, ThreadPiece
from brstack.profile.counts import BinaryNumbers, Profile
from brstack.profile.frame_totals import FrameTotals
from brstack.profile.functions import Function, FunctionProfile
from brstack.profile.sample_stacks import SampleStacks, has_call_stacks
from brstack.profile.selection import EVERYTHING, Only, sample_contexts
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.image import Image
from brstack.symbols.images import Images
from brstack.symbols.space import Space
from brstack.symbols.spaces import AddressSpaces
from brstack.util.numbering import Numbering
from brstack.util.rows import Rows
from brstack.util.text import printable

CUT_NAME = "[cut]"
_CLOCKS = "cpu-clock", "task-clock"

# A place; the command's name, which lies below each stack; or None for the frames of a cut.
Frame = tuple[int, int] | str | None


class Detail(IntEnum):
    """How much of the stacks to keep. Each takes longer than the one before."""

    TOTALS = 0
    # A tree as well, whose frames are whole functions.
    FUNCTIONS = 1
    # A tree whose frames are the sampled addresses and the calls. A trace has only functions.
    ADDRESSES = 2


class Stacks(NamedTuple):
    """A recording's call stacks. Labels index `frames`, whose places index `binaries`.

    `totals` has each label's `own` weight and `samples`, and its `inclusive` weight. The weights
    are the periods of the `event`, or with none, a trace's instructions. Unless it `has_callers`,
    each stack is just the place that was sampled.
    """

    tree: CallTree
    totals: Rows
    frames: list[Frame]
    binaries: tuple[Binary, ...]
    event: SampledEvent | None
    has_callers: bool

    def renumbered(self, numbers: BinaryNumbers) -> "Stacks":
        """The same stacks, with the binaries numbered there."""
        new = list(map(numbers, self.binaries))
        frames = [(new[at[0]], at[1]) if isinstance(at, tuple) else at for at in self.frames]
        return self._replace(frames=frames, binaries=tuple(numbers.binaries))

    @property
    def is_time(self) -> bool:
        """Whether the weights are nanoseconds."""
        return self.event is not None and self.event.name.startswith(_CLOCKS)

    @property
    def basis(self) -> str:
        """What the weights count, to follow `a share of`."""
        if self.event is None:
            return "instructions"
        name = printable(self.event.name)
        if name == "unknown":
            return "samples"
        if name.partition(":")[0] == "branches":
            return "sampled branches"
        return f"sampled processor time ({name})" if self.is_time else f"sampled {name}"


class _Frames:
    """Numbers the frames of one recording. A function's frame is the first place seen in it."""

    def __init__(self, images: Images, by_function: bool) -> None:
        self.number: Numbering[Frame] = Numbering()
        self.binaries = BinaryNumbers()
        self._binary_of = cache(lambda image: self.binaries(image.binary if image else UNKNOWN))
        self._functions = FunctionProfile(Profile(), Symbolizer(self.binaries.binaries, images))
        self._places: dict[Function, tuple[int, int]] | None = {} if by_function else None
        self.number(None)  # which is CUT_LABEL

    def in_image(self, image: Image | None, offset: int) -> int:
        place = self._binary_of(image), offset
        if self._places is not None:
            place = self._places.setdefault(self._functions.at(*place), place)
        return self.number(place)

    def at(self, space: Space, address: int) -> int:
        if region := space.find(address):
            return self.in_image(region.image, region.file_offset(address))
        return self.in_image(None, address)


class _Sums:
    """What is kept of one event's stacks."""

    def __init__(self, event: SampledEvent | None, detail: Detail) -> None:
        self.event, self.is_empty = event, True
        self._tree, self._totals, self._has_tree = CallTree(), FrameTotals(), detail > Detail.TOTALS

    def add(self, stack: bytes, weight: int) -> None:
        self.is_empty = False
        self._totals.add(stack, weight)
        if self._has_tree:
            self._tree.add(stack, weight)

    def follow(self, piece: ThreadPiece) -> None:
        self.is_empty &= not piece.weight
        self._totals.follow(piece)
        if self._has_tree:
            self._tree.follow(piece)

    def stacks(self, frames: _Frames) -> Stacks:
        if self._tree.was_pruned:
            warn(f"the call stacks have over {MOST_NODES:,} different frames: the lightest are cut")
        labelled, binaries = frames.number.values, tuple(frames.binaries.binaries)
        has_callers = self.event is None or has_call_stacks(self.event)
        totals = self._totals.rows(len(labelled))
        return Stacks(self._tree, totals, labelled, binaries, self.event, has_callers)


def has_stacks(description: Description) -> bool:
    return description.is_trace or any(map(has_call_stacks, description.events))


def read_stacks(
    events: Iterable[Event],
    description: Description,
    spaces: AddressSpaces,
    detail: Detail,
    only: Only = EVERYTHING,
    name: str = "the recording",
) -> Stacks | None:
    """None if no sample, or no instruction, was chosen. It applies the events to `spaces`."""
    frames = _Frames(spaces.images, description.is_trace or detail < Detail.ADDRESSES)
    if description.is_trace:
        every = [_Sums(None, detail)]
        for piece in _pieces(events, description, spaces, frames, only, name):
            every[0].follow(piece)
    else:
        every = _of_samples(events, description, spaces, frames, only, detail)
    # Events count different things, so only the first that has samples is taken.
    found = [sums for sums in every if not sums.is_empty]
    if len(names := [sums.event.name for sums in found if sums.event]) > 1:
        warn(f"only {names[0]} is counted, and not {', '.join(names[1:])}: see report's --event")
    return found[0].stacks(frames) if found else None


def _of_samples(
    events: Iterable[Event],
    description: Description,
    spaces: AddressSpaces,
    frames: _Frames,
    only: Only,
    detail: Detail,
) -> list[_Sums]:
    context_of = sample_contexts((), only, description.events, spaces)

    @cache
    def thread_of(event: int, pid: int, tid: int, cpu: int) -> tuple[Space, int] | None:
        if context_of(event, pid, tid, cpu) is None:
            return None
        return spaces.of(pid), frames.number(printable(spaces.comm(tid)))

    wants_callers = has_stacks(description)
    sums = {
        number: _Sums(event, detail)
        for number, event in enumerate(description.events)
        if (has_call_stacks(event) if wants_callers else "ip" in event.fields)
    }
    readers = [SampleStacks(sums[n].add, description, n, thread_of, frames.at) for n in sums]
    for each in events:
        if isinstance(each, RunBatch):
            for reader in readers:
                reader.add(each)
        else:
            spaces.apply(each)
            thread_of.cache_clear()
    return list(sums.values())


def _pieces(
    events: Iterable[Event],
    description: Description,
    spaces: AddressSpaces,
    frames: _Frames,
    only: Only,
    name: str,
) -> Iterator[ThreadPiece]:
    from brstack.execution.calls import CallStacks, StackChanges
    from brstack.execution.replay import Execution, ThreadChoice
    from brstack.symbols.blocks import ProcessImages

    # The threads whose next instruction is their program's first, or their own.
    starting: set[int] = set()

    def watched() -> Iterator[Event]:
        for event in events:
            if isinstance(event, Fork | Comm) and _is_start(event) and not description.is_partial:
                starting.add(event.tid)
            elif isinstance(event, Exit):
                starting.discard(event.tid)
            yield event

    choice = ThreadChoice(name, min(only.tids) if len(only.tids) == 1 else None, takes_all=True)
    calls = CallStacks(Execution(watched(), ProcessImages(spaces, description.arch), choice))
    context_of = sample_contexts((), only, description.events, spaces)
    labels, reached = bytearray(), dict[int, int]()
    for item in calls:
        if isinstance(item, StackChanges):
            tid, new = item.tid, calls.label_places[len(labels) // 4 :]
            labels += array("I", [frames.in_image(*place) for place in new])
            root = frames.number(printable(spaces.comm(tid)))
            is_chosen = not only.picks_samples or context_of(0, item.pid, tid, 0) is not None
            span = reached.get(tid, 0), item.instruction
            yield ThreadPiece(tid, item.changes, labels, root, tid in starting, *span, is_chosen)
            reached[tid] = item.instruction
            starting.discard(tid)


def _is_start(event: Fork | Comm) -> bool:
    """A forked process goes on in the middle of its parent's calls."""
    if isinstance(event, Comm):
        return event.is_exec
    return event.pid != event.tid and not event.is_synthetic
