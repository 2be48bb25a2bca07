# cython: boundscheck=False
"""Decodes an instruction as far as translation needs: its length, its kind and its operands.

This finds an instruction's fields. iced says what they mean, but a question to it costs more than
a block's whole translation, so each answer is kept for all instructions of the same form.
"""

import cython
from cython.cimports.brstack.engines.software.x86_64 import steps
from cython.cimports.brstack.engines.software.x86_64.steps import FlowStep
from cython.cimports.brstack.util import memo
from cython.cimports.brstack.util.bits import bytes_start, new_bytes
from cython.cimports.libc.stdint import int8_t, int32_t, uint16_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from iced_x86 import Code, FlowControl, Instruction, Mnemonic

from brstack.arch.x86_64 import branch_type
from brstack.engines.software.x86_64 import operands

# So many bytes must be readable at an instruction's start.
READS_AHEAD = 32

_FLAG_SETTERS = {
    Mnemonic.ADD,
    Mnemonic.SUB,
    Mnemonic.CMP,
    Mnemonic.TEST,
    Mnemonic.AND,
    Mnemonic.OR,
    Mnemonic.XOR,
    Mnemonic.NEG,
}
_KIND_OF_CODE = {
    Code.RETNQ: steps.RETURN,
    Code.RETNQ_IMM16: steps.RETURN_AND_POP,
    Code.SYSCALL: steps.SYSCALL,
    Code.RDGSBASE_R32: steps.USES_GS,
    Code.RDGSBASE_R64: steps.USES_GS,
    Code.WRGSBASE_R32: steps.USES_GS,
    Code.WRGSBASE_R64: steps.USES_GS,
    Code.MOV_SREG_RM16: steps.UNTRANSLATABLE,
    Code.MOV_SREG_R32M16: steps.UNTRANSLATABLE,
    Code.MOV_SREG_R64M16: steps.UNTRANSLATABLE,
    Code.POPW_GS: steps.UNTRANSLATABLE,
    Code.POPQ_GS: steps.UNTRANSLATABLE,
}


def _table(*columns: str) -> bytes:
    """A byte for each opcode, with a bit for each column that lists it, as `a4` or in `a0-a7`."""
    table = bytearray(256)
    for bit, column in enumerate(columns):
        for span in column.split():
            first, _, last = span.partition("-")
            for opcode in range(int(first, 16), int(last or first, 16) + 1):
                table[opcode] |= 1 << bit
    return bytes(table)


_PREFIXES = cython.declare(
    bytes, _table("40-4f", "66", "67", "f0", "f2-f3", "64", "65", "26 2e 36 3e")
)
_REX = cython.declare(uint32_t, 1)
_OPERAND_SIZE = cython.declare(uint32_t, 2)
_ADDRESS_SIZE = cython.declare(uint32_t, 4)
_LOCK = cython.declare(uint32_t, 8)
_REPEAT = cython.declare(uint32_t, 16)
_FS = cython.declare(uint32_t, 32)
_GS = cython.declare(uint32_t, 64)

# For the first four opcode maps: those with a ModRM byte, and those whose opcode goes on in it.
_OPCODES = cython.declare(
    bytes,
    _table(
        "00-03 08-0b 10-13 18-1b 20-23 28-2b 30-33 38-3b 63 69 6b 80-8f c0-c1 c6-c7 d0-d3 d8-df "
        "f6-f7 fe-ff",
        "80-83 8c 8e-8f c0-c1 c6-c7 d0-d3 d8-df f6-f7 fe-ff",
    )
    + _table(
        "00-03 0d 0f-1f 28-2f 40-76 78-7f 90-9f a3-a7 ab-c7 d0-ff",
        "00-01 0d 18-1f 71-73 78 a6-a7 ae ba c7",
    )
    + _table("00-ff", "49 c6-c7 d8 f3")
    + _table("00-ff", "f0"),
)
_HAS_MODRM = cython.declare(uint32_t, 1)
_IS_GROUP = cython.declare(uint32_t, 2)

_forms = cython.declare(memo.Memo)
memo.clear(cython.address(_forms))


def decode(step: cython.pointer[FlowStep], code: cython.p_const_uchar) -> cython.int:
    """Fills in the step, and returns its kind."""
    memset(step, 0, cython.sizeof(FlowStep))
    prefix_table = cython.cast(cython.p_uchar, bytes_start(_PREFIXES))
    at: uint32_t = 0
    prefixes: uint32_t = 0
    repeat: uint32_t = 0
    rex: uint32_t = 0
    while prefix_table[code[at]] and at < 15:
        prefix: uint32_t = prefix_table[code[at]]
        prefixes |= prefix
        rex = code[at] if prefix == _REX else 0
        repeat = code[at] & 3 if prefix == _REPEAT else repeat
        at += 1
    step[0].has_rex, step[0].extension_at = rex != 0, at - 1
    step[0].has_fs, step[0].may_store = prefixes & _FS != 0, True

    # All that can change the instruction's meaning goes into its form.
    form: uint64_t = prefixes & (_OPERAND_SIZE | _ADDRESS_SIZE | _LOCK) | repeat << 4 | (rex != 0)
    opcode_map: uint32_t = 0
    third_register: uint32_t = 16
    first: uint32_t = code[at]
    if first == 0x0F:
        opcode_map = 2 if code[at + 1] == 0x38 else 3 if code[at + 1] == 0x3A else 1
        at += 1 if opcode_map == 1 else 2
    elif first == 0xC5:
        opcode_map, rex, third_register = 1, ~code[at + 1] >> 5 & 4, ~code[at + 1] >> 3 & 15
        form |= first << 8 | (code[at + 1] & 7) << 16
        at += 2
    elif first in (0xC4, 0x62) or (first == 0x8F and code[at + 1] & 31 >= 8):
        opcode_map = code[at + 1] & (15 if first == 0x62 else 31)
        rex, third_register = (
            ~code[at + 1] >> 5 & 7 | code[at + 2] >> 4 & 8,
            ~code[at + 2] >> 3 & 15,
        )
        step[0].has_vex, step[0].extension_at = True, at + 1
        form |= first << 8 | (code[at + 2] & 7) << 16
        at += 4 if first == 0x62 else 3
    opcode: uint32_t = code[at]
    at += 1
    traits: uint32_t = _HAS_MODRM | _IS_GROUP
    if opcode_map < 4:
        traits = cython.cast(cython.p_uchar, bytes_start(_OPCODES))[opcode_map << 8 | opcode]
    if first == 0x62:
        traits |= _HAS_MODRM
    form |= (rex & 8) << 16 | opcode_map << 20 | cython.cast(uint64_t, opcode) << 25

    # Which of its fields hold r10's or r11's number. Whether that means those depends on the form.
    fields: uint64_t = _stolen(third_register) << 2
    if traits & _HAS_MODRM:
        modrm: uint32_t = code[at]
        base: uint32_t = modrm & 7
        step[0].detail = at
        step[0].names = 1 << third_register & 0xFF
        at += 1
        if traits & _IS_GROUP:
            is_whole: cython.bint = modrm >= 0xC0 and opcode in (0x01, 0x1E, 0xC6, 0xC7)
            form |= cython.cast(uint64_t, modrm & (0x3F if is_whole else 0x38)) << 33
        if not traits & _IS_GROUP or opcode_map:
            step[0].names |= 1 << (modrm >> 3 & 7)
        if modrm < 0xC0:
            fields |= 1 << 8
            if base == 4:
                fields |= _stolen(code[at] >> 3 & 7 | (rex & 2) << 2) << 4
                base = code[at] & 7
                at += 1
            step[0].is_relative = modrm & 0xC7 == 5
            at += 1 if modrm >> 6 == 1 else 4 if modrm >> 6 == 2 or base == 5 else 0
            step[0].may_store = base != 4 or rex & 1 != 0  # the stack holds no code
        fields |= _stolen(base | (rex & 1) << 3) | _stolen(modrm >> 3 & 7 | (rex & 4) << 1) << 6
    else:
        fields |= rex & 1
    form |= fields << 39

    answer: cython.pointer[memo.Cell] = memo.find(cython.address(_forms), form, 0, 0, 1)
    if not answer[0].owner:
        answer = _ask_iced(form, code, at)
    if not answer or at + answer[0].values[0] > 15:
        step[0].kind = steps.UNTRANSLATABLE
        return step[0].kind
    step[0].size = at + answer[0].values[0]
    step[0].kind, step[0].flags = answer[0].values[1], answer[0].values[2]
    facts: uint64_t = answer[0].values[3]
    step[0].uses_r11, step[0].sets_flags = facts & 1 != 0, facts & 2 != 0
    step[0].may_store &= facts & 4 != 0
    step[0].reads_r10, step[0].writes_r10 = facts & 8 != 0, facts & 16 != 0
    step[0].reads_flags = facts & 32 != 0
    step[0].is_lea = opcode_map == 0 and opcode == 0x8D and rex & 8 != 0
    if step[0].is_relative:
        memcpy(cython.address(step[0].distance), code + (step[0].detail + 1), 4)
        if step[0].kind == steps.PLAIN:
            step[0].kind = steps.RELATIVE
    if steps.JCC <= step[0].kind < steps.UNTRANSLATABLE:
        _finish_branch(step, code + at, opcode, prefixes & ~_OPERAND_SIZE if rex & 8 else prefixes)
    if step[0].is_relative and prefixes & _ADDRESS_SIZE:
        step[0].kind = steps.UNTRANSLATABLE
    elif prefixes & _GS or step[0].kind == steps.USES_GS:
        _consider_gs(step, code)
    return step[0].kind


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _stolen(register: uint32_t) -> uint64_t:
    return register - 9 if register in (10, 11) else 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _finish_branch(
    step: cython.pointer[FlowStep],
    immediate: cython.p_const_uchar,
    opcode: uint32_t,
    prefixes: uint32_t,
) -> cython.void:
    kind: cython.int = step[0].kind
    is_indirect: cython.bint = kind in (steps.INDIRECT_JUMP, steps.INDIRECT_CALL)
    # Intel and AMD disagree on what a 16-bit branch does.
    if prefixes & _OPERAND_SIZE or (is_indirect and prefixes & _ADDRESS_SIZE):
        step[0].kind = steps.UNTRANSLATABLE
    elif kind <= steps.CALL:
        step[0].detail = opcode & 15
        step[0].distance = cython.cast(int8_t, immediate[0])
        if opcode >> 4 == 8 or opcode >> 1 == 0x74:
            step[0].distance = cython.cast(cython.pointer[int32_t], immediate)[0]
    elif kind == steps.RETURN_AND_POP:
        step[0].distance = cython.cast(cython.pointer[uint16_t], immediate)[0]
    elif kind == steps.SYSCALL and step[0].size != 2:
        step[0].kind = steps.UNTRANSLATABLE


@cython.cfunc
def _consider_gs(step: cython.pointer[FlowStep], code: cython.p_const_uchar) -> cython.void:
    instruction = operands.decode(new_bytes(cython.cast(cython.p_char, code), 15))
    if step[0].kind == steps.USES_GS or operands.reads_gs(instruction):
        is_possible = step[0].kind < steps.JCC and operands.can_emulate_gs(instruction)
        step[0].kind = steps.USES_GS if is_possible else steps.UNTRANSLATABLE


@cython.cfunc
def _ask_iced(
    form: uint64_t, code: cython.p_const_uchar, known_size: uint32_t
) -> cython.pointer[memo.Cell]:
    """Nothing is kept for an invalid instruction, since others of its form may be valid."""
    instruction = operands.decode(new_bytes(cython.cast(cython.p_char, code), 15))
    if instruction.is_invalid or instruction.len < known_size:
        return cython.NULL
    found = branch_type(instruction)
    reads_r10, writes_r10 = operands.use_of_r10(instruction)
    answer: cython.pointer[memo.Cell] = memo.claim(cython.address(_forms), form, 0, 0, 1)
    answer[0].values[0] = instruction.len - known_size
    answer[0].values[1] = _kind(instruction)
    answer[0].values[2] = 0 if found is None else found.flags
    answer[0].values[3] = (
        operands.uses_r11(instruction)
        | (instruction.mnemonic in _FLAG_SETTERS) << 1
        | operands.may_store(instruction) << 2
        | reads_r10 << 3
        | writes_r10 << 4
        | operands.may_show_flags(instruction) << 5
    )
    return answer


def _kind(instruction: Instruction) -> int:
    if instruction.code in _KIND_OF_CODE:
        return _KIND_OF_CODE[instruction.code]
    if instruction.flow_control == FlowControl.NEXT:
        return steps.UNTRANSLATABLE if instruction.mnemonic == Mnemonic.LGS else steps.PLAIN
    if instruction.is_jcc_short_or_near:
        return steps.JCC
    if instruction.is_jcx_short or instruction.is_loop or instruction.is_loopcc:
        return steps.LOOP
    if instruction.is_jmp_short_or_near:
        return steps.JUMP
    if instruction.is_call_near:
        return steps.CALL
    if instruction.is_jmp_near_indirect:
        return steps.INDIRECT_JUMP
    return steps.INDIRECT_CALL if instruction.is_call_near_indirect else steps.UNTRANSLATABLE


def describe(code: bytes) -> tuple[int, int, bool, bool, bool, bool] | None:
    """For tests: the size, the distance, whether it is RIP-relative, and uses of r11 and r10."""
    step = cython.declare(FlowStep)
    padded: bytes = code[:15].ljust(READS_AHEAD, b"\0")
    if decode(cython.address(step), cython.cast(cython.p_uchar, padded)) == steps.UNTRANSLATABLE:
        return None
    return (
        step.size,
        step.distance,
        step.is_relative != 0,
        step.uses_r11 != 0,
        step.reads_r10 != 0,
        step.writes_r10 != 0,
    )
