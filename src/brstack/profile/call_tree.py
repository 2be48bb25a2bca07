# cython: boundscheck=False
"""Sums call stacks into a tree."""

from __future__ import annotations

from collections.abc import Iterator

import cython
from cython.cimports.brstack.execution.frames import Change
from cython.cimports.brstack.profile.node import TreeNode
from cython.cimports.brstack.util.bits import (
    bytearray_start,
    bytearray_words,
    bytes_start,
    new_bytes,
)
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.execution.call_stack import NEW_TREE
from brstack.util.rows import ALL_BITS, Rows

# The label that stands for the frames that are missing from a stack.
CUT_LABEL = 0
# In place of a new label, this leaves a frame out.
DROPPED = ALL_BITS
DEEPEST = 1000
MOST_NODES = 1 << 22

_NEW_TREE = cython.declare(uint64_t, NEW_TREE)
_CUT_LABEL = cython.declare(uint32_t, CUT_LABEL)
_DROPPED = cython.declare(uint64_t, DROPPED)


@cython.final
@cython.cclass
class CallTree:
    """The weight of each different call stack. A node is a stack, and node 0 the empty one.

    Frames are numbered labels. A stack that is too deep keeps its outer frames and its innermost,
    with a cut between them. Once the tree `is_full`, a new stack keeps only its innermost frame.
    So a label's own weight is always right.
    """

    is_full = cython.declare(cython.bint, visibility="readonly")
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
        self._store, self._shift = bytearray(), 64 - 8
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

    def add(self, stack: bytes, weight: uint64_t, samples: uint64_t = 1) -> None:
        """Takes a stack's labels as 32-bit words, outermost first."""
        labels = cython.cast(cython.pointer[uint32_t], bytes_start(stack))
        node: uint32_t = 0
        index: cython.Py_ssize_t
        for index in range(len(stack) // 4):
            node = self._callee(node, labels[index])
        self._nodes[node].weight += weight
        self._nodes[node].samples += samples

    def follow(
        self,
        stack: bytearray,
        changes: bytes,
        labels: bytes | bytearray,
        roots: tuple[int, bool],
        instructions: tuple[int, int],
        weight: uint64_t,
    ) -> None:
        """Gives `weight` to each of a thread's instructions, from one number up to the other.

        `stack` is for the thread's nodes, and starts empty. `labels` has a 32-bit word for each
        label of the `changes`. `roots` are the label below every stack, and whether the next stack
        to begin has no callers. Any other begins at a cut.
        """
        change = cython.cast(cython.pointer[Change], bytes_start(changes))
        count: uint64_t = len(changes) // cython.sizeof(Change)
        label = cython.cast(cython.pointer[uint32_t], cython.cast(cython.p_char, labels))
        known: uint64_t = len(labels) // 4
        depth: uint64_t = len(stack) // 4 or 1
        stack += bytes(4 * (count + 1))
        nodes = cython.cast(cython.pointer[uint32_t], bytearray_start(stack))
        is_start: cython.bint = roots[1]
        start: uint64_t = instructions[0]
        index: uint64_t
        for index in range(count):
            self._nodes[nodes[depth - 1]].weight += (change[index].instruction - start) * weight
            start = change[index].instruction
            depth = min(depth, change[index].kept + 1)
            if change[index].opened == _NEW_TREE:
                nodes[0] = self._callee(0, roots[0])
                nodes[0] = nodes[0] if is_start else self._callee(nodes[0], _CUT_LABEL)
                is_start = False
            if change[index].opened:
                if change[index].label >= known:
                    raise IndexError(change[index].label)
                nodes[depth] = self._callee(nodes[depth - 1], label[change[index].label])
                depth += 1
        self._nodes[nodes[depth - 1]].weight += (instructions[1] - start) * weight
        del stack[4 * depth :]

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
                own = tree._child(own, label, True)
            cells[number] = own
            tree._nodes[own].weight += node[0].weight
            tree._nodes[own].samples += node[0].samples
        return tree

    def by_label(self, count: cython.Py_ssize_t) -> Rows:
        """For each of `count` labels: its `own` weight and `samples`, and its `inclusive` weight.

        That is the weight of the stacks that hold it, each counted once however often it recurs.
        """
        self._by_node(Rows.of(range(count)))
        result = Rows(("own", "samples", "inclusive"), bytearray(24 * count))
        sums: cython.pointer[uint64_t] = bytearray_words(result.data)
        tables = self.nodes()["total"], bytearray(8 * len(self)), bytearray(8 * count)
        totals: cython.pointer[uint64_t] = bytearray_words(tables[0].data)
        # Each node's first child that has yet to be visited, and its next sibling.
        links = cython.cast(cython.pointer[uint32_t], bytearray_start(tables[1]))
        open_frames: cython.pointer[uint64_t] = bytearray_words(tables[2])
        number: uint64_t
        for number in range(1, self._count):
            parent: uint64_t = self._nodes[number].parent
            links[2 * number + 1], links[2 * parent] = links[2 * parent], number
        number = 0
        while number or links[0]:
            child: uint64_t = links[2 * number]
            if not child:
                open_frames[self._nodes[number].label] -= 1
                number = self._nodes[number].parent
                continue
            links[2 * number], number = links[2 * child + 1], child
            label: uint64_t = self._nodes[child].label
            sums[3 * label] += self._nodes[child].weight
            sums[3 * label + 1] += self._nodes[child].samples
            sums[3 * label + 2] += 0 if open_frames[label] else totals[child]
            open_frames[label] += 1
        return result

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
            parent = self._child(parent, _CUT_LABEL, True)
        elif depth > self._deepest:
            parent = self._nodes[parent].parent
        found: uint32_t = self._child(parent, label, self._count < self._most)
        if found:
            return found
        self.is_full = True
        return self._child(self._child(0, _CUT_LABEL, True), label, True)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(0xFFFFFFFF, check=False)
    def _child(self, parent: uint32_t, label: uint32_t, may_add: cython.bint) -> uint32_t:
        """0 if it is new, and may not be added."""
        number: uint32_t = self._bucket(parent, label)[0]
        while number:
            if self._nodes[number].parent == parent and self._nodes[number].label == label:
                return number
            number = self._nodes[number].next
        if not may_add:
            return 0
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
        golden: uint64_t = 0x9E3779B97F4A7C15
        return self._buckets + ((label << 32 | parent) * golden >> self._shift)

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
