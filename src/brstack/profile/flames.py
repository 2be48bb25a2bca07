"""A flame graph, from a trace or from the call stacks of samples."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from brstack.execution.calls import CallStacks, StackChanges
from brstack.execution.replay import Execution
from brstack.execution.stack_effects import Label
from brstack.model.binary import UNKNOWN
from brstack.model.description import Description
from brstack.model.events import Event
from brstack.model.filters import BranchFilter
from brstack.model.runs import CUT, ENTRY, FIRST_CONTEXT, HEADER, RunBatch
from brstack.profile.call_tree import CallTree
from brstack.profile.counts import BinaryNumbers, Profile
from brstack.profile.functions import Function, FunctionProfile
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.space import Space
from brstack.symbols.spaces import AddressSpaces
from brstack.util.numbering import Numbering

_MOST_FRAMES = 20_000
# Stands for the outer frames of a stack that could not be followed to its start.
CUT_FRAMES = Label("", "[cut]")

Basis = Literal["instructions", "samples"]


class Flames(NamedTuple):
    """A flame graph, ready to draw.

    `frames` are a depth, a label's number and a total weight, each before its callees.
    """

    basis: Basis
    labels: list[Label]
    frames: list[tuple[int, int, int]]


def of_trace(execution: Execution) -> Flames | None:
    calls, tree = CallStacks(execution), CallTree()
    threads: dict[int, tuple[list[int], int]] = {}
    for item in calls:
        if isinstance(item, StackChanges):
            stack, start = threads.get(item.tid) or ([0], 0)
            tree.follow(stack, item.changes, start, item.instruction)
            threads[item.tid] = stack, item.instruction
    return _flames("instructions", tree, calls.labels)


def stacked_events(description: Description) -> dict[int, bool]:
    """The events whose samples hold call stacks, and whether those are the branch stacks."""
    return {
        number: is_branches
        for number, event in enumerate(description.events)
        if (is_branches := "brstack" in event.fields and BranchFilter.STACK in event.branch_filter)
        or "callchain" in event.fields
    }


def of_samples(
    events: Iterable[Event], description: Description, spaces: AddressSpaces, tid: int | None
) -> Flames | None:
    """Different events count different things, so only the first with call stacks is drawn."""
    wanted, is_branches = min(stacked_events(description).items())
    stacks: Counter[tuple[Space, int, bytes]] = Counter()
    for event in events:
        if not isinstance(event, RunBatch):
            spaces.apply(event)
            continue
        for _, pid, thread, _, number, ip, *_, first, count, link, links in HEADER.iter_unpack(
            event.headers
        ):
            if number == wanted and tid in (None, thread):
                entries = event.entries[first * ENTRY.size : (first + count) * ENTRY.size]
                words = entries if is_branches else event.chains[8 * link : 8 * (link + links)]
                stacks[spaces.of(pid), ip if is_branches or not links else 0, bytes(words)] += 1
    tree, frames = CallTree(), _FrameLabels(spaces)
    for (space, ip, data), samples in stacks.items():
        addresses = memoryview(data).cast("Q")
        is_cut = not is_branches and CUT in addresses[-1:]
        node = tree.child(0, frames.labels(CUT_FRAMES)) if is_cut else 0
        for address in (*(addresses[::3] if is_branches else _outermost_first(addresses)), ip):
            node = tree.child(node, frames.number(space, address)) if address else node
        tree.add(node, samples)
    return _flames("samples", tree, frames.labels.values)


def _outermost_first(chain: Iterable[int]) -> list[int]:
    """A caller is looked up within its call, since its function may end at the return address."""
    addresses, is_innermost = [], True
    for word in chain:
        if 0 < word < FIRST_CONTEXT:
            addresses.append(word - (not is_innermost))
        is_innermost = word >= FIRST_CONTEXT
    return addresses[::-1]


class _FrameLabels:
    def __init__(self, spaces: AddressSpaces) -> None:
        self.labels: Numbering[Label] = Numbering()
        self._binaries = BinaryNumbers()
        self._functions = FunctionProfile(
            Profile(), Symbolizer(self._binaries.binaries, spaces.images)
        )
        self._numbers: dict[tuple[int, int], int] = {}

    def number(self, space: Space, address: int) -> int:
        if (space.key, address) not in self._numbers:
            region = space.find(address)
            binary = self._binaries(region.image.binary if region else UNKNOWN)
            function = self._functions.at(
                binary, region.file_offset(address) if region else address
            )
            self._numbers[space.key, address] = self.labels(label_of(self._functions, function))
        return self._numbers[space.key, address]


def label_of(functions: FunctionProfile, function: Function) -> Label:
    return Label(functions.symbolizer.dso(function.binary), functions.name(function))


def _flames(basis: Basis, tree: CallTree, labels: list[Label]) -> Flames | None:
    nodes = tree.nodes()
    parents, numbers, totals = map(nodes.column, ("parent", "label", "weight"))
    for node in range(len(nodes) - 1, 0, -1):
        totals[parents[node]] += totals[node]
    # Ties go to the earlier node, so a kept node's parent is kept too.
    children: defaultdict[int, list[int]] = defaultdict(list)
    for node in heapq.nlargest(_MOST_FRAMES, range(1, len(nodes)), key=totals.__getitem__):
        if totals[node]:
            children[parents[node]].append(node)
    used: Numbering[Label] = Numbering()
    frames, waiting = [], [(0, 0)]
    while waiting:
        node, depth = waiting.pop()
        label = labels[numbers[node]] if node else Label("", "all")
        frames.append((depth, used(label), totals[node]))
        waiting += [(child, depth + 1) for child in reversed(children[node])]
    return Flames(basis, used.values, frames) if children else None
