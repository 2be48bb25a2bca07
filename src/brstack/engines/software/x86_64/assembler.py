"""Assembles templates: machine code with holes, and the program's state at each instruction.

The syntax is Intel's. `?0` to `?3` are holes for a template's arguments; as a jump's
target or after `rip+`, one is an offset in the code window. `@label` is a label's offset.
"""

import itertools
import re
from bisect import bisect_right
from functools import cache
from typing import Any, NamedTuple

from iced_x86 import Code, Encoder, Instruction, MemoryOperand, Register

from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.x86_64.state import State, saved_slot

_MEMORY = re.compile(r"(?:(\w+) )?(gs:)?\[(.*)\]")
_SIZES = {"byte": 8, "word": 16, "dword": 32, "qword": 64}
_DATA = {".byte": 1, ".long": 4, ".quad": 8}
# Stands in for a value that is not known yet, and forces the four-byte encoding.
_WIDE = 0x7654321


class Hole(NamedTuple):
    position: int
    size: int
    argument: int
    # For an offset from the end of an instruction, that end; otherwise 0.
    relative_to: int


class Template(NamedTuple):
    code: bytes
    holes: tuple[Hole, ...]
    starts: tuple[int, ...]
    states: tuple[State, ...]
    labels: dict[str, int]

    def state_at(self, offset: int) -> State:
        return self.states[bisect_right(self.starts, offset) - 1]


class _Symbol(NamedTuple):
    name: str
    addend: int = 0
    relative: bool = False


class _Operand(NamedTuple):
    kind: str
    value: Any
    bits: int = 0
    symbol: _Symbol | None = None


class Assembler:
    def __init__(self, **state: Any) -> None:
        self._state = State(**state)
        self._code = bytearray()
        self._starts = [0]
        self._states = [self._state]
        self._labels: dict[str, int] = {}
        self._uses: list[tuple[int, int, _Symbol, int]] = []
        self._encoder = Encoder(64)

    def now(self, **changes: Any) -> "Assembler":
        """Describes the state from the next instruction on."""
        self._state = self._state._replace(**changes)
        self._starts.append(len(self._code))
        self._states.append(self._state)
        return self

    def afresh(self, **state: Any) -> "Assembler":
        self._state = State()
        return self.now(**state)

    def save(self, *registers: str) -> "Assembler":
        for register in registers:
            self(f"mov gs:[{saved_slot(register)}], {register}")
            self.now(saved=self._state.saved | {register})
        return self

    def restore(self, *registers: str) -> "Assembler":
        for register in registers:
            self(f"mov {register}, gs:[{saved_slot(register)}]")
        return self.now(saved=self._state.saved - set(registers))

    def load_r10(self) -> "Assembler":
        """For an instruction that needs the program's value, which its slot still has too."""
        return self(f"mov r10, gs:[{saved_slot('r10')}]")

    def align(self, size: int) -> "Assembler":
        """Only where no code falls through."""
        return self.raw(bytes(-len(self._code) % size))

    def raw(self, code: bytes) -> "Assembler":
        self._code += code
        return self

    def __call__(self, text: str) -> "Assembler":
        for line in re.split("[\n;]", text):
            statement = line.partition("#")[0].strip()
            if statement.endswith(":"):
                self._labels[statement[:-1]] = len(self._code)
            elif statement:
                mnemonic, _, operands = statement.partition(" ")
                self._statement(mnemonic, [part.strip() for part in operands.split(",") if part])
        return self

    def finish(self) -> Template:
        holes = []
        for position, size, symbol, end in self._uses:
            relative_to = end if symbol.relative else 0
            if symbol.name.startswith("?"):
                holes.append(Hole(position, size, int(symbol.name[1:]), relative_to))
            else:
                value = self._labels[symbol.name.lstrip("@")] + symbol.addend - relative_to
                self._code[position : position + size] = value.to_bytes(size, "little", signed=True)
        states = tuple(self._starts), tuple(self._states)
        return Template(bytes(self._code), tuple(holes), *states, self._labels)

    def _statement(self, mnemonic: str, texts: list[str]) -> None:
        start = len(self._code)
        if mnemonic in _DATA:
            operand, size = _operand(texts[0]), _DATA[mnemonic]
            self._code += (0 if operand.symbol else operand.value).to_bytes(size, "little")
            if operand.symbol:
                self._uses.append((start, size, operand.symbol, 0))
        elif mnemonic == "lock":
            self._code.append(0xF0)
            self(",".join(texts))
        elif mnemonic == "short":
            jump, target = texts[0].split()
            self._branch(jump, target, size=1)
        elif (mnemonic.startswith("j") or mnemonic == "call") and not _is_indirect(texts[0]):
            self._branch(mnemonic, texts[0], size=1 if mnemonic == "jrcxz" else 4)
        else:
            self._instruction(mnemonic, [_operand(text) for text in texts])

    def _branch(self, mnemonic: str, target: str, size: int) -> None:
        code = getattr(Code, f"{mnemonic.upper()}_REL{size * 8}_64")
        self._encode(Instruction.create_branch(code, 0))
        end = len(self._code)
        self._uses.append((end - size, size, _Symbol(target, relative=True), end))

    def _instruction(self, mnemonic: str, operands: list[_Operand]) -> None:
        start = len(self._code)
        self._encode(_select(mnemonic, operands))
        fields = self._encoder.get_constant_offsets()
        for operand in operands:
            if operand.symbol:
                in_memory = operand.kind == "mem"
                position = fields.displacement_offset if in_memory else fields.immediate_offset
                size = fields.displacement_size if in_memory else fields.immediate_size
                self._uses.append((start + position, size, operand.symbol, len(self._code)))

    def _encode(self, instruction: Instruction) -> None:
        self._encoder.encode(instruction, 0)
        self._code += self._encoder.take_buffer()


def _is_indirect(target: str) -> bool:
    return "[" in target or target.upper() in vars(Register)


@cache
def _operand(text: str) -> _Operand:
    if memory := _MEMORY.fullmatch(text):
        size, segment, terms = memory.groups()
        return _memory(terms, Register.GS if segment else Register.NONE, _SIZES.get(size, 0))
    if text[0] in "?@":
        return _Operand("imm", _WIDE, symbol=_Symbol(text))
    if text[0].isalpha():
        return _Operand("reg", getattr(Register, text.upper()), _register_bits(text))
    return _Operand("imm", int(text, 0))


def _register_bits(name: str) -> int:
    if name[0] == "e" or name[-1] == "d":
        return 32
    if name[-1] == "l":
        return 8
    return 64 if name[0] == "r" and name[-1] != "w" else 16


def _memory(terms: str, segment: Any, bits: int) -> _Operand:
    base = index = Register.NONE
    scale, displacement, name = 1, 0, ""
    for term in terms.replace("-", "+-").replace("++", "+").split("+"):
        word, _, factor = term.partition("*")
        if word in Slot.__members__:
            displacement += Slot[word]
        elif word[0] in "-0123456789":
            displacement += int(word, 0)
        elif word.upper() not in vars(Register):
            name = word
        elif factor or base:
            index, scale = getattr(Register, word.upper()), int(factor or 1)
        else:
            base = getattr(Register, word.upper())
    symbol = _Symbol(name, displacement, base == Register.RIP) if name else None
    if symbol:
        displacement = _WIDE
    displacement_size = int(bool(displacement)) if base else 8
    operand = MemoryOperand(base, index, scale, displacement, displacement_size, False, segment)
    return _Operand("mem", operand, bits, symbol)


def _select(mnemonic: str, operands: list[_Operand]) -> Instruction:
    """Finds the form by iced's naming scheme, as in ADD_RM64_IMM8."""
    bits = next((operand.bits for operand in operands if operand.bits), 64)
    if mnemonic == "movabs":
        return Instruction.create_reg_u64(Code.MOV_R64_IMM64, operands[0].value, operands[1].value)
    forms = []
    for operand in operands:
        width = operand.bits or bits
        if operand.kind == "imm":
            forms.append(("IMM8",) * (-128 <= operand.value < 128) + ("IMM32", "IMM16"))
        else:
            plain = [f"R{width}"] if operand.kind == "reg" else ["M", f"M{width}"]
            forms.append((f"RM{width}", *plain))
    code = _code(mnemonic, *forms)
    kinds = (operand.kind.replace("imm", "i32") for operand in operands)
    create = getattr(Instruction, "_".join(("create", *kinds)))
    instruction: Instruction = create(code, *(operand.value for operand in operands))
    return instruction


@cache
def _code(mnemonic: str, *forms: tuple[str, ...]) -> Any:
    names = ("_".join((mnemonic.upper(), *form)) for form in itertools.product(*forms))
    return next(getattr(Code, name) for name in names if hasattr(Code, name))
