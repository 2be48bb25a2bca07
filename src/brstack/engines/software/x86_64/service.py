"""The routine that a thread calls when a block cannot go on.

It publishes the log and rewinds it. Then it resumes, asks the supervisor, or leaves the cache.
"""

import errno
import mmap
import resource

from brstack.engines.software.cache import layout
from brstack.engines.software.cache.layout import RING, Reason
from brstack.engines.software.x86_64 import stack_walk, syscalls
from brstack.engines.software.x86_64.assembler import Assembler
from brstack.engines.software.x86_64.state import STOLEN, Flags, Log, Pc, saved_slot

# A stub calls the service, and ends in data: the program's place, where to resume, and the reason.
STUB_SIZE = 40
STUB_COMMITTED = 4
STUB_DATA = 24
PC_IN_SLOT = 0

FRAME_RIP = 168
_FRAME_FLAGS = 176
_FRAME_CS = 184
_OWNER_DIED = 0x40000000
_SCRATCH = ("rcx", "rdx", "rsi", "rdi")
_FUTEX = f"mov eax, {syscalls.FUTEX}; syscall"
_CONTROL = f"rip+origin+{layout.CONTROL}"
_NUMBER, _FIRST, _SECOND, _THIRD, _FOURTH = (
    f"gs:[{saved_slot(name)}]" for name in ("rax", "rdi", "rsi", "rdx", "r10")
)
# Leaves in rcx the ticks since the last stamp, less any for which the thread was preempted.
_RESTAMP = """
    rdtsc; shl rdx, 32; or rax, rdx; mov rcx, rax; sub rcx, gs:[STAMP]; mov gs:[STAMP], rax
    cmp rcx, gs:[LONGEST]; cmova rcx, gs:[LONGEST]"""
_WAKE_ATTEMPTS = 4
_SHORT_NAP_NS, _LONG_NAP_NS = 2_000_000, 50_000_000


def assemble(asm: Assembler) -> None:
    asm.afresh(pc=Pc.STUB)("service:").save("rax")
    asm("lahf; seto al; mov gs:[FLAGS], eax").now(flags=Flags.SLOT)
    _lap(asm)
    asm.save(*_SCRATCH)
    asm("mov gs:[LOG], r11").now(log=Log.SLOT)
    asm(f"""
        lea rdi, [rip+origin]; mov esi, gs:[STUB]; add rsi, rdi
        mov rax, [rsi]; test rax, rax; je have_pc
        mov rcx, rax; shr rcx, {layout.MODULE_SHIFT}; add ecx, ecx
        shl rax, {64 - layout.MODULE_SHIFT}; shr rax, {64 - layout.MODULE_SHIFT}
        add rax, [rdi+rcx*8+{layout.BIASES}]; movabs rcx, {layout.HEADROOM}; sub rax, rcx
        mov gs:[PC], rax
    have_pc:""").now(pc=Pc.SLOT)
    asm("mov eax, [rsi+8]; add rax, rdi; mov gs:[RESUME], rax; mov r10d, [rsi+12]")
    _classify_system_call(asm)
    _notice_interruption(asm)
    _charge_time(asm)
    _end_system_call(asm)
    asm("cmp dword gs:[COUNTS], 0; jne stamped")  # it has no log, and r11 must come back as it was
    stack_walk.assemble(asm, _RESTAMP)
    _publish(asm)
    _rewind(asm)
    asm(f"cmp r10d, {Reason.RETURNED}; jne stamped")
    _stamp(asm)
    asm(f"""
        cmp r10d, {Reason.DRAIN}; jae decide
        mov rax, gs:[HEAD]; sub rax, gs:[TAIL]
        cmp rax, {layout.RING_SIZE - layout.LARGEST_CHUNK}; jbe has_room
        mov r10d, {Reason.DRAIN}; jmp decide
    has_room:
        cmp rax, {layout.RING_SIZE // 2}; jbe decide
        mov eax, gs:[MAY_CALL]; cmp gs:[NUDGED], eax; jae decide
        xchg gs:[NUDGED], eax
        {_wake_supervisor("nudged")}
    decide:
        cmp dword gs:[STOP], 0; jne leave
        test dword [{_CONTROL}+{layout.SUPERVISOR_LOCK}], {_OWNER_DIED}; jne leave
        cmp r10d, {Reason.DRAIN}; jae ask
        cmp qword gs:[BUDGET], 0; jg resume
        mov r10d, {Reason.EXPIRED}
    ask:
    """)
    _ask(asm)
    # The supervisor may still write RESUME for a thread that is leaving, so that has its own way.
    for start, slot in ("leave:; mov dword gs:[LEFT], 1", "EXIT"), ("resume:", "RESUME"):
        asm.now(saved=STOLEN | {"rax", *_SCRATCH})(start)
        asm("mov eax, gs:[FLAGS]; add al, 0x7f; sahf").restore("rax", *_SCRATCH).load_r10()
        asm(f"mov r11, gs:[LOG]; jmp gs:[{slot}]")


def _lap(asm: Assembler) -> None:
    """Between samples, a full log need only be counted."""
    asm(f"""
        lea rax, [rip+origin]; mov r10d, gs:[STUB]; add r10, rax
        cmp dword [r10+12], {Reason.CHECK}; jne no_lap
        mov r10d, [r10+8]; add r10, rax
        mov rax, gs:[FIRST]; cmp rax, gs:[LAPS_END]; jae no_lap
        add rax, {layout.LOG_ENTRIES}; mov gs:[FIRST], rax
    """).now(pending=-layout.LOG_ENTRIES)
    asm(f"sub r11, {layout.LOG_ENTRIES * layout.ENTRY_SIZE}").now(pending=0)
    asm("mov eax, gs:[FLAGS]; add al, 0x7f; sahf").restore("rax")("jmp r10")
    asm.now(saved=STOLEN | {"rax"})("no_lap:")


def _classify_system_call(asm: Assembler) -> None:
    """Most system calls are no business of the supervisor's. rdi is the start of the code.

    The stub's place to resume, if it has one, is where its block can start a task by itself.
    """
    asm(f"""
        cmp r10d, {Reason.SYSCALL}; jne classified
        lea rcx, [rip+syscall]; mov gs:[RESUME], rcx; mov rdx, rax
        mov eax, {_NUMBER}; lea ecx, [rax+1]; mov gs:[CALL], rcx
    """)
    cases = dict.fromkeys(syscalls.WATCHED, "classified")
    cases |= dict.fromkeys(syscalls.SETTING_USER, "reported")
    cases |= dict.fromkeys(syscalls.EXECUTING, "is_exec")
    cases |= {
        syscalls.RT_SIGRETURN: "is_sigreturn",
        syscalls.FORK: "starts_task",
        syscalls.VFORK: "starts_task",
        syscalls.CLONE: "is_clone",
        syscalls.CLONE3: "is_clone3",
        syscalls.MMAP: "is_mmap",
        syscalls.MUNMAP: "remaps",
        syscalls.MPROTECT: "is_mprotect",
        syscalls.PKEY_MPROTECT: "is_mprotect",
        syscalls.MREMAP: "is_mremap",
        syscalls.MADVISE: "is_madvise",
        syscalls.OPEN: "is_open",
        syscalls.OPENAT: "is_openat",
        syscalls.CREAT: "reported",
        syscalls.OPENAT2: "reported",
        syscalls.SETRLIMIT: "is_setrlimit",
        syscalls.PRLIMIT: "is_prlimit",
    }
    for number, label in sorted(cases.items()):
        asm(f"cmp eax, {number}; je {label}")
    discards = "; ".join(f"cmp dword {_THIRD}, {each}; je remaps" for each in syscalls.DISCARDING)
    asm(f"""
        jmp ordinary
    is_exec:
        cmp dword [{_CONTROL}+{layout.CHECKS_EXEC}], 0; jne classified
        jmp ordinary
    is_sigreturn:
        mov qword gs:[CALL], 0
        cmp word [rsp+{_FRAME_CS}], 0x33; jne classified  # back to 32-bit code
        test dword [rsp+{_FRAME_FLAGS}], 0x100; jne classified  # back to single-stepping
        lea rax, [rip+sigreturn]; mov gs:[RESUME], rax
        mov rax, [rsp+{FRAME_RIP}]; mov gs:[NEXT_PC], rax
        mov r10d, {Reason.SIGRETURN}; jmp classified

    is_clone3:
        mov rax, {_FIRST}; test rax, rax; je ordinary
        mov eax, [rax]; jmp has_flags
    is_clone:
        mov eax, {_FIRST}
    has_flags:
        test eax, {syscalls.CLONE_UNTRACED}; jne classified
    starts_task:
        cmp rdx, rdi; je classified
        cmp qword gs:[PROGRAM_BASE], 0; jne classified
        mov gs:[RESUME], rdx; jmp ordinary

    is_madvise:
        {discards}; jmp ordinary
    is_mremap:
        test dword {_FOURTH}, {syscalls.MREMAP_FIXED}; jne classified
        jmp remaps
    is_mprotect:
        test dword {_THIRD}, {mmap.PROT_EXEC}; je remaps
        xor edi, edi; jmp remaps
    is_mmap:
        test dword {_FOURTH}, {syscalls.MAP_FIXED}; je ordinary
    remaps:
        mov rax, {_FIRST}; mov gs:[REMAP_START], rax
        mov rdx, {_SECOND}; add rdx, rax; mov rcx, rdx; xchg gs:[REMAP_END], rcx
        test rdi, rdi; je classified  # what becomes executable may have been written to
        add rdi, {layout.RANGES}; cmp dword [rdi+8], 0; jne classified
        mov ecx, [rdi]
    next_known:
        sub ecx, {layout.RANGE_SIZE}; jle ordinary
        cmp rdx, [rdi+rcx]; jbe next_known; cmp rax, [rdi+rcx+8]; jae next_known
        jmp classified

    is_setrlimit:
        cmp dword {_FIRST}, {resource.RLIMIT_AS}; je reported
        jmp ordinary
    is_prlimit:
        cmp dword {_SECOND}, {resource.RLIMIT_AS}; jne ordinary
        cmp qword {_THIRD}, 0; jne reported
        jmp ordinary
    is_open:
        test dword {_SECOND}, {syscalls.FOR_WRITING}; jne reported
        jmp ordinary
    is_openat:
        test dword {_THIRD}, {syscalls.FOR_WRITING}; je ordinary
    reported:
        inc eax; mov gs:[REPORTED_CALL], rax
    ordinary:
        xor r10d, r10d
    classified:
    """)


def _notice_interruption(asm: Assembler) -> None:
    """An ignored signal can wake one thread and stop another. The stamp stays the call's start."""
    asm(f"""
        cmp r10d, {Reason.RETURNED}; jne uninterrupted
        cmp qword {_NUMBER}, {-errno.EINTR}; jne uninterrupted
        cmp qword gs:[CALL], 0; je uninterrupted
        mov r10d, {Reason.INTERRUPTED}; mov rdi, gs:[STAMP]; jmp ended
    uninterrupted:
    """)


def _charge_time(asm: Assembler) -> None:
    """Leaves the TSC in rdi. System calls are not charged, and a long step was preempted."""
    asm(f"""
        rdtsc; shl rdx, 32; or rax, rdx; mov rdi, rax
        sub rax, gs:[STAMP]; mov gs:[STAMP], rdi
        cmp r10d, {Reason.RETURNED}; jne in_code
        cmp rax, rdi; je charged  # it has just come in
        add gs:[IN_CALLS], rax; jmp charged
    in_code:
        cmp rax, gs:[LONGEST]; cmova rax, gs:[LONGEST]; sub gs:[BUDGET], rax
    charged:
    """)


def _end_system_call(asm: Assembler) -> None:
    asm(f"""
        cmp r10d, {Reason.RETURNED}; jne ended
        mov qword gs:[REMAP_END], 0; mov qword gs:[CALL], 0
        cmp qword gs:[REPORTED_CALL], 0; je ended
        mov r10d, {Reason.REPORT}
    ended:
    """)


def _publish(asm: Assembler) -> None:
    """Copies the log to the ring buffer if a sample needs it. Leaves the period's phase in rdx.

    If the thread is stopped half way, the supervisor reads the log itself and may see the
    same entries twice. It knows them by their numbers.

    The stores bypass the caches: taking back lines that another core has read is ten times slower.
    A burst is not charged for this, or it would see less in a new process, whose ring has no pages.
    """
    asm(f"""
        mov rcx, r11; sub rcx, gs:[START]; sar rcx, 4
        mov rax, gs:[FIRST]; xor edx, edx; div qword gs:[PERIOD]; add rdx, rcx
        mov rax, gs:[BUDGET]; cmp rax, gs:[LATE_BUDGET]; jg published
        test rcx, rcx; jle published
        cmp rdx, gs:[SKIP]; jbe published
        mov rsi, gs:[HEAD]; and esi, {layout.RING_SIZE - 1}
        add rsi, gs:[SELF]; add rsi, {RING + layout.CHUNK_HEADER}; mov gs:[CHUNK], rsi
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
        cmp qword gs:[LONGEST], 0; je copied
        mov rdi, rdx; {_RESTAMP}; add gs:[SPUN], rcx; mov rdx, rdi
    copied:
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
        mov rax, gs:[SKIP]; sub rax, rdx; sub rax, {layout.LOG_SLACK}
        lea rcx, [rax-{2 * layout.LOG_ENTRIES}]
        cmp rcx, gs:[MOST_LAPPED]; cmovg rcx, gs:[MOST_LAPPED]
        xor esi, esi; test rcx, rcx; cmovs rcx, rsi; add rcx, gs:[FIRST]; mov gs:[LAPS_END], rcx
        test rax, rax; jg limit
        mov rax, gs:[PERIOD]; sub rax, rdx
    limit:
        mov ecx, {layout.LOG_ENTRIES}; cmp rax, rcx; cmovg rax, rcx
        shl rax, 4; neg rax; mov gs:[START], rax; mov gs:[LOG], rax
    """).now(log=Log.SLOT)


def _stamp(asm: Assembler) -> None:
    """Publishes an empty chunk, so that a wait is not spread over the branches that follow it.

    The branches before the wait were published as it began, and none has come since.
    """
    asm(f"""
    waited:
        cmp dword gs:[STAMPS_WAITS], 0; je stamped
        mov rsi, gs:[HEAD]; and esi, {layout.RING_SIZE - 1}
        add rsi, gs:[SELF]; add rsi, {RING}
        mov rax, gs:[FIRST]; movnti [rsi], rax; mov rax, gs:[STAMP]; movnti [rsi+8], rax
        xor eax, eax; movnti [rsi+16], rax; mov eax, {layout.CHUNK_HEADER}; movnti [rsi+24], rax
        sfence; add gs:[HEAD], rax
    stamped:
    """)


def _wake_supervisor(after: str) -> str:
    """Leaves 0 in eax only if the supervisor said that it was asleep, and was not."""
    return f"""
        mov eax, 1; cmp dword [{_CONTROL}+{layout.SUPERVISOR_ASLEEP}], 0; je {after}
        lea rdi, [{_CONTROL}+{layout.SUPERVISOR_ASLEEP}]; mov esi, 1; mov edx, 1; {_FUTEX}
    {after}:"""


def _ask(asm: Assembler) -> None:
    """Wakes the supervisor, spins briefly, then sleeps.

    A thread cannot write to the word that the supervisor sleeps on, so a wake-up may come just too
    early. The thread then tries again, at once and after a short nap.
    """
    asm(f"""
        xchg gs:[REQUEST], r10d
        cmp dword gs:[MAY_CALL], 0; jne may_wake
    poll:
        test dword [{_CONTROL}+{layout.SUPERVISOR_LOCK}], {_OWNER_DIED}; jne leave
        pause; cmp dword gs:[REQUEST], 0; jne poll
        jmp answered
    may_wake:
        mov r10d, {_WAKE_ATTEMPTS}
    wake:
        {_wake_supervisor("woken")}
        test eax, eax; jne awake
        dec r10d; jg wake
    awake:
        mov ecx, [{_CONTROL}+{layout.SPINS}]
    spin:
        cmp dword gs:[REQUEST], 0; je answered
        pause; dec ecx; jg spin
        lock inc dword gs:[ASLEEP]
    sleep:
        mov ecx, {_LONG_NAP_NS}; mov edx, {_SHORT_NAP_NS}; test eax, eax; cmove ecx, edx
        mov gs:[NANOSECONDS], rcx
        mov edx, gs:[REQUEST]; test edx, edx; je answered
        test dword [{_CONTROL}+{layout.SUPERVISOR_LOCK}], {_OWNER_DIED}; jne leave
        mov rdi, gs:[SELF]; lea r10, [rdi+SECONDS]; lea rdi, [rdi+REQUEST]; xor esi, esi
        {_FUTEX}
        cmp dword gs:[REQUEST], 0; je answered
        {_wake_supervisor("woken_again")}
        jmp sleep
    answered:
        {_RESTAMP}
        cmp dword gs:[ASLEEP], 0; jne slept
        add gs:[SPUN], rcx
    slept:
        mov dword gs:[ASLEEP], 0
    """)
    stack_walk.resume(asm)
    asm("xor r10d, r10d; cmp dword gs:[STAMPS_WAITS], 0; jne waited; jmp decide")
