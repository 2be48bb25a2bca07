"""One binary's call frame information: how to get from a frame to its caller's, by address."""

import ctypes
from contextlib import suppress
from ctypes import c_int, c_size_t, c_void_p
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

from brstack.model.errors import FormatError
from brstack.symbols import libdw
from brstack.symbols.dwarf import Dwarf
from brstack.symbols.elf import Elf
from brstack.unwinding.expressions import BREGX, CALL_FRAME_CFA, PLUS_UCONST, Expression, evaluate
from brstack.unwinding.frame_reader import CFA, FrameReader
from brstack.unwinding.plt import Plt

# DWARF's numbers for the frame pointer, the stack pointer and the return address.
FP, SP, PC = 6, 7, 16


class Kind(IntEnum):
    """A frame's CFA is the stack pointer that its caller had before the call."""

    # The CFA is an offset from one of these, and the return address lies just below it.
    FROM_SP = 0
    FROM_FP = 1
    # The thread's entry, which has no caller.
    OUTERMOST = 2
    UNKNOWN = 3
    # Only the expressions say.
    COMPUTED = 4
    SIGNAL = 5


class Rule(NamedTuple):
    """`saved_fp` is how far below the return address the caller's frame pointer is, if saved."""

    kind: Kind
    offset: int = 0
    saved_fp: int = 0


UNKNOWN = Rule(Kind.UNKNOWN)
_OUTERMOST = Rule(Kind.OUTERMOST)
_BELOW_CFA = (CALL_FRAME_CFA, 0, 0), (PLUS_UCONST, 2**64 - 8, 0)
_ELF_C_READ, _ELF_C_FDDONE = 1, 6
_DEBUG_FRAME = frozenset({".debug_frame", ".zdebug_frame"})
# glibc's loader starts with two calls that have no unwind information, within so many bytes.
_ENTRY_SIZE = 64

_P = c_void_p
_PROTOTYPES: dict[str, tuple[type | None, ...]] = {
    "elf_memory": (_P, _P, c_size_t),
    "dwarf_getcfi_elf": (_P, _P),
    "dwarf_getcfi": (_P, _P),
    "dwarf_cfi_end": (c_int, _P),
}


@cache
def library() -> ctypes.CDLL:
    """Raises UnsupportedError if libdw is not installed."""
    found = libdw.library()
    for name, (result, *parameters) in _PROTOTYPES.items():
        function = getattr(found, name)
        function.restype, function.argtypes = result, parameters
    return found


class CallFrames:
    """Reads `.eh_frame` through libdw, or else `.debug_frame`. Addresses are the ELF ones."""

    def __init__(self, source: int | bytes) -> None:
        """Takes an image, or a descriptor that it does not keep. Any other file has no rules."""
        self._source, self._elf, self._own_table = source, None, None
        self._libdw = dw = library()
        self._rules: dict[int, Rule] = {}
        self._expressions: dict[tuple[int, int], Expression] = {}
        self._tables: list[int] = []
        self._entry = range(0)
        self._plt: Plt | None = None
        self._overrides: list[tuple[range, Rule]] = []
        self._reader = FrameReader()
        if isinstance(source, bytes):
            self._elf = dw.elf_memory(source, len(source))
        else:  # not mapped, since a file that shrank would then kill the recorder
            self._elf = dw.elf_begin(source, _ELF_C_READ, None)
        self._own_table = self._elf and dw.dwarf_getcfi_elf(self._elf)
        self._tables += [self._own_table] if self._own_table else []
        if isinstance(source, int):
            dw.elf_cntl(self._elf, _ELF_C_FDDONE)
            with suppress(OSError, FormatError), Elf.open(f"/proc/self/fd/{source}") as elf:
                self._read_headers(elf)

    def __del__(self) -> None:
        if self._elf:
            self._libdw.dwarf_cfi_end(self._own_table)
            self._libdw.elf_end(self._elf)

    def rule_at(self, address: int) -> Rule:
        rule = self._rules.get(address)
        if rule is None:
            try:
                is_listed = self._reader.select(self._tables, address)
                rule = self._read_rule(address) if is_listed else self._assumed(address)
            except LookupError:
                rule = UNKNOWN
            self._rules[address] = rule
        return rule

    def reach_of(self, address: int) -> range:
        """The address, and some around it that have the same rule."""
        row = self._reader.row(self._tables, address)
        is_fixed = address in row and len(self._reader.expression(CFA) or ()) == 1
        return row if is_fixed else range(address, address + 1)

    def cfa_at(self, address: int) -> Expression:
        return self.location_at(address, CFA)

    def location_at(self, address: int, register: int) -> Expression:
        """Where the caller's value of a register is. Empty if this frame has not changed it."""
        found = self._expressions.get((address, register))
        if found is None:
            is_listed = self._reader.select(self._tables, address)
            found = (is_listed and self._reader.expression(register)) or ()
            self._expressions[address, register] = found
        return found

    def loads_return_address(self, address: int) -> bool:
        """Whether the code is leaving for some other frame than its caller's, as longjmp does."""
        is_computed = self.rule_at(address).kind is Kind.COMPUTED
        return is_computed and self.location_at(address, PC) != _BELOW_CFA

    def _read_headers(self, elf: Elf) -> None:
        self._entry = range(elf.entry, elf.entry + _ENTRY_SIZE * bool(elf.entry))
        self._plt = Plt(elf)
        if elf.section(".go.buildinfo"):
            from brstack.unwinding.go_runtime import stack_ends

            ends = stack_ends(elf)
            self._overrides = [(span, _OUTERMOST if whole else UNKNOWN) for span, whole in ends]
        if any(map(elf.section, _DEBUG_FRAME)):
            self._dwarf = Dwarf(elf, _DEBUG_FRAME)
            self._tables += filter(None, [self._libdw.dwarf_getcfi(self._dwarf.handle)])

    def _read_rule(self, address: int) -> Rule:
        for span, rule in self._overrides:
            if address in span:
                return rule
        reader = self._reader
        returns = reader.expression(PC)
        if not returns:
            return _OUTERMOST if returns is None else UNKNOWN
        if returns != _BELOW_CFA:
            return Rule(Kind.SIGNAL if reader.is_signal else Kind.COMPUTED)
        cfa = reader.expression(CFA) or ()
        return _plain_rule(*_as_offset(cfa, address), reader.expression(FP))

    def _assumed(self, address: int) -> Rule:
        """For code with no unwind information whose shape the ABI fixes."""
        if self._plt and (pushed := self._plt.words_pushed(address)) is not None:
            return Rule(Kind.FROM_SP, 8 * (1 + pushed))
        return _OUTERMOST if address in self._entry else UNKNOWN


@lru_cache(1 << 12)
def _plain_rule(base: int | None, offset: int, fp: Expression | None) -> Rule:
    """For a frame whose return address is just below its CFA."""
    match fp:
        case None | ():
            saved_fp = 0
        case (first, (code, distance, _)) if (first, code) == (_BELOW_CFA[0], PLUS_UCONST):
            saved_fp = 2**64 - 8 - distance
        case _:
            saved_fp = -1
    if base not in (SP, FP) or saved_fp < 0:
        return Rule(Kind.COMPUTED)
    return Rule(Kind.FROM_SP if base == SP else Kind.FROM_FP, offset, saved_fp)


def _as_offset(cfa: Expression, address: int) -> tuple[int | None, int]:
    """A register and an offset, if the CFA is that at this address. A PLT's is, by arithmetic."""
    if len(cfa) == 1 and cfa[0][0] == BREGX:
        return cfa[0][1:]
    no_memory: dict[int, int] = {}
    try:
        low, high = (
            evaluate(cfa, {SP: sp, PC: address}.__getitem__, no_memory.__getitem__) - sp
            for sp in (0, 2**40 - 1)
        )
    except LookupError:
        return None, 0
    return SP if low == high else None, low
