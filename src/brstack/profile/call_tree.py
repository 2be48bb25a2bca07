# cython: boundscheck=False
"""Sums call stacks into a tree."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import cython
from cython.cimports.brstack.execution.frames import Change
from cython.cimports.brstack.profile.node import TreeNode
from cython.cimports.brstack.util.bits import (
    bytearray_start,
    bytearray_words,
    bytes_start,
    new_bytes,
)
from cython.cimports.brstack.util.hashing import scrambled
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.execution.call_stack import NEW_TREE
from brstack.util.rows import ALL_BITS, Rows

# The label that stands for the frames that are missing from a stack.
CUT_LABEL = 0
# In place of a new label, this leaves a frame out.
DROPPED = ALL_BITS
DEEPEST = 1000
MOST_NODES = 1 << 21

_NEW_TREE = cython.declare(uint64_t, NEW_TREE)
_CUT_LABEL = cython.declare(uint32_t, CUT_LABEL)
_DROPPED = cython.declare(uint64_t, DROPPED)


class ThreadPiece(NamedTuple):
    """How a traced thread's stack changed, from its instruction `start` up to `end`.

    `labels` has a 32-bit word for each label of the `changes`, and `root` lies below every stack.
    If `is_start`, the first stack to begin has no callers. Any other begins at a cut.
    """

    tid: int
    changes: bytes
    labels: bytearray
    root: int
    is_start: bool
    start: int
    end: int
    # That of each instruction.
    weight: int


@cython.final
@cython.cclass
class CallTree:
    """The weight of each different call stack. A node is a stack, and node 0 the empty one.

    Frames are numbered labels. A stack that is too deep keeps its outer frames and its innermost,
    with a cut between them. So do the lightest stacks, whenever there are too many: the tree
    `was_pruned`. A label's own weight is always right.
    """

    was_pruned = cython.declare(cython.bint, visibility="readonly")
    # Each thread's nodes, below which is one for its root.
    _threads: dict[int, bytearray]
    _lightest: uint64_t
    _deepest: uint32_t
    _most: uint32_t
    _count: uint32_t
    _store: bytearray
    _nodes: cython.pointer[TreeNode]
    _bucket_store: bytearray
    _buckets: cython.pointer[uint32_t]
    _shift: cython.int

    def __init__(self, deepest: int = DEEPEST, most: int = MOST_NODES) -> None:
        self._deepest, self._most, self._count = deepest, most, 1
        self._store, self._shift, self._threads = bytearray(), 64 - 8, {}
        self._grow()

    def __len__(self) -> int:
        return self._count

    def nodes(self) -> Rows:
        """Each node's `parent`, which comes before it, its `label`, and its `total` weight."""
        rows = Rows(
            ("parent", "label", "total"), bytearray(24 * cython.cast(uint64_t, self._count))
        )
        cells: cython.pointer[uint64_t] = bytearray_words(rows.data)
        number: cython.Py_ssize_t
        for number in range(self._count - 1, -1, -1):
            node = self._nodes + number
            cells[3 * number], cells[3 * number + 1] = node[0].parent, node[0].label
            cells[3 * number + 2] += node[0].weight
            if number:
                cells[3 * node[0].parent + 2] += cells[3 * number + 2]
        return rows

    def add(self, stack: bytes, weight: uint64_t) -> None:
        """Takes a sample's labels as 32-bit words, outermost first."""
        labels = cython.cast(cython.pointer[uint32_t], bytes_start(stack))
        node: uint32_t = 0
        index: cython.Py_ssize_t
        for index in range(len(stack) // 4):
            node = self._callee(node, labels[index])
        self._nodes[node].weight += weight
        self._nodes[node].samples += 1
        if self._count > self._most:
            self._prune()

    def follow(self, piece: ThreadPiece) -> None:
        changes: bytes = piece.changes
        change = cython.cast(cython.pointer[Change], bytes_start(changes))
        count: uint64_t = len(changes) // cython.sizeof(Change)
        labels: bytearray = piece.labels
        label = cython.cast(cython.pointer[uint32_t], bytearray_start(labels))
        known: uint64_t = len(labels) // 4
        weight: uint64_t = piece.weight
        stack: bytearray = self._threads.setdefault(piece.tid, bytearray())
        depth: uint64_t = len(stack) // 4 or 1
        stack += bytes(4 * (count + 1))
        nodes = cython.cast(cython.pointer[uint32_t], bytearray_start(stack))
        is_start: cython.bint = piece.is_start
        start: uint64_t = piece.start
        index: uint64_t
        for index in range(count):
            self._nodes[nodes[depth - 1]].weight += (change[index].instruction - start) * weight
            start = change[index].instruction
            depth = min(depth, change[index].kept + 1)
            if change[index].opened == _NEW_TREE:
                nodes[0] = self._callee(0, piece.root)
                nodes[0] = nodes[0] if is_start else self._callee(nodes[0], _CUT_LABEL)
                is_start = False
            if change[index].opened:
                if change[index].label >= known:
                    raise IndexError(change[index].label)
                nodes[depth] = self._callee(nodes[depth - 1], label[change[index].label])
                depth += 1
        self._nodes[nodes[depth - 1]].weight += (piece.end - start) * weight
        del stack[4 * depth :]
        if self._count > self._most:
            self._prune()

    def relabelled(self, labels: Rows, folds_recursion: cython.bint = False) -> CallTree:
        """The tree with `labels[label]` for each label. Stacks that become equal add up."""
        tree: CallTree = CallTree(self._deepest, self._most)
        new = self._by_node(labels)
        # Each node's new label gives way to its new number.
        cells: cython.pointer[uint64_t] = bytearray_words(new.data)
        cells[0] = 0
        number: uint32_t
        for number in range(1, self._count):
            node = self._nodes + number
            label, own = cells[number], cells[node[0].parent]
            repeats: cython.bint = folds_recursion and own != 0 and tree._nodes[own].label == label
            if label != _DROPPED and not repeats:
                own = tree._child(own, label)
            cells[number] = own
            tree._nodes[own].weight += node[0].weight
            tree._nodes[own].samples += node[0].samples
        return tree

    def stacks(
        self, texts: list[bytes], innermost_first: bool
    ) -> Iterator[tuple[bytes, int, int, int]]:
        """For each stack: its labels' texts joined, its outermost label, weight and samples."""
        self._by_node(Rows.of(range(len(texts))))
        number: uint32_t
        for number in range(1, self._count):
            if self._nodes[number].weight:
                text, outermost = self._joined(number, texts, innermost_first)
                yield text, outermost, self._nodes[number].weight, self._nodes[number].samples

    @cython.cfunc
    def _joined(
        self, innermost: uint32_t, texts: list[bytes], innermost_first: cython.bint
    ) -> tuple[bytes, int]:
        size: cython.Py_ssize_t = 0
        number: uint32_t = innermost
        label: uint32_t = 0
        part: bytes
        while number:
            label, number = self._nodes[number].label, self._nodes[number].parent
            part = texts[label]
            size += len(part)
        text = new_bytes(cython.NULL, size)
        done: cython.Py_ssize_t = 0
        number = innermost
        while number:
            part, number = texts[self._nodes[number].label], self._nodes[number].parent
            at: cython.Py_ssize_t = done if innermost_first else size - done - len(part)
            memcpy(bytes_start(text) + at, bytes_start(part), len(part))
            done += len(part)
        return text, label

    @cython.cfunc
    def _by_node(self, values: Rows) -> Rows:
        """The value of each node's label. Raises ValueError if a label has none."""
        labels = Rows(("label",), bytearray(8 * len(self)))
        cells: cython.pointer[uint64_t] = bytearray_words(labels.data)
        number: uint32_t
        for number in range(self._count):
            cells[number] = self._nodes[number].label
        return values.take(labels)

    @cython.cfunc
    @cython.exceptval(0xFFFFFFFF, check=False)
    def _callee(self, parent: uint32_t, label: uint32_t) -> uint32_t:
        depth: uint32_t = self._nodes[parent].depth
        if depth == self._deepest:
            parent = self._child(parent, _CUT_LABEL)
        elif depth > self._deepest:
            parent = self._nodes[parent].parent
        return self._child(parent, label)

    @cython.cfunc
    def _prune(self) -> cython.int:
        """Cuts ever heavier stacks, until half of the room is free. Running threads keep theirs."""
        totals = self.nodes()["total"]
        cells: cython.pointer[uint64_t] = bytearray_words(totals.data)
        whole: uint64_t = cells[0]
        for stack in self._threads.values():
            for node in memoryview(stack).cast("I").tolist():
                while node and cells[node] != _DROPPED:
                    cells[node], node = _DROPPED, self._nodes[node].parent
        self._lightest = max(self._lightest, whole // self._most + 1)
        numbers = bytearray(4 * len(self))
        tree: CallTree = self._without_light(cells, numbers)
        while 2 * tree._count > self._most and self._lightest <= whole >> 1:
            self._lightest *= 2
            tree = self._without_light(cells, numbers)
        new = memoryview(numbers).cast("I")
        for stack in self._threads.values():
            stack[:] = array("I", map(new.__getitem__, memoryview(bytes(stack)).cast("I")))
        self._store, self._nodes, self._count = tree._store, tree._nodes, tree._count
        self._bucket_store, self._buckets = tree._bucket_store, tree._buckets
        self._shift, self._most = tree._shift, max(self._most, 2 * tree._count)
        self.was_pruned = True
        return 0

    @cython.cfunc
    def _without_light(self, totals: cython.pointer[uint64_t], numbers: bytearray) -> CallTree:
        """`numbers` gets each node's new number, or else that of its nearest kept caller."""
        tree: CallTree = CallTree()
        new = cython.cast(cython.pointer[uint32_t], bytearray_start(numbers))
        number: uint64_t
        for number in range(1, self._count):
            node = self._nodes + number
            own: uint32_t = new[node[0].parent]
            is_light: cython.bint = totals[number] < self._lightest
            if not is_light:
                own = tree._child(own, node[0].label)
            new[number] = own
            if is_light and node[0].weight:
                if not own or tree._nodes[own].label != _CUT_LABEL:
                    own = tree._child(own, _CUT_LABEL)
                own = tree._child(own, node[0].label)
            tree._nodes[own].weight += node[0].weight
            tree._nodes[own].samples += node[0].samples
        return tree

    @cython.cfunc
    @cython.inline
    @cython.exceptval(0xFFFFFFFF, check=False)
    def _child(self, parent: uint32_t, label: uint32_t) -> uint32_t:
        number: uint32_t = self._bucket(parent, label)[0]
        while number:
            if self._nodes[number].parent == parent and self._nodes[number].label == label:
                return number
            number = self._nodes[number].next
        if self._count >> (64 - self._shift):
            self._grow()
        number = self._count
        self._count += 1
        node, bucket = self._nodes + number, self._bucket(parent, label)
        node[0].parent, node[0].label, node[0].depth = parent, label, self._nodes[parent].depth + 1
        node[0].next, bucket[0] = bucket[0], number
        return number

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _bucket(self, parent: uint64_t, label: uint64_t) -> cython.pointer[uint32_t]:
        return self._buckets + (scrambled(label << 32 | parent) >> self._shift)

    @cython.cfunc
    def _grow(self) -> cython.int:
        self._shift -= 1
        room: uint64_t = cython.cast(uint64_t, 1) << (64 - self._shift)
        self._store += bytes(room * cython.sizeof(TreeNode) - len(self._store))
        self._nodes = cython.cast(cython.pointer[TreeNode], bytearray_start(self._store))
        self._bucket_store = bytearray(4 * room)
        self._buckets = cython.cast(cython.pointer[uint32_t], bytearray_start(self._bucket_store))
        number: uint32_t
        for number in range(1, self._count):
            bucket = self._bucket(self._nodes[number].parent, self._nodes[number].label)
            self._nodes[number].next, bucket[0] = bucket[0], number
        return 0
