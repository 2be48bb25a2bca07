"""Lays an annotated function out as lines, for the terminal and for the page alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from brstack.profile.annotation import (
    JUMPS,
    Annotation,
    BasicBlock,
    BlockExit,
    BranchTarget,
    SourceLine,
)

Shorten = Callable[[str], str]

# Each figure's heading, by its field in a line.
FIGURES = {
    "share": "percent",
    "times": "count",
    "taken": "taken",
    "mispredicted": "mispredicted",
    "cycles": "cycles",
    "address": "address",
}
# What each share is a share of.
_WHOLES = {
    "share": "of the function's executed instructions",
    "taken": "of the times that the branch ran",
    "mispredicted": "of the times that it was taken",
    "cycles": "on average since the last taken branch",
}
# Code that never ran is shown if it is this short, since folding would save nothing.
_SHORTEST_FOLD = 8
_MOST_TARGETS = 5
_MOST_LANES = 12
_UP, _DOWN, _LEFT, _RIGHT = 1, 2, 4, 8
# By the sides of the cell that a line touches.
_STROKES = " ╵╷│╴┘┐┤╶└┌├─┴┬┼"


class Line(NamedTuple):
    """One line of an annotated listing, with its figures already as text.

    `kind` is `code`, `source`, `target` or `fold`. `percent` is its block's instructions' share.

    A block's first instruction has the block's figures. `text` is followed by the name of any
    `target`. `folded` are the lines that this one stands for.
    """

    kind: str
    text: str
    percent: float = 0
    address: str = ""
    arrows: str = ""
    share: str = ""
    times: str = ""
    taken: str = ""
    mispredicted: str = ""
    cycles: str = ""
    target: BranchTarget | None = None
    folded: "tuple[Line, ...]" = ()


def code_lines(
    annotation: Annotation, everything: bool = False, shorten: Shorten = str
) -> list[Line]:
    """Unless `everything` is wanted, long stretches that were not seen to run are folded.

    `shorten` is given the names of inlined functions.
    """
    lines = list(_lines(annotation, everything, shorten))
    rows = {int(line.address, 16): row for row, line in enumerate(lines) if line.address}
    sources: defaultdict[int, list[int]] = defaultdict(list)
    weights: Counter[int] = Counter()
    for block in annotation.blocks:
        if block.exit and block.exit.type in JUMPS and block.instructions[-1].address in rows:
            for target in block.exit.targets[:_MOST_TARGETS]:
                if target.address is not None and target.address in rows:
                    sources[rows[target.address]].append(rows[block.instructions[-1].address])
                    weights[rows[target.address]] += target.times
    arrows = _arrows({row: sources[row] for row, _ in weights.most_common()}, len(lines))
    return [line._replace(arrows=drawn) for line, drawn in zip(lines, arrows, strict=True)]


def legend(lines: list[Line]) -> str:
    """Says what the shares in these lines are shares of."""
    used = [field for field in _WHOLES if any(getattr(line, field) for line in lines)]
    return "; ".join(f"{FIGURES[field]}: {_WHOLES[field]}" for field in used)


def percentage(fraction: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    return "<0.1%" if fraction < 0.001 else ">99.9%" if fraction > 0.999 else f"{fraction:.1%}"


def _lines(annotation: Annotation, everything: bool, shorten: Shorten) -> Iterator[Line]:
    total = max(annotation.executed, 1)
    folds = not everything and any(map(_was_seen, annotation.blocks))
    shown: list[BasicBlock] = []
    for was_seen, group in groupby(annotation.blocks, _was_seen):
        blocks = list(group)
        size = sum(len(block.instructions) for block in blocks)
        if was_seen or not folds or size < _SHORTEST_FOLD:
            shown += blocks
            continue
        yield from _block_lines(shown, total, shorten)
        folded = tuple(_block_lines(blocks, total, shorten))
        yield Line("fold", f"... {size:,} instructions not seen to run", folded=folded)
        shown = []
    yield from _block_lines(shown, total, shorten)


def _block_lines(blocks: list[BasicBlock], total: int, shorten: Shorten) -> Iterator[Line]:
    source = None
    for block in blocks:
        share = block.times * len(block.instructions) / total
        for statement in block.instructions:
            if statement.source and statement.source.line and statement.source != source:
                source = statement.source
                yield Line("source", _source_text(source, shorten), 100 * share)
            line = Line("code", statement.text, 100 * share, f"{statement.address:x}")
            if statement is block.instructions[0]:
                shown = percentage(share) if share else ""
                line = line._replace(share=shown, times=f"{block.times:,}")
            if statement is block.instructions[-1] and block.exit:
                yield from _exit_lines(line, block, block.exit)
            else:
                yield line


def _was_seen(block: BasicBlock) -> bool:
    return bool(block.times or (block.exit and block.exit.recorded))


def _source_text(source: SourceLine, shorten: Shorten) -> str:
    place = f"{source.file.rpartition('/')[2]}:{source.line}"
    inlined = f"  [inlined {shorten(source.inlined)}]" if source.inlined else ""
    return f"{place}  {(source.text or '').strip()}".rstrip() + inlined


def _exit_lines(line: Line, block: BasicBlock, exit: BlockExit) -> Iterator[Line]:
    yield line._replace(
        target=exit.targets[0] if exit.is_direct else None,
        taken="" if block.taken_rate is None else percentage(block.taken_rate),
        mispredicted=percentage(exit.mispredicts / exit.recorded) if exit.mispredicts else "",
        cycles=f"{exit.cycles / exit.taken:.1f}" if exit.cycles and exit.taken else "",
    )
    if exit.is_direct or not exit.recorded:
        return
    row = Line("target", "  → ", line.percent)
    rows = [row._replace(taken=percentage(t.times / exit.recorded), target=t) for t in exit.targets]
    yield from rows[:_MOST_TARGETS]
    if rest := exit.targets[_MOST_TARGETS:]:
        share = percentage(sum(target.times for target in rest) / exit.recorded)
        folded = tuple(rows[_MOST_TARGETS:])
        yield row._replace(text=f"  → {len(rest):,} more", taken=share, folded=folded)


def _arrows(sources: dict[int, list[int]], height: int) -> list[str]:
    """Draws one arrow for all the jumps to a row. The first have first claim on the lanes."""
    spans = {row: (min(row, *others), max(row, *others)) for row, others in sources.items()}
    crowding, chosen = [0] * height, []
    for row, (top, bottom) in spans.items():
        if max(crowding[top : bottom + 1]) < _MOST_LANES:
            crowding[top : bottom + 1] = [n + 1 for n in crowding[top : bottom + 1]]
            chosen.append(row)
    # Lane 0 is nearest the code, and takes the shortest arrows.
    lanes: list[bytearray] = []
    for row in sorted(chosen, key=lambda row: spans[row][1] - spans[row][0]):
        top, bottom = spans[row]
        free = (n for n, lane in enumerate(lanes) if max(lane[top : bottom + 1]) & 3 == 0)
        number = next(free, len(lanes))
        if number == len(lanes):
            lanes.append(bytearray(height))
        for passed in range(top, bottom + 1):
            lanes[number][passed] |= _UP * (passed > top) | _DOWN * (passed < bottom)
        for end in row, *sources[row]:
            lanes[number][end] |= _RIGHT
            for inner in lanes[:number]:
                inner[end] |= _LEFT | _RIGHT
    if not lanes:
        return [""] * height
    heads = set(chosen)
    return [
        "".join(_STROKES[sides] for sides in cells)
        + ("►" if row in heads else "─" if cells[-1] & _RIGHT else " ")
        for row, cells in enumerate(zip(*reversed(lanes), strict=True))
    ]
