# cython: boundscheck=False
"""Joins one translation to the rest of the cache, once its blocks are written.

Other threads and processes run all the while, so nothing old is pointed at new code until that is
complete.
"""

from typing import TYPE_CHECKING

import cython
from cython.cimports.brstack.engines.software.x86_64 import steps
from cython.cimports.brstack.engines.software.x86_64.addresses import R10, RCX, AddressWriter
from cython.cimports.brstack.engines.software.x86_64.blocks import (
    CALLED,
    CHECKED,
    BlockTable,
    TranslatedBlock,
)
from cython.cimports.brstack.engines.software.x86_64.counters import Counters
from cython.cimports.brstack.engines.software.x86_64.flow import FlowGraph
from cython.cimports.brstack.engines.software.x86_64.writer import CodeWriter, Stamp
from cython.cimports.brstack.util.bits import bytearray_start
from cython.cimports.libc.stdint import uint32_t, uint64_t

from brstack.engines.software.cache import layout
from brstack.engines.software.cache.source import Source
from brstack.engines.software.x86_64 import routines, templates
from brstack.engines.software.x86_64.writer import standard_stamp

if TYPE_CHECKING:  # the compiler has these from linker.pxd
    from cython.cimports.brstack.engines.software.x86_64.linker import (
        DEFERRED,
        INDIRECT_CALL,
        PAD,
        Link,
    )

_JUMP = cython.declare(Stamp, standard_stamp("jump"))
_CALL_ENTRY = cython.declare(Stamp, standard_stamp("call_entry"))
_TRAMPOLINE = cython.declare(Stamp, standard_stamp("trampoline"))
_SPILL_AFTER_BRANCH = cython.declare(Stamp, standard_stamp("spill_after_branch"))
_WITNESS = cython.declare(Stamp, standard_stamp("witness"))
_ARRIVE = cython.declare(Stamp, standard_stamp("arrive"))

_ROUTINES = templates.standard()["routines"]
_FULL = cython.declare(uint32_t, _ROUTINES.labels["full"])
_MISS = cython.declare(uint32_t, _ROUTINES.labels["miss"])
_PAD_BUCKETS = cython.declare(uint32_t, layout.PAD_BUCKETS)
_PAD_HASH = cython.declare(uint32_t, routines.PAD_HASH)
_PAD_SHIFT = cython.declare(uint32_t, 32 - layout.PAD_BUCKET_BITS)
_PAD_HEADER = cython.declare(uint32_t, routines.PAD_HEADER)


class Linker:
    def __init__(
        self,
        writer: CodeWriter,
        blocks: BlockTable,
        addresses: AddressWriter,
        counters: Counters | None,
    ) -> None:
        self.writer, self.blocks, self.addresses = writer, blocks, addresses
        self.counters = counters
        self.lookup = standard_stamp("checking_lookup" if counters is None else "lookup")
        self.storage = bytearray(6 * steps.MOST_STEPS * cython.sizeof(Link))
        self.links = cython.cast(cython.pointer[Link], bytearray_start(self.storage))
        self.count = 0

    def begin(self, source: Source) -> None:
        self.lowest, self.highest, self.witness = source.lowest, source.highest, source.witness
        self.count = 0

    def add(self, end: uint32_t, address: uint64_t, way: uint32_t) -> None:
        link: cython.pointer[Link] = self.links + self.count
        link[0].end, link[0].address, link[0].way = end, address, way
        self.count += 1

    def jump(self, target: uint64_t, way: uint32_t) -> None:
        self.add(self.writer.emit_patchable(_JUMP, target - self.addresses.origin), target, way)

    def write_pad(self, block: cython.pointer[TranslatedBlock]) -> None:
        """Writes what a lookup leads to. The block's entry, or a jump to it, must follow."""
        place: uint64_t = block[0].place
        address: uint64_t = place + self.addresses.origin
        self.writer.top += -self.writer.top & 7
        self.add(self.writer.top, address, PAD)
        self.addresses.put(place, 8)
        self.writer.top += _PAD_HEADER - 8
        block[0].has_pad = True
        self.addresses.verify(address, _MISS)
        if witness := self.witness:
            self.addresses.load(RCX, witness.address)
            self.writer.emit(_WITNESS, place, _ROUTINES.labels["replaced"], -witness.value % 2**32)
        self.arrive(place, block[0].ignores_flags)

    def arrive(self, place: uint64_t, ignores_flags: cython.bint) -> None:
        """Ends an indirect branch, whose target has been found to be this one."""
        if self.counters is None:
            self.writer.emit(_ARRIVE, place)
        else:
            self.counters.write_arrival(place, ignores_flags)

    def link(self) -> None:
        """Aims the new branches, and writes what they need that is out of line."""
        index: cython.int = 0
        while index < self.count:
            link: Link = self.links[index]
            index += 1
            place: uint64_t = link.address - self.addresses.origin
            is_inside: cython.bint = self.lowest <= link.address < self.highest
            if link.way == DEFERRED:
                continue
            if link.way == PAD:
                if not link.end and is_inside and not self.blocks.get(place)[0].has_pad:
                    self.write_pad(self.blocks.get(place))
                    self.jump(link.address, CHECKED)
            elif link.way == INDIRECT_CALL:
                self.writer.point(link.end, self.writer.top)
                self.writer.emit(_TRAMPOLINE, place)
                self.writer.emit(self.lookup, place, _FULL)
            elif is_inside:
                self.blocks.link(link.end, self.blocks.get(place), link.way)
            else:
                self.writer.point(link.end, self.writer.top)
                if link.way == CALLED:
                    self.writer.emit(_CALL_ENTRY, place)
                self.writer.emit(_SPILL_AFTER_BRANCH, place)
                self.addresses.load(R10, link.address)
                self.writer.emit(self.lookup, place, _FULL)

    def publish(self, flow: FlowGraph, count: cython.int) -> None:
        """Points old code at the first `count` steps' blocks, and lets searches find new pads."""
        index: cython.int
        for index in range(count):
            if flow.steps[index].is_label:
                place: uint64_t = flow.first_place + flow.steps[index].offset
                self.blocks.link_waiting(self.blocks.find(place))
        buckets = cython.cast(cython.p_uint, self.writer.window + _PAD_BUCKETS)
        for index in range(self.count):
            link: Link = self.links[index]
            if link.way == PAD and link.end:
                place = link.address - self.addresses.origin
                bucket: uint32_t = cython.cast(uint32_t, (place + (place >> 40)) * _PAD_HASH)
                header = cython.cast(cython.p_uint, self.writer.window + link.end)
                header[2] = buckets[bucket >> _PAD_SHIFT]
                buckets[bucket >> _PAD_SHIFT] = link.end
