"""A function's control-flow graph, as the page draws it: boxes of code and counted arrows."""

import heapq
from collections import Counter
from typing import NamedTuple

from brstack.model.branch import CALLS, BranchType
from brstack.outputs.html.layout import Arrow, Point, lay_out
from brstack.profile.annotation import CONDITIONAL, JUMPS, Annotation, BasicBlock

# More would be slow to lay out, and no easier to read.
_MOST_NODES, _MOST_EDGES = 80, 200
_LONGEST_TEXT, _MOST_CALLS = 30, 2
# In points, for page.css's font.
_CHARACTER, _LINE, _PADDING = 6.7, 14, 12
_CALLS = {kind.name for kind in (*CALLS, BranchType.SYSCALL)}


class Node(NamedTuple):
    """Blocks that only calls part. `x` and `y` are its centre."""

    first: str
    last: str
    percent: float
    lines: list[str]
    x: float
    y: float
    width: float
    height: float


class Edge(NamedTuple):
    """`points` are a cubic spline's, and then the tip of the arrow."""

    source: int
    target: int
    times: int
    is_taken: bool
    points: list[Point]
    label: str
    label_at: Point


class Graph(NamedTuple):
    width: float
    height: float
    nodes: list[Node]
    edges: list[Edge]
    hidden: int


def flow_graph(annotation: Annotation) -> Graph:
    """Of the code that was seen to run, or of the hottest part of that."""
    groups = _groups(annotation.blocks)
    seen = [group for group in groups if _weight(group)]
    shown = sorted(heapq.nlargest(_MOST_NODES, seen, key=lambda group: group[0].times), key=_start)
    flows = _flows(groups, {_start(group): number for number, group in enumerate(shown)})
    texts = list(map(_text, shown))
    sizes = [
        (max(map(len, text)) * _CHARACTER + _PADDING, len(text) * _LINE + _PADDING / 2)
        for text in texts
    ]
    arrows = [
        Arrow(source, target, len(_short(times)) * _CHARACTER + 4)
        for (source, target, _), times in flows
    ]
    layout = lay_out(sizes, arrows)

    nodes = []
    for group, text, size, centre in zip(shown, texts, sizes, layout.centres, strict=True):
        ends = f"{_start(group):x}", f"{group[-1].instructions[-1].address:x}"
        percent = 100 * _weight(group) / annotation.executed
        nodes.append(Node(*ends, percent, text, *_rounded(centre), *_rounded(size)))
    edges = []
    for ((source, target, is_taken), times), route in zip(flows, layout.routes, strict=True):
        points, label_at = list(map(_rounded, route.points)), _rounded(route.label_at)
        edges.append(Edge(source, target, times, is_taken, points, _short(times), label_at))
    return Graph(layout.width, layout.height, nodes, edges, len(seen) - len(shown))


def _groups(blocks: list[BasicBlock]) -> list[list[BasicBlock]]:
    jumps = (block.exit for block in blocks if block.exit and block.exit.type in JUMPS)
    heads = {target.address for exit in jumps for target in exit.targets}
    groups: list[list[BasicBlock]] = []
    for block in blocks:
        exit = groups[-1][-1].exit if groups else None
        if not groups or block.address in heads or (exit and exit.type not in _CALLS):
            groups.append([])
        groups[-1].append(block)
    return groups


def _flows(
    groups: list[list[BasicBlock]], numbers: dict[int, int]
) -> list[tuple[tuple[int, int, bool], int]]:
    """Each edge's two nodes and whether it is a jump, with its count."""
    flows: Counter[tuple[int, int, bool]] = Counter()
    for group, following in zip(groups, [*map(_start, groups[1:]), -1], strict=True):
        source, (times, _, exit) = numbers.get(_start(group)), group[-1]
        if source is None:
            continue
        if exit and exit.type in JUMPS:
            for target in exit.targets:
                if target.address is not None and target.address in numbers:
                    share = 1 if exit.is_direct else target.times / max(exit.recorded, 1)
                    flows[source, numbers[target.address], True] = round(exit.taken * share)
        if following in numbers and (not exit or exit.type in _CALLS):
            flows[source, numbers[following], False] = times
        elif following in numbers and exit and exit.type in CONDITIONAL:
            flows[source, numbers[following], False] = times - exit.taken
    return (+flows).most_common(_MOST_EDGES)


def _rounded(point: Point) -> Point:
    return round(point[0], 1), round(point[1], 1)


def _text(group: list[BasicBlock]) -> list[str]:
    lines = [f"{_start(group):x}  \N{MULTIPLICATION SIGN}{group[0].times:,}"]
    source = group[0].instructions[0].source
    if source and source.line:
        lines.append(f"{source.file.rpartition('/')[2]}:{source.line}")
    exits = [block.exit for block in group if block.exit]
    for targets in [e.targets for e in exits if e.type in _CALLS and e.targets][:_MOST_CALLS]:
        lines.append(f"call {targets[0].name}" + ", …" * (len(targets) > 1))
    if exits and exits[-1].type == BranchType.RET.name:
        lines.append("return")
    return [line[: _LONGEST_TEXT - 1] + "…" if line[_LONGEST_TEXT:] else line for line in lines]


def _start(group: list[BasicBlock]) -> int:
    return group[0].address


def _weight(group: list[BasicBlock]) -> int:
    return sum(block.times * len(block.instructions) for block in group)


def _short(count: int) -> str:
    for unit, suffix in (10**9, "G"), (10**6, "M"), (10**3, "K"):
        if count >= 10 * unit:
            return f"{count / unit:.{count < 100 * unit:d}f}{suffix}"
    return f"{count:,}"
