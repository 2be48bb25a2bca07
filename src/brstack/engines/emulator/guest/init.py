"""The guest's first process: a loop that makes whatever system calls the host lists for it.

A step is ten words: a call's number, six arguments, its result, and the addresses of the steps
to take after a result of zero and after any other. Only a result that is not zero is stored, so
the two sides of a fork can share a step. Steps lie in a mailbox that the host can write.
"""

import struct

from brstack.arch.processors import Processor
from brstack.formats.elf_writer import DATA_ADDRESS, elf_file

STEP = struct.Struct("<10q")
RESULT, SUCCESSORS = 56, 64

PAGE = 4096
MAILBOX, MAILBOX_SIZE = 0x20000000, 1 << 22
INIT_PATH, MAILBOX_PATH = "/.brstack-init", "/.brstack-mailbox"
READY = b"brstack: the guest is ready"
# Between lists of calls the guest rests in one of two places, which it uses in turn. Each has a
# step that leaves a result, and then a step that naps and repeats until it is pointed onwards.
RESTS = 64, 64 + 2 * STEP.size
FIRST_FREE = 512

AT_CURRENT_FOLDER = -100
_NAP = 32
_NAP_NANOSECONDS = 500_000
_READ_WRITE, _SHARED_FIXED = 3, 0x11

_X86_64 = (
    "bb00000110",  #       mov ebx, DATA_ADDRESS
    "488b03",  #     next: mov rax, [rbx]
    "488b7b08",  #         mov rdi, [rbx+8]
    "488b7310",  #         mov rsi, [rbx+16]
    "488b5318",  #         mov rdx, [rbx+24]
    "4c8b5320",  #         mov r10, [rbx+32]
    "4c8b4328",  #         mov r8, [rbx+40]
    "4c8b4b30",  #         mov r9, [rbx+48]
    "0f05",  #             syscall
    "4885c0",  #           test rax, rax
    "7408",  #             je zero
    "48894338",  #         mov [rbx+56], rax
    "4883c308",  #         add rbx, 8
    "488b5b40",  #   zero: mov rbx, [rbx+64]
    "ebd0",  #             jmp next
)
_ARM64 = (
    0xD2A20033,  #       mov x19, DATA_ADDRESS
    0xA9400268,  # next: ldp x8, x0, [x19]
    0xA9410A61,  #       ldp x1, x2, [x19, 16]
    0xA9421263,  #       ldp x3, x4, [x19, 32]
    0xF9401A65,  #       ldr x5, [x19, 48]
    0xD4000001,  #       svc 0
    0xB4000060,  #       cbz x0, zero
    0xF9001E60,  #       str x0, [x19, 56]
    0x91002273,  #       add x19, x19, 8
    0xF9402273,  # zero: ldr x19, [x19, 64]
    0x17FFFFF7,  #       b next
)
_POWER = (
    0x3FE01001,  #       lis r31, DATA_ADDRESS@h
    0xE81F0000,  # next: ld r0, 0(r31)
    0xE87F0008,  #       ld r3, 8(r31)
    0xE89F0010,  #       ld r4, 16(r31)
    0xE8BF0018,  #       ld r5, 24(r31)
    0xE8DF0020,  #       ld r6, 32(r31)
    0xE8FF0028,  #       ld r7, 40(r31)
    0xE91F0030,  #       ld r8, 48(r31)
    0x44000002,  #       sc
    0x40830008,  #       bns good
    0x7C6300D0,  #       neg r3, r3
    0x2C230000,  # good: cmpdi r3, 0
    0x4182000C,  #       beq zero
    0xF87F0038,  #       std r3, 56(r31)
    0x3BFF0008,  #       addi r31, r31, 8
    0xEBFF0040,  # zero: ld r31, 64(r31)
    0x4BFFFFC4,  #       b next
)
_CODE = {
    "x86_64": bytes.fromhex("".join(_X86_64)),
    "aarch64": struct.pack(f"<{len(_ARM64)}I", *_ARM64),
    "ppc64le": struct.pack(f"<{len(_POWER)}I", *_POWER),
}


def step(target: Processor, call: str, arguments: tuple[int, ...], successor: int) -> bytes:
    padding = (0,) * (7 - len(arguments))
    return STEP.pack(target.system_call(call), *arguments, *padding, successor, successor)


def program(target: Processor) -> bytes:
    """Its own steps map the mailbox, say so on the console, and go to the first rest."""
    path = DATA_ADDRESS + PAGE
    message = path + len(MAILBOX_PATH) + 1
    descriptor = 3
    calls: tuple[tuple[str, *tuple[int, ...]], ...] = (
        ("openat", AT_CURRENT_FOLDER, path, 0o2000002),
        ("mmap", MAILBOX, MAILBOX_SIZE, _READ_WRITE, _SHARED_FIXED, descriptor),
        ("mlock", MAILBOX, MAILBOX_SIZE),
        ("write", 1, message, len(READY) + 1),
    )
    successors = (*(DATA_ADDRESS + STEP.size * n for n in range(1, len(calls))), MAILBOX + RESTS[0])
    steps = (step(target, c[0], c[1:], at) for c, at in zip(calls, successors, strict=True))
    data = b"".join(steps).ljust(PAGE, b"\0") + MAILBOX_PATH.encode() + b"\0" + READY + b"\n"
    return elf_file(target, _CODE[target.machine], {}, data)


def rest(target: Processor, at: int) -> bytes:
    nap = MAILBOX + at + STEP.size
    return step(target, "getpid", (), nap) + step(target, "nanosleep", (MAILBOX + _NAP,), nap)


def mailbox(target: Processor, stamp: bytes) -> bytes:
    """Each page starts with the stamp and its own number, by which the host finds it."""
    pages = (stamp + struct.pack("<Q", number) for number in range(MAILBOX_SIZE // PAGE))
    data = bytearray().join(page.ljust(PAGE, b"\0") for page in pages)
    struct.pack_into("<2q", data, _NAP, 0, _NAP_NANOSECONDS)
    data[RESTS[0] : RESTS[1]] = rest(target, RESTS[0])
    return bytes(data)
