"""Weighted call stacks, from samples or a trace. Every view and export of stacks starts here."""

from array import array
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from brstack.model.binary import UNKNOWN, Binary
from brstack.model.description import Description, SampledEvent
from brstack.model.errors import warn
from brstack.model.events import Comm, Event, Exit, Fork
from brstack.model.runs import RunBatch
from brstack.profile.call_tree import CUT_LABEL, MOST_NODES, CallTree
from brstack.profile.counts import BinaryNumbers
from brstack.profile.sample_stacks import SampleStacks, has_call_stacks
from brstack.profile.selection import EVERYTHING, Only, sample_contexts
from brstack.symbols.image import Image
from brstack.symbols.space import Space
from brstack.symbols.spaces import AddressSpaces
from brstack.util.numbering import Numbering
from brstack.util.text import printable

CUT_NAME = "[cut]"
_CLOCKS = "cpu-clock", "task-clock"

# A place; the command's name, which lies below each stack; or None for the frames of a cut.
Frame = tuple[int, int] | str | None


class Stacks(NamedTuple):
    """A recording's call stacks. The `tree`'s labels index `frames`, whose places index `binaries`.

    The weights are the periods of the `event`. With no event, they are a trace's instructions, and
    a place stands for its whole function. Unless it `has_callers`, a stack is just one place.
    """

    tree: CallTree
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
        if name.partition(":")[0] == "branches":
            return "sampled branches"
        return f"sampled processor time ({name})" if self.is_time else f"sampled {name}"


class _Frames:
    """Numbers the frames of one recording."""

    def __init__(self) -> None:
        self.number: Numbering[Frame] = Numbering()
        self._binaries = BinaryNumbers()
        self._binary_of = cache(lambda image: self._binaries(image.binary if image else UNKNOWN))
        assert self.number(None) == CUT_LABEL

    def in_image(self, image: Image | None, offset: int) -> int:
        return self.number((self._binary_of(image), offset))

    def at(self, space: Space, address: int) -> int:
        if region := space.find(address):
            return self.in_image(region.image, region.file_offset(address))
        return self.in_image(None, address)

    def stacks(self, tree: CallTree, event: SampledEvent | None) -> Stacks:
        if tree.is_full:
            warn(f"there are over {MOST_NODES:,} different call stacks: the later ones are cut")
        has_callers = event is None or has_call_stacks(event)
        return Stacks(tree, self.number.values, tuple(self._binaries.binaries), event, has_callers)


def has_stacks(description: Description) -> bool:
    return description.is_trace or any(map(has_call_stacks, description.events))


def read_stacks(
    events: Iterable[Event],
    description: Description,
    spaces: AddressSpaces,
    only: Only = EVERYTHING,
    name: str = "the recording",
) -> Stacks | None:
    """None if no sample, or no instruction, was chosen. It applies the events to `spaces`."""
    if description.is_trace:
        return _of_trace(events, description, spaces, only, name)
    return _of_samples(events, description, spaces, only)


def _of_samples(
    events: Iterable[Event], description: Description, spaces: AddressSpaces, only: Only
) -> Stacks | None:
    """Events count different things, so only the first that has stacks and samples is taken."""
    frames, context_of = _Frames(), sample_contexts((), only, description.events, spaces)

    @cache
    def thread_of(event: int, pid: int, tid: int, cpu: int) -> tuple[Space, int] | None:
        if context_of(event, pid, tid, cpu) is None:
            return None
        return spaces.of(pid), frames.number(printable(spaces.comm(tid)))

    wants_callers = has_stacks(description)
    trees = {
        number: CallTree()
        for number, event in enumerate(description.events)
        if (has_call_stacks(event) if wants_callers else "ip" in event.fields)
    }
    readers = [SampleStacks(trees[n], description, n, thread_of, frames.at) for n in trees]
    for each in events:
        if isinstance(each, RunBatch):
            for reader in readers:
                reader.add(each)
        else:
            spaces.apply(each)
            thread_of.cache_clear()
    found = [(description.events[number], tree) for number, tree in trees.items() if len(tree) > 1]
    if others := ", ".join(event.name for event, _ in found[1:]):
        warn(f"these are the samples of {found[0][0].name}; --event chooses another: {others}")
    return frames.stacks(found[0][1], found[0][0]) if found else None


def _of_trace(
    events: Iterable[Event], description: Description, spaces: AddressSpaces, only: Only, name: str
) -> Stacks | None:
    from brstack.execution.calls import CallStacks, StackChanges
    from brstack.execution.replay import Execution, ThreadChoice
    from brstack.symbols.blocks import ProcessImages

    # The threads whose next instruction is their program's first, or their own.
    starting: set[int] = set()
    threads: dict[int, tuple[bytearray, int]] = {}

    def watched() -> Iterator[Event]:
        for event in events:
            if isinstance(event, Fork | Comm) and _is_start(event) and not description.is_partial:
                starting.add(event.tid)
            elif isinstance(event, Exit):
                starting.discard(event.tid)
            yield event

    choice = ThreadChoice(name, min(only.tids) if len(only.tids) == 1 else None, takes_all=True)
    calls = CallStacks(Execution(watched(), ProcessImages(spaces, description.arch), choice))
    frames, tree, labels = _Frames(), CallTree(), bytearray()
    context_of = sample_contexts((), only, description.events, spaces)
    has_any = False
    for item in calls:
        if not isinstance(item, StackChanges):
            continue
        pid, tid = item.pid, item.tid
        labels += array(
            "I", [frames.in_image(*at) for at in calls.label_places[len(labels) // 4 :]]
        )
        stack, start = threads.get(tid) or (bytearray(), 0)
        threads[tid] = stack, item.instruction
        is_chosen = not only.picks_samples or context_of(0, pid, tid, 0) is not None
        roots = frames.number(printable(spaces.comm(tid))), tid in starting
        tree.follow(stack, item.changes, labels, roots, (start, item.instruction), int(is_chosen))
        has_any |= is_chosen
        starting.discard(tid)
    return frames.stacks(tree, None) if has_any else None


def _is_start(event: Fork | Comm) -> bool:
    """A forked process goes on in the middle of its parent's calls."""
    if isinstance(event, Comm):
        return event.is_exec
    return event.pid != event.tid and not event.is_synthetic
