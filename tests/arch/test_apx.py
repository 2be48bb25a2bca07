"""APX instructions, which iced-x86 does not know, against LLVM's disassembler."""

import random
import re

from support import pt
from support.tools import run, tool

from brstack.arch.processors import decoder_for
from brstack.model.branch import BranchType

SLOT = 32
TYPES = {"callq": BranchType.IND_CALL, "jmpq": BranchType.IND, "jmpabs": BranchType.IND}
# Prefixes, and the opcodes that Intel reserves after REX2: LLVM takes some of them all the same.
NOT_AFTER_REX2 = {0x0F, 0x26, 0x2E, 0x36, 0x3E, *range(0x64, 0x68), 0xF0, 0xF2, 0xF3}
NOT_AFTER_REX2 |= {opcode for opcode in range(256) if opcode >> 4 in (4, 7, 10, 14)}
NOT_AFTER_REX2 |= {*range(0x130, 0x140), *range(0x180, 0x190)}
# It also takes moves to segment, control and debug registers that do not exist.
SPECIAL_MOVES = {0x8C, 0x8E, *range(0x120, 0x124)}


def candidates(generator):
    def operands():
        # LLVM 19 misreads a SIB byte that has no base when a high register bit is set.
        sib = generator.choice([byte for byte in range(256) if byte & 7 != 5])
        return bytes([generator.randrange(256), sib]) + generator.randbytes(8)

    for opcode in [*range(512)] * 5:
        if opcode not in NOT_AFTER_REX2 | SPECIAL_MOVES:
            prefix = b"\x66" * (opcode < 256 and generator.randrange(2))
            payload = opcode >> 8 << 7 | generator.randrange(128)
            yield prefix + bytes([0xD5, payload, opcode & 255]) + operands()
        for opcode_map in (4, 4, generator.choice((1, 2, 3, 7))):
            first = generator.randrange(32) << 3 | opcode_map
            second = generator.randrange(256) | 0x7C
            third = generator.choice((0x08, 0x0C, 0x18))
            yield bytes([0x62, first, second, third, opcode & 255]) + operands()
    yield b"\xd5\0\xa1" + bytes(8)
    yield b"\x62\xf4\x7c\x0c\x01\x04\x25" + bytes(4)


def test_lengths_and_branches_are_llvms(tmp_path):
    slots = [code.ljust(SLOT, b"\x90") for code in candidates(random.Random(1))]
    (tmp_path / "slots").write_bytes(b"".join(slots))
    program = pt.assemble(tmp_path, f'.incbin "{tmp_path}/slots"')
    listing = run(tool("llvm-objdump-19"), "-d", program.path).stdout
    rows = re.findall(r"(?m)^ +(\w+): ([0-9a-f ]+)\t(?:{\w+}\s*)?(\w+)", listing)
    valid = [(bytes.fromhex(code), name) for at, code, name in rows if not int(at, 16) % SLOT]
    assert len(valid) > 2000
    for code, name in valid:
        found = decoder_for("x86_64").decode(code + bytes(16), 0)
        assert found and found.size == len(code), f"{code.hex(' ')} {name}"
        assert found.type == TYPES.get(name, found.type)


def test_intel_pt_is_followed_through_apx_code(tmp_path):
    p = pt.assemble(
        tmp_path,
        """
        move: .byte 0xd5, 0x18, 0x89, 0xc0                 # mov %rax, %r16
        add:  .byte 0x62, 0xf4, 0xfc, 0x10, 0x83, 0xc0, 1  # add $1, %rax, %r16
        jump: .byte 0xd5, 0, 0xa1
              .quad there
        there: nop
        end:  hlt
        """,
    )
    bundle = pt.write_bundle(p, pt.psb(p.move) + pt.tip(p.there) + pt.fup(p.end) + pt.pgd())
    assert pt.raw(bundle) == [hex(at) for at in (p.move, p.add, p.jump, p.there)]
    assert decoder_for("x86_64").text(b"\xd5\x18\x89\xc0", 0) == "(APX instruction)"
