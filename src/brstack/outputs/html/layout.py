"""Places a directed graph's boxes in layers, and routes its labelled arrows between them.

The graph-layout library chooses the layers, the order within each, and what lines up vertically. It
takes every vertex for a point, so this module then makes room for their sizes.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

Point = tuple[float, float]

# In points.
_SIDE_GAP, _LEAST_LAYER_GAP, _MOST_LAYER_GAP = 8, 10, 40
_ARROWHEAD, _LOOP, _LABEL_HEIGHT = 7, 22, 10
# Larger than any graph, or the library would squeeze it.
_CANVAS = 1e9, 1e9
_ORDERING_ROUNDS = 8


class Arrow(NamedTuple):
    source: int
    target: int
    label_width: float


class Route(NamedTuple):
    """`points` are a cubic spline's, and then the tip of the arrowhead."""

    points: list[Point]
    label_at: Point


class Layout(NamedTuple):
    width: float
    height: float
    centres: list[Point]
    routes: list[Route]


@dataclass(eq=False)
class _Vertex:
    """A box, a label, or a place where an arrow crosses a layer."""

    column: float
    layer: float
    width: float = 0
    height: float = 0
    # The room for a label, or for a loop and its label.
    margin: float = 0
    x: float = 0
    y: float = 0
    # Half the height of its layer.
    reach: float = 0
    above: "list[_Vertex]" = field(default_factory=list)
    below: "list[_Vertex]" = field(default_factory=list)

    def port(self, neighbour: "_Vertex") -> float:
        """Where the arrow to a neighbour meets this. They are spread out so as not to cross."""
        side = self.above if neighbour.layer < self.layer else self.below
        rank = sorted(side, key=lambda vertex: vertex.x).index(neighbour)
        return self.x + self.width * ((rank + 1) / (len(side) + 1) - 0.5)


def lay_out(sizes: list[Point], arrows: list[Arrow]) -> Layout:
    """Takes each box's width and height. The origin is at the top left."""
    if not sizes:
        return Layout(0, 0, [], [])
    boxes, paths = _layered(sizes, arrows)
    vertices = list(dict.fromkeys([*boxes, *(vertex for path in paths for vertex in path)]))
    width, height = _place_across(vertices), _place_down(vertices)
    routes = [
        _route(path, boxes[arrow.source]) if path else _loop(boxes[arrow.source])
        for arrow, path in zip(arrows, paths, strict=True)
    ]
    return Layout(width, height, [(box.x, box.y) for box in boxes], routes)


def _layered(sizes: list[Point], arrows: list[Arrow]) -> tuple[list[_Vertex], list[list[_Vertex]]]:
    """The boxes, and each arrow's path from top to bottom. A loop's is empty."""
    # This loads NumPy, whose threads would keep the recording from being read in forked processes.
    from graph_layout import SugiyamaLayout, remove_cycles

    downward, _ = remove_cycles(len(sizes), arrows)
    # Each label is a vertex, in the middle of its arrow.
    labels: dict[int, int] = {}
    links = []
    for number, link in enumerate(downward):
        if link["source"] != link["target"]:
            labels[number] = label = len(sizes) + len(labels)
            links += [link | {"target": label}, link | {"source": label}]
    nodes: list[dict[str, float]] = [{} for _ in range(len(sizes) + len(labels))]
    grid = SugiyamaLayout(
        nodes=nodes, links=links, size=_CANVAS, crossing_iterations=_ORDERING_ROUNDS
    )
    grid.run(center_graph=False)

    vertices = [_Vertex(node.x, node.y) for node in grid.nodes]
    for box, size in zip(vertices, sizes, strict=False):
        box.width, box.height = size
    paths: list[list[_Vertex]] = []
    for number, (arrow, link) in enumerate(zip(arrows, downward, strict=True)):
        if number not in labels:
            vertices[arrow.source].margin = _LOOP + arrow.label_width
            paths.append([])
            continue
        label = labels[number]
        vertices[label].height, vertices[label].margin = _LABEL_HEIGHT, arrow.label_width
        bends = [_Vertex(*bend) for bend in grid.edge_bends.get((label, link["target"]), ())]
        paths.append([vertices[link["source"]], vertices[label], *bends, vertices[link["target"]]])
        for upper, lower in pairwise(paths[-1]):
            upper.below.append(lower)
            lower.above.append(upper)
    return vertices[: len(sizes)], paths


def _place_across(vertices: list[_Vertex]) -> float:
    """Packs the columns to the left and to the right, and takes the mean. Returns the width."""
    for direction in 1, -1:
        x = 0.0
        occupied: defaultdict[float, float] = defaultdict(float)
        in_order = sorted(vertices, key=lambda vertex: vertex.column)[::direction]
        for _, group in groupby(in_order, lambda vertex: vertex.column):
            column = {v: (v.width / 2, v.width / 2 + v.margin)[::direction] for v in group}
            x = max(x, *(occupied[v.layer] + before for v, (before, _) in column.items()))
            for vertex, (_, after) in column.items():
                vertex.x += direction * x / 2
                occupied[vertex.layer] = x + after + _SIDE_GAP
    left = min(vertex.x - vertex.width / 2 for vertex in vertices)
    for vertex in vertices:
        vertex.x -= left
    return max(vertex.x + vertex.width / 2 + vertex.margin for vertex in vertices)


def _place_down(vertices: list[_Vertex]) -> float:
    """Returns the height. Arrows that go far sideways get more room to turn in."""
    top = 0.0
    for _, group in groupby(sorted(vertices, key=lambda v: v.layer), lambda v: v.layer):
        layer = list(group)
        if spans := [abs(vertex.x - upper.x) for vertex in layer for upper in vertex.above]:
            top += min(_LEAST_LAYER_GAP + max(spans) / 12, _MOST_LAYER_GAP)
        reach = max(vertex.height for vertex in layer) / 2
        for vertex in layer:
            vertex.y, vertex.reach = top + reach, reach
        top += 2 * reach
    return top


def _route(path: list[_Vertex], source: _Vertex) -> Route:
    """It goes straight through each layer and turns only between them, so it meets no box."""
    label, direction = path[1], 1 if path[0] is source else -1
    path = path[::direction]
    first, last = path[0], path[-1]
    tip = last.port(path[-2]), last.y - direction * last.height / 2
    corners = [(first.port(path[1]), first.y + direction * first.height / 2)]
    for before, after in pairwise(path):
        room = _ARROWHEAD * (after is last)
        leaves = before.port(after), before.y + direction * before.reach
        enters = after.port(before), after.y - direction * (after.reach + room)
        if leaves[0] != enters[0]:
            corners += leaves, enters
    corners.append((tip[0], tip[1] - direction * _ARROWHEAD))
    points = corners[:1]
    for (x, y), end in pairwise(corners):
        if (x, y) != end:
            middle = (y + end[1]) / 2
            points += (x, middle), (end[0], middle), end
    return Route([*points, tip], (label.x + label.margin / 2, label.y))


def _loop(box: _Vertex) -> Route:
    side, low, high = box.x + box.width / 2, box.y + box.height / 4, box.y - box.height / 4
    far = side + 1.2 * _LOOP
    points = [(side, low), (far, low), (far, high), (side + _ARROWHEAD, high), (side, high)]
    return Route(points, (side + (_LOOP + box.margin) / 2, box.y))
