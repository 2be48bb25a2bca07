"""The pieces that translated blocks are made of.

A block keeps the program's own jumps. Before each, it writes the branch's number at r11, and the
target's entry moves r11 on: so a branch that is not taken costs one store, and logs nothing.

A call is a real call, to a trampoline that puts the program's own return address on the stack.
A return swaps in the address of the call's landing, so the processor predicts it.
"""

from functools import cache

from brstack.engines.software.cache import layout, routines
from brstack.engines.software.cache.assembler import Assembler, Template
from brstack.engines.software.cache.routines import COMPARING, LOOKUP, SPILLED
from brstack.engines.software.cache.state import Flags, Log, Mend, Pc

JUMP_SIZE = 5

_NOTHING: frozenset[str] = frozenset()
# Tests the sign of rcx without touching the flags.
_IF_FULL = "bswap rcx; movzx ecx, cl; jrcxz full"


def swap_in(asm: Assembler) -> Assembler:
    """Gives r11 back to the program."""
    return asm("mov gs:[LOG], r11").now(log=Log.SLOT).restore("r11")


def swap_out(asm: Assembler) -> Assembler:
    return asm.save("r11")("mov r11, gs:[LOG]")


def _straight_code() -> dict[str, Assembler]:
    return {
        "copy": Assembler(pc=Pc.COPIED, may_fault=True),
        "copy_swapped": Assembler(pc=Pc.COPIED, may_fault=True, saved=_NOTHING, log=Log.SLOT),
        "swap_in": swap_in(Assembler()),
        "swap_out": swap_out(Assembler(saved=_NOTHING, log=Log.SLOT)),
        # For an instruction that iced has encoded anew, so that its length may differ.
        "rewritten": Assembler(may_fault=True),
        "borrow": Assembler()("mov gs:[LOG], r11").now(log=Log.SLOT, may_fault=True)(
            "movabs r11, ?0"
        ),
        "give_back": Assembler(log=Log.SLOT)("mov r11, gs:[LOG]"),
    }


def _direct_branches() -> dict[str, Assembler]:
    stub = Assembler(pending=True)("lea r11, [r11+16]").now(pending=False)
    stub("mov dword gs:[STUB], ?0; jmp ?1").raw(bytes(3))(".quad ?2; .quad ?3")
    # Stands before an entry, for blocks that set no flags and so cannot test r11.
    slow_check = Assembler(pending=True).save("rcx")(f"lea rcx, [r11+16]; {_IF_FULL}")
    slow_check(f"mov rcx, gs:[{layout.saved_slot('rcx')}]; jmp ?1; full:")
    slow_check.restore("rcx")("jmp ?0")
    return {
        # The prefix makes room for a jump, should the block go stale.
        "entry": Assembler(pending=True)(".byte 0x2e; lea r11, [r11+16]"),
        "note": Assembler()("mov dword gs:[r11], ?0"),
        "step_back": Assembler()("lea r11, [r11-16]"),
        "jump": Assembler(pending=True)("jmp ?0"),
        "jump_committed": Assembler()("jmp ?0"),
        # Only for just before an instruction that sets every flag.
        "fast_check": Assembler()("test r11, r11; jns ?0"),
        "slow_check": slow_check,
        "stub": stub,
    }


def _return(checks: bool) -> Assembler:
    asm = Assembler().save("r10", "rcx")(f"mov rcx, r11; {_IF_FULL}" * checks)
    asm.now(may_fault=True)("movzx ecx, byte [rsp]")
    asm(f"mov ecx, gs:[rcx*4+{layout.RETURNS}]; lea r10, [rip+?0]; lea rcx, [rcx+r10]")
    asm("mov r10, [rsp]").now(may_fault=False)("mov gs:[r11+8], r10; mov [rsp], rcx")
    asm.now(pc=Pc.R10, pending=True, stack=8, mend=Mend.RETURN_ADDRESS)("retnq")
    if checks:
        asm.afresh(saved=SPILLED)("full:").restore("r10", "rcx")("jmp ?1")
    return asm


def _calls_and_returns() -> dict[str, Assembler]:
    call = "mov dword gs:[?0], ?1; call ?2"
    far_address = Assembler(stack=8)("lea rsp, [rsp+8]").now(stack=0)("push qword [rip+?0]")
    landing = Assembler(pc=Pc.R10, saved=SPILLED, pending=True, mend=Mend.RETURN_ADDRESS)
    return {
        "call": Assembler(may_fault=True)(call),
        "call_spilled": Assembler(may_fault=True, saved=SPILLED)(call),
        "low_return_address": Assembler(stack=8)("mov qword [rsp], ?0"),
        "high_return_address": far_address,
        "spilled_return_address": Assembler(stack=8, saved=SPILLED)(
            "movabs rcx, ?0; mov [rsp], rcx"
        ),
        "return": _return(checks=False),
        "checking_return": _return(checks=True),
        "landing": landing("mov [rsp-8], r10"),
    }


def _indirect_branches() -> dict[str, Assembler]:
    def arriving() -> Assembler:
        return Assembler(pc=Pc.R10, saved=SPILLED, pending=True)

    # Compares without flags: ?0 is minus the address that this pad is for.
    compare = "movabs rcx, ?0; lea rcx, [rcx+r10]; jrcxz same; jmp ?1; same:"
    witness = Assembler(saved=SPILLED, pending=True)("movabs r10, ?2; mov r10, [r10]")
    witness("movabs rcx, ?0; lea rcx, [rcx+r10]; jrcxz same; movabs r10, ?3; jmp ?1; same:")
    return {
        # What follows loads the target into r10.
        "spill": Assembler().save("r10", "rcx").now(may_fault=True),
        "note_target": Assembler(saved=SPILLED)("mov gs:[r11+8], r10"),
        "pop": Assembler(saved=SPILLED)("lea rsp, [rsp+?0]"),
        "lookup": arriving()(LOOKUP),
        "checking_lookup": arriving()(f"lea rcx, [r11+16]; {_IF_FULL}; {LOOKUP}; full:; jmp ?1"),
        "pad": arriving()(compare),
        "witness": witness,
        "arrive": Assembler(saved=SPILLED, pending=True).restore("r10", "rcx"),
    }


def _byte_checks() -> dict[str, Assembler]:
    """Compare a block with the program's code, which may have been rewritten."""

    def checking() -> Assembler:
        return Assembler(saved=COMPARING, flags=Flags.AX)

    begin = Assembler().save("rax", "rcx", "rdx")("lahf; seto al; movabs rcx, ?0")
    end = checking()("add al, 0x7f; sahf").now(flags=Flags.LIVE).restore("rax", "rcx", "rdx")
    return {
        "begin_compare": begin,
        "compare_8": checking()("movabs rdx, ?1; cmp [rcx+?0], rdx; jne ?2"),
        "compare_4": checking()("cmp dword [rcx+?0], ?1; jne ?2"),
        "compare_1": checking()("movzx edx, byte [rcx+?0]; cmp edx, ?1; jne ?2"),
        "end_compare": end,
    }


def _thread_exit() -> Assembler:
    leave = Assembler(pc=Pc.SLOT, log=Log.SLOT)
    return leave("mov r11, gs:[PROGRAM_GS]; wrgsbase r11; mov r11, [rip+?0]; jmp [rip+?1]")


@cache
def standard() -> dict[str, Template]:
    parts = (
        _straight_code()
        | _direct_branches()
        | _calls_and_returns()
        | _indirect_branches()
        | _byte_checks()
        | {"exit": _thread_exit()}
    )
    return {name: asm.finish() for name, asm in parts.items()} | {"routines": routines.assemble()}
