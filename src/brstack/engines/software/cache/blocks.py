# cython: boundscheck=False
"""Finds the block for an address, links jumps to it, and unlinks it when its code changes."""

import mmap
from array import array
from typing import TYPE_CHECKING

import cython
from cython.cimports.brstack.engines.software.cache.writer import CodeWriter, Stamp
from cython.cimports.brstack.model.layout import WritableBytes
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.engines.software.cache import templates
from brstack.engines.software.cache.layout import Reason
from brstack.engines.software.cache.source import LONGEST_BLOCK
from brstack.engines.software.cache.writer import standard_stamp

if TYPE_CHECKING:  # the compiler has it from blocks.pxd
    from cython.cimports.brstack.engines.software.cache.blocks import Block

_SLOW_CHECK = cython.declare(Stamp, standard_stamp("slow_check"))
_STEP_BACK = cython.declare(Stamp, standard_stamp("step_back"))
_JUMP = cython.declare(Stamp, standard_stamp("jump"))
_CHECK = cython.declare(uint32_t, Reason.CHECK)
_MISS = cython.declare(uint32_t, Reason.MISS)
_JUMP_SIZE = cython.declare(uint32_t, templates.JUMP_SIZE)

# Neighbours share a bucket, so that the blocks in a range are quick to find.
_BUCKET_SPAN = cython.declare(uint64_t, 16)
_BUCKETS = cython.declare(uint64_t, 1 << 18)
_SLAB = cython.declare(uint32_t, 1024)


class BlockTable:
    def __init__(self, writer: CodeWriter) -> None:
        self.writer = writer
        self.storage = mmap.mmap(-1, 8 * _BUCKETS, mmap.MAP_PRIVATE)
        view: WritableBytes = memoryview(self.storage)
        self.buckets = cython.cast(cython.pointer[cython.pointer[Block]], cython.address(view[0]))
        self.slabs: list[bytearray] = []
        self.unused: cython.pointer[Block] = cython.NULL
        self.unused_count = 0
        self.waiting = array("I", (0, 0))

    def forget(self, start: int, end: int) -> bool:
        """Sends threads back to the supervisor for any block that may hold code in the range."""
        first: uint64_t = max(start - LONGEST_BLOCK, 0)
        last: uint64_t = min(end, 2**64 - 1)
        found: cython.bint = False
        index: uint64_t
        for index in range(min((last - first) // _BUCKET_SPAN + 2, _BUCKETS)):
            block: cython.pointer[Block] = self.buckets[(first // _BUCKET_SPAN + index) % _BUCKETS]
            while block:
                if first <= block[0].address < last:
                    found |= self.forget_block(block)
                block = block[0].next_in_bucket
        return found

    def forget_at(self, address: uint64_t) -> None:
        block: cython.pointer[Block] = self.find(address)
        if block:
            self.forget_block(block)

    def find(self, address: uint64_t) -> cython.pointer[Block]:
        block: cython.pointer[Block] = self.buckets[address // _BUCKET_SPAN % _BUCKETS]
        while block and block[0].address != address:
            block = block[0].next_in_bucket
        return block

    def get(self, address: uint64_t) -> cython.pointer[Block]:
        """A new block has only a stub, which asks the supervisor for the rest."""
        block: cython.pointer[Block] = self.find(address)
        if block:
            return block
        if not self.unused_count:
            slab = bytearray(_SLAB * cython.sizeof(Block))
            self.slabs.append(slab)
            self.unused = cython.cast(cython.pointer[Block], cython.cast(cython.p_char, slab))
            self.unused_count = _SLAB
        self.unused_count -= 1
        block = self.unused + self.unused_count
        block[0].address = address
        block[0].stub = self.writer.emit_stub(address, 0, _MISS)
        block[0].next_in_bucket = self.buckets[address // _BUCKET_SPAN % _BUCKETS]
        self.buckets[address // _BUCKET_SPAN % _BUCKETS] = block
        return block

    def link(self, end: uint32_t, block: cython.pointer[Block], checked: cython.bint) -> None:
        """Aims a new jump at the block, or at its stub until there is a block."""
        if block[0].entry:
            self.writer.point(end, self.way_in(block, checked))
        else:
            self.writer.point(end, block[0].stub)
            self.wait(end, block, checked)

    def link_waiting(self, block: cython.pointer[Block]) -> None:
        while block[0].waiting:
            link: uint32_t = self.waiting[block[0].waiting]
            self.writer.point(link >> 1, self.way_in(block, link & 1 != 0))
            block[0].waiting = self.waiting[block[0].waiting + 1]

    def forget_block(self, block: cython.pointer[Block]) -> cython.bint:
        if block[0].pad:
            self.writer.window[block[0].pad - _JUMP_SIZE - 1] = 0  # jrcxz now falls through
            block[0].pad = 0
        if not block[0].entry:
            return False
        if not block[0].forwarder:
            block[0].forwarder = block[0].entry
        self.writer.overwrite_with_jump(block[0].forwarder, block[0].stub)
        if block[0].entry != block[0].forwarder:
            self.writer.overwrite_with_jump(block[0].entry, block[0].forwarder)
        block[0].entry = block[0].checking_entry = 0
        self.wait(block[0].forwarder + _JUMP_SIZE, block, False)
        return True

    def wait(self, end: uint32_t, block: cython.pointer[Block], checked: cython.bint) -> None:
        self.waiting.extend((end << 1 | checked, block[0].waiting))
        block[0].waiting = len(self.waiting) - 2

    def way_in(self, block: cython.pointer[Block], checked: cython.bint) -> uint32_t:
        """No two blocks in a row may go without a check for a full log."""
        if checked or block[0].checks_early:
            return block[0].entry
        if not block[0].checking_entry:
            pc: uint64_t = block[0].address
            block[0].checking_entry = self.writer.top
            stub: uint32_t = self.writer.emit_stub(pc, self.writer.top + _SLOW_CHECK.size, _CHECK)
            self.writer.emit(_SLOW_CHECK, pc, stub, block[0].entry)
            self.writer.emit(_STEP_BACK, pc)
            self.writer.emit(_JUMP, pc, block[0].entry)
        return block[0].checking_entry
