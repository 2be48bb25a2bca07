# cython: boundscheck=False
"""Asks libdw about the frame at an address. A compiler's run needs tens of thousands."""

import cython
from cython.cimports.brstack.unwinding.libdw_calls import (
    DescribeFrame,
    FindCfa,
    FindFrame,
    FindRegister,
    Operation,
    free,
)
from cython.cimports.brstack.util.bits import bytearray_start
from cython.cimports.libc.stdint import uint8_t, uint64_t

from brstack.symbols import libdw
from brstack.unwinding.expressions import Expression

# Stands in for a register's number.
CFA = -1


@cython.final
@cython.cclass
class FrameReader:
    """Call `select`, and then ask about that frame."""

    _find_frame: FindFrame
    _describe: DescribeFrame
    _find_cfa: FindCfa
    _find_register: FindRegister
    _frame: cython.p_void
    _room: bytearray

    def __init__(self) -> None:
        frame: cython.size_t = libdw.address_of("dwarf_cfi_addrframe")
        describe: cython.size_t = libdw.address_of("dwarf_frame_info")
        cfa: cython.size_t = libdw.address_of("dwarf_frame_cfa")
        register: cython.size_t = libdw.address_of("dwarf_frame_register")
        self._find_frame = cython.cast(FindFrame, frame)
        self._describe = cython.cast(DescribeFrame, describe)
        self._find_cfa = cython.cast(FindCfa, cfa)
        self._find_register = cython.cast(FindRegister, register)
        self._room = bytearray(3 * cython.sizeof(Operation))

    def __dealloc__(self) -> None:
        free(self._frame)

    def select(self, tables: list[int], address: uint64_t) -> bool:
        """Returns whether any of the tables, each a `Dwarf_CFI`, has the address."""
        free(self._frame)
        self._frame = cython.NULL
        table: cython.size_t
        for table in tables:
            if not self._find_frame(table, address, cython.address(self._frame)):
                return True
        return False

    def row(self, tables: list[int], address: uint64_t) -> range:
        """Selects an address, and gives those around it that have the same frame, if it has one."""
        start: uint64_t = 0
        end: uint64_t = 0
        if not self.select(tables, address):
            return range(0)
        self._describe(self._frame, cython.address(start), cython.NULL, cython.NULL)
        # After DW_CFA_restore_state, libdw gives an earlier row's start. Its ends can be trusted.
        while start <= address and self.select(tables, start):
            self._describe(self._frame, cython.NULL, cython.address(end), cython.NULL)
            if not start < end <= address:
                return range(start, end)
            start = end
        return range(0)

    @property
    def is_signal(self) -> bool:
        flag: uint8_t = 0
        self._describe(self._frame, cython.NULL, cython.NULL, cython.address(flag))
        return flag != 0

    def expression(self, number: cython.int) -> Expression | None:
        """Of the CFA, or of where the caller's register is: empty if unchanged, None if lost."""
        found: cython.pointer[Operation] = cython.NULL
        count: cython.size_t = 0
        room = cython.cast(cython.pointer[Operation], bytearray_start(self._room))
        if (
            self._find_cfa(self._frame, cython.address(found), cython.address(count))
            if number < 0
            else self._find_register(
                self._frame, number, room, cython.address(found), cython.address(count)
            )
        ):
            raise LookupError
        if found and not count:
            return None
        operations = []
        at: cython.size_t
        for at in range(count):
            operations.append((found[at].code, found[at].first, found[at].second))
        return tuple(operations)
