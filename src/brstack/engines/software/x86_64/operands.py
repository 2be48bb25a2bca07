"""Rewrites, with iced, the rare instructions that use what the cache has taken: GS, r10 and r11."""

from typing import Any

from iced_x86 import (
    Code,
    Decoder,
    Encoder,
    Instruction,
    InstructionInfoFactory,
    MemoryOperand,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
)

from brstack.engines.software.cache import layout
from brstack.engines.software.x86_64 import templates
from brstack.engines.software.x86_64.assembler import Assembler, Template
from brstack.engines.software.x86_64.state import saved_slot

# iced exports no type for its registers.
_Register = Any

_WIDTHS = {
    "rsi": "SIL SI ESI RSI",
    "rdi": "DIL DI EDI RDI",
    **{f"r{n}": f"R{n}L R{n}W R{n}D R{n}" for n in range(8, 12)},
}
# No instruction with an explicit memory operand uses one of these without naming it.
_SPARE = {name: {getattr(Register, w) for w in widths.split()} for name, widths in _WIDTHS.items()}
_R10, _R11 = _SPARE.pop("r10"), _SPARE.pop("r11")
_READS = {OpAccess.READ, OpAccess.COND_READ}
_information = InstructionInfoFactory()
_HIGH_BYTES = {Register.AH, Register.BH, Register.CH, Register.DH}
_GS_BASE_MOVES = {Code.RDGSBASE_R64, Code.WRGSBASE_R64}
# These hand the flags to someone else, or undo what follows them.
_SEEING_FLAGS = {Mnemonic.SYSCALL, Mnemonic.HLT, Mnemonic.XBEGIN, Mnemonic.PUSHFQ, Mnemonic.PUSHF}
_encoder = Encoder(64)


def decode(code: bytes, address: int = 0) -> Instruction:
    return Decoder(64, code, ip=address).decode()


def uses_r11(instruction: Instruction) -> bool:
    return not _R11.isdisjoint(_registers(instruction))


def use_of_r10(instruction: Instruction) -> tuple[bool, bool]:
    """Whether it needs the register's value, and whether it may change it."""
    if _R10.isdisjoint(_registers(instruction)):
        return False, False
    uses = [
        each for each in _information.info(instruction).used_registers() if each.register in _R10
    ]
    # bsf and its like keep the old value where iced says that it is undefined.
    is_overwritten = instruction.mnemonic in (Mnemonic.MOV, Mnemonic.LEA, Mnemonic.POP) and all(
        each.access == OpAccess.WRITE and each.register in (Register.R10, Register.R10D)
        for each in uses
    )
    return not is_overwritten, any(each.access not in _READS for each in uses)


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
    return (
        instruction.op_count > 0
        and instruction.op0_kind >= OpKind.MEMORY_SEG_SI
        and instruction.mnemonic not in (Mnemonic.CMP, Mnemonic.TEST, Mnemonic.NOP)
    )


def may_show_flags(instruction: Instruction) -> bool:
    """Whether the program could tell what the flags were before it."""
    return bool(instruction.rflags_read) or instruction.mnemonic in _SEEING_FLAGS


def emulating_gs(instruction: Instruction) -> Template:
    """Code that does what an instruction would with the program's own GS base."""
    asm = templates.swap_in(Assembler()).restore("r10")
    borrowed = _spare_registers(instruction)[:2]
    if instruction.code in _GS_BASE_MOVES:
        code, borrowed = _gs_base_move(instruction), []
    else:
        offset, base = (getattr(Register, name.upper()) for name in borrowed)
        lea = Instruction.create_reg_mem(Code.LEA_R64_M, offset, _operand(instruction))
        asm.save(*borrowed).raw(_encode(lea))(f"mov {borrowed[1]}, gs:[PROGRAM_BASE]")
        instruction.segment_prefix = Register.NONE
        instruction.memory_base, instruction.memory_index = base, offset
        instruction.memory_index_scale = 1
        instruction.memory_displacement = instruction.memory_displ_size = 0
        code = _encode(instruction)
    asm.now(may_fault=True).raw(code).now(may_fault=False, advance=instruction.len)
    return templates.swap_out(asm.restore(*borrowed).save("r10")).finish()


def load_target_through_r11(instruction: Instruction) -> bytes:
    """Code that puts in r10 the target of a branch that names r11. It may change rcx."""
    if instruction.op0_kind == OpKind.REGISTER:
        return _load_r11(Register.R10)
    stand_in = Register.RCX if Register.R10 in _registers(instruction) else Register.R10
    if instruction.memory_base == Register.R11:
        instruction.memory_base = stand_in
    if instruction.memory_index == Register.R11:
        instruction.memory_index = stand_in
    segment = Register.FS if instruction.segment_prefix == Register.FS else Register.NONE
    load = Instruction.create_reg_mem(
        Code.MOV_R64_RM64, Register.R10, _operand(instruction, segment)
    )
    return _load_r11(stand_in) + _encode(load)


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
    saved = _slot(saved_slot("r11"))
    return _encode(Instruction.create_reg_mem(Code.MOV_R64_RM64, register, saved))


def _gs_base_move(instruction: Instruction) -> bytes:
    register, base = instruction.op0_register, _slot(layout.Slot.PROGRAM_BASE)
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


def _encode(instruction: Instruction) -> bytes:
    _encoder.encode(instruction, 0)
    return _encoder.take_buffer()
