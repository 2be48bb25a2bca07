# cython: boundscheck=False
"""Copies the instructions that do not branch, so that they act as they would in the program.

The cache keeps r10 and r11 for itself, so an instruction that names one is lent it.
"""

import cython
from cython.cimports.brstack.engines.software.x86_64 import steps
from cython.cimports.brstack.engines.software.x86_64.addresses import AddressWriter
from cython.cimports.brstack.engines.software.x86_64.flow import FlowGraph
from cython.cimports.brstack.engines.software.x86_64.steps import FlowStep
from cython.cimports.brstack.engines.software.x86_64.writer import CodeWriter, Stamp
from cython.cimports.brstack.util.bits import new_bytes
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.engines.software.x86_64 import operands, templates
from brstack.engines.software.x86_64.writer import standard_stamp

_COPY = cython.declare(Stamp, standard_stamp("copy"))
_COPY_SWAPPED = cython.declare(Stamp, standard_stamp("copy_swapped"))
_LOAD_R10 = cython.declare(Stamp, standard_stamp("load_r10"))
_LOAD_R10_SWAPPED = cython.declare(Stamp, standard_stamp("load_r10_swapped"))
_STORE_R10 = cython.declare(Stamp, standard_stamp("store_r10"))
_STORE_R10_SWAPPED = cython.declare(Stamp, standard_stamp("store_r10_swapped"))
_SWAP_IN = cython.declare(Stamp, standard_stamp("swap_in"))
_SWAP_OUT = cython.declare(Stamp, standard_stamp("swap_out"))
_BEGIN_COMPARE = cython.declare(Stamp, standard_stamp("begin_compare"))
_COMPARE = cython.declare(Stamp, standard_stamp("compare"))
_IF_REWRITTEN = cython.declare(Stamp, standard_stamp("if_rewritten"))
_END_COMPARE = cython.declare(Stamp, standard_stamp("end_compare"))

_REWRITTEN = cython.declare(uint32_t, templates.standard()["routines"].labels["rewritten"])


class Copier:
    """`swapped` and `has_r10` say whether r11 and r10 now hold the program's values."""

    def __init__(self, writer: CodeWriter, addresses: AddressWriter, flow: FlowGraph) -> None:
        self.writer, self.addresses, self.flow = writer, addresses, flow
        self.swapped = self.has_r10 = False

    def copy(self, step: cython.pointer[FlowStep], address: uint64_t) -> None:
        code: cython.p_uchar = self.flow.code + step[0].offset
        place: uint64_t = address - self.addresses.origin
        if step[0].kind == steps.USES_GS:
            self.swap(False, address)
            instruction = operands.decode(new_bytes(cython.cast(cython.p_char, code), step[0].size))
            self.writer.emit(self.writer.register(operands.emulating_gs(instruction)), place)
            self.has_r10 = True
            return
        if step[0].uses_r11:
            self.swap(True, address)
        is_relative: cython.bint = step[0].kind == steps.RELATIVE
        if step[0].reads_r10 or (is_relative and self.addresses.must_borrow(step, code, address)):
            self.load_r10(place)
        if is_relative:
            self.addresses.copy_relative(step, code, address, self.swapped)
            self.has_r10 = False
        else:
            self.writer.copy(_COPY_SWAPPED if self.swapped else _COPY, place, code, step[0].size)
        if step[0].writes_r10:
            self.writer.emit(
                _STORE_R10_SWAPPED if self.swapped else _STORE_R10, place + step[0].size
            )
            self.has_r10 = True

    def load_r10(self, place: uint64_t) -> None:
        if not self.has_r10:
            self.writer.emit(_LOAD_R10_SWAPPED if self.swapped else _LOAD_R10, place)
        self.has_r10 = True

    def swap(self, swapped: cython.bint, address: uint64_t) -> None:
        """Gives r11 to the program, or takes it back."""
        if swapped != self.swapped:
            self.writer.emit(_SWAP_IN if swapped else _SWAP_OUT, address - self.addresses.origin)
            self.swapped = swapped

    def write_comparison(self, index: cython.int, address: uint64_t) -> None:
        """Checks that the program still has the bytes of the block that starts here."""
        step: cython.pointer[FlowStep] = self.flow.steps
        code: cython.p_uchar = self.flow.code + step[index].offset
        size: uint32_t = step[index].size
        while step[index].next == index + 1 and not step[index + 1].is_label:
            index += 1
            size += step[index].size
        place: uint64_t = address - self.addresses.origin
        self.writer.emit(_BEGIN_COMPARE, place, address)
        done: uint32_t = 0
        while done < size:
            before: uint32_t = (address + done) % 8
            count: uint32_t = min(8 - before, size - done)
            after: uint32_t = 8 - before - count
            value: uint64_t = 0
            memcpy(cython.address(value), code + done, count)
            self.writer.emit(_COMPARE, place, done - before, value << 8 * before)
            self.addresses.put(0xE2C149 | 8 * after << 24, 4 if after else 0)  # shl r10
            self.addresses.put(0xEAC149 | 8 * (before + after) << 24, 4 if before else 0)  # shr r10
            self.writer.emit(_IF_REWRITTEN, place, _REWRITTEN)
            done += count
        self.writer.emit(_END_COMPARE, place)
