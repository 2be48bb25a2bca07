"""Finds a processor's module by name, and imports only that one."""

from functools import cache

from brstack.arch.instruction import Processor


@cache
def processor(machine: str) -> Processor | None:
    """Takes a name as `uname -m` and a perf.data header give it. None if it is not supported."""
    if machine in ("x86_64", "i386", "i486", "i586", "i686"):
        from brstack.arch.x86_64 import X86

        return X86(64 if machine == "x86_64" else 32)
    if machine in ("aarch64", "arm64"):
        from brstack.arch.arm64 import Arm64

        return Arm64()
    if machine in ("ppc64le", "ppc64"):
        from brstack.arch.power import Power

        return Power("little" if machine == "ppc64le" else "big")
    if machine == "riscv64":
        from brstack.arch.riscv64 import RiscV64

        return RiscV64()
    return None
