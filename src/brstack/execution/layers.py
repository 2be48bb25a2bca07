"""LLDB's hierarchical trace representation: a thread's trace as layers of ever larger blocks.

A layer is a long sequence of few distinct items, so each rule below is worked out once for each
case that occurs, and a transducer applies it to the sequence.
"""

import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import zstandard

from brstack.execution.replay import ExecutedPiece, Execution
from brstack.execution.span import Span
from brstack.model.branch import CALLS, Branch
from brstack.model.events import TraceError
from brstack.util.numbering import Numbering
from brstack.util.rows import VALUE, Rows
from brstack.util.transducer import Step, Transducer

_ERROR_ID = 0
_PACKED_AT = 1 << 20


class LayerBlock(NamedTuple):
    """A stretch of execution that one layer treats as a unit.

    `calls` counts the functions called from it, most called first.
    """

    address: int
    instructions: int
    calls: tuple[tuple[str, int], ...] = ()

    @property
    def name(self) -> str:
        return f"{self.address:#x}: {self.calls[0][0]}" if self.calls else f"{self.address:#x}"

    def joined(self, later: "LayerBlock") -> "LayerBlock":
        calls = self.calls or later.calls
        if self.calls and later.calls:
            counts = Counter(dict(self.calls)) + Counter(dict(later.calls))
            calls = tuple(sorted(counts.items(), key=lambda call: (-call[1], call[0])))
        return LayerBlock(self.address, self.instructions + later.instructions, calls)


class Layer:
    """A thread's whole execution, at one level of detail.

    It is a sequence of item numbers. An item is a span in layer 0, and one block above it.
    """

    def __init__(
        self,
        ids_of: Callable[[int], Sequence[int]],
        block_of: Callable[[int, int, int], LayerBlock],
    ) -> None:
        """`ids_of` gives an item's units, and `block_of` joins some of them, from and up to."""
        self.ids_of, self.block_of = ids_of, block_of
        self.units = 0
        self._packed: list[bytes] = []
        self._newest = bytearray()

    def __iter__(self) -> Iterator[LayerBlock]:
        """Each unit as a Python object: convenient, and slow."""

        @cache
        def units(item: int) -> list[LayerBlock]:
            return [self.block_of(item, at, at + 1) for at in range(len(self.ids_of(item)))]

        for items in self._pieces():
            for item in memoryview(items).cast("I"):
                yield from units(item)

    def extend(self, items: bytes, units: int) -> None:
        self.units += units
        self._newest += items
        if len(self._newest) >= _PACKED_AT:
            self._packed.append(bytes(memoryview(zstandard.compress(self._newest, 1))))
            self._newest = bytearray()

    def feed(self, transducer: Transducer) -> None:
        for items in self._pieces():
            transducer.feed(items)

    def _pieces(self) -> Iterator[bytes]:
        yield from map(zstandard.decompress, self._packed)
        yield bytes(self._newest)


def layers_from(layer: Layer) -> Iterator[Layer]:
    """This layer, and each later one that has fewer units than the one before it."""
    yield layer
    while merged := _merged(layer):
        layer = merged
        yield layer


def instruction_layer(execution: Execution, check: Callable[[int], None] | None = None) -> Layer:
    """Layer 0, in which an error is a unit too. `check` is told its size as it grows."""
    spans, execution.table.keeps_all = execution.spans, True

    def ids_of(item: int) -> Sequence[int]:
        span = spans[item]
        return [*span.addresses, _ERROR_ID] if span.error else span.addresses

    def block_of(item: int, first: int, last: int) -> LayerBlock:
        span = spans[item]
        address = span.start + sum(span.sizes[:first]) if first < len(span.sizes) else _ERROR_ID
        if last == len(span.sizes) and span.last_type in CALLS and span.branch:
            callee = span.space.symbol(span.branch.target).decode()
            if callee != "[unknown]":
                return LayerBlock(address, last - first, ((callee, 1),))
        return LayerBlock(address, last - first)

    @cache
    def call_across_gap(item: int, target: int) -> bytes:
        call = Branch(spans[item].addresses[-1], target, 0)
        return _word(execution.table.add(spans[item]._replace(branch=call)))

    layer, held = Layer(ids_of, block_of), b""
    table = execution.images.table(0)
    error_item = execution.table.add(Span(0, b"", b"", None, None, "error", table, table.space))
    for step in execution:
        if isinstance(step, TraceError):
            layer.extend(held + _word(error_item), 1)
            held = b""
        elif isinstance(step, ExecutedPiece) and step.numbers:
            if held:
                layer.extend(call_across_gap(_item(held), step.piece.start), 0)
            last = spans[_item(step.numbers[-4:])]
            held = step.numbers[-4:] if last.last_type in CALLS and not last.branch else b""
            units = execution.table.count(step.numbers) + execution.table.errors(step.numbers)
            layer.extend(step.numbers[: len(step.numbers) - len(held)], units)
            if check:
                check(layer.units)
    layer.extend(held, 0)
    return layer


def _merged(layer: Layer) -> Layer | None:
    """None if no two units would join."""
    neighbours, last = _neighbours(layer)
    heads, tails = _repeated(neighbours["after"]), _repeated(neighbours["before"]) | {last}
    if all(before in tails or after in heads for before, after in neighbours):
        return None
    del neighbours
    number_of: Numbering[LayerBlock] = Numbering()
    blocks = number_of.values

    @cache
    def parts_of(item: int) -> list[tuple[LayerBlock, bool, bool]]:
        """The item, cut before each head and after each tail."""
        ids = layer.ids_of(item)
        cuts = [at for at in range(1, len(ids)) if ids[at] in heads or ids[at - 1] in tails]
        return [
            (layer.block_of(item, first, last), ids[first] in heads, ids[last - 1] in tails)
            for first, last in pairwise([0, *cuts, len(ids)] if ids else ())
        ]

    def scan(state: int, item: int) -> tuple[int, bytes]:
        """The state is the open block's number plus one."""
        current, closed = blocks[state - 1] if state else None, b""
        for part, is_head, is_tail in parts_of(item):
            if current and is_head:
                closed += _word(number_of(current))
                current = None
            current = current.joined(part) if current else part
            if is_tail:
                closed += _word(number_of(current))
                current = None
        return number_of(current) + 1 if current else 0, closed

    merged = Layer(lambda item: [blocks[item].address], lambda item, first, last: blocks[item])
    # The last unit is a tail, so no block is left open.
    _run(layer, scan, lambda items: merged.extend(items, len(items) // 4))
    return merged


def _neighbours(layer: Layer) -> tuple[Rows, int]:
    """The different pairs of an id and the next; and the last id."""
    befores, afters = array("Q"), array("Q")

    @cache
    def ends_of(item: int) -> tuple[int, int] | None:
        ids = layer.ids_of(item)
        befores.extend(ids[:-1])
        afters.extend(ids[1:])
        return (ids[0], ids[-1]) if ids else None

    def link(state: int, item: int) -> tuple[int, bytes]:
        """The state is the previous id plus one."""
        ends = ends_of(item)
        if state and ends:
            befores.append(state - 1)
            afters.append(ends[0])
        return ends[1] + 1 if ends else state, b""

    last = _run(layer, link, len) - 1
    return Rows.join(before=Rows.of(befores), after=Rows.of(afters)).summing(), last


def _repeated(ids: Rows) -> set[int]:
    ordered = ids.sorted(*ids.columns)
    earlier, later = Rows(VALUE, ordered.data[:-8]), Rows(VALUE, ordered.data[8:])
    return set(later.where(later.differs(earlier).equals(0)).words) - {_ERROR_ID}


def _run(layer: Layer, step: Step, emit: Callable[[bytes], object]) -> int:
    transducer = Transducer(step, emit)
    layer.feed(transducer)
    return transducer.state


def _word(item: int) -> bytes:
    return item.to_bytes(4, sys.byteorder)


def _item(word: bytes) -> int:
    return int.from_bytes(word, sys.byteorder)
