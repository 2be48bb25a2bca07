"""The code that all blocks share: returns, searches, system calls, and ways in and out.

None of it traps or pushes on the program's stack, and a thread whose supervisor has died finds
its own way back to the program's code.
"""

from brstack.engines.software.cache import layout
from brstack.engines.software.cache.layout import Reason
from brstack.engines.software.x86_64 import service
from brstack.engines.software.x86_64.assembler import Assembler, Template
from brstack.engines.software.x86_64.state import Fixup, Flags, Log, Pc, saved_slot

# An indirect branch's target travels in r10, which programs seldom wait for.
R10 = frozenset({"r10"})
BOTH = frozenset({"r10", "rcx"})
COMPARING = frozenset({"r11", "rax", "rcx", "rdx"})
TRANSFER_SAVED = ("rdi", "rsi", "rdx", "r10")

# A pad follows its place, and the offset of the next pad's header in its bucket.
PAD_HEADER = 16
PAD_HASH = 0x61C88647

# Sets ecx to 1, or to 0 if the log is full, and leaves the flags alone.
HAS_ROOM = f"mov ecx, gs:[r11+{layout.ENTRY_HAS_ROOM}]"
# These need ecx to be 1. crc32 is the one hash that changes no flags.
_HASH = "crc32 ecx, r10d; lea ecx, [rcx*8]; movzx ecx, cx"
LOOKUP = f"{_HASH}; jmp gs:[rcx+{layout.RECENT_PADS}]"


def assemble() -> Template:
    asm = Assembler()("origin:")
    service.assemble(asm)
    _entrances(asm)
    _returns(asm)
    _search(asm)
    _misses(asm)
    _system_calls(asm)
    _transfer(asm)
    return asm.finish()


def _call_service(asm: Assembler, name: str, resume: str, reason: Reason) -> None:
    asm(f"mov dword gs:[STUB], @{name}_data; jmp service; {name}_data:")
    asm(f".quad {service.PC_IN_SLOT}; .long @{resume}; .long {reason}")


def _entrances(asm: Assembler) -> None:
    """Ways on to the address in the PC slot. A block's entry commits a branch, so step back."""
    asm.afresh(pc=Pc.SLOT)("enter:")
    _call_service(asm, "enter", "find", Reason.RETURNED)
    asm("find:; lea r11, [r11-16]").now(pending=True).spill("r10", "rcx")
    asm("mov ecx, gs:[MISSED_SITE]; mov gs:[r11], ecx; mov r10, gs:[PC]")
    asm.now(pc=Pc.R10)(f"lookup:; mov ecx, 1; {LOOKUP}")
    asm.afresh(pc=Pc.SLOT)("to_block:; lea r11, [r11-16]").now(pending=True)("jmp gs:[BLOCK]")
    asm.afresh(pc=Pc.SLOT)("to_landing:; lea r11, [r11-16]").now(pending=True).spill("r10")
    asm("mov r10, gs:[PC]; jmp gs:[BLOCK]")


def _returns(asm: Assembler) -> None:
    """Every return jumps to one of these, and the processor predicts their `ret` all the same."""
    for name in "return", "checking_return":
        asm.align(64).afresh(pc=Pc.SITE)(f"{name}:").spill("r10", "rcx").now(may_fault=True)
        asm("mov r10, [rsp]").now(may_fault=False)
        asm(f"""
            mov gs:[r11+8], r10; movzx ecx, r10l; mov rcx, gs:[rcx*8+{layout.RETURN_ADDRESSES}]
            not rcx; lea rcx, [rcx+r10+1]; jrcxz {name}_expected
            lea rcx, [rip+unexpected_return]; short jmp {name}_go
        """)
        if name == "checking_return":
            asm(f"""
            full_return_ahead:
                movzx ecx, r10l; mov rcx, gs:[rcx*8+{layout.LANDINGS}]; mov gs:[BLOCK], rcx
                lea rcx, [rip+full_return]; short jmp {name}_go
            {name}_expected:
                {HAS_ROOM}; jrcxz full_return_ahead
            """)
        else:
            asm(f"{name}_expected:")
        asm(f"movzx ecx, r10l; mov rcx, gs:[rcx*8+{layout.LANDINGS}]; {name}_go:")
        asm.now(may_fault=True)("mov [rsp], rcx").now(may_fault=False)
        asm.now(pc=Pc.R10, pending=True, stack=8, fixup=Fixup.RETURN_ADDRESS)
        asm.unspill("rcx")("retnq")
    landed = {"pc": Pc.R10, "spilled": R10, "pending": True, "fixup": Fixup.RETURN_ADDRESS}
    asm.afresh(**landed)("unexpected_return:; mov [rsp-8], r10").now(fixup=Fixup.NOTHING)
    asm.spill("rcx")(f"{HAS_ROOM}; jrcxz no_room; {LOOKUP}; no_room:; jmp full")
    asm.afresh(**landed)("full_return:; mov [rsp-8], r10").now(fixup=Fixup.NOTHING).spill("rcx")
    _commit(asm)
    _call_service(asm, "full_return", "to_landing", Reason.CHECK)


def _search(asm: Assembler) -> None:
    """Finds a pad that the thread's own table lacks: first the module, and then the place."""
    asm.afresh(pc=Pc.R10, spilled=BOTH, pending=True)("miss:").save("rax", "rdx", "rsi")
    asm("lahf; seto al").now(flags=Flags.AX)
    asm(f"""
        lea rsi, [rip+origin+{layout.RANGES}]; mov ecx, [rsi]
    next_range:
        sub ecx, {layout.RANGE_SIZE}; jle not_found
        cmp r10, [rsi+rcx]; jb next_range; cmp r10, [rsi+rcx+8]; jae next_range
        mov rdx, [rsi+rcx+16]; add rdx, r10
        mov rcx, rdx; shr rcx, 40; add ecx, edx; imul ecx, ecx, {PAD_HASH}
        shr ecx, {32 - layout.PAD_BUCKET_BITS}
        lea rsi, [rip+origin]; mov ecx, [rsi+rcx*4+{layout.PAD_BUCKETS}]
    next_pad:
        test ecx, ecx; je not_found
        cmp rdx, [rsi+rcx]; je found
        mov ecx, [rsi+rcx+8]; jmp next_pad
    not_found:
        lea rcx, [rip+unknown]; jmp searched
    found:
        lea rdx, [rsi+rcx+{PAD_HEADER}]; mov ecx, 1; {_HASH}
        mov gs:[rcx+{layout.RECENT_PADS}], rdx; mov rcx, rdx
    searched:
        add al, 0x7f; sahf
    """)
    asm.now(flags=Flags.LIVE).restore("rax", "rdx", "rsi")("jmp rcx")


def _commit(asm: Assembler) -> None:
    """Finishes an indirect branch whose target is in r10, and puts that in the PC slot."""
    asm("mov gs:[PC], r10; mov ecx, gs:[r11]; mov gs:[MISSED_SITE], rcx")
    asm.now(pc=Pc.SLOT).unspill("r10", "rcx")("lea r11, [r11+16]").now(pending=False)


def _misses(asm: Assembler) -> None:
    reasons = {"unknown": Reason.INDIRECT_MISS, "replaced": Reason.STALE, "full": Reason.CHECK}
    for name, reason in reasons.items():
        asm.afresh(pc=Pc.R10, spilled=BOTH, pending=True)(f"{name}:")
        _commit(asm)
        _call_service(asm, name, "find", reason)
    asm.afresh(pc=Pc.RCX, saved=COMPARING, flags=Flags.AX)
    asm("rewritten:; mov gs:[PC], rcx").now(pc=Pc.SLOT)("add al, 0x7f; sahf")
    asm.now(flags=Flags.LIVE).restore("rax", "rcx", "rdx")
    _call_service(asm, "rewritten", "find", Reason.STALE)


def _system_calls(asm: Assembler) -> None:
    asm.afresh(pc=Pc.SLOT)("syscall:; mov gs:[LOG], r11").now(log=Log.SLOT)("syscall")
    asm.now(advance=2, saved=frozenset(), fixup=Fixup.SYSCALL)("returned:").save("r11")
    asm("mov rcx, gs:[PC]; lea rcx, [rcx+2]; mov gs:[PC], rcx").now(advance=0, fixup=Fixup.NOTHING)
    asm("mov r11, gs:[LOG]; jmp enter")

    asm.afresh(pc=Pc.SLOT)("sigreturn:; mov gs:[LOG], r11").now(log=Log.SLOT).save("rcx")
    asm.now(fixup=Fixup.SIGNAL_FRAME)
    asm(f"lea rcx, [rip+resumed]; mov [rsp+{service.FRAME_RIP}], rcx; syscall; ud2")
    asm.afresh(pc=Pc.NEXT_SLOT, saved=frozenset(), log=Log.SLOT)("resumed:").save("r11")
    asm("mov r11, gs:[NEXT_PC]; mov gs:[PC], r11; mov r11, gs:[LOG]; jmp enter")


def _transfer(asm: Assembler) -> None:
    """Finishes a read or write that a stop cut short, and returns the sum of both parts."""
    saved = frozenset({"r11", "rax", "rcx", *TRANSFER_SAVED})
    asm.afresh(pc=Pc.SLOT, saved=saved, log=Log.SLOT, fixup=Fixup.TRANSFER_AHEAD)
    asm("transfer:; syscall").now(fixup=Fixup.TRANSFER_RETURNED)
    asm(f"""
        mov rcx, rax; bswap rcx; movzx ecx, cl; jrcxz succeeded
        mov eax, 0
    succeeded:
        mov rcx, gs:[TRANSFERRED]; lea rcx, [rcx+rax]; mov gs:[{saved_slot("rax")}], rcx
    """).now(fixup=Fixup.TRANSFER_SUMMED)
    asm.restore("rax", "rcx", *TRANSFER_SAVED)("mov r11, gs:[LOG]; jmp enter")
