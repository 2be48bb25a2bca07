"""The pieces that translated blocks are made of.

In the cache, r11 is the thread's position in its log, behind the GS base, and r10 is scratch. The
program's values of those two are in slots. A block keeps the program's own jumps. Each writes its
number at r11, and the target's entry moves r11 on: so a branch that is not taken logs nothing.

A call is a real call, to an entry that puts the program's own return address on the stack.
A return swaps in the address of the call's landing, so the processor predicts it.
"""

from functools import cache

from brstack.engines.software.x86_64 import routines
from brstack.engines.software.x86_64.assembler import Assembler, Template
from brstack.engines.software.x86_64.routines import COMPARING, HAS_ROOM, LOOKUP, in_transit
from brstack.engines.software.x86_64.state import SPILLED, STOLEN, Fixup, Flags, Log, Pc, saved_slot

JUMP_SIZE = 5
# For RIP-relative operands. No instruction with a memory operand uses one without naming it.
BORROWED = ("rsi", "rdi", "rbp")


def swap_in(asm: Assembler) -> Assembler:
    """Gives r11 back to the program."""
    return asm("mov gs:[LOG], r11").now(log=Log.SLOT).restore("r11")


def swap_out(asm: Assembler) -> Assembler:
    return asm.save("r11")("mov r11, gs:[LOG]")


def _straight_code(suffix: str, saved: frozenset[str], log: Log) -> dict[str, Assembler]:
    parts = {
        "copy": Assembler(pc=Pc.COPIED, may_fault=True, saved=saved, log=log),
        # For an instruction that has been encoded anew, so that its length may differ.
        "rewritten": Assembler(may_fault=True, saved=saved, log=log),
        "load_r10": Assembler(saved=saved, log=log).load_r10(),
        "store_r10": Assembler(saved=saved - {"r10"}, log=log).save("r10"),
    }
    for name in BORROWED:
        parts[f"borrow_{name}"] = Assembler(saved=saved, log=log).save(name).now(may_fault=True)
        # Only an instruction that has the program's r10 at hand borrows.
        with_r10 = Assembler(saved=saved - {"r10"} | {name}, log=log)
        parts[f"give_back_{name}"] = with_r10.restore(name)
    return {name + suffix: asm for name, asm in parts.items()}


def _checking(for_calls: bool) -> Assembler:
    """Stands before an entry, for a block that sets no flags and so cannot test r11."""
    asm = Assembler()("lea r11, [r11-16]").now(pending=1)("short jmp entry")
    asm.now(saved=SPILLED)("full:").restore("rcx")("jmp ?0; way_in:")
    if for_calls:
        _call_entry(asm)
    return asm.save("rcx")(f"{HAS_ROOM}; jrcxz full").restore("rcx")("entry:")


def _call_entry(asm: Assembler) -> Assembler:
    return asm.afresh(pc=Pc.SITE, stack=8)("mov [rsp], r10").afresh(pending=1)


def _direct_branches() -> dict[str, Assembler]:
    stub = Assembler(pending=1)("lea r11, [r11+16]").now(pending=0, has_left_block=True)
    stub("mov dword gs:[STUB], ?0; jmp ?1").raw(bytes(3))(".quad ?2; .quad ?3")
    return {
        "entry": Assembler(pending=1)("lea r11, [r11+16]"),
        # Code that falls into this runs one nop, whose operand is the entry.
        "skipped_entry": Assembler().raw(b"\x0f\x1f\x80").now(pending=1)("lea r11, [r11+16]"),
        # The prefix makes room for a jump, should the block go stale.
        "patchable_entry": Assembler(pending=1)(".byte 0x2e; lea r11, [r11+16]"),
        "note": Assembler()("mov dword gs:[r11], ?0"),
        "step_back": Assembler()("lea r11, [r11-16]"),
        "jump": Assembler(pending=1)("jmp ?0"),
        "jump_committed": Assembler()("jmp ?0"),
        # Only for just before an instruction that sets every flag.
        "fast_check": Assembler()("test r11, r11; jns ?0"),
        "slow_check": _checking(for_calls=False),
        "stub": stub,
    }


def _calls_and_returns() -> dict[str, Assembler]:
    """The translator adds to a call the loading of its return address, and the call itself."""
    return {
        "call": Assembler(may_fault=True)("lea r10, [rip+?0]; mov gs:[?1], r10"),
        "indirect_call": Assembler(may_fault=True, saved=SPILLED)(
            "lea rcx, [rip+?0]; mov gs:[?1], rcx"
        ),
        "call_entry": _call_entry(Assembler()),
        "checking_call_entry": _checking(for_calls=True),
        "trampoline": Assembler(stack=8, saved=SPILLED)("mov [rsp], rcx"),
        "return": routines.plain_return(Assembler()),
        "landing": in_transit(fixup=Fixup.RETURN_ADDRESS)("mov [rsp-8], r10"),
    }


def _indirect_branches() -> dict[str, Assembler]:
    # Each sees, without flags, whether r10 is the address that it is for.
    same = "jrcxz same; jmp ?0; same:"
    return {
        # What follows loads the target into r10.
        "spill": Assembler().save("rcx").now(may_fault=True),
        "spill_after_branch": Assembler(pending=1).save("rcx"),
        "note_target": Assembler(saved=SPILLED)("mov gs:[r11+8], r10"),
        "pop": Assembler(saved=SPILLED)("lea rsp, [rsp+?0]"),
        "lookup": in_transit()(f"mov ecx, 1; {LOOKUP}"),
        "checking_lookup": in_transit()(f"{HAS_ROOM}; jrcxz full; {LOOKUP}; full:; jmp ?0"),
        "verify": in_transit()(f"mov rcx, [rip+?1]; lea rcx, [rcx+r10+?2]; {same}"),
        "verify_low": in_transit()(f"lea rcx, [r10+?1]; {same}"),
        "verify_absolute": in_transit()(f"movabs rcx, ?1; lea rcx, [rcx+r10]; {same}"),
        # rcx has the witness's address.
        "witness": in_transit()(f"mov ecx, [rcx]; lea ecx, [rcx+?1]; {same}"),
        "arrive": Assembler(saved=SPILLED, pending=1).restore("rcx"),
    }


def _counters() -> dict[str, Assembler]:
    """For `count`, in place of the entries, the notes and the checks: see counters.py."""
    parts = {}
    for suffix, add_one in (
        ("", "inc qword gs:[r11]"),
        ("_keeping_flags", "mov r10, gs:[r11]; lea r10, [r10+1]; mov gs:[r11], r10"),
    ):
        for name, asm in ("count", Assembler()), ("skipped_count", Assembler()("short jmp body")):
            asm.now(pending=1)(add_one).now(pending=0, log=Log.PUBLISHED)("mov r11d, ?0; body:")
            parts[name + suffix] = asm
    return parts | {
        "patchable_nop": Assembler(pending=1).raw(b"\x0f\x1f\x44\x00\x00"),
        "open_row": Assembler(log=Log.PUBLISHED)("mov r11d, ?0"),
        "next_counter": Assembler()("lea r11d, [r11+8]"),
        "counted_return": routines.counted_return(Assembler()),
        "check_key": in_transit()("mov ecx, ?1; cmp gs:[r11+?0], ecx; jne ?2"),
        "check_key_keeping_flags": in_transit()(
            "mov ecx, gs:[r11+?0]; lea ecx, [rcx+?3]; jrcxz same; mov ecx, ?1; jmp ?2; same:"
        ),
        "arrive_at_pair": in_transit().restore("rcx")("lea r11d, [r11+?0]"),
    }


def _clone() -> dict[str, Assembler]:
    """Makes a call that starts a task. If no supervisor stops the child, it goes on natively."""
    call = routines.system_call(Assembler(has_left_block=True))
    call("mov rcx, rax; jrcxz child; jmp ?0; child:; wrgsbase rcx")
    return {"clone": call}


def _byte_checks() -> dict[str, Assembler]:
    """Compare a block with the program's code, which may have been rewritten.

    They read whole aligned words, since a program can have the processor check alignment. The
    translator shifts out the bytes that are not the block's, just before each jump.
    """

    def checking() -> Assembler:
        return Assembler(saved=COMPARING, flags=Flags.AX)

    return {
        "begin_compare": Assembler().save("rax", "rcx")("lahf; seto al; movabs rcx, ?0"),
        "compare": checking()("movabs r10, ?1; xor r10, [rcx+?0]"),
        "if_rewritten": checking()("jne ?0"),
        "end_compare": checking()("add al, 0x7f; sahf").now(flags=Flags.LIVE).restore("rax", "rcx"),
    }


def _thread_exit() -> Assembler:
    """The slots are out of reach once the base is the program's, so it copies two of them."""
    return Assembler(pc=Pc.SLOT, log=Log.SLOT)(f"""
        mov r11, gs:[{saved_slot("r11")}]; mov [rip+?0], r11; mov r11, gs:[PC]; mov [rip+?1], r11
        mov r11, gs:[PROGRAM_BASE]; wrgsbase r11; mov r11, [rip+?0]; jmp [rip+?1]
    """)


@cache
def standard() -> dict[str, Template]:
    parts = (
        _straight_code("", STOLEN, Log.R11)
        | _straight_code("_swapped", STOLEN - {"r11"}, Log.SLOT)
        | {"swap_in": swap_in(Assembler())}
        | {"swap_out": swap_out(Assembler(saved=STOLEN - {"r11"}, log=Log.SLOT))}
        | _direct_branches()
        | _calls_and_returns()
        | _indirect_branches()
        | _counters()
        | _clone()
        | _byte_checks()
        | {"exit": _thread_exit()}
    )
    return {name: asm.finish() for name, asm in parts.items()} | {"routines": routines.assemble()}
