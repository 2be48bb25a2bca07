"""Rewrites memory operands that a plain copy would get wrong: RIP-relative ones, and GS's."""

from typing import Any

from iced_x86 import Code, Decoder, Encoder, Instruction, MemoryOperand, Mnemonic, OpKind, Register

from brstack.engines.software.cache import layout, templates
from brstack.engines.software.cache.assembler import Assembler, Template

LOW_ADDRESSES = 1 << 31

# iced exports no type for its registers.
_Register = Any

_WIDTHS = {
    "rsi": "SIL SI ESI RSI",
    "rdi": "DIL DI EDI RDI",
    **{f"r{n}": f"R{n}L R{n}W R{n}D R{n}" for n in range(8, 12)},
}
# No instruction with an explicit memory operand uses one of these without naming it.
_SPARE = {name: {getattr(Register, w) for w in widths.split()} for name, widths in _WIDTHS.items()}
_R11 = _SPARE.pop("r11")
_HIGH_BYTES = {Register.AH, Register.BH, Register.CH, Register.DH}
_GS_BASE_MOVES = {Code.RDGSBASE_R64, Code.WRGSBASE_R64}
_encoder = Encoder(64)


def decode(code: bytes, address: int) -> Instruction:
    return Decoder(64, code, ip=address).decode()


def uses_r11(instruction: Instruction) -> bool:
    return not _R11.isdisjoint(_registers(instruction))


def reads_gs(instruction: Instruction) -> bool:
    """Whether a GS prefix has any effect."""
    kinds = map(instruction.op_kind, range(instruction.op_count))
    return (
        instruction.segment_prefix == Register.GS
        and instruction.mnemonic not in (Mnemonic.LEA, Mnemonic.NOP)
        and any(kind >= OpKind.MEMORY_SEG_SI for kind in kinds)
    )


def can_emulate_gs(instruction: Instruction) -> bool:
    if instruction.code in _GS_BASE_MOVES:
        return True
    kinds = map(instruction.op_kind, range(instruction.op_count))
    return (
        OpKind.MEMORY in kinds
        and not instruction.is_vsib
        and instruction.mnemonic != Mnemonic.XLATB
        and not (instruction.is_stack_instruction and instruction.memory_base == Register.RSP)
        and not instruction.is_ip_rel_memory_operand
        and "moffs" not in instruction.op_code().instruction_string
        and len(_spare_registers(instruction)) >= 2
    )


def may_store(instruction: Instruction) -> bool:
    """Whether it may write to memory other than the stack."""
    return (
        instruction.op_count > 0
        and instruction.op0_kind >= OpKind.MEMORY_SEG_SI
        and instruction.memory_base != Register.RSP
        and instruction.mnemonic not in (Mnemonic.CMP, Mnemonic.TEST, Mnemonic.NOP)
    )


def without_register(instruction: Instruction) -> bytes | None:
    """The instruction with its RIP-relative operand made absolute, if x86 can say that."""
    address = instruction.ip_rel_memory_address
    if instruction.code == Code.LEA_R64_M:
        register = instruction.op0_register
        return _encode(Instruction.create_reg_u64(Code.MOV_R64_IMM64, register, address))
    if address >= LOW_ADDRESSES:
        return None
    instruction.memory_base = Register.NONE
    instruction.memory_displ_size = 8
    return _encode(instruction)


def through_r11(instruction: Instruction) -> bytes | None:
    """The instruction with r11 in place of its RIP-relative operand, if r11 is free for that."""
    used = _registers(instruction)
    if not (_R11.isdisjoint(used) and _HIGH_BYTES.isdisjoint(used)):
        return None
    return _with_operand(instruction, Register.R11)


def through_spare_registers(instruction: Instruction) -> Template:
    """The general way to reach a far or GS operand. It is slow to make, and seldom needed."""
    asm = templates.swap_in(Assembler())
    borrowed = _spare_registers(instruction)[:2]
    if instruction.code in _GS_BASE_MOVES:
        code, borrowed = _gs_base_move(instruction), []
    elif instruction.is_ip_rel_memory_operand:
        borrowed = borrowed[:1]
        asm.save(*borrowed)(f"movabs {borrowed[0]}, {instruction.ip_rel_memory_address}")
        code = _with_operand(instruction, getattr(Register, borrowed[0].upper()))
    else:
        offset, base = (getattr(Register, name.upper()) for name in borrowed)
        lea = Instruction.create_reg_mem(Code.LEA_R64_M, offset, _operand(instruction))
        asm.save(*borrowed).raw(_encode(lea))(f"mov {borrowed[1]}, gs:[PROGRAM_GS]")
        instruction.segment_prefix = Register.NONE
        code = _with_operand(instruction, base, offset)
    asm.now(may_fault=True).raw(code).now(may_fault=False, advance=instruction.len)
    return templates.swap_out(asm.restore(*borrowed)).finish()


def load_target(instruction: Instruction) -> bytes:
    """Code that puts an indirect branch's target in r10. It may also change rcx."""
    if instruction.op0_kind == OpKind.REGISTER:
        if instruction.op0_register == Register.R11:
            return _load_r11(Register.R10)
        register = instruction.op0_register
        return _encode(Instruction.create_reg_reg(Code.MOV_R64_RM64, Register.R10, register))
    before = b""
    if instruction.is_ip_rel_memory_operand:
        address = instruction.ip_rel_memory_address
        before = _encode(Instruction.create_reg_u64(Code.MOV_R64_IMM64, Register.R10, address))
        _set_operand(instruction, Register.R10)
    elif uses_r11(instruction):
        stand_in = Register.R10 if Register.RCX in _registers(instruction) else Register.RCX
        before = _load_r11(stand_in)
        if instruction.memory_base == Register.R11:
            instruction.memory_base = stand_in
        if instruction.memory_index == Register.R11:
            instruction.memory_index = stand_in
    segment = Register.FS if instruction.segment_prefix == Register.FS else Register.NONE
    operand = _operand(instruction, segment)
    return before + _encode(Instruction.create_reg_mem(Code.MOV_R64_RM64, Register.R10, operand))


def _registers(instruction: Instruction) -> list[_Register]:
    named = map(instruction.op_register, range(instruction.op_count))
    return [instruction.memory_base, instruction.memory_index, *named]


def _spare_registers(instruction: Instruction) -> list[str]:
    used = _registers(instruction)
    names = _SPARE if _HIGH_BYTES.isdisjoint(used) else ("rsi", "rdi")
    return [name for name in names if _SPARE[name].isdisjoint(used)]


def _slot(offset: int) -> MemoryOperand:
    return MemoryOperand(displ=offset, displ_size=8, seg=Register.GS)


def _load_r11(register: _Register) -> bytes:
    saved = _slot(layout.saved_slot("r11"))
    return _encode(Instruction.create_reg_mem(Code.MOV_R64_RM64, register, saved))


def _gs_base_move(instruction: Instruction) -> bytes:
    register, base = instruction.op0_register, _slot(layout.Slot.PROGRAM_GS)
    if instruction.code == Code.RDGSBASE_R64:
        return _encode(Instruction.create_reg_mem(Code.MOV_R64_RM64, register, base))
    return _encode(Instruction.create_mem_reg(Code.MOV_RM64_R64, base, register))


def _operand(instruction: Instruction, segment: _Register = Register.NONE) -> MemoryOperand:
    displacement = (instruction.memory_displacement + (1 << 63)) % (1 << 64) - (1 << 63)
    return MemoryOperand(
        instruction.memory_base,
        instruction.memory_index,
        instruction.memory_index_scale,
        displacement,
        instruction.memory_displ_size,
        seg=segment,
    )


def _set_operand(
    instruction: Instruction, base: _Register, index: _Register = Register.NONE
) -> None:
    instruction.memory_base = base
    instruction.memory_index = index
    instruction.memory_index_scale = 1
    instruction.memory_displacement = 0
    instruction.memory_displ_size = 0


def _with_operand(
    instruction: Instruction, base: _Register, index: _Register = Register.NONE
) -> bytes:
    _set_operand(instruction, base, index)
    return _encode(instruction)


def _encode(instruction: Instruction) -> bytes:
    _encoder.encode(instruction, 0)
    return _encoder.take_buffer()
