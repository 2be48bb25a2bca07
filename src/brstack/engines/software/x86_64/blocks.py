# cython: boundscheck=False
"""Finds the block for a place, links branches to it, and unlinks it when its code changes."""

import mmap
from typing import TYPE_CHECKING

import cython
from cython.cimports.brstack.engines.software.x86_64.writer import CodeWriter, Stamp
from cython.cimports.brstack.model.layout import WritableBytes
from cython.cimports.brstack.stream.log_cursor import MODULE_SHIFT
from cython.cimports.brstack.util.arrays import append
from cython.cimports.brstack.util.bits import bytearray_start
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.engines.software.cache.layout import Reason
from brstack.engines.software.cache.source import LONGEST_BLOCK
from brstack.engines.software.x86_64 import templates
from brstack.engines.software.x86_64.writer import standard_stamp

if TYPE_CHECKING:  # the compiler has these from blocks.pxd
    from cython.cimports.brstack.engines.software.x86_64.blocks import (
        CALLED,
        CHECKED,
        UNCHECKED,
        TranslatedBlock,
        Waiting,
    )

_SLOW_CHECK = cython.declare(Stamp, standard_stamp("slow_check"))
_CALL_ENTRY = cython.declare(Stamp, standard_stamp("call_entry"))
_CHECKING_CALL_ENTRY = cython.declare(Stamp, standard_stamp("checking_call_entry"))
_JUMP = cython.declare(Stamp, standard_stamp("jump"))
_WAY_IN = cython.declare(uint32_t, templates.standard()["slow_check"].labels["way_in"])
_CHECK = cython.declare(uint32_t, Reason.CHECK)
_MISS = cython.declare(uint32_t, Reason.MISS)
_JUMP_SIZE = cython.declare(uint32_t, templates.JUMP_SIZE)

# Neighbours share a bucket, so that the blocks in a range are quick to find.
_SPAN_BITS = cython.declare(uint64_t, 5)
_BUCKETS = cython.declare(uint64_t, 1 << 20)
_SLAB = cython.declare(uint32_t, 4096)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _bucket(place: uint64_t) -> uint64_t:
    return ((place >> _SPAN_BITS) + (place >> MODULE_SHIFT) * 0x9E379) & _BUCKETS - 1


class BlockTable:
    def __init__(self, writer: CodeWriter) -> None:
        self.writer = writer
        self.storage = mmap.mmap(-1, 8 * _BUCKETS, mmap.MAP_PRIVATE)
        view: WritableBytes = memoryview(self.storage)
        self.buckets = cython.cast(
            cython.pointer[cython.pointer[TranslatedBlock]], cython.address(view[0])
        )
        self.slabs: list[bytearray] = []
        self.unused: cython.pointer[TranslatedBlock] = cython.NULL
        self.unused_count = 0
        self.waiting = bytearray(cython.sizeof(Waiting))

    def forget(self, start: uint64_t, end: uint64_t) -> bool:
        """Sends threads to the supervisor for any block that may hold code between these places.

        Only a private module's blocks can be forgotten.
        """
        first: uint64_t = start - LONGEST_BLOCK
        found: cython.bint = False
        index: uint64_t
        for index in range(min((end - first >> _SPAN_BITS) + 2, _BUCKETS)):
            block: cython.pointer[TranslatedBlock] = self.buckets[
                (_bucket(first) + index) % _BUCKETS
            ]
            while block:
                if first <= block[0].place < end:
                    found |= self.forget_block(block)
                block = block[0].next_in_bucket
        return found

    def forget_at(self, place: uint64_t) -> None:
        block: cython.pointer[TranslatedBlock] = self.find(place)
        if block:
            self.forget_block(block)

    def find(self, place: uint64_t) -> cython.pointer[TranslatedBlock]:
        block: cython.pointer[TranslatedBlock] = self.buckets[_bucket(place)]
        while block and block[0].place != place:
            block = block[0].next_in_bucket
        return block

    def get(self, place: uint64_t) -> cython.pointer[TranslatedBlock]:
        block: cython.pointer[TranslatedBlock] = self.find(place)
        if block:
            return block
        if not self.unused_count:
            slab = bytearray(_SLAB * cython.sizeof(TranslatedBlock))
            self.slabs.append(slab)
            self.unused = cython.cast(cython.pointer[TranslatedBlock], bytearray_start(slab))
            self.unused_count = _SLAB
        self.unused_count -= 1
        block = self.unused + self.unused_count
        block[0].place = place
        block[0].next_in_bucket = self.buckets[_bucket(place)]
        self.buckets[_bucket(place)] = block
        return block

    def stub_of(self, block: cython.pointer[TranslatedBlock]) -> uint32_t:
        """The code that asks the supervisor for the block."""
        if not block[0].stub:
            block[0].stub = self.writer.emit_stub(block[0].place, 0, _MISS)
        return block[0].stub

    def link(self, end: uint32_t, block: cython.pointer[TranslatedBlock], way: uint32_t) -> None:
        """Aims a new jump or call at the block, or at its stub until there is a block."""
        if block[0].ways_in[CHECKED]:
            self.writer.point(end, self.way_in(block, way))
            return
        if way == CALLED and not block[0].call_stub:
            block[0].call_stub = self.writer.top
            self.writer.emit(_CALL_ENTRY, block[0].place)
            self.writer.emit(_JUMP, block[0].place, self.stub_of(block))
        self.writer.point(end, block[0].call_stub if way == CALLED else self.stub_of(block))
        self.wait(end, block, way)

    def link_waiting(self, block: cython.pointer[TranslatedBlock]) -> None:
        links = cython.cast(cython.pointer[Waiting], bytearray_start(self.waiting))
        while block[0].waiting:
            link: Waiting = links[block[0].waiting]
            self.writer.point(link.end, self.way_in(block, link.way))
            block[0].waiting = link.next

    def forget_block(self, block: cython.pointer[TranslatedBlock]) -> cython.bint:
        """Its other ways in all lead to its entry, which now leads to the stub."""
        entry: uint32_t = block[0].ways_in[CHECKED]
        if not entry:
            return False
        if not block[0].forwarder:
            block[0].forwarder = entry
        self.writer.overwrite_with_jump(block[0].forwarder, block[0].stub)
        if entry != block[0].forwarder:
            self.writer.overwrite_with_jump(entry, block[0].forwarder)
        block[0].ways_in[CHECKED] = block[0].ways_in[UNCHECKED] = block[0].ways_in[CALLED] = 0
        self.wait(block[0].forwarder + _JUMP_SIZE, block, UNCHECKED)
        return True

    def wait(self, end: uint32_t, block: cython.pointer[TranslatedBlock], way: uint32_t) -> None:
        link = cython.declare(Waiting)
        link.end, link.way, link.next = end, way, block[0].waiting
        block[0].waiting = len(self.waiting) // cython.sizeof(Waiting)
        append(self.waiting, cython.address(link), cython.sizeof(Waiting))

    def way_in(self, block: cython.pointer[TranslatedBlock], way: uint32_t) -> uint32_t:
        if way == UNCHECKED and block[0].checks_early:
            way = CHECKED
        if not block[0].ways_in[way]:
            block[0].ways_in[way] = self.write_way_in(block, way)
            self.writer.emit(_JUMP, block[0].place, block[0].ways_in[CHECKED])
        return block[0].ways_in[way]

    def write_way_in(self, block: cython.pointer[TranslatedBlock], way: uint32_t) -> uint32_t:
        """Returns where it starts. The block's entry, or a jump to that, must follow."""
        start: uint32_t = self.writer.top
        if way == CALLED and block[0].checks_early:
            self.writer.emit(_CALL_ENTRY, block[0].place)
            return start
        stub: uint32_t = self.writer.emit_stub(block[0].place, start, _CHECK)
        stamp: Stamp = _CHECKING_CALL_ENTRY if way == CALLED else _SLOW_CHECK
        self.writer.emit(stamp, block[0].place, stub)
        return start + _WAY_IN
