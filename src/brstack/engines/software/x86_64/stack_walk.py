"""The routine with which a thread unwinds its own stack, when a sample is near.

It follows the plain rules that the supervisor has put in the cache. For any other, it asks.
"""

from iced_x86 import Decoder

from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.layout import Reason, Slot
from brstack.engines.software.x86_64.assembler import Assembler
from brstack.engines.software.x86_64.registers import Registers
from brstack.engines.software.x86_64.state import saved_slot
from brstack.model.runs import CUT, MOST_CALLERS

# Rules share the pads' hash table, by the complement of a granule's last place. A node has that,
# the offset of the next node, and the rule: a byte for the saved frame pointer, below the frame's
# size plus its kind. Then come the first and the last byte of the granule that the rule holds for.
RULE_SIZE, RULE_GRANULE = 32, 256
RULE_HASH = 0x2545F491

_DWARF_ORDER = ["rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "sp"]
_DWARF_ORDER += [f"r{number}" for number in range(8, 16)]
_BORROWED = ("r8", "r9", "rbp")
_KEPT = ("rbx", "rsp", "r12", "r13", "r14", "r15")
_SLOTS = {name: Slot.KEPT_REGISTERS + 8 * index for index, name in enumerate(_KEPT)}
_STUCK = Slot.KEPT_REGISTERS + 8 * len(_KEPT)
_WAITING = [_SLOTS.get(name.replace("sp", "rsp")) or saved_slot(name) for name in _DWARF_ORDER]


def stopped_registers(registers: Registers) -> list[int]:
    """As the unwinder takes them."""
    return [getattr(registers, name) % 2**64 for name in (*_DWARF_ORDER, "pc")]


def waiting_registers(area: ThreadArea) -> list[int]:
    """The same, of a thread that has asked for UNWIND."""
    return [area[slot] for slot in (*_WAITING, Slot.PC)]


def stuck_frame(area: ThreadArea) -> tuple[int, int, int]:
    """The address, stack pointer and frame pointer from which that thread could not go on."""
    return area[_STUCK], area[_STUCK + 8], area[_STUCK + 16]


def instruction_size(code: bytes) -> int:
    size: int = Decoder(64, code).decode().len
    return size


def assemble(asm: Assembler, restamp: str) -> None:
    """Publishes the stack as a chunk. Keeps r10 and r11, and leaves the stamp in rdi.

    A burst is not charged for this: `restamp` leaves its ticks in rcx.
    """
    asm("""
        cmp qword gs:[STACKS_FROM], 0; je no_stack
        mov qword gs:[SET_ASIDE], 0
    walk:
        mov rax, gs:[BUDGET]; cmp rax, gs:[LATE_BUDGET]; jg no_stack
        mov rcx, r11; sub rcx, gs:[START]; sar rcx, 4; test rcx, rcx; jle no_stack
        mov rax, gs:[FIRST]; xor edx, edx; div qword gs:[PERIOD]; add rdx, rcx
        cmp rdx, gs:[STACKS_FROM]; jb no_stack
        add rcx, gs:[FIRST]; mov gs:[STACK_POSITION], rcx
    """)
    asm.save(*_BORROWED)
    asm(f"""
        mov rdi, gs:[HEAD]; and edi, {layout.RING_SIZE - 1}
        add rdi, gs:[SELF]; add rdi, {layout.RING + layout.CHUNK_HEADER}; mov gs:[CHUNK], rdi
        movnti [rdi-32], rcx; mov eax, -1; movnti [rdi-16], rax
    """)
    _follow_rules(asm)
    asm(f"no_rule:; mov gs:[{_STUCK + 8}], r8; mov gs:[{_STUCK + 16}], r9")
    for name, slot in _SLOTS.items():
        asm(f"mov gs:[{slot}], {name}")
    asm(f"lea eax, [r10+1]; mov gs:[SET_ASIDE], rax; mov r10d, {Reason.UNWIND}")
    asm("".join(f"mov {name}, gs:[{saved_slot(name)}]; " for name in _BORROWED) + "jmp ask")
    asm(f"""
    last_frame:
        xor eax, eax; test cl, 1; je end_stack
    cut_stack:
        mov rax, {CUT - 2**64}
    end_stack:
        movnti [rdi], rax
        mov rsi, gs:[CHUNK]; sub rdi, rsi; add rdi, {layout.CHUNK_HEADER + 8}; movnti [rsi-8], rdi
        sfence; add gs:[HEAD], rdi
        cmp qword gs:[LONGEST], 0; je walked
        {restamp}; add gs:[SPUN], rcx
    walked:
    """)
    asm.restore(*_BORROWED)("mov r11, gs:[LOG]; mov rdi, gs:[STAMP]; no_stack:")


def resume(asm: Assembler) -> None:
    """For after any answer. Goes back to the service's own business, if that was set aside."""
    asm("""
        mov r10, gs:[SET_ASIDE]; test r10, r10; je none_set_aside
        mov qword gs:[SET_ASIDE], 0; dec r10; mov r11, gs:[LOG]; mov rdi, gs:[STAMP]
        cmp qword gs:[RETRIES_STACK], 0; jne walk
        jmp no_stack
    none_set_aside:
    """)


def _follow_rules(asm: Assembler) -> None:
    """Writes return addresses at rdi. A frame has rax, r8 and r9; r11 is its module's range."""
    asm(f"""
        mov rax, gs:[PC]; mov r8, rsp; mov r9, rbp; lea rsi, [rip+origin]
    other_module:
        mov gs:[{_STUCK}], rax
        lea rcx, [rsi+{layout.RANGES}]; mov r11d, [rcx]; add r11, rcx
    next_module:
        sub r11, {layout.RANGE_SIZE}; cmp r11, rcx; jbe no_rule
        cmp rax, [r11]; jb next_module; cmp rax, [r11+8]; jae next_module
    in_module:
        mov gs:[{_STUCK}], rax; add rax, [r11+16]; movzx ebp, al
        or rax, {RULE_GRANULE - 1}; not rax
        imul ecx, eax, {RULE_HASH}; shr ecx, {32 - layout.PAD_BUCKET_BITS}
        mov ecx, [rsi+rcx*4+{layout.PAD_BUCKETS}]
    next_rule:
        test ecx, ecx; je no_rule
        mov edx, ecx; mov ecx, [rsi+rdx+8]; cmp rax, [rsi+rdx]; jne next_rule
        cmp ebp, [rsi+rdx+16]; jb next_rule; cmp ebp, [rsi+rdx+20]; ja next_rule

        mov ecx, [rsi+rdx+12]; movzx edx, cl; shr ecx, 8
        test cl, 2; jne last_frame
        test cl, 1; cmovne r8, r9; and ecx, -8; add r8, rcx
        cmp r8, gs:[STACK_HIGH]; ja no_rule
        lea rcx, [r8-8]; shl edx, 3; sub rcx, rdx; cmp rcx, gs:[STACK_LOW]; jl no_rule
        test edx, edx; cmovne r9, [rcx]

        mov rcx, rdi; sub rcx, gs:[CHUNK]; cmp ecx, {8 * MOST_CALLERS}; jae cut_stack
        mov rax, [r8-8]; movnti [rdi], rax; add rdi, 8; dec rax
        cmp rax, [r11]; jb other_module; cmp rax, [r11+8]; jb in_module
        jmp other_module
    """)
