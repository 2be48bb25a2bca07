"""x86's branches, typed as the kernel's LBR drivers type them."""

import iced_x86
from iced_x86 import Code, FlowControl, Mnemonic

from brstack.arch.instruction import NO_KINDS, Instruction
from brstack.arch.processors import Processor
from brstack.model.branch import BranchType
from brstack.model.filters import BranchFilter, kinds_of

_TYPE_OF_FLOW = {
    FlowControl.UNCONDITIONAL_BRANCH: BranchType.UNCOND,
    FlowControl.INDIRECT_BRANCH: BranchType.IND,
    FlowControl.CONDITIONAL_BRANCH: BranchType.COND,
    FlowControl.INDIRECT_CALL: BranchType.IND_CALL,
    FlowControl.INTERRUPT: BranchType.UNKNOWN,
}

# iced counts every change of privilege, hypercalls included, as a call or a return.
_TYPE_OF_MNEMONIC = {
    Mnemonic.CALL: BranchType.CALL,
    Mnemonic.RET: BranchType.RET,
    Mnemonic.RETF: BranchType.RET,
    Mnemonic.SYSCALL: BranchType.SYSCALL,
    Mnemonic.SYSENTER: BranchType.SYSCALL,
    Mnemonic.SYSRET: BranchType.SYSRET,
    Mnemonic.SYSRETQ: BranchType.SYSRET,
    Mnemonic.SYSEXIT: BranchType.SYSRET,
    Mnemonic.SYSEXITQ: BranchType.SYSRET,
    Mnemonic.IRET: BranchType.ERET,
    Mnemonic.IRETD: BranchType.ERET,
    Mnemonic.IRETQ: BranchType.ERET,
    Mnemonic.UIRET: BranchType.ERET,
}

_DIRECT = (BranchType.COND, BranchType.UNCOND, BranchType.CALL)
_NEAR = {*_DIRECT, BranchType.IND, BranchType.IND_CALL, BranchType.RET}
_TRANSFERS = (FlowControl.CALL, FlowControl.RETURN)
_FAR = {
    *(Code.CALL_M1616, Code.CALL_M1632, Code.CALL_M1664, Code.CALL_PTR1616, Code.CALL_PTR1632),
    *(Code.JMP_M1616, Code.JMP_M1632, Code.JMP_M1664, Code.JMP_PTR1616, Code.JMP_PTR1632),
    *(Code.RETFW, Code.RETFD, Code.RETFQ, Code.RETFW_IMM16, Code.RETFD_IMM16, Code.RETFQ_IMM16),
}


def branch_type(instruction: iced_x86.Instruction) -> BranchType | None:
    """None if it is not a branch. `int` and `int3` are UNKNOWN, which is falsy."""
    flow = instruction.flow_control
    if flow == FlowControl.NEXT:
        return None
    if flow in _TYPE_OF_FLOW:
        return _TYPE_OF_FLOW[flow]
    return _TYPE_OF_MNEMONIC.get(instruction.mnemonic)


# By opcode: an instruction's type, its kinds, whether it has a target, and whether it is far.
_traits: dict[int, tuple[BranchType | None, BranchFilter, bool, bool]] = {}


def _described(instruction: iced_x86.Instruction) -> Instruction | None:
    code = instruction.code
    if code not in _traits:
        if instruction.is_invalid:
            return None
        found, flow = branch_type(instruction), instruction.flow_control
        if found is None:
            _traits[code] = None, NO_KINDS, False, flow in _TRANSFERS
        else:
            kinds = kinds_of(found) | (BranchFilter.ANY_CALL * (flow == FlowControl.INTERRUPT))
            is_near = found in _NEAR and code not in _FAR
            _traits[code] = found, kinds, found in _DIRECT and is_near, not is_near
    found, kinds, is_direct, is_far = _traits[code]
    target = instruction.near_branch_target if is_direct else None
    return Instruction(instruction.len, found, kinds, target, is_far)


class X86:
    """Decodes 32-bit or 64-bit x86 instructions, with the iced-x86 library."""

    longest_instruction = 15

    def __init__(self, processor: Processor) -> None:
        self._bits = processor.bits
        self._formatter = iced_x86.Formatter(iced_x86.FormatterSyntax.GAS)
        self._formatter.uppercase_hex = False
        self._formatter.branch_leading_zeros = False
        self._formatter.rip_relative_addresses = True

    def decode(self, code: bytes, address: int) -> Instruction | None:
        return _described(self._first(code, address))

    def leading(self, code: bytes, address: int) -> tuple[bytearray, Instruction | None]:
        """The sizes of the first instructions that cannot branch, and then what `decode` gives."""
        sizes, plain = bytearray(), FlowControl.NEXT
        for instruction in iced_x86.Decoder(self._bits, code, ip=address):
            if instruction.flow_control != plain:
                return sizes, _described(instruction)
            sizes.append(instruction.len)
        return sizes, None

    def text(self, code: bytes, address: int) -> str:
        return self._formatter.format(self._first(code, address))

    def _first(self, code: bytes, address: int) -> iced_x86.Instruction:
        return iced_x86.Decoder(self._bits, code[: self.longest_instruction], ip=address).decode()
