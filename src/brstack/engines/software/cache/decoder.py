# cython: boundscheck=False
"""Decodes one block: straight code and conditional jumps, up to any other branch.

iced does the decoding. Each question put to it costs more than the rest of an instruction's
translation, so answers are kept for each opcode, and the bytes rule out most of the others.
"""

import cython
from cython.cimports.brstack.engines.software.cache import steps
from cython.cimports.brstack.engines.software.cache.steps import Step
from cython.cimports.libc.stdint import uint64_t
from iced_x86 import Code, FlowControl, Instruction, Mnemonic, Register

from brstack.arch.x86_64 import branch_type
from brstack.engines.software.cache import operands
from brstack.engines.software.cache.source import LONGEST_BLOCK, Program, Source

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
    Code.INVALID: steps.UNTRANSLATABLE,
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
_MOST_CODES = 1 << 13
_MOST_JUMPS = cython.declare(cython.int, 6)
_LAST_START = cython.declare(uint64_t, LONGEST_BLOCK - 15)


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


# For each opcode, a step with the fields that depend on nothing else; size 0 until it is met.
_known = bytearray(_MOST_CODES * cython.sizeof(Step))


@cython.cfunc
def _as_steps(storage: bytearray) -> cython.pointer[Step]:
    return cython.cast(cython.pointer[Step], cython.cast(cython.p_char, storage))


@cython.cfunc
@cython.exceptval(check=False)
def _is_prefix(byte: cython.uchar) -> cython.bint:
    return byte in (0x26, 0x2E, 0x36, 0x3E, 0x64, 0x65, 0x66, 0x67, 0xF0, 0xF2, 0xF3)


@cython.cfunc
@cython.exceptval(check=False)
def _may_name_r11(opcode: cython.p_uchar, size: cython.int, rex: cython.uchar) -> cython.bint:
    """r11 is register 3 with an extension bit, which only REX, VEX, EVEX and XOP carry."""
    if opcode[0] in (0xC4, 0xC5, 0x62, 0x8F):
        return True
    index: cython.int
    escapes: cython.int = 0 if opcode[0] != 0x0F else 2 if opcode[1] in (0x38, 0x3A) else 1
    for index in range(escapes, min(size, escapes + 3)):
        if rex & 1 and opcode[index] & 7 == 3:
            return True
        if rex & 6 and index > escapes and opcode[index] >> 3 & 7 == 3:
            return True
    return False


@cython.cfunc
@cython.exceptval(check=False)
def _may_be_relative(opcode: cython.p_uchar, size: cython.int) -> cython.bint:
    index: cython.int
    for index in range(1, size - 4):  # noqa: SIM110
        if opcode[index] & 0xC7 == 5:
            return True
    return False


@cython.final
@cython.cclass
class BlockDecoder:
    storage = cython.declare(bytearray, visibility="readonly")
    _program: Program
    _instruction: Instruction

    def __init__(self, program: Program) -> None:
        self.storage = bytearray(steps.MOST_STEPS * cython.sizeof(Step))
        self._program = program
        self._instruction = Instruction()

    def decode(self, source: Source, address: uint64_t) -> int:
        """Fills `storage` with steps and counts them. It stops short of what it cannot take."""
        code: bytes = source.code
        start: uint64_t = source.start
        volatile: cython.bint = source.volatile
        decoder = source.decoder
        decoder.position = address - start
        decoder.ip = address
        decode_out = decoder.decode_out
        instruction = self._instruction
        bytes_at: cython.p_uchar = cython.cast(cython.p_uchar, code)
        step: cython.pointer[Step] = _as_steps(self.storage)
        next_address: uint64_t = address
        count: cython.int = 0
        jumps: cython.int = _MOST_JUMPS - 1 if volatile else 0
        while count < steps.MOST_STEPS and next_address - address < _LAST_START:
            decode_out(instruction)
            self._fill(step, instruction, next_address, bytes_at + (next_address - start), source)
            if step[0].kind == steps.UNTRANSLATABLE:
                break
            count += 1
            jumps += step[0].kind == steps.JCC
            # A store may rewrite the very next instruction.
            if step[0].kind > steps.JCC or jumps == _MOST_JUMPS:
                break
            if volatile and operands.may_store(instruction):
                break
            next_address += step[0].size
            step += 1
        return count

    @cython.cfunc
    def _fill(
        self,
        step: cython.pointer[Step],
        instruction: Instruction,
        address: uint64_t,
        code: cython.p_uchar,
        source: Source,
    ) -> cython.void:
        known: cython.pointer[Step] = _as_steps(_known) + cython.cast(cython.int, instruction.code)
        if not known[0].size:
            found = branch_type(instruction)
            known[0].size = 1
            known[0].kind = _kind(instruction)
            known[0].flags = 0 if found is None else found.flags
            known[0].sets_flags = instruction.mnemonic in _FLAG_SETTERS
        step[0] = known[0]
        if step[0].kind == steps.UNTRANSLATABLE:
            return
        size: cython.int = instruction.len
        step[0].address = address
        step[0].size = size

        prefixes: cython.int = 0
        rex: cython.uchar = 0
        gs: cython.bint = False
        short_operand: cython.bint = False
        short_address: cython.bint = False
        while _is_prefix(code[prefixes]) or code[prefixes] >> 4 == 4:
            rex = code[prefixes] if code[prefixes] >> 4 == 4 else 0
            gs |= code[prefixes] == 0x65
            short_operand |= code[prefixes] == 0x66
            short_address |= code[prefixes] == 0x67
            prefixes += 1
        opcode: cython.p_uchar = code + prefixes
        gs = gs and operands.reads_gs(instruction)

        if step[0].kind >= steps.JCC:
            is_indirect = step[0].kind in (steps.INDIRECT_JUMP, steps.INDIRECT_CALL)
            # Intel and AMD disagree on what a 16-bit branch does.
            if gs or (short_operand and not rex & 8) or (short_address and is_indirect):
                step[0].kind = steps.UNTRANSLATABLE
            elif step[0].kind <= steps.CALL:
                step[0].operand = instruction.near_branch64
                step[0].detail = opcode[opcode[0] == 0x0F] & 15
            elif step[0].kind == steps.RETURN_AND_POP:
                step[0].operand = instruction.immediate16
            elif step[0].kind == steps.SYSCALL and size != 2:
                step[0].kind = steps.UNTRANSLATABLE
            return

        if _may_name_r11(opcode, size - prefixes, rex):
            step[0].uses_r11 = operands.uses_r11(instruction)
        if gs or step[0].kind == steps.USES_GS:
            possible = operands.can_emulate_gs(instruction)
            step[0].kind = steps.USES_GS if possible else steps.UNTRANSLATABLE
        elif _may_be_relative(opcode, size - prefixes) and instruction.is_ip_rel_memory_operand:
            step[0].kind = steps.RELATIVE
            step[0].operand = instruction.ip_rel_memory_address
            step[0].detail = source.decoder.get_constant_offsets(instruction).displacement_offset
            takes_address = opcode[0] == 0x8D and step[0].operand % 32 == 0
            if instruction.memory_base == Register.EIP or (
                takes_address and self._program.arms_critical_section(address, step[0].operand)
            ):
                step[0].kind = steps.UNTRANSLATABLE
