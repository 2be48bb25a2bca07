"""The pieces that translated blocks are made of.

In the cache, r11 is the thread's position in its log, behind the GS base. A block keeps the
program's own jumps. Before each, it writes the branch's number at r11, and the target's entry
moves r11 on: so a branch that is not taken costs one store, and logs nothing.

A call is a real call, to an entry that puts the program's own return address on the stack.
A return swaps in the address of the call's landing, so the processor predicts it.
"""

from functools import cache

from brstack.engines.software.x86_64 import routines
from brstack.engines.software.x86_64.assembler import Assembler, Template
from brstack.engines.software.x86_64.routines import BOTH, COMPARING, HAS_ROOM, LOOKUP, R10
from brstack.engines.software.x86_64.state import Fixup, Flags, Log, Pc

JUMP_SIZE = 5
# For RIP-relative operands. No instruction with a memory operand uses one without naming it.
BORROWED = ("rsi", "rdi", "rbp")

_NOTHING: frozenset[str] = frozenset()


def swap_in(asm: Assembler) -> Assembler:
    """Gives r11 back to the program."""
    return asm("mov gs:[LOG], r11").now(log=Log.SLOT).restore("r11")


def swap_out(asm: Assembler) -> Assembler:
    return asm.save("r11")("mov r11, gs:[LOG]")


def _straight_code(suffix: str, saved: frozenset[str], log: Log) -> dict[str, Assembler]:
    parts = {
        f"copy{suffix}": Assembler(pc=Pc.COPIED, may_fault=True, saved=saved, log=log),
        # For an instruction that has been encoded anew, so that its length may differ.
        f"rewritten{suffix}": Assembler(may_fault=True, saved=saved, log=log),
        f"half_loaded{suffix}": Assembler(fixup=Fixup.HALF_LOADED_ADDRESS, saved=saved, log=log),
    }
    for name in BORROWED:
        parts[f"borrow_{name}{suffix}"] = (
            Assembler(saved=saved, log=log).save(name).now(may_fault=True)
        )
        parts[f"give_back_{name}{suffix}"] = Assembler(saved=saved | {name}, log=log).restore(name)
    return parts


def _checking(asm: Assembler, for_calls: bool) -> Assembler:
    """Stands before an entry, for a block that sets no flags and so cannot test r11."""
    asm.afresh()("lea r11, [r11-16]").now(pending=True)("short jmp entry")
    asm.now(spilled=frozenset({"rcx"}))("full:").unspill("rcx")("jmp ?0; way_in:")
    if for_calls:
        _call_entry(asm)
    return asm.spill("rcx")(f"{HAS_ROOM}; jrcxz full").unspill("rcx")("entry:")


def _call_entry(asm: Assembler) -> Assembler:
    asm.afresh(pc=Pc.SITE, spilled=R10, stack=8)("mov [rsp], r10")
    return asm.afresh(spilled=R10, pending=True).unspill("r10")


def _direct_branches() -> dict[str, Assembler]:
    stub = Assembler(pending=True)("lea r11, [r11+16]").now(pending=False)
    stub("mov dword gs:[STUB], ?0; jmp ?1").raw(bytes(3))(".quad ?2; .quad ?3")
    return {
        "entry": Assembler(pending=True)("lea r11, [r11+16]"),
        # Code that falls into this runs one nop, whose operand is the entry.
        "skipped_entry": Assembler().raw(b"\x0f\x1f\x80").now(pending=True)("lea r11, [r11+16]"),
        # The prefix makes room for a jump, should the block go stale.
        "patchable_entry": Assembler(pending=True)(".byte 0x2e; lea r11, [r11+16]"),
        "note": Assembler()("mov dword gs:[r11], ?0"),
        "step_back": Assembler()("lea r11, [r11-16]"),
        "jump": Assembler(pending=True)("jmp ?0"),
        "jump_committed": Assembler()("jmp ?0"),
        # Only for just before an instruction that sets every flag.
        "fast_check": Assembler()("test r11, r11; jns ?0"),
        "slow_check": _checking(Assembler(), for_calls=False),
        "stub": stub,
    }


def _calls() -> dict[str, Assembler]:
    """Between `begin_call` and `end_call`, the translator loads the return address."""
    parts = {}
    for kind, register, spilled in ("call", "r10", R10), ("indirect_call", "rcx", BOTH):
        begin = Assembler().spill("r10") if register == "r10" else Assembler(spilled=spilled)
        begin(f"lea {register}, [rip+?0]; mov gs:[?1], {register}")
        end = Assembler(spilled=spilled, fixup=Fixup.HALF_NOTED_CALL)(f"mov gs:[?0], {register}")
        parts[f"begin_{kind}"] = begin.now(fixup=Fixup.HALF_NOTED_CALL)
        parts[f"end_{kind}"] = end.now(fixup=Fixup.NOTHING, may_fault=True)
    landing = Assembler(pc=Pc.R10, spilled=R10, pending=True, fixup=Fixup.RETURN_ADDRESS)
    return parts | {
        "call_entry": _call_entry(Assembler()),
        "checking_call_entry": _checking(Assembler(), for_calls=True),
        "trampoline": Assembler(stack=8, spilled=BOTH)("mov [rsp], rcx"),
        "landing": landing("mov [rsp-8], r10").now(fixup=Fixup.NOTHING).unspill("r10"),
    }


def _indirect_branches() -> dict[str, Assembler]:
    def arriving() -> Assembler:
        return Assembler(pc=Pc.R10, spilled=BOTH, pending=True)

    return {
        # What follows loads the target into r10.
        "spill": Assembler().spill("r10", "rcx").now(may_fault=True),
        "spill_after_branch": Assembler(pending=True).spill("r10", "rcx"),
        "note_target": Assembler(spilled=BOTH)("mov gs:[r11+8], r10"),
        "pop": Assembler(spilled=BOTH)("lea rsp, [rsp+?0]"),
        "lookup": arriving()(f"mov ecx, 1; {LOOKUP}"),
        "checking_lookup": arriving()(f"{HAS_ROOM}; jrcxz full; {LOOKUP}; full:; jmp ?0"),
        # A pad sees, without flags, whether the lookup was for its address.
        "pad": arriving()("mov rcx, [rip+?0]; lea rcx, [rcx+r10+?1]; jrcxz same; jmp ?2; same:"),
        "private_pad": arriving()("movabs rcx, ?0; lea rcx, [rcx+r10]; jrcxz same; jmp ?1; same:"),
        # rcx has the witness's address.
        "witness": arriving()("mov ecx, [rcx]; lea ecx, [rcx+?0]; jrcxz same; jmp ?1; same:"),
        "arrive": Assembler(spilled=BOTH, pending=True).unspill("r10", "rcx"),
    }


def _clone() -> dict[str, Assembler]:
    """Makes a call that starts a task. If no supervisor stops the child, it goes on natively."""
    call = Assembler()("mov gs:[LOG], r11").now(log=Log.SLOT)("syscall")
    call.now(advance=2, saved=_NOTHING, fixup=Fixup.SYSCALL)
    call("mov rcx, rax; jrcxz child; jmp ?0; child:; wrgsbase rcx")
    return {"clone": call}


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
    return leave("mov r11, gs:[PROGRAM_BASE]; wrgsbase r11; mov r11, [rip+?0]; jmp [rip+?1]")


@cache
def standard() -> dict[str, Template]:
    parts = (
        _straight_code("", frozenset({"r11"}), Log.R11)
        | _straight_code("_swapped", _NOTHING, Log.SLOT)
        | {"swap_in": swap_in(Assembler())}
        | {"swap_out": swap_out(Assembler(saved=_NOTHING, log=Log.SLOT))}
        | _direct_branches()
        | _calls()
        | _indirect_branches()
        | _clone()
        | _byte_checks()
        | {"exit": _thread_exit()}
    )
    return {name: asm.finish() for name, asm in parts.items()} | {"routines": routines.assemble()}
