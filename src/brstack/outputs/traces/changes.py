# cython: boundscheck=False
"""Formats the changes to a thread's call stack, as the lines of a tree or Perfetto's packets."""

from collections.abc import Callable

import cython
from cython.cimports.brstack.execution.frames import Change
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, new_bytes
from cython.cimports.brstack.util.digits import put_signed
from cython.cimports.cpython.bytearray import PyByteArray_Resize
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy, memset

from brstack.execution.call_stack import NEW_TREE

_NEW_TREE = cython.declare(uint64_t, NEW_TREE)
_DEEPEST_INDENT = cython.declare(uint64_t, 100)


@cython.final
@cython.cclass
class _Text:
    storage: bytearray
    size: cython.Py_ssize_t

    def __init__(self) -> None:
        self.storage = bytearray()

    @cython.cfunc
    def room(self, size: cython.Py_ssize_t) -> cython.p_char:
        if self.size + size > len(self.storage):
            PyByteArray_Resize(self.storage, 2 * (self.size + size))
        return bytearray_start(self.storage) + self.size

    @cython.cfunc
    def put(self, data: bytes) -> cython.void:
        memcpy(self.room(len(data)), bytes_start(data), len(data))
        self.size += len(data)

    @cython.cfunc
    def put_decimal(self, value: int64_t) -> cython.void:
        self.size += put_signed(self.room(20), value)

    @cython.cfunc
    def put_varint(self, value: uint64_t) -> cython.void:
        out = self.room(10)
        while value >= 128:
            out[0] = value & 127 | 128
            out += 1
            self.size += 1
            value >>= 7
        out[0] = value
        self.size += 1

    @cython.cfunc
    def take(self) -> bytes:
        text = new_bytes(bytearray_start(self.storage), self.size)
        self.storage, self.size = bytearray(), 0
        return text


@cython.final
@cython.cclass
class TreeLines:
    """Formats one thread's call tree, for `calls`.

    A line for each stretch of instructions in one frame. Frames beyond `deepest` are folded.
    Instructions are numbered from `origin`.
    """

    _text: _Text
    _names: list[bytes]
    _deepest: uint64_t
    _trees: uint64_t
    _is_new_tree: cython.bint
    _depth: uint64_t
    _label: uint64_t
    _first: uint64_t
    _origin: uint64_t

    def __init__(self, names: list[bytes], deepest: int, origin: int) -> None:
        self._text, self._names, self._deepest, self._origin = _Text(), names, deepest, origin

    def format(self, changes: bytes) -> bytes:
        change = cython.cast(cython.pointer[Change], bytes_start(changes))
        index: uint64_t
        for index in range(len(changes) // cython.sizeof(Change)):
            if change[index].kept < self._deepest:
                self._end_line(change[index].instruction)
                self._depth = change[index].kept + (change[index].opened != 0)
                self._label = change[index].label
                self._is_new_tree |= change[index].opened == _NEW_TREE
        return self._text.take()

    def finish(self, instruction: uint64_t) -> bytes:
        self._end_line(instruction)
        return self._text.take()

    @cython.cfunc
    def _end_line(self, instruction: uint64_t) -> cython.void:
        first, self._first = self._first, instruction
        if first == instruction or not self._depth:
            return
        if self._is_new_tree:
            self._text.put(b"\n[call tree #%d]\n" % self._trees)
            self._trees, self._is_new_tree = self._trees + 1, False
        indent: uint64_t = 2 * min(self._depth - 1, _DEEPEST_INDENT)
        memset(self._text.room(indent), ord(" "), indent)
        self._text.size += indent
        if self._depth - 1 > _DEEPEST_INDENT:
            self._text.put(b"(depth %d) " % (self._depth - 1))
        self._text.put(self._names[self._label])
        self._text.put(b"  [")
        self._text.put_decimal(first - self._origin)
        self._text.put(b", ")
        self._text.put_decimal(instruction - 1 - self._origin)
        self._text.put(b"]\n")


@cython.final
@cython.cclass
class SlicePackets:
    """Encodes the start and end of each of one thread's calls, for Perfetto.

    A packet is its timestamp, then `ending`, or what `beginning` gives for a label.

    `beginning` is told whether the label is new, since only then must it hold the name.
    """

    slices = cython.declare(uint64_t, visibility="readonly")
    _text: _Text
    _beginning: Callable[[int, bool], bytes]
    _beginnings: dict[int, bytes]
    _ending: bytes
    _by_time: cython.bint
    _depth: uint64_t

    def __init__(
        self, beginning: Callable[[int, bool], bytes], ending: bytes, by_time: bool
    ) -> None:
        self._text, self._beginning, self._beginnings = _Text(), beginning, {}
        self._ending, self._by_time = ending, by_time

    def format(self, changes: bytes) -> bytes:
        change = cython.cast(cython.pointer[Change], bytes_start(changes))
        index: uint64_t
        for index in range(len(changes) // cython.sizeof(Change)):
            moment: uint64_t = change[index].time if self._by_time else change[index].instruction
            self._close(change[index].kept, moment)
            if change[index].opened:
                label: int = change[index].label
                body = self._beginnings.get(label)
                if body is None:
                    body = self._beginning(label, True)
                    self._beginnings[label] = self._beginning(label, False)
                self._put_packet(moment, body)
                self._depth += 1
                self.slices += 1
        return self._text.take()

    def finish(self, moment: uint64_t) -> bytes:
        self._close(0, moment)
        return self._text.take()

    @cython.cfunc
    def _close(self, kept: uint64_t, moment: uint64_t) -> cython.void:
        while self._depth > kept:
            self._put_packet(moment, self._ending)
            self._depth -= 1

    @cython.cfunc
    def _put_packet(self, moment: uint64_t, body: bytes) -> cython.void:
        digits: uint64_t = 1
        while digits < 10 and moment >> 7 * digits:
            digits += 1
        self._text.put(b"\x0a")  # Trace.packet
        self._text.put_varint(1 + digits + len(body))
        self._text.put(b"\x40")  # TracePacket.timestamp
        self._text.put_varint(moment)
        self._text.put(body)
