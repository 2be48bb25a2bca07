# cython: boundscheck=False
"""Pairs the start of each call with its end. The result is rows of native words: see FIELDS."""

import struct

import cython
from cython.cimports.brstack.execution.frames import Change, ClosedCall
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, new_bytes
from cython.cimports.cpython.bytearray import PyByteArray_Resize
from cython.cimports.libc.stdint import uint64_t

from brstack.execution.call_stack import CHANGE

FIELDS = (
    "label",
    "depth",
    "start_instruction",
    "end_instruction",
    "start_time",
    "end_time",
    "began_earlier",
)
ROW = struct.Struct(f"={len(FIELDS)}Q")


@cython.final
@cython.cclass
class OpenCalls:
    """One thread's calls that have begun and not ended."""

    _storage: bytearray
    _depth: uint64_t

    def __init__(self) -> None:
        self._storage = bytearray()

    def follow(self, changes: bytes) -> bytes:
        """The calls that these changes end."""
        change = cython.cast(cython.pointer[Change], bytes_start(changes))
        count: uint64_t = len(changes) // cython.sizeof(Change)
        if not count:
            return b""
        depth: uint64_t = self._depth
        deepest: uint64_t = 0
        ending: uint64_t = depth - change[count - 1].kept - (change[count - 1].opened != 0)
        index: uint64_t
        for index in range(count):
            ending += change[index].opened != 0
            deepest = max(deepest, change[index].kept)
        if cython.cast(uint64_t, len(self._storage)) <= deepest * cython.sizeof(ClosedCall):
            PyByteArray_Resize(self._storage, (deepest + 1) * cython.sizeof(ClosedCall))
        rows = new_bytes(cython.NULL, ending * cython.sizeof(ClosedCall))
        row = cython.cast(cython.pointer[ClosedCall], bytes_start(rows))
        call = cython.cast(cython.pointer[ClosedCall], bytearray_start(self._storage))
        for _ in range(count):
            while depth > change[0].kept:
                depth -= 1
                row[0] = call[depth]
                row[0].end_instruction, row[0].end_time = change[0].instruction, change[0].time
                row += 1
            call[depth].label, call[depth].start_time = change[0].label, change[0].time
            call[depth].start_instruction, call[depth].depth = change[0].instruction, depth
            call[depth].began_earlier = change[0].began_earlier
            depth += change[0].opened != 0
            change += 1
        self._depth = depth
        return rows

    def finish(self, instruction: uint64_t, time: uint64_t) -> bytes:
        """Ends them all."""
        return self.follow(CHANGE.pack(0, 0, 0, instruction, time, 0, 0, 0))


def of_labels(rows: bytes, labels: bytearray) -> bytes:
    """The whole calls whose labels have a byte that is not 0. They all get label 0."""
    row = cython.cast(cython.pointer[ClosedCall], bytes_start(rows))
    result = new_bytes(cython.NULL, len(rows))
    kept = cython.cast(cython.pointer[ClosedCall], bytes_start(result))
    is_wanted = bytearray_start(labels)
    count: uint64_t = 0
    index: uint64_t
    for index in range(len(rows) // cython.sizeof(ClosedCall)):
        if is_wanted[row[index].label] and not row[index].began_earlier:
            kept[count] = row[index]
            kept[count].label = 0
            count += 1
    return result[: count * cython.sizeof(ClosedCall)]


def longer_than(rows: bytes, by_time: cython.bint, time: uint64_t, instructions: uint64_t) -> bytes:
    """Compares times first, if told to, and then instructions. With both 0, it keeps all."""
    row = cython.cast(cython.pointer[ClosedCall], bytes_start(rows))
    kept = bytearray()
    for _ in range(len(rows) // cython.sizeof(ClosedCall)):
        took: uint64_t = by_time * (row[0].end_time - row[0].start_time)
        ran: uint64_t = row[0].end_instruction - row[0].start_instruction
        if took > time or (took == time and ran > instructions) or not time | instructions:
            kept += cython.cast(cython.p_char, row)[: cython.sizeof(ClosedCall)]
        row += 1
    return bytes(kept)
