"""Makes random x86-64 programs whose output depends on every register and flag at every step."""

import random
from pathlib import Path

from support.tools import run, tool

# A program's data can be addressed absolutely, lie near the cache, or lie far from it.
LAYOUTS = [
    ("-static", f"-Wl,-Ttext-segment={at:#x}") for at in (0x400000, 0x5555 << 32, 0x70 << 32)
]
_REGISTERS = ["rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", *(f"r{n}" for n in range(8, 16))]
_CONDITIONS = ["o", "no", "b", "ae", "e", "ne", "be", "a", "s", "ns", "p", "np", "l", "ge"]
_ARITHMETIC = ["add", "sub", "adc", "sbb", "cmp", "xchg"]
_FUNCTIONS = 12

_FRAME = """
    .intel_syntax noprefix
    .section .note.GNU-stack, "", @progbits
    .data
state: .fill 17, 8, 0x0123456789abcdef
left: .quad {rounds}
action: .quad handler, 0x14000000, restorer, 0
timer: .quad 0, {interval}, 0, {interval}
table: .quad {table}
    .section .body, "a{writable}x", @progbits
    .globl _start
handler: ret
restorer: mov eax, 15; syscall
_start:
    mov eax, 13; mov edi, 14; lea rsi, [rip+action]; xor edx, edx; mov r10d, 8; syscall
    mov eax, 38; xor edi, edi; lea rsi, [rip+timer]; syscall
    {clear}
round: call f0; dec qword ptr [rip+left]; jnz round
    {store}
    mov eax, 1; mov edi, 1; lea rsi, [rip+hex]; mov edx, 128
    xor ecx, ecx; lea r8, [rip+state]
1:  movzx ebx, byte ptr [r8+rcx]; and ebx, 63; add ebx, 48; mov [rsi+rcx], bl
    inc ecx; cmp ecx, edx; jne 1b
    syscall; mov eax, 231; xor edi, edi; syscall
{functions}
    .bss
hex: .skip 128
"""


def program(seed, rounds, signal_interval_us=0, writable=False):
    """Assembly for a program with no C library. Writable code is checked as a JIT's is."""
    rng = random.Random(seed)
    return _FRAME.format(
        rounds=rounds,
        interval=signal_interval_us,
        writable="w" * writable,
        table=", ".join(f"f{n}" for n in range(_FUNCTIONS)),
        clear="; ".join(f"mov {name}, {rng.getrandbits(63)}" for name in _REGISTERS)
        + "; cmp eax, 0",
        store="; ".join(f"xor [rip+state+{8 * i}], {name}" for i, name in enumerate(_REGISTERS)),
        functions="\n".join(_function(rng, number) for number in range(_FUNCTIONS)),
    )


def assemble(text, *flags):
    Path("random.S").write_text(text)
    run(tool("cc"), "random.S", "-nostdlib", "-o", "random", *flags)
    return Path("random").absolute()


def _function(rng, number):
    count = rng.randint(2, 10)
    lines = [f"f{number}:"]
    for block in range(count):
        lines += [_instruction(rng) for _ in range(rng.randint(0, 4))]
        lines += _branch(rng, number, f".L{number}_{rng.randint(block, count - 1)}")
        lines += "nop", f".L{number}_{block}:"
    return "\n".join([*lines, "ret"])


def _instruction(rng):
    a, b = rng.choices([*_REGISTERS, "r11", "r10", "rcx"], k=2)
    memory = f"[rip+state+{8 * rng.randrange(16)}]"
    return rng.choice(
        [
            f"{rng.choice(_ARITHMETIC)} {a}, {rng.choice([b, memory])}",
            f"{rng.choice(['add', 'adc'])} {memory}, {a}",
            f"lea {a}, [{a}+{b}*2+{rng.getrandbits(20)}]",
            f"rol {a}, 1",
            f"bswap {a}",
            f"inc {a}",
            f"cmov{rng.choice(_CONDITIONS)} {a}, {memory}; not {a}",
            f"add ah, {memory}",
            f"xchg {memory}, dh; adc esi, {memory}; sbb {memory}, edi",
            f"movq xmm6, {a}; pinsrw xmm6, {memory}, 1; movq {b}, xmm6",
            f"vmovq xmm7, {a}; vpaddq xmm6, xmm7, {memory}; vmovq {b}, xmm6",
            f"mov {a}, {memory}; sbb byte ptr {memory}, 3",
            f"push {a}; lea {a}, {memory}; mov {a}, [{a}]; adc [rsp], {a}; pop {a}",
            f"mov r10w, {memory}; movzx r11d, r10b; adc {a}, r11",
            f"mov [rsp-64], {a}; jmp 1f; 1: add {b}, [rsp-64]",
        ]
    )


def _branch(rng, number, label):
    register = rng.choice(_REGISTERS)
    choices = [f"j{rng.choice(_CONDITIONS)} {label}"] * 3 + [
        f"push {register}; lea {register}, [rip+1f]; jmp {register}; 1: pop {register}",
        f"push rcx; mov ecx, 3; 1: adc rax, rcx; loop 1b; pop rcx; jrcxz 1f; nop; 1: jmp {label}",
    ]
    if number + 1 < _FUNCTIONS:
        callee = rng.randrange(number + 1, _FUNCTIONS)
        choices += [f"call f{callee}", f"call f{callee}", f"call [rip+table+{8 * callee}]"]
    return [rng.choice(choices)]
