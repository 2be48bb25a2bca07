"""The geometry of control-flow graphs, on random ones with cycles, loops and loose parts."""

import random
from itertools import combinations

import pytest

from brstack.outputs.html.layout import Arrow, Layout, lay_out


def spline(points):
    for at in range(0, len(points) - 3, 3):
        for t in (step / 8 for step in range(9)):
            weights = (1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t**3
            controls = list(zip(weights, points[at : at + 4], strict=True))
            yield tuple(sum(w * point[axis] for w, point in controls) for axis in (0, 1))


def gap(first, second):
    """Between two boxes, each a centre and a size. It is negative if they overlap."""
    return max(
        abs(first[0][axis] - second[0][axis]) - (first[1][axis] + second[1][axis]) / 2
        for axis in (0, 1)
    )


@pytest.mark.parametrize("seed", range(30))
def test_nothing_overlaps_and_arrows_join_their_boxes(seed):
    draw = random.Random(seed)
    count = 1 + seed // 2
    sizes = [(draw.uniform(60, 210), draw.choice([20, 34, 76])) for _ in range(count)]
    ends = {(draw.randrange(count), draw.randrange(count)) for _ in range(seed)}
    # A conditional branch to the next instruction has two arrows to one box.
    twins = [pair for pair in sorted(ends)[:2] if pair[0] != pair[1]]
    arrows = [Arrow(*pair, draw.uniform(10, 40)) for pair in [*sorted(ends), *twins]]
    layout = lay_out(sizes, arrows)

    boxes = list(zip(layout.centres, sizes, strict=True))
    routes = list(zip(arrows, layout.routes, strict=True))
    labels = [(route.label_at, (arrow.label_width, 10)) for arrow, route in routes]
    assert all(gap(*pair) > 0 for pair in combinations(boxes + labels, 2))
    for (x, y), (width, height) in boxes + labels:
        assert width / 2 - 0.01 < x < layout.width - width / 2 + 0.01
        assert height / 2 - 0.01 < y < layout.height - height / 2 + 0.01
    for arrow, (points, _) in routes:
        for end, box in (points[0], arrow.source), (points[-1], arrow.target):
            assert gap((end, (0, 0)), boxes[box]) == pytest.approx(0, abs=0.01)
        assert all(gap((at, (0, 0)), box) > -0.01 for at in spline(points[:-1]) for box in boxes)


def test_straight_code_runs_straight_down():
    layout = lay_out([(100, 20), (60, 34), (80, 20)], [Arrow(0, 1, 20), Arrow(1, 2, 20)])
    across, down = zip(*layout.centres, strict=True)
    assert len(set(across)) == 1
    assert down[0] < down[1] < down[2]


def test_a_function_that_was_not_seen_to_run():
    assert lay_out([], []) == Layout(0, 0, [], [])
