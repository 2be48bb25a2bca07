"""Evaluates the DWARF expressions with which unwind tables say where a value is."""

import operator
from collections.abc import Callable

# Each operation's code and its two operands, as libdw decodes them.
Expression = tuple[tuple[int, int, int], ...]

BREGX, CALL_FRAME_CFA, PLUS_UCONST = 0x92, 0x9C, 0x23
_DEREF, _REGX, _STACK_VALUE, _LIT0, _BREG0 = 0x06, 0x90, 0x9F, 0x30, 0x70
_CONSTANTS = range(0x08, 0x12)
_BINARY: dict[int, Callable[[int, int], int]] = {
    0x1A: operator.and_,
    0x1C: operator.sub,
    0x1E: operator.mul,
    0x21: operator.or_,
    0x22: operator.add,
    0x24: lambda value, bits: value << min(bits, 64),
    0x25: operator.rshift,
    0x2A: operator.ge,
}

Lookup = Callable[[int], int]


def evaluate(expression: Expression, register: Lookup, word_at: Lookup, cfa: int = 0) -> int:
    """Raises LookupError if it is malformed, or has an operation that no unwind table uses."""
    stack: list[int] = []
    for code, first, second in expression:
        if code == CALL_FRAME_CFA:
            value = cfa
        elif code in (BREGX, _REGX):
            value = register(first) + second
        elif _BREG0 <= code < _BREG0 + 32:
            value = register(code - _BREG0) + first
        elif _LIT0 <= code < _LIT0 + 32:
            value = code - _LIT0
        elif code in _CONSTANTS:
            value = first
        elif code == PLUS_UCONST:
            value = stack.pop() + first
        elif code == _DEREF:
            value = word_at(stack.pop())
        elif code == _STACK_VALUE:
            continue
        else:
            value = _BINARY[code](stack.pop(-2), stack.pop())
        stack.append(value % 2**64)
    return stack[-1]


def value_at(location: Expression, register: Lookup, word_at: Lookup, cfa: int) -> int:
    """A location gives the address of a value, unless it says that it gives the value itself."""
    result = evaluate(location, register, word_at, cfa)
    return result if location[-1][0] in (_STACK_VALUE, _REGX) else word_at(result)
