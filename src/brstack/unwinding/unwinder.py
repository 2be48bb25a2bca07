"""Walks from a thread's innermost frame to its entry."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from brstack.unwinding.call_frames import FP, PC, SP, UNKNOWN, CallFrames, Kind, Rule
from brstack.unwinding.expressions import evaluate, value_at

_PAGE = 4096
_WORD = struct.Struct("<Q")


class Code(NamedTuple):
    """Executable addresses. `frames` is their binary's, if any, which is loaded `bias` higher."""

    start: int
    end: int
    frames: CallFrames | None = None
    bias: int = 0


class Frame(NamedTuple):
    """`address` is that of the instruction in progress: in a caller, the last byte of its call."""

    pc: int
    sp: int
    fp: int
    address: int
    code: Code
    rule: Rule


class Stack(NamedTuple):
    """Frames, innermost first. `is_cut` says that the last is not the thread's entry."""

    frames: list[Frame]
    is_cut: bool

    @property
    def return_addresses(self) -> list[int]:
        """As `backtrace` gives them: after a signal's frame comes the interrupted instruction."""
        return [frame.pc for frame in self.frames[1:]]


def unwind(
    registers: Sequence[int],
    read: Callable[[int, int], bytes],
    code_at: Callable[[int], Code | None],
    most: int,
) -> Stack:
    """Finds up to `most` callers. The registers are in DWARF's order, and the last is the PC.

    `read` takes an address and a size, and gives as much as is mapped.
    """
    walk = _Walk(registers, read)
    try:
        return Stack(walk.frames, not walk.run(code_at, most))
    except (LookupError, RecursionError):
        return Stack(walk.frames, True)


class _Walk:
    """Keeps only three registers for each frame, since few rules need any other."""

    def __init__(self, registers: Sequence[int], read: Callable[[int, int], bytes]) -> None:
        self._registers, self._read = registers, read
        self._start, self._bytes = 0, b""
        self.frames: list[Frame] = []

    def run(self, code_at: Callable[[int], Code | None], most: int) -> bool:
        """Returns whether it reached the thread's entry."""
        frames, word_at = self.frames, self._word_at
        address = pc = self._registers[PC]
        sp, fp = self._registers[SP], self._registers[FP]
        code: Code | None = None
        while True:
            if not (code and code.start <= address < code.end):
                code = code_at(address)
            if code is None:
                return False
            rule = code.frames.rule_at(address - code.bias) if code.frames else UNKNOWN
            frames.append(Frame(pc, sp, fp, address, code, rule))
            kind, offset, saved_fp = rule
            if kind in (Kind.OUTERMOST, Kind.UNKNOWN) or len(frames) > most:
                return kind is Kind.OUTERMOST
            if kind <= Kind.FROM_FP:
                sp = (fp if kind else sp) + offset
                fp = word_at(sp - 8 - saved_fp) if saved_fp else fp
                pc = word_at(sp - 8)
            else:
                pc, sp, fp = (self._callers(len(frames) - 1, each) for each in (PC, SP, FP))
            address = pc - (kind is not Kind.SIGNAL)

    def _value(self, level: int, register: int) -> int:
        if register in (PC, SP, FP):
            frame = self.frames[level]
            return frame.pc if register == PC else frame.sp if register == SP else frame.fp
        for callee in reversed(range(level)):
            _, _, _, address, code, _ = self.frames[callee]
            if code.frames and code.frames.location_at(address - code.bias, register):
                return self._callers(callee, register)
        return self._registers[register]

    def _callers(self, level: int, register: int) -> int:
        """The value that a register had in a frame's caller."""
        _, _, _, address, (_, _, table, bias), _ = self.frames[level]
        assert table
        value = partial(self._value, level)
        cfa = evaluate(table.cfa_at(address - bias), value, self._word_at)
        if location := table.location_at(address - bias, register):
            return value_at(location, value, self._word_at, cfa)
        return cfa if register == SP else value(register)

    def _word_at(self, address: int) -> int:
        if not 0 <= address - self._start <= len(self._bytes) - 8:
            self._start, self._bytes = address, self._read(address, _PAGE)
            if len(self._bytes) < 8:
                raise LookupError
        word: int = _WORD.unpack_from(self._bytes, address - self._start)[0]
        return word
