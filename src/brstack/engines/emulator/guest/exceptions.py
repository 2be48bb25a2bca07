"""Reads the exceptions out of QEMU's `-d int` log, typed as each processor's driver types them.

System calls and software interrupts are left out: their instructions are branches already.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from brstack.model.branch import BranchType


class GuestException(NamedTuple):
    """An interrupt or a fault that the guest's processor took.

    `address` is the instruction that did not execute. A fault is that instruction's doing.
    """

    address: int
    type: BranchType
    is_fault: bool


_ARM64 = re.compile(
    rb"Taking exception (\d+) .*\n.*\n\.\.\.with ESR 0x(\w+)/0x(\w+)\n"
    rb"(?:\.\.\.with .*\n)*?\.\.\.with ELR 0x(\w+)"
)
# QEMU's numbers for IRQ, FIQ and NMI.
_ARM64_INTERRUPTS = (b"5", b"6", b"26")
_ARM64_CALLS = (0x15, 0x16, 0x17)
_ARM64_CLASSES = {
    0x20: BranchType.FAULT_INST,
    0x21: BranchType.FAULT_INST,
    0x22: BranchType.FAULT_ALGN,
    0x24: BranchType.FAULT_DATA,
    0x25: BranchType.FAULT_DATA,
    0x26: BranchType.FAULT_ALGN,
    0x2F: BranchType.SERROR,
}
_ARM64_MISALIGNED = 0x21

_X86 = re.compile(rb" v=(\w+) e=\w+ i=0 cpl=\d IP=\S+ pc=(\w+)")
_X86_FAULTS = {0, 5, 6, 7, 10, 11, 12, 13, 14, 16, 17, 19, 21}

_POWER = re.compile(rb"Raise exception at (\w+) => (?!SYSCALL)(\w+)")
_POWER_FAULTS = {b"DSI", b"DSEG", b"ALIGN", b"PROGRAM", b"FPU", b"VPU", b"VSXU", b"FU", b"HV_EMU"}


def _arm64(text: bytes) -> Iterator[GuestException]:
    for number, class_text, syndrome, address in _ARM64.findall(text):
        exception_class = int(class_text, 16)
        if number in _ARM64_INTERRUPTS:
            yield GuestException(int(address, 16), BranchType.IRQ, False)
        elif exception_class not in _ARM64_CALLS:
            found = _ARM64_CLASSES.get(exception_class, BranchType.IRQ)
            if found == BranchType.FAULT_DATA and int(syndrome, 16) & 0x3F == _ARM64_MISALIGNED:
                found = BranchType.FAULT_ALGN
            yield GuestException(int(address, 16), found, found != BranchType.SERROR)


def _x86_64(text: bytes) -> Iterator[GuestException]:
    for vector, address in _X86.findall(text):
        yield GuestException(int(address, 16), BranchType.IRQ, int(vector, 16) in _X86_FAULTS)


def _power(text: bytes) -> Iterator[GuestException]:
    for address, name in _POWER.findall(text):
        yield GuestException(int(address, 16), BranchType.IRQ, name in _POWER_FAULTS)


READERS: dict[str, Callable[[bytes], Iterator[GuestException]]] = {
    "aarch64": _arm64,
    "x86_64": _x86_64,
    "ppc64le": _power,
}
