"""The code that all blocks share: returns, searches, system calls, and ways in and out.

None of it traps or pushes on the program's stack, and a thread whose supervisor has died finds
its own way back to the program's code.
"""

from typing import Any

from brstack.engines.software.cache import layout
from brstack.engines.software.cache.layout import Reason
from brstack.engines.software.x86_64 import service
from brstack.engines.software.x86_64.assembler import Assembler, Template
from brstack.engines.software.x86_64.registers import ARGUMENTS
from brstack.engines.software.x86_64.state import SPILLED, STOLEN, Fixup, Flags, Log, Pc, saved_slot

COMPARING = STOLEN | {"rax", "rcx"}

# A pad follows its place, and the offset of the next pad's header in its bucket.
PAD_HEADER = 16
PAD_HASH = 0x61C88647

# Sets ecx to 1, or to 0 if the log is full, and leaves the flags alone.
HAS_ROOM = f"mov ecx, gs:[r11+{layout.ENTRY_HAS_ROOM}]"
# These need ecx to be 1. crc32 is the one hash that changes no flags.
_HASH = "crc32 ecx, r10d; lea ecx, [rcx*8]; movzx ecx, cx"
LOOKUP = f"{_HASH}; jmp gs:[rcx+{layout.RECENT_PADS}]"

_IN_TRANSIT: dict[str, Any] = {"pc": Pc.R10, "saved": SPILLED, "pending": 1}


def assemble() -> Template:
    asm = Assembler()("origin:")
    service.assemble(asm)
    _entrances(asm)
    _returns(asm)
    _search(asm)
    _misses(asm)
    _eviction(asm)
    _system_calls(asm)
    _transfer(asm)
    return asm.finish()


def _call_service(asm: Assembler, name: str, resume: str, reason: Reason) -> None:
    asm(f"mov dword gs:[STUB], @{name}_data; jmp service").align(8)(f"{name}_data:")
    asm(f".quad {service.PC_IN_SLOT}; .long @{resume}; .long {reason}")


def in_transit(**state: Any) -> Assembler:
    """For the code between an indirect branch and its target, which is in r10."""
    return Assembler(**_IN_TRANSIT, **state)


def plain_return(asm: Assembler) -> Assembler:
    """Returns to the landing of the last call whose return address ends in the same byte."""
    return _return_to_landing(_take_return_address(asm))


def counted_return(asm: Assembler) -> Assembler:
    return _return_to_landing(asm.save("rcx").now(may_fault=True)("mov r10, [rsp]"))


def system_call(asm: Assembler) -> Assembler:
    asm("mov gs:[LOG], r11").now(log=Log.SLOT).load_r10()("syscall")
    return asm.now(advance=2, saved=frozenset({"r10"}), fixup=Fixup.SYSCALL)


def _take_return_address(asm: Assembler) -> Assembler:
    return asm.save("rcx").now(may_fault=True)("mov r10, [rsp]; mov gs:[r11+8], r10")


def _return_to_landing(asm: Assembler) -> Assembler:
    asm(f"movzx ecx, r10l; mov rcx, gs:[rcx*8+{layout.LANDINGS}]; swap:; mov [rsp], rcx")
    return asm.afresh(**_IN_TRANSIT, stack=8, fixup=Fixup.RETURN_ADDRESS)("retnq")


def _entrances(asm: Assembler) -> None:
    """Ways on to the address in the PC slot. A block's entry commits a branch, so step back."""
    asm.afresh(pc=Pc.SLOT)("enter:")
    _call_service(asm, "enter", "find", Reason.RETURNED)
    asm("find:; lea r11, [r11-16]").now(pending=1).save("rcx")
    asm("mov ecx, gs:[MISSED_SITE]; mov gs:[r11], ecx; mov r10, gs:[PC]")
    asm.now(pc=Pc.R10)(f"mov ecx, 1; {LOOKUP}")
    asm.afresh(pc=Pc.SLOT)("to_block:; lea r11, [r11-16]").now(pending=1)("jmp gs:[BLOCK]")
    asm.afresh(pc=Pc.SLOT)("to_landing:; lea r11, [r11-16]").now(pending=1).save("rcx")
    asm(f"mov r10, gs:[PC]; movzx ecx, r10l; jmp gs:[rcx*8+{layout.LANDINGS}]")


def _returns(asm: Assembler) -> None:
    """A return that must check jumps here, and the processor predicts its `ret` all the same."""
    _take_return_address(asm.align(64).afresh(pc=Pc.SITE)("checking_return:"))
    _return_to_landing(asm(f"{HAS_ROOM}; jrcxz no_room"))
    asm.afresh(pc=Pc.SITE, saved=SPILLED)("no_room:; lea rcx, [rip+full_return]; jmp swap")
    asm.afresh(**_IN_TRANSIT, fixup=Fixup.RETURN_ADDRESS)
    asm("unexpected_return:; mov [rsp-8], r10").now(fixup=Fixup.NOTHING)
    asm(f"other_return:; {HAS_ROOM}; jrcxz other_full; {LOOKUP}; other_full:; jmp full")
    asm.now(fixup=Fixup.RETURN_ADDRESS)("full_return:; mov [rsp-8], r10")
    _commit(asm.now(fixup=Fixup.NOTHING))
    _call_service(asm, "full_return", "to_landing", Reason.CHECK)
    asm.afresh(**_IN_TRANSIT)(f"other_counted_return:; mov ecx, 1; {LOOKUP}")


def _search(asm: Assembler) -> None:
    """Finds a pad that the thread's own table lacks: first the module, and then the place."""
    asm.afresh(**_IN_TRANSIT)("miss:").save("rax", "rdx", "rsi")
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
    asm.now(pc=Pc.SLOT).restore("rcx")("lea r11, [r11+16]").now(pending=0)


def _misses(asm: Assembler) -> None:
    reasons = {"unknown": Reason.INDIRECT_MISS, "replaced": Reason.STALE, "full": Reason.CHECK}
    for name, reason in reasons.items():
        asm.afresh(**_IN_TRANSIT)(f"{name}:")
        _commit(asm)
        _call_service(asm, name, "find", reason)
    asm.afresh(pc=Pc.RCX, saved=COMPARING, flags=Flags.AX)
    asm("rewritten:; mov gs:[PC], rcx").now(pc=Pc.SLOT)("add al, 0x7f; sahf")
    asm.now(flags=Flags.LIVE).restore("rax", "rcx")
    _call_service(asm, "rewritten", "find", Reason.STALE)


def _eviction(asm: Assembler) -> None:
    """Gives a pair's counter to the key in ecx, and sends what it held to the supervisor."""
    scratch = "rax", "rdx", "rsi", "rdi"
    asm.afresh(**_IN_TRANSIT)("evict:").save(*scratch)("lahf; seto al").now(flags=Flags.AX)
    asm(f"""
        mov rsi, gs:[HEAD]; mov rdx, rsi; sub rdx, gs:[TAIL]
        cmp rdx, {layout.RING_SIZE - layout.LARGEST_CHUNK}; jbe can_evict
        lea rcx, [rip+full]; jmp evicted
    can_evict:
        imul edx, ecx, {layout.PAIR_HASH}; shr edx, {32 - layout.PAIR_BITS}
        lea edx, [r11+rdx*8]; add edx, gs:[TO_PAIRS]; mov rdi, gs:[rdx]
        and esi, {layout.RING_SIZE - 1}; test rdi, rdi; je claim
        mov gs:[rsi+{layout.RING}], rdx; mov gs:[rsi+{layout.RING + 8}], rdi
        mov qword gs:[rdx], 0
    """).now(fixup=Fixup.EVICTED)
    asm(f"add qword gs:[HEAD], {layout.EVICTION_SIZE}").now(fixup=Fixup.NOTHING)
    asm("""
    claim:
        mov gs:[rdx+4], ecx
        shr ecx, 1; lea rdx, [rip+origin]; add rcx, rdx
    evicted:
        add al, 0x7f; sahf
    """)
    asm.now(flags=Flags.LIVE).restore(*scratch)("jmp rcx")


def _system_calls(asm: Assembler) -> None:
    system_call(asm.afresh(pc=Pc.SLOT)("syscall:"))("returned:").save("r11")
    asm("mov rcx, gs:[PC]; lea rcx, [rcx+2]; mov gs:[PC], rcx").now(advance=0, fixup=Fixup.NOTHING)
    asm("mov r11, gs:[LOG]; jmp enter")

    asm.afresh(pc=Pc.SLOT)("sigreturn:; mov gs:[LOG], r11").now(log=Log.SLOT).save("rcx")
    asm.now(fixup=Fixup.SIGNAL_FRAME)
    asm(f"lea rcx, [rip+resumed]; mov [rsp+{service.FRAME_RIP}], rcx; syscall; ud2")
    asm.afresh(pc=Pc.NEXT_SLOT, saved=frozenset(), log=Log.SLOT)("resumed:").save("r11", "r10")
    asm("mov r11, gs:[NEXT_PC]; mov gs:[PC], r11").now(pc=Pc.SLOT)
    asm("mov qword gs:[NEXT_PC], 0; mov r11, gs:[LOG]; jmp enter")


def _transfer(asm: Assembler) -> None:
    """Finishes a system call that a stop cut short, and returns the sum of both parts."""
    saved = frozenset({"r11", "rax", "rcx", *ARGUMENTS})
    asm.afresh(pc=Pc.SLOT, saved=saved, log=Log.SLOT, fixup=Fixup.TRANSFER_AHEAD)
    asm("transfer:; syscall").now(fixup=Fixup.TRANSFER_RETURNED)
    asm(f"""
        mov rcx, rax; bswap rcx; movzx ecx, cl; jrcxz succeeded
        mov eax, 0
    succeeded:
        mov rcx, gs:[TRANSFERRED]; lea rcx, [rcx+rax]; mov gs:[{saved_slot("rax")}], rcx
    """).now(fixup=Fixup.TRANSFER_SUMMED)
    asm.restore("rax", "rcx", *ARGUMENTS).now(saved=STOLEN)("mov r11, gs:[LOG]; jmp enter")
