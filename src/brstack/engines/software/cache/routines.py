"""The code that all of a process's blocks share: what a thread does when a block cannot go on.

None of it traps or touches the program's stack, and a thread whose supervisor has died finds
its own way back to the program's code.
"""

from brstack.engines.software import syscalls
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.assembler import Assembler, Template
from brstack.engines.software.cache.layout import OUTBOX, Reason, saved_slot
from brstack.engines.software.cache.state import Flags, Log, Mend, Pc

# An indirect branch's target travels in r10, which programs seldom wait for.
SPILLED = frozenset({"r11", "r10", "rcx"})
COMPARING = frozenset({"r11", "rax", "rcx", "rdx"})
TRANSFER_SAVED = ("rdi", "rsi", "rdx", "r10")
FRAME_RIP = 168

_FRAME_FLAGS = 176
_FRAME_CS = 184
_OWNER_DIED = 0x40000000
_SCRATCH = ("rcx", "rdx", "rsi", "rdi", "r10")
_FUTEX = f"mov eax, {syscalls.FUTEX}; syscall"
_CONTROL = f"rip+origin+{layout.CONTROL}"

# The table is aligned to its size, so writing cx forms an entry's address with no flags lost.
LOOKUP = "movabs rcx, ?0; mov cx, r10w; jmp [rcx*8]"


def assemble() -> Template:
    """The one argument is the lookup table's address divided by eight."""
    asm = Assembler()("origin:")
    _service(asm)
    _entrances(asm)
    _misses(asm)
    _system_calls(asm)
    _transfer(asm)
    return asm.finish()


def _call_service(asm: Assembler, name: str, resume: str, reason: Reason) -> None:
    asm(f"mov dword gs:[STUB], @{name}_data; jmp service; {name}_data:")
    asm(f".quad {layout.PC_IN_SLOT}; .long @{resume}; .long {reason}")


def _service(asm: Assembler) -> None:
    """Publishes the log and rewinds it; then resumes, asks the supervisor, or leaves."""
    asm.afresh(pc=Pc.STUB)("service:").save("rax")
    asm("lahf; seto al; mov gs:[FLAGS], eax").now(flags=Flags.SLOT).save(*_SCRATCH)
    asm("mov gs:[LOG], r11").now(log=Log.SLOT)
    asm("""
        lea rdi, [rip+origin]; mov esi, gs:[STUB]; add rsi, rdi
        mov rax, [rsi]; cmp rax, 1; jo have_pc  # only PC_IN_SLOT overflows
        mov gs:[PC], rax
    have_pc:""").now(pc=Pc.SLOT)
    asm("mov eax, [rsi+8]; add rax, rdi; mov gs:[RESUME], rax; mov r10d, [rsi+12]")
    _classify_system_call(asm)
    _charge_time(asm)
    _publish(asm)
    _rewind(asm)
    asm(f"""
        cmp r10d, {Reason.DRAIN}; jae decide
        mov rax, gs:[HEAD]; sub rax, gs:[TAIL]
        cmp rax, {layout.OUTBOX_SIZE - layout.LARGEST_CHUNK}; jbe has_room
        cmp rax, gs:[NUDGE_AT]; jbe leave
        mov r10d, {Reason.DRAIN}; jmp decide
    has_room:
        cmp rax, gs:[NUDGE_AT]; jbe decide
        mov eax, gs:[PATIENT]; cmp gs:[NUDGED], eax; jae decide
        mov gs:[NUDGED], eax
        {_ring("nudged")}
    decide:
        cmp qword gs:[BUDGET], 0; jl leave
        cmp dword gs:[STOP], 0; jne leave
        test dword [{_CONTROL}+{layout.SUPERVISOR_LOCK}], {_OWNER_DIED}; jne leave
        cmp r10d, {Reason.DRAIN}; jb resume
    """)
    _ask(asm)
    # The supervisor may still write RESUME for a thread that is leaving, so that has its own way.
    for start, slot in ("leave:; mov dword gs:[LEFT], 1", "EXIT"), ("resume:", "RESUME"):
        asm.now(saved=frozenset({"r11", "rax", *_SCRATCH}))(start)
        asm("mov eax, gs:[FLAGS]; add al, 0x7f; sahf").restore("rax", *_SCRATCH)
        asm(f"mov r11, gs:[LOG]; jmp gs:[{slot}]")


def _classify_system_call(asm: Assembler) -> None:
    """Most system calls are no business of the supervisor's."""
    asm(f"""
        cmp r10d, {Reason.SYSCALL}; jne classified
        inc qword gs:[CALLS]
        mov eax, gs:[{saved_slot("rax")}]
        cmp eax, {syscalls.RT_SIGRETURN}; jne not_sigreturn
        cmp word [rsp+{_FRAME_CS}], 0x33; jne classified  # back to 32-bit code
        test dword [rsp+{_FRAME_FLAGS}], 0x100; jne classified  # back to single-stepping
        lea rax, [rip+sigreturn]; mov gs:[RESUME], rax
        mov rax, [rsp+{FRAME_RIP}]; mov gs:[NEXT_PC], rax
        mov r10d, {Reason.SIGRETURN}; jmp classified
    not_sigreturn:
        cmp eax, {syscalls.MMAP}; jne not_mmap
        test dword gs:[{saved_slot("r10")}], {syscalls.MAP_FIXED}; je ordinary
    not_mmap:
    """)
    for number in sorted(syscalls.WATCHED):
        asm(f"cmp eax, {number}; je classified")
    asm("ordinary:; xor r10d, r10d; classified:")


def _charge_time(asm: Assembler) -> None:
    """Leaves the TSC in rdi. A long system call has slept, and a far longer step was preempted."""
    asm(f"""
        rdtsc; shl rdx, 32; or rax, rdx; mov rdi, rax
        sub rax, gs:[STAMP]; mov gs:[STAMP], rdi
        mov rcx, gs:[LONGEST]; cmp rax, rcx; jbe charge
        shl rcx, 2; cmp rax, rcx; cmova rax, rcx
        cmp r10d, {Reason.RETURNED}; jne charge
        xor eax, eax
    charge:
        sub gs:[BUDGET], rax
    """)


def _publish(asm: Assembler) -> None:
    """Copies the log to the outbox if a sample needs it. Leaves the period's phase in rdx.

    If the thread is stopped half way, the supervisor reads the log itself and may see the
    same entries twice. It knows them by their numbers.

    The stores bypass the caches: taking back lines that another core has read is ten times slower.
    """
    asm(f"""
        mov rcx, r11; sub rcx, gs:[START]; sar rcx, 4
        mov rax, gs:[FIRST]; xor edx, edx; div qword gs:[PERIOD]; add rdx, rcx
        mov rax, gs:[EARLY_BUDGET]; cmp rax, gs:[LATE_BUDGET]; jle late
        mov rax, gs:[BUDGET]; mov gs:[EARLY_BUDGET], rax
        mov rax, gs:[FIRST]; add rax, rcx; mov gs:[EARLY_COUNT], rax
    late:
        test rcx, rcx; jle published
        cmp rdx, gs:[SKIP]; jbe published
        mov rsi, gs:[HEAD]; and esi, {layout.OUTBOX_SIZE - 1}
        add rsi, gs:[SELF]; add rsi, {OUTBOX + layout.CHUNK_HEADER}; mov gs:[CHUNK], rsi
        mov rax, gs:[FIRST]; movnti [rsi-32], rax; movnti [rsi-24], rdi; movnti [rsi-16], rcx
        mov rdi, gs:[START]; xor ecx, ecx
    copy_site:
        mov rax, gs:[rdi+8]; mov gs:[rcx+{layout.TARGETS}], rax
        mov eax, gs:[rdi]; movnti [rsi], eax
        and eax, 1; lea rcx, [rcx+rax*8]
        add rsi, 4; add rdi, 16; cmp rdi, r11; jl copy_site
        movnti [rsi], eax; add rsi, 4; and rsi, -8
        xor edi, edi; jmp copied_target
    copy_target:
        mov rax, gs:[rdi+{layout.TARGETS}]; movnti [rsi], rax; add rsi, 8; add rdi, 8
    copied_target:
        cmp rdi, rcx; jb copy_target
        mov rdi, gs:[CHUNK]; sub rsi, rdi; add rsi, {layout.CHUNK_HEADER}; movnti [rdi-8], rsi
        sfence; add gs:[HEAD], rsi
        mov rcx, r11; sub rcx, gs:[START]; sar rcx, 4
    published:
        add gs:[FIRST], rcx
    """).now(log=Log.PUBLISHED)


def _rewind(asm: Assembler) -> None:
    """Makes the log fill up just before the next sample's entries, or at their end."""
    asm(f"""
        cmp rdx, gs:[PERIOD]; jb in_period
        mov rax, rdx; xor edx, edx; div qword gs:[PERIOD]
    in_period:
        mov rax, gs:[SKIP]; sub rax, rdx; sub rax, {layout.LOG_SLACK}; jg limit
        mov rax, gs:[PERIOD]; sub rax, rdx
    limit:
        mov ecx, {layout.LOG_ENTRIES}; cmp rax, rcx; cmovg rax, rcx
        shl rax, 4; neg rax; mov gs:[START], rax; mov gs:[LOG], rax
    """).now(log=Log.SLOT)


def _ring(after: str) -> str:
    return f"""
        lock inc dword [{_CONTROL}+{layout.DOORBELL}]
        cmp dword [{_CONTROL}+{layout.SUPERVISOR_ASLEEP}], 0; je {after}
        lea rdi, [{_CONTROL}+{layout.DOORBELL}]; mov esi, 1; mov edx, 1; {_FUTEX}
    {after}:"""


def _ask(asm: Assembler) -> None:
    """Rings the doorbell, spins briefly, then sleeps. An impatient thread just leaves a note."""
    asm(f"""
        mov gs:[REQUEST], r10d
        cmp dword gs:[PATIENT], 0; je leave
        {_ring("rung")}
        mov ecx, [{_CONTROL}+{layout.SPINS}]
    spin:
        cmp dword gs:[REQUEST], 0; je answered
        pause; dec ecx; jg spin
        lock inc dword gs:[ASLEEP]
    sleep:
        mov edx, gs:[REQUEST]; test edx, edx; je answered
        test dword [{_CONTROL}+{layout.SUPERVISOR_LOCK}], {_OWNER_DIED}; jne leave
        mov rdi, gs:[SELF]; lea r10, [rdi+SECONDS]; lea rdi, [rdi+REQUEST]; xor esi, esi
        {_FUTEX}; jmp sleep
    answered:
        mov dword gs:[ASLEEP], 0
        rdtsc; mov gs:[STAMP], eax; mov gs:[STAMP+4], edx
        xor r10d, r10d; jmp decide
    """)


def _entrances(asm: Assembler) -> None:
    """Ways on to the address in the PC slot. A block's entry commits a branch, so step back."""
    asm.afresh(pc=Pc.SLOT)("enter:")
    _call_service(asm, "enter", "find", Reason.RETURNED)
    asm("find:").save("r10", "rcx")
    asm("mov ecx, gs:[MISSED_SITE]; mov gs:[r11-16], ecx; mov r10, gs:[PC]; lea r11, [r11-16]")
    asm.now(pc=Pc.R10, pending=True)("lookup:")(LOOKUP)
    asm.afresh(pc=Pc.SLOT)("to_block:; lea r11, [r11-16]").now(pending=True)("jmp gs:[BLOCK]")


def _misses(asm: Assembler) -> None:
    asm.afresh(pc=Pc.R10, saved=SPILLED, pending=True, mend=Mend.RETURN_ADDRESS)
    asm("unexpected_return:; mov [rsp-8], r10; jmp lookup").now(mend=Mend.NOTHING)
    reasons = {"miss": Reason.INDIRECT_MISS, "replaced": Reason.STALE, "full": Reason.CHECK}
    for name, reason in reasons.items():
        asm.afresh(pc=Pc.R10, saved=SPILLED, pending=True)(f"{name}:; mov gs:[PC], r10")
        asm("mov ecx, gs:[r11]; mov gs:[MISSED_SITE], rcx")
        asm.now(pc=Pc.SLOT).restore("r10", "rcx")("lea r11, [r11+16]").now(pending=False)
        _call_service(asm, name, "find", reason)
    asm.afresh(pc=Pc.RCX, saved=COMPARING, flags=Flags.AX)
    asm("rewritten:; mov gs:[PC], rcx").now(pc=Pc.SLOT)("add al, 0x7f; sahf")
    asm.now(flags=Flags.LIVE).restore("rax", "rcx", "rdx")
    _call_service(asm, "rewritten", "find", Reason.STALE)


def _system_calls(asm: Assembler) -> None:
    asm.afresh(pc=Pc.SLOT)("syscall:; mov gs:[LOG], r11").now(log=Log.SLOT)("syscall")
    asm.now(advance=2, saved=frozenset(), mend=Mend.SYSCALL)("returned:").save("r11")
    asm("mov rcx, gs:[PC]; lea rcx, [rcx+2]; mov gs:[PC], rcx").now(advance=0, mend=Mend.NOTHING)
    asm("mov r11, gs:[LOG]; jmp enter")

    asm.afresh(pc=Pc.SLOT)("sigreturn:; mov gs:[LOG], r11").now(log=Log.SLOT).save("rcx")
    asm.now(mend=Mend.SIGNAL_FRAME)
    asm(f"lea rcx, [rip+resumed]; mov [rsp+{FRAME_RIP}], rcx; syscall; ud2")
    asm.afresh(pc=Pc.NEXT_SLOT, saved=frozenset(), log=Log.SLOT)("resumed:").save("r11")
    asm("mov r11, gs:[NEXT_PC]; mov gs:[PC], r11; mov r11, gs:[LOG]; jmp enter")


def _transfer(asm: Assembler) -> None:
    """Finishes a read or write that a stop cut short, and returns the sum of both parts."""
    saved = frozenset({"r11", "rax", "rcx", *TRANSFER_SAVED})
    asm.afresh(pc=Pc.SLOT, saved=saved, log=Log.SLOT, mend=Mend.TRANSFER_AHEAD)
    asm("transfer:; syscall").now(mend=Mend.TRANSFER_RETURNED)
    asm(f"""
        mov rcx, rax; bswap rcx; movzx ecx, cl; jrcxz succeeded
        mov eax, 0
    succeeded:
        mov rcx, gs:[TRANSFERRED]; lea rcx, [rcx+rax]; mov gs:[{saved_slot("rax")}], rcx
    """).now(mend=Mend.TRANSFER_SUMMED)
    asm.restore("rax", "rcx", *TRANSFER_SAVED)("mov r11, gs:[LOG]; jmp enter")
