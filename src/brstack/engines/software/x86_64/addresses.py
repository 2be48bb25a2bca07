# cython: boundscheck=False
"""Writes the code that needs one of a module's own addresses, wherever a process has loaded it.

That is quick if the module has the same address in every process, or the same distance from the
cache. Otherwise the code reads the module's load address from the process's table.
"""

from typing import TYPE_CHECKING

import cython
from cython.cimports.brstack.engines.software.x86_64.steps import FlowStep
from cython.cimports.brstack.engines.software.x86_64.writer import CodeWriter, Stamp
from cython.cimports.brstack.util.bits import bytes_start, new_bytes
from cython.cimports.libc.stdint import int32_t, int64_t, uint8_t, uint32_t, uint64_t

from brstack.engines.software.cache import layout
from brstack.engines.software.cache.source import Module, Placement
from brstack.engines.software.x86_64 import operands, templates
from brstack.engines.software.x86_64.writer import standard_stamp

if TYPE_CHECKING:  # the compiler has these from addresses.pxd
    from cython.cimports.brstack.engines.software.x86_64.addresses import (
        R10,
        RBP,
        RDI,
        RSI,
    )


def _both(name: str) -> tuple[Stamp, Stamp]:
    """For when r11 is ours, and for when the program has it."""
    return standard_stamp(name), standard_stamp(f"{name}_swapped")


_COPY, _REWRITTEN = _both("copy"), _both("rewritten")
_BORROW, _GIVE_BACK = (
    dict(
        zip((RSI, RDI, RBP), (_both(f"{verb}_{each}") for each in templates.BORROWED), strict=True)
    )
    for verb in ("borrow", "give_back")
)
_VERIFY = cython.declare(Stamp, standard_stamp("verify"))
_VERIFY_LOW = cython.declare(Stamp, standard_stamp("verify_low"))
_VERIFY_ABSOLUTE = cython.declare(Stamp, standard_stamp("verify_absolute"))
_AT_ADDRESS = cython.declare(cython.int, Placement.ADDRESS)
_AT_DISTANCE = cython.declare(cython.int, Placement.DISTANCE)
_MOST_CODE = cython.declare(int64_t, layout.MOST_CODE)
_REACH = cython.declare(int64_t, 1 << 31)
_LEA = cython.declare(uint32_t, 0x8D)
_MOV = cython.declare(uint32_t, 0x8B)


class AddressWriter:
    def __init__(self, writer: CodeWriter) -> None:
        self.writer = writer

    def use(self, module: Module, base: uint64_t) -> None:
        """Addresses are those of the process that has this module, and the cache at `base`."""
        self.base, self.bias, self.origin = base, module.bias, module.origin
        self.bias_at = (layout.BIASES + module.number * layout.BIAS_SIZE) % 2**32
        self.placement = module.placement

    def load(self, register: uint32_t, address: uint64_t) -> None:
        """Adds to the last piece, and changes no flags."""
        distance: int64_t = self.load_base(register, address)
        if distance:
            self.put(0x48 | 5 * (register >> 3) | _LEA << 8 | (0x80 | 9 * (register & 7)) << 16, 3)
            self.put(distance, 4)

    def verify(self, address: uint64_t, otherwise: uint32_t) -> None:
        """Goes on if r10 is the address, and otherwise jumps to a routine. It changes rcx."""
        place: uint64_t = address - self.origin
        if self.is_low(address):
            self.writer.emit(_VERIFY_LOW, place, otherwise, -address)
        elif self.placement == _AT_ADDRESS:
            self.writer.emit(_VERIFY_ABSOLUTE, place, otherwise, -address)
        else:
            self.writer.emit(_VERIFY, place, otherwise, self.bias_at + 8, self.bias - address)

    def copy_relative(
        self,
        step: cython.pointer[FlowStep],
        code: cython.p_const_uchar,
        address: uint64_t,
        swapped: cython.bint,
    ) -> None:
        """Writes an instruction that has a RIP-relative operand."""
        place: uint64_t = address - self.origin
        operand: uint64_t = address + step[0].size + step[0].distance
        modrm: uint32_t = code[step[0].detail] & 0x38
        if self.is_near(operand):
            self.writer.copy(_COPY[swapped], place, code, step[0].size)
            beyond: uint32_t = step[0].size - step[0].detail - 5
            self.writer.point(self.writer.top - beyond, operand - self.base - beyond)
        elif self.is_low(operand) and step[0].size < 15:
            self.writer.mark(_REWRITTEN[swapped], place)
            self.put_changed(step, code, 0, modrm | 0x2504, operand)
        elif not self.must_borrow(step, code, address):
            self.writer.mark(_REWRITTEN[swapped], place)
            self.put_changed(step, code, 1, 0x80 | modrm | R10 & 7, self.load_base(R10, operand))
        else:
            register: uint32_t = RSI if not step[0].names >> RSI & 1 else RDI
            register = RBP if step[0].names >> register & 1 else register
            self.writer.emit(_BORROW[register][swapped], place)
            distance: int64_t = self.load_base(register, operand)
            self.put_changed(step, code, 0, 0x80 | modrm | register, distance)
            self.writer.emit(_GIVE_BACK[register][swapped], place + step[0].size)

    def must_borrow(
        self, step: cython.pointer[FlowStep], code: cython.p_const_uchar, address: uint64_t
    ) -> cython.bint:
        """Whether the operand needs a register, and r10 will not do."""
        operand: uint64_t = address + step[0].size + step[0].distance
        if self.is_near(operand) or (self.is_low(operand) and step[0].size < 15):
            return False
        if step[0].reads_r10 or step[0].has_rex or step[0].has_vex:
            return step[0].reads_r10
        # Naming r10 takes a REX, beside which there is no short VEX, and no ah.
        opcode: uint32_t = code[step[0].detail - 1]
        may_be_byte: cython.bint = step[0].names >> 4 != 0 and opcode & 1 == 0
        first: uint32_t = code[cython.cast(uint8_t, step[0].extension_at + 1)]
        return first == 0xC5 or may_be_byte or step[0].size == 15

    def load_target(
        self, step: cython.pointer[FlowStep], code: cython.p_const_uchar, address: uint64_t
    ) -> None:
        """Puts an indirect branch's target in r10, which must have the program's value."""
        if step[0].uses_r11:
            branch = operands.decode(new_bytes(cython.cast(cython.p_char, code), step[0].size))
            load: bytes = operands.load_target_through_r11(branch)
            self.writer.append(cython.cast(cython.p_uchar, bytes_start(load)), len(load))
            return
        operand: uint64_t = address + step[0].size + step[0].distance
        distance: int64_t = 0
        if step[0].is_relative and not self.is_near(operand):
            distance = self.load_base(R10, operand)
        self.put(0x64, step[0].has_fs)
        if not step[0].is_relative:
            extensions: uint32_t = code[step[0].extension_at] & 3 if step[0].has_rex else 0
            self.put(0x4C | extensions | _MOV << 8 | (code[step[0].detail] & 0xC7 | 0x10) << 16, 3)
            self.writer.append(code + (step[0].detail + 1), step[0].size - step[0].detail - 1)
        elif self.is_near(operand):
            self.put_relative(_MOV, R10, operand - self.base)
        else:
            self.put(0x928B4D | cython.cast(uint64_t, distance) << 24, 7)  # mov r10, [r10+distance]

    def is_near(self, address: uint64_t) -> cython.bint:
        distance: int64_t = address - self.base
        return self.placement == _AT_DISTANCE and _MOST_CODE - _REACH < distance < _REACH

    def is_low(self, address: uint64_t) -> cython.bint:
        return self.placement == _AT_ADDRESS and address >> 31 == 0

    def load_base(self, register: uint32_t, address: uint64_t) -> int64_t:
        """Loads the address, or one near it. Returns what is still to be added."""
        if self.is_near(address):
            self.put_relative(_LEA, register, address - self.base)
        elif self.is_low(address):
            self.put(0x41, register >> 3)
            self.put(0xB8 | register & 7 | address << 8, 5)
        elif self.placement == _AT_ADDRESS:
            self.put(0xB848 | register >> 3 | (register & 7) << 8, 2)
            self.put(address, 8)
        else:
            self.put_relative(_MOV, register, self.bias_at)
            return cython.cast(int32_t, address - self.bias)
        return 0

    def put(self, code: uint64_t, size: uint32_t) -> None:
        self.writer.append(cython.cast(cython.p_uchar, cython.address(code)), size)

    def put_relative(self, opcode: uint32_t, register: uint32_t, offset: uint32_t) -> None:
        """An instruction between a register and an offset in the cache."""
        self.put(0x48 | register >> 3 << 2 | opcode << 8 | (5 | (register & 7) << 3) << 16, 7)
        self.writer.point(self.writer.top, offset)

    def put_changed(
        self,
        step: cython.pointer[FlowStep],
        code: cython.p_const_uchar,
        extension: uint32_t,
        form: uint32_t,
        distance: uint32_t,
    ) -> None:
        """The instruction with other bits X and B, ModRM byte, any SIB, and displacement."""
        at: uint8_t = step[0].extension_at + 1
        self.writer.append(code, at)
        last: cython.p_uchar = self.writer.window + (self.writer.top - 1)
        if step[0].has_vex:
            last[0] = (last[0] | 0x60) ^ extension << 5
        elif step[0].has_rex:
            last[0] = last[0] & 0xFC | extension
        else:
            self.put(0x41, extension)
        self.writer.append(code + at, step[0].detail - at)
        self.put(form, 2 if form >> 8 else 1)
        self.put(distance, 4)
        self.writer.append(code + (step[0].detail + 5), step[0].size - step[0].detail - 5)
