"""A flame graph of a recording's call stacks."""

from collections import defaultdict
from typing import NamedTuple

from brstack.execution.stack_effects import Label
from brstack.profile.call_tree import DROPPED
from brstack.profile.functions import Function, FunctionProfile
from brstack.profile.stacks import CUT_NAME
from brstack.util.numbering import Numbering
from brstack.util.rows import Rows

_MOST_FRAMES = 20_000
_DEEPEST = 200
# Stands for the frames that are missing from a stack.
CUT_FRAMES = Label("", CUT_NAME)


class Flames(NamedTuple):
    """A flame graph, ready to draw. `basis` says what its weights count.

    `frames` are a depth, a label's number and a total weight, each before its callees. `functions`
    has each label's function, or None for the root and for a cut.
    """

    basis: str
    labels: list[Label]
    frames: list[tuple[int, int, int]]
    functions: list[Function | None]


def flames_of(functions: FunctionProfile) -> Flames | None:
    """The heaviest frames. A function that calls itself stays in one."""
    if functions.stacks is None or not functions.stacks.has_callers:
        return None
    labelled, frames_in_order = functions.frame_functions, enumerate(functions.stacks.frames)
    no_commands = Rows.of(DROPPED if isinstance(at, str) else n for n, at in frames_in_order)
    tree = functions.stacks.tree.relabelled(no_commands, folds_recursion=True)
    nodes = Rows.join(tree.nodes(), node=Rows.of(range(len(tree))))
    # Ties go to the earlier node, so a kept node's parent is kept too.
    kept = nodes.where(nodes["total"]).sorted("total", descending=True).head(_MOST_FRAMES + 1)
    children: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for parent, label, total, node in kept:
        if node:
            children[parent].append((node, label, total))
    used: Numbering[int] = Numbering()
    frames, waiting = [], [(0, (0, -1, nodes.column("total")[0]))]
    while waiting:
        depth, (node, label, total) = waiting.pop()
        frames.append((depth, used(label), total))
        if depth < _DEEPEST:
            waiting += [(depth + 1, child) for child in reversed(children[node])]
    shown = [labelled[label] for label in used.values[1:]]
    labels = [label_of(functions, each) if each else CUT_FRAMES for each in shown]
    return Flames(functions.stacks.basis, [Label("", "all"), *labels], frames, [None, *shown])


def label_of(functions: FunctionProfile, function: Function) -> Label:
    return Label(functions.symbolizer.dso(function.binary), functions.name(function))
