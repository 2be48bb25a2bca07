"""Walks from a thread's innermost frame to its entry."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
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
    """Frames, innermost first."""

    frames: list[Frame]

    @property
    def is_cut(self) -> bool:
        """Whether it stops short of the thread's entry."""
        return not self.frames or self.frames[-1].rule.kind is not Kind.OUTERMOST

    @property
    def return_addresses(self) -> list[int]:
        """As `backtrace` gives them: after a signal's frame comes the interrupted instruction."""
        return [frame.pc for frame in self.frames[1:]]


class Unwinder:
    """Unwinds one stack, once. It keeps three registers of each frame, since few rules need more.

    The registers are in DWARF's order, and the last is the PC. `read` takes an address and a size,
    and gives as much as is mapped.
    """

    def __init__(
        self,
        registers: Sequence[int] | Mapping[int, int],
        read: Callable[[int, int], bytes],
        code_at: Callable[[int], Code | None],
    ) -> None:
        self._registers, self._read, self._code_at = registers, read, code_at
        self._start, self._bytes = 0, b""
        self._frames: list[Frame] = []

    def stack(self, most_callers: int) -> Stack:
        return Stack(list(islice(self, most_callers + 1)))

    def __iter__(self) -> Iterator[Frame]:
        frames, word_at = self._frames, self._word_at
        address = pc = self._registers[PC]
        sp, fp = self._registers[SP], self._registers[FP]
        code = self._code_at(address)
        while code:
            rule = code.frames.rule_at(address - code.bias) if code.frames else UNKNOWN
            frames.append(Frame(pc, sp, fp, address, code, rule))
            yield frames[-1]
            kind, offset, saved_fp = rule
            try:
                if kind <= Kind.FROM_FP:
                    sp = (fp if kind else sp) + offset
                    fp = word_at(sp - 8 - saved_fp) if saved_fp else fp
                    pc = word_at(sp - 8)
                elif kind >= Kind.COMPUTED:
                    pc, sp, fp = (self._callers(len(frames) - 1, each) for each in (PC, SP, FP))
                else:
                    return
            except (LookupError, RecursionError):
                return
            address = pc - (kind is not Kind.SIGNAL)
            if not code.start <= address < code.end:
                code = self._code_at(address)

    def _value(self, level: int, register: int) -> int:
        if register in (PC, SP, FP):
            frame = self._frames[level]
            return frame.pc if register == PC else frame.sp if register == SP else frame.fp
        for callee in reversed(range(level)):
            _, _, _, address, code, _ = self._frames[callee]
            if code.frames and code.frames.location_at(address - code.bias, register):
                return self._callers(callee, register)
        return self._registers[register]

    def _callers(self, level: int, register: int) -> int:
        """The value that a register had in a frame's caller."""
        _, _, _, address, (_, _, table, bias), _ = self._frames[level]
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
