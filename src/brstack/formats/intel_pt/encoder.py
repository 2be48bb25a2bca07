# cython: boundscheck=False
"""Writes the packets that a processor would have, with return compression and regular PSBs."""

import struct
from collections.abc import Callable
from enum import IntEnum

import cython
from cython.cimports.brstack.util.bits import bytearray_start, bytearray_words, bytes_start
from cython.cimports.brstack.util.memo import Memo, claim, clear, find, release
from cython.cimports.cpython.bytearray import PyByteArray_Resize
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

from brstack.formats.intel_pt.packets import PSB_BYTES


class Op(IntEnum):
    """What a span does, each with one operand: a bit for BIT, and otherwise an address."""

    BIT = 0
    CALL = 1
    RETURN = 2
    TIP = 3
    FUP = 4
    ENABLE = 5
    # 0 stands for no address.
    DISABLE = 6
    # Comes first, with the span's start.
    BEGIN = 7


OP = struct.Struct("=2Q")
_BIT = cython.declare(uint64_t, Op.BIT)
_CALL = cython.declare(uint64_t, Op.CALL)
_RETURN = cython.declare(uint64_t, Op.RETURN)
_TIP = cython.declare(uint64_t, Op.TIP)
_FUP = cython.declare(uint64_t, Op.FUP)
_ENABLE = cython.declare(uint64_t, Op.ENABLE)
_DISABLE = cython.declare(uint64_t, Op.DISABLE)
_PSB_PERIOD = cython.declare(cython.Py_ssize_t, 4096)
_HALF_PSB = cython.declare(uint64_t, int.from_bytes(PSB_BYTES[:8], "little"))
# More than one operation can write.
_MOST_BYTES = cython.declare(uint64_t, 96)


@cython.final
@cython.cclass
class Encoder:
    """Turns the instructions that one thread executed into Intel PT packets.

    `program_of` gives a span's operations, and is asked once for each.
    """

    time = cython.declare(uint64_t, visibility="public")
    is_32_bit = cython.declare(cython.bint, visibility="public")
    is_enabled = cython.declare(cython.bint, visibility="readonly")
    _program_of: Callable[[int], bytes]
    _memo: Memo
    _programs: bytearray
    _out: bytearray
    _size: cython.Py_ssize_t
    _next_psb: cython.Py_ssize_t
    # The bits that wait, below a leading 1.
    _bits: uint64_t
    _last_ip: uint64_t
    _time_told: uint64_t
    _mode_told: cython.bint
    _stack_storage: bytearray
    _stack: cython.pointer[uint64_t]
    _top: uint64_t
    _depth: uint64_t

    def __init__(self, program_of: Callable[[int], bytes]) -> None:
        self._program_of, self._programs, self._out = program_of, bytearray(), bytearray()
        self._stack_storage, self._bits = bytearray(8 * 64), 1
        self._stack = bytearray_words(self._stack_storage)
        clear(cython.address(self._memo))

    def __dealloc__(self) -> None:
        release(cython.address(self._memo))

    def add(self, numbers: bytes) -> None:
        number = cython.cast(cython.pointer[uint32_t], bytes_start(numbers))
        index: uint64_t
        at: uint64_t
        for index in range(len(numbers) // cython.sizeof(uint32_t)):
            cell = find(cython.address(self._memo), number[index], 0, 0, 1)
            if not cell[0].owner:
                program = self._program_of(number[index])
                cell = claim(cython.address(self._memo), number[index], 0, 0, 1)
                cell[0].values[0] = len(self._programs) // 8
                self._programs += program
                cell[0].values[1] = len(self._programs) // 8
            words = bytearray_words(self._programs)
            self._make_room(cell[0].values[1] - cell[0].values[0] >> 1)
            for at in range(cell[0].values[0], cell[0].values[1], 2):
                self._obey(words[at], words[at + 1])

    def stop(self, address: uint64_t) -> None:
        """Ends a stretch as an interrupt would, unless its last instruction has ended it."""
        if self.is_enabled:
            self._make_room(2)
            self._obey(_FUP, address)
            self._obey(_DISABLE, 0)

    def take(self) -> bytearray:
        out, self._out = self._out, bytearray()
        del out[self._size :]
        self._next_psb, self._size = self._next_psb - self._size, 0
        return out

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _obey(self, op: uint64_t, operand: uint64_t) -> cython.void:
        if op == _BIT:
            self._bit(operand)
        elif op == _CALL:
            self._top += 1
            self._depth += self._depth < 63
            self._stack[self._top & 63] = operand
        elif op == _RETURN and self._depth and self._stack[self._top & 63] == operand:
            self._top, self._depth = self._top - 1, self._depth - 1
            self._bit(1)
        elif op == _RETURN:
            # Decoders differ on whether this return pops, so no earlier call is relied on.
            self._depth = 0
            self._address(0x0D, operand)
        elif op == _TIP:
            self._address(0x0D, operand)
        elif op == _FUP:
            self._tell_time()
            self._address(0x1D, operand)
        elif op == _DISABLE:
            self._tell_time()
            self._address(0x01, operand)
            self.is_enabled = False
        elif op == _ENABLE or not self.is_enabled:
            self._enable(operand)
        elif self._size >= self._next_psb and self._bits == 1:
            self._synchronise(operand)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _enable(self, address: uint64_t) -> cython.void:
        if self._size >= self._next_psb:
            self._synchronise(0)
        self._tell_time()
        if self._mode_told != self.is_32_bit:
            self._tell_mode()
        self._address(0x11, address)
        self.is_enabled = True

    @cython.cfunc
    @cython.exceptval(check=False)
    def _synchronise(self, address: uint64_t) -> cython.void:
        self._put(_HALF_PSB, 8)
        self._put(_HALF_PSB, 8)
        self._last_ip = self._depth = self._time_told = 0
        self._tell_time()
        self._tell_mode()
        if self.is_enabled:
            self._address(0x1D, address)
        self._put(0x2302, 2)
        self._next_psb = self._size + _PSB_PERIOD

    @cython.cfunc
    @cython.exceptval(check=False)
    def _tell_time(self) -> cython.void:
        if self.time > self._time_told:
            self._time_told = self.time
            self._flush_bits()
            self._put(self.time << 8 | 0x19, 8)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _tell_mode(self) -> cython.void:
        self._mode_told = self.is_32_bit
        self._put(0x0299 if self.is_32_bit else 0x0199, 2)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _bit(self, bit: uint64_t) -> cython.void:
        self._bits = self._bits << 1 | bit
        if self._bits >= 64:
            self._flush_bits()

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _flush_bits(self) -> cython.void:
        if self._bits > 1:
            self._put(self._bits << 1, 1)
            self._bits = 1

    @cython.cfunc
    @cython.exceptval(check=False)
    def _address(self, opcode: uint64_t, address: uint64_t) -> cython.void:
        self._flush_bits()
        if opcode == 0x01 and not address:
            self._put(opcode, 1)
            return
        change: uint64_t = address ^ self._last_ip
        is_short: cython.bint = cython.cast(int64_t, address << 16) >> 16 == cython.cast(
            int64_t, address
        )
        form: uint64_t = 1 if not change >> 16 else 2 if not change >> 32 else 3 if is_short else 6
        self._put(opcode | form << 5, 1)
        self._put(address, 8 if form == 6 else 2 * form)
        self._last_ip = address

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def _put(self, value: uint64_t, size: uint64_t) -> cython.void:
        memcpy(bytearray_start(self._out) + self._size, cython.address(value), 8)
        self._size += size

    @cython.cfunc
    @cython.inline
    @cython.exceptval(-1, check=False)
    def _make_room(self, operations: uint64_t) -> cython.int:
        needed: cython.Py_ssize_t = self._size + _MOST_BYTES * operations
        if needed > len(self._out):
            PyByteArray_Resize(self._out, 2 * needed)
        return 0
