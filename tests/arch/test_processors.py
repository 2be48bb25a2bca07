"""Each processor's module against binutils' disassembly of a real libc and of rare encodings."""

import re
from collections import Counter
from pathlib import Path

import pytest
from support.tools import missing, needs_x86_64, run, tool

from brstack.arch.processors import decoder_for
from brstack.model.branch import BranchType
from brstack.model.filters import BranchFilter

LINE = re.compile(r"^ *([0-9a-f]+):\t([0-9a-f ]+)\t(\S+)[ \t]*(.*)$", re.MULTILINE)
TARGET = re.compile(r"([0-9a-f]+) <")

# What each mnemonic means, from the architecture manuals. The first match counts.
MEANINGS = {
    "aarch64": {
        "b": "UNCOND",
        "bl": "CALL any_call call",
        r"bc?\.\w+|[ct]bn?z": "COND cond",
        "br(a[ab]z?)?": "IND ind_jmp",
        "blr(a[ab]z?)?": "IND_CALL any_call ind_call",
        "ret(a[ab])?": "RET any_ret",
        "eret(a[ab])?": "ERET any_ret",
        "svc|hvc|smc": "SYSCALL any_call",
    },
    "ppc64le": {
        "ba?": "UNCOND",
        "bla?|bcl_always": "CALL any_call call",
        "blr": "RET any_ret",
        "b(ctr|tar)": "IND ind_jmp",
        "b(lr|ctr|tar)l": "IND_CALL any_call ind_call",
        "scv?": "SYSCALL any_call",
        "rfscv": "SYSRET any_ret",
        "[hu]?rfid|rfebb": "ERET any_ret",
        "bpermd|bcd.*|br[hwd]": None,
        r"b\w+(lr|ctr|tar)l[+-]?": "COND_CALL cond any_call ind_call",
        r"b\w+lr[+-]?": "COND_RET cond any_ret",
        r"b\w+(ctr|tar)[+-]?": "COND cond ind_jmp",
        r"b\w+la?[+-]?": "COND_CALL cond any_call call",
        r"b\w+[+-]?": "COND cond",
    },
    "x86_64": {
        r"jmp\*|ljmp\*": "IND ind_jmp",
        "jmp": "UNCOND",
        r"l?call\*": "IND_CALL any_call ind_call",
        "call": "CALL any_call call",
        r"j\w+|loop\w*": "COND cond",
        "l?retq?": "RET any_ret",
        "iretq?": "ERET any_ret",
        "syscall|sysenter": "SYSCALL any_call",
        "sysret[lq]|sysexit[lq]": "SYSRET any_ret",
        "int[13]?": "UNKNOWN any_call",
    },
}

RARE = {
    "aarch64": """.arch armv8.8-a
        f: b f; bl f; b.eq f; bc.ne f; cbz x0, f; tbnz x1, 63, f; tbz w1, 3, g; brk 0
        braa x1, x2; brabz x3; blraa x1, x2; blrabz x4; retaa; retab; ret x3; eret; eretaa
        drps; hvc 0; smc 0; hlt 0; g: udf 0""",
    "ppc64le": """.machine power10
        f: bcl 12, 14, f; bcctrl 12, 2; bclrl 12, 2; blrl; beqlr; bdnzlr; beqctr; btar; btarl
        bdnz f; bdnzl g; bcl 20, 31, g; ba 0x100; bla 0x200; paddi 3, 4, 1 << 20, 0; blr
        sc; scv 0; rfid; hrfid; urfid; rfscv; rfebb 1; trap; g: isync""",
    "x86_64": """
        f: loop f; loope f; jrcxz g; ljmp *(%rax); lcall *(%rax); lretq; ret $8; iretq; int3
        int $0x80; sysenter; sysretq; sysexitl; vmcall; xbegin g; xabort $1; xend; g: ud2""",
}


def listing(machine, path):
    triple = {"ppc64le": "powerpc64le"}.get(machine, machine) + "-linux-gnu"
    text = run(tool(f"{triple}-objdump"), "-d", "--insn-width=16", path).stdout
    if machine == "x86_64":
        text = re.sub(r"\t((notrack|bnd|repz|addr32|data16|rex\.W) +)+", "\t", text)
        text = re.sub(r"\t(l?jmp|l?call) +\*", r"\t\1* ", text)
    for address, digits, mnemonic, operands in LINE.findall(
        text.replace("bcl     20,", "bcl_always ")
    ):
        code = bytes.fromhex(digits)
        yield int(address, 16), code[::-1] if machine == "aarch64" else code, mnemonic, operands


def check_listing(machine, path):
    decoder, seen, meanings = decoder_for(machine), Counter(), {}
    for address, code, mnemonic, operands in listing(machine, path):
        # Data, and the pairs that objdump prints as one: fwait before an x87 instruction.
        if mnemonic.startswith(".") or (machine == "x86_64" and code[0] == 0x9B):
            continue
        if mnemonic not in meanings:
            matches = (m for p, m in MEANINGS[machine].items() if re.fullmatch(p, mnemonic))
            meanings[mnemonic] = next(matches, None)
        found = decoder.decode(code + bytes(8), address)
        where = f"{address:x}: {mnemonic} {operands}"
        assert found.size == len(code), where
        if meanings[mnemonic] is None:
            assert found[:4] == (len(code), None, 0, None), where
            continue
        name, *kinds = meanings[mnemonic].split()
        assert found.type is BranchType[name], where
        assert found.kinds == BranchFilter.parse(",".join(["any", *kinds])), where
        is_direct = (name in ("COND", "UNCOND") and "ind_jmp" not in kinds) or "call" in kinds
        target = int(TARGET.search(operands)[1], 16) if is_direct else None
        assert found.target == target, where
        seen[name] += 1
    return seen


@pytest.mark.parametrize(
    ("machine", "libc"),
    [
        ("aarch64", "/usr/aarch64-linux-gnu/lib/libc.so.6"),
        ("ppc64le", "/usr/powerpc64le-linux-gnu/lib/libc.so.6"),
        pytest.param("x86_64", "/usr/lib/x86_64-linux-gnu/libc.so.6", marks=needs_x86_64),
    ],
)
def test_every_instruction_of_libc(machine, libc):
    if not Path(libc).exists():
        missing(f"{libc} is not installed")
    seen = check_listing(machine, libc)
    print(machine, seen.total(), dict(seen))
    for name in ("COND", "UNCOND", "IND", "CALL", "IND_CALL", "RET", "SYSCALL"):
        assert seen[name] > 10, name


@pytest.mark.parametrize("machine", RARE)
def test_encodings_that_libc_lacks(machine, tmp_path):
    triple = {"ppc64le": "powerpc64le"}.get(machine, machine) + "-linux-gnu"
    run(tool(f"{triple}-as"), "-o", tmp_path / "rare.o", input=RARE[machine] + "\n")
    assert check_listing(machine, tmp_path / "rare.o")["ERET"]


@pytest.mark.parametrize(
    ("machine", "code", "text", "target"),
    [
        ("x86_64", "ebfc", "jmp 0xffffffff80fffffe", 0xFFFFFFFF80FFFFFE),
        ("aarch64", "ffffff97", "bl #0xffffffff80fffffc", 0xFFFFFFFF80FFFFFC),
        ("ppc64le", "fdffff4b", "bl 0xffffffff80fffffc", 0xFFFFFFFF80FFFFFC),
        ("ppc64", "4bfffffd", "bl 0xffffffff80fffffc", 0xFFFFFFFF80FFFFFC),
    ],
)
def test_kernel_addresses_and_short_code(machine, code, text, target):
    decoder, code = decoder_for(machine), bytes.fromhex(code)
    assert decoder.text(code, 0xFFFFFFFF81000000) == text
    assert decoder.decode(code, 0xFFFFFFFF81000000).target == target
    assert decoder.decode(code[:-1], 0) is None
    assert decoder.text(code[:-1], 0) == "(bad)"


def test_32_bit_x86_and_unknown_processors():
    assert decoder_for("i686").decode(b"\x40\xc3", 0).type is None
    assert decoder_for("x86_64").decode(b"\x40\xc3", 0).type is BranchType.RET
    assert decoder_for("s390x") is None
