# cython: boundscheck=False
"""Sums call stacks into a tree."""

import cython
from cython.cimports.brstack.execution.frames import Change
from cython.cimports.brstack.profile.node import TreeNode
from cython.cimports.brstack.util.bits import bytearray_words, bytes_start
from cython.cimports.libc.stdint import uint64_t

from brstack.util.rows import Rows

# Past these, a frame counts as part of its caller.
_DEEPEST = cython.declare(uint64_t, 200)
_MOST_NODES = cython.declare(uint64_t, 1 << 20)


@cython.final
@cython.cclass
class CallTree:
    """The tree behind a flame graph: the weight of each different call stack.

    Node 0 is the root. A function that calls itself stays in one node.
    """

    _nodes: bytearray
    _children: dict[int, int]

    def __init__(self) -> None:
        self._nodes, self._children = bytearray(cython.sizeof(TreeNode)), {}

    def nodes(self) -> Rows:
        """A parent comes before its children."""
        return Rows(("parent", "label", "weight", "depth"), self._nodes[:])

    @cython.ccall
    def child(self, parent: uint64_t, label: uint64_t) -> uint64_t:
        key: int = label << 20 | parent
        known = self._children.get(key)
        if known is not None:
            return known
        count: uint64_t = len(self._nodes) // cython.sizeof(TreeNode)
        above = self._node(parent)
        depth: uint64_t = above[0].depth
        if (parent and above[0].label == label) or depth >= _DEEPEST or count >= _MOST_NODES:
            return parent
        self._nodes += bytes(cython.sizeof(TreeNode))
        new = self._node(count)
        new[0].parent, new[0].label, new[0].depth = parent, label, depth + 1
        self._children[key] = count
        return count

    @cython.ccall
    def add(self, node: uint64_t, weight: uint64_t) -> cython.int:
        self._node(node)[0].weight += weight
        return 0

    def follow(self, stack: list[int], changes: bytes, start: uint64_t, end: uint64_t) -> None:
        """Weighs a thread's instructions from `start` to `end`. `stack` begins with the root."""
        change = cython.cast(cython.pointer[Change], bytes_start(changes))
        index: uint64_t
        for index in range(len(changes) // cython.sizeof(Change)):
            self.add(stack[len(stack) - 1], change[index].instruction - start)
            start = change[index].instruction
            while cython.cast(uint64_t, len(stack)) > change[index].kept + 1:
                stack.pop()
            if change[index].opened:
                stack.append(self.child(stack[len(stack) - 1], change[index].label))
        self.add(stack[len(stack) - 1], end - start)

    @cython.cfunc
    @cython.inline
    def _node(self, number: uint64_t) -> cython.pointer[TreeNode]:
        if number >= cython.cast(uint64_t, len(self._nodes) // cython.sizeof(TreeNode)):
            raise IndexError(number)
        return cython.cast(cython.pointer[TreeNode], bytearray_words(self._nodes)) + number
