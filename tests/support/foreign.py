"""Programs and kernels for other processors."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import brstack
from support.tools import from_environment, run, tool

TRIPLETS = {
    "x86_64": "x86_64-linux-gnu",
    "aarch64": "aarch64-linux-gnu",
    "ppc64le": "powerpc64le-linux-gnu",
    "ppc64": "powerpc64-linux-gnu",
    "riscv64": "riscv64-linux-gnu",
}
PROGRAMS = Path(__file__).parent.parent / "emulator" / "programs"


def cross_compile(folder, machine, source, *flags, name="program"):
    """`source` is a file of PROGRAMS, or C text."""
    text = (PROGRAMS / source).read_text() if source.endswith(".c") else source
    compiler = tool(f"{TRIPLETS[machine]}-gcc")
    run(compiler, "-O1", "-w", "-o", folder / name, "-xc", "-", *flags, input=text)
    return folder / name


def kernel(machine):
    return from_environment(f"BRSTACK_KERNEL_{machine.upper()}", "an image (see .ci/guests)")


@cache
def disassembly(machine, program):
    """Each instruction's size and text by its address, according to binutils."""
    listing = run(tool(f"{TRIPLETS[machine]}-objdump"), "-d", "--insn-width=16", program).stdout
    lines = re.findall(r"(?m)^ *([0-9a-f]+):\t([0-9a-f ]+)\t(.*)", listing)
    return {int(at, 16): (len(code.replace(" ", "")) // 2, text) for at, code, text in lines}


def branches(path):
    with brstack.open(path) as recording:
        return [branch for sample in recording for branch in sample.branches]


def named_branches(path):
    """Each entry's thread, its name, the two functions and the type."""
    with brstack.open(path) as recording:

        @cache
        def named(pid, branch):
            return *(recording.locate(pid, at).symbol for at in branch[:2]), branch.type.name

        for sample in recording:
            thread = sample.tid, recording.comm(sample.tid)
            yield from (thread + named(sample.pid, branch) for branch in sample.branches)


def processes_naming(word):
    """The live processes whose command line has this word, which a test makes unique."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if os.fsencode(word) in Path(f"/proc/{pid}/cmdline").read_bytes():
                found.append(int(pid))
    return found
