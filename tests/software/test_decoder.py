"""The translator's decoder, which asks iced once for each form, against iced's every answer."""

import random
import sys
from pathlib import Path

import iced_x86
import pytest
from iced_x86 import FlowControl, Register


@pytest.fixture
def decoder():
    from brstack.engines.software.x86_64 import decoder

    return decoder


def check(decoder, code):
    """Returns how many instructions it took."""
    information, taken = iced_x86.InstructionInfoFactory(), 0
    full = iced_x86.RegisterExt.full_register
    for instruction in iced_x86.Decoder(64, code):
        found = decoder.describe(code[instruction.ip : instruction.ip + 15])
        if (
            instruction.is_invalid
            or instruction.is_privileged
            or (found is None and is_special(instruction))
        ):
            continue
        assert found, str(instruction)
        size, distance, is_relative, uses_r11, reads_r10, writes_r10 = found
        assert (size, is_relative) == (instruction.len, instruction.is_ip_rel_memory_operand)
        if (
            target := instruction.ip_rel_memory_address * is_relative
            or instruction.near_branch_target
        ):
            assert (instruction.next_ip + distance) % 2**64 == target
        uses = [
            (full(use.register), use.access)
            for use in information.info(instruction).used_registers()
        ]
        if instruction.mnemonic != iced_x86.Mnemonic.SYSCALL:
            assert uses_r11 or Register.R11 not in dict(uses), str(instruction)
        for register, access in uses:
            if register == Register.R10:
                assert reads_r10 or access == iced_x86.OpAccess.WRITE, str(instruction)
                assert writes_r10 or access in READS, str(instruction)
        taken += 1
    return taken


READS = iced_x86.OpAccess.READ, iced_x86.OpAccess.COND_READ


def is_special(instruction):
    """What may be left to run natively."""
    return (
        instruction.flow_control != FlowControl.NEXT
        or instruction.segment_prefix == Register.GS
        or instruction.memory_base == Register.EIP
        or any(word in str(instruction) for word in ("gs", "fs,", "ds,", "es,", "ss,"))
    )


def test_real_code(decoder):
    maps = Path("/proc/self/maps").read_text().splitlines()
    libc = next(line.split()[-1] for line in maps if "/libc." in line)
    assert (
        check(decoder, Path(libc).read_bytes() + Path(sys.executable).read_bytes()[: 1 << 20])
        > 10**5
    )


@pytest.mark.parametrize("seed", range(3))
def test_random_bytes_rich_in_prefixes(decoder, seed):
    rng = random.Random(seed)
    starts = ["", "0f", "0f38", "0f3a", "c4", "c5", "62", "8f", "66", "660f", "f30f", "f20f", "67"]
    starts += [
        f"{prefix}4{n:x}{rest}" for n in range(16) for prefix, rest in (("", ""), ("66", "0f"))
    ]
    code = b"".join(bytes.fromhex(rng.choice(starts)) + rng.randbytes(6) for _ in range(50_000))
    assert check(decoder, code) > 50_000
