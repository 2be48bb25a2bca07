"""What a program really ran, by single-stepping it. Capstone, not iced, says what is a branch."""

import functools
import struct
from typing import NamedTuple

import capstone

from brstack import BranchType
from support.programs import build
from support.tools import SHARED_CACHE, run, tool

GAP = None
_RT_SIGRETURN = 15
_capstone = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)


class Stepped(NamedTuple):
    """`branches` holds (source, target, type), and GAP where a handler begins or ends."""

    addresses: list
    branches: list
    output: str


def same_addresses():
    """A prefix for commands, so that two runs of a program have one layout and environment."""
    return tool("env"), "-i", f"PERF_BUILDID_DIR={SHARED_CACHE}", tool("setarch"), "-R"


def single_step(program, folder):
    log = folder / "steps"
    output = run(*same_addresses(), build("stepper.c"), log, program).stdout
    steps = list(struct.iter_unpack("Qq16s", log.read_bytes()))
    addresses, branches = [], []
    for (pc, rax, code), (next_pc, _, _) in zip(steps, [*steps[1:], (1, 0, b"")], strict=True):
        if pc == 0:
            branches.append(GAP)
        elif next_pc != 0:  # a signal comes before the instruction at which it stops the program
            size, kind = _classify(code)
            if kind is not None and (kind != BranchType.COND or next_pc != pc + size):
                branches.append((pc, next_pc, kind))
            elif code.startswith(b"\x0f\x05") and rax == _RT_SIGRETURN:
                branches.append(GAP)
            if next_pc != pc or kind is not None:  # each round of `rep` is a step
                addresses.append(pc)
    return Stepped(addresses, branches, output)


@functools.cache
def _classify(code):
    for _, size, mnemonic, operand in _capstone.disasm_lite(code, 0, 1):
        name = mnemonic.split()[-1]
        is_direct = operand.startswith("0x") or operand.isdigit()
        if name in ("jmp", "ljmp"):
            return size, BranchType.UNCOND if is_direct else BranchType.IND
        if name in ("call", "lcall"):
            return size, BranchType.CALL if is_direct else BranchType.IND_CALL
        if name.startswith(("j", "loop")):
            return size, BranchType.COND
        if name.startswith(("ret", "iret")):
            return size, BranchType.RET if name.startswith("ret") else BranchType.ERET
    return 0, None  # capstone lacks some of AVX-512, which holds no branches
