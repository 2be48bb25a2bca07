"""A function's control-flow graph, as the page draws it: boxes of code and counted arrows."""

import heapq
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from brstack.model.branch import CALLS, BranchType
from brstack.outputs.html.directory import Place
from brstack.outputs.html.layout import Arrow, Point, lay_out
from brstack.profile.annotation import CONDITIONAL, JUMPS, Annotation, BasicBlock, BranchTarget
from brstack.profile.loops import ELSEWHERE, GraphLoop, nested_loops

# More would be slow to lay out, and no easier to read.
_MOST_NODES, _MOST_COLD_NODES, _MOST_EDGES = 80, 8, 200
_LONGEST_NAME, _MOST_CALLS = 28, 3
# In points, for page.css's font.
_CHARACTER, _LINE, _PADDING = 6.7, 14, 16
_CALLS = {kind.name for kind in (*CALLS, BranchType.SYSCALL)}

# Gives the name of a target's function, and where a click on that leads.
Link = Callable[[BranchTarget], tuple[str, Place]]
# The numbers of two nodes, and whether control jumps from one to the other.
_Flow = tuple[int, int, bool]


class Node(NamedTuple):
    """Blocks that only calls part. It lies within `depth` loops, and `x` and `y` are its centre."""

    first: str
    last: str
    percent: float
    lines: list[tuple[str, Place | None]]
    depth: int
    x: float
    y: float
    width: float
    height: float


class Edge(NamedTuple):
    """`points` are a cubic spline's, and then the tip of the arrow.

    `kind` is `back` for one to its loop's head, `taken` for another jump, and otherwise empty.
    """

    source: int
    target: int
    times: int
    kind: str
    points: list[Point]
    label: str
    label_at: Point


class Graph(NamedTuple):
    width: float
    height: float
    nodes: list[Node]
    edges: list[Edge]
    hidden: int


def flow_graph(annotation: Annotation, link: Link) -> Graph:
    """Of the hottest code, and of the ways out of it that were not seen to be taken."""
    groups = _groups(annotation.blocks)
    flows, times = _flows(groups), [max(block.times for block in group) for group in groups]
    loops = _loops(flows, len(groups), annotation.calls)
    seen = [number for number, count in enumerate(times) if count]
    hot = heapq.nlargest(_MOST_NODES, seen, key=times.__getitem__)
    ways = [(times[a], b) for a, b, _ in flows if a in hot and not times[b]]
    cold = list(dict.fromkeys(b for _, b in sorted(ways, key=lambda way: -way[0])))
    shown = sorted(hot + cold[: min(_MOST_COLD_NODES, _MOST_NODES - len(hot))])
    places = {number: at for at, number in enumerate(shown)}
    drawn = [
        ((a, b, is_taken), count)
        for (a, b, is_taken), count in flows.most_common()
        if a in places and b in places and (count or (times[a] and not times[b]))
    ][:_MOST_EDGES]
    texts = [_text(groups[number], times[number], loops.get(number), link) for number in shown]
    sizes = [
        (
            max(len(line) for line, _ in text) * _CHARACTER + _PADDING,
            len(text) * _LINE + _PADDING / 3,
        )
        for text in texts
    ]
    arrows = [
        Arrow(places[a], places[b], len(_short(n)) * _CHARACTER + 4) for (a, b, _), n in drawn
    ]
    layout = lay_out(sizes, arrows)

    nodes, executed = [], annotation.executed
    for number, text, size, centre in zip(shown, texts, sizes, layout.centres, strict=True):
        group = groups[number]
        ends = f"{_start(group):x}", f"{group[-1].instructions[-1].address:x}"
        percent = float(f"{100 * _weight(group) / executed:.3g}")
        depth = sum(number in loop.body for loop in loops.values())
        nodes.append(Node(*ends, percent, text, depth, *_rounded(centre), *_rounded(size)))
    edges = []
    for ((a, b, is_taken), count), route in zip(drawn, layout.routes, strict=True):
        kind = "back" if b in loops and a in loops[b].body else "taken" if is_taken else ""
        points, label_at = list(map(_rounded, route.points)), _rounded(route.label_at)
        edges.append(Edge(places[a], places[b], count, kind, points, _short(count), label_at))
    return Graph(layout.width, layout.height, nodes, edges, len(seen) - len(hot))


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


def _flows(groups: list[list[BasicBlock]]) -> Counter[_Flow]:
    numbers = {_start(group): number for number, group in enumerate(groups)}
    flows: Counter[_Flow] = Counter()
    for source, group in enumerate(groups):
        times, _, exit = group[-1]
        if exit and exit.type in JUMPS:
            for target in exit.targets:
                if target.address is not None and target.address in numbers:
                    share = 1 if exit.is_direct else target.times / max(exit.recorded, 1)
                    flows[source, numbers[target.address], True] = round(exit.taken * share)
        if source + 1 == len(groups):
            break
        if exit and exit.type in CONDITIONAL and exit.type not in _CALLS:
            flows[source, source + 1, False] = times - exit.taken
        elif times and (not exit or exit.type in _CALLS):
            flows[source, source + 1, False] = times
    return flows


def _loops(flows: Counter[_Flow], size: int, calls: int) -> dict[int, GraphLoop]:
    """By their heads."""
    inflows: list[dict[int, int]] = [{ELSEWHERE: calls * (not number)} for number in range(size)]
    for (source, target, _), count in (+flows).items():
        inflows[target][source] = inflows[target].get(source, 0) + count
    return {loop.head: loop for loop in nested_loops(inflows)}


def _rounded(point: Point) -> Point:
    return round(point[0], 1), round(point[1], 1)


def _text(
    group: list[BasicBlock], times: int, loop: GraphLoop | None, link: Link
) -> list[tuple[str, Place | None]]:
    lines: list[tuple[str, Place | None]] = []
    lines.append((f"{_start(group):x}  \N{MULTIPLICATION SIGN}{times:,}", None))
    source = group[0].instructions[0].source
    if source and source.line:
        lines.append((f"{_cut(source.file.rpartition('/')[2])}:{source.line}", None))
    if loop:
        trips = f": {loop.iterations / loop.entries:,.1f} trips" if loop.entries else ""
        lines.append((f"loop{trips}", None))
    exits = [block.exit for block in group if block.exit]
    leaving = [
        exit
        for exit in exits
        if exit.targets
        and (exit.type in _CALLS or (exit.type in JUMPS and exit.targets[0].address is None))
    ]
    for exit in leaving[:_MOST_CALLS]:
        name, place = link(exit.targets[0])
        verb, others = "call" if exit.type in _CALLS else "jump", ", …" * (len(exit.targets) > 1)
        lines.append((f"{verb} {_cut(name)}{others}", place))
    if rest := len(leaving[_MOST_CALLS:]):
        lines.append((f"and {rest} more", None))
    if exits and exits[-1].type == BranchType.RET.name:
        lines.append(("return", None))
    return lines


def _cut(name: str) -> str:
    return name[: _LONGEST_NAME - 1] + "…" if name[_LONGEST_NAME:] else name


def _start(group: list[BasicBlock]) -> int:
    return group[0].address


def _weight(group: list[BasicBlock]) -> int:
    return sum(block.times * len(block.instructions) for block in group)


def _short(count: int) -> str:
    for unit, suffix in (10**9, "G"), (10**6, "M"), (10**3, "K"):
        if count >= max(unit, 10_000):
            return f"{count / unit:.{count < 100 * unit:d}f}{suffix}"
    return f"{count:,}"
