"""The processors that the emulator engine knows, and the programs that emulate them."""

import os
import shutil
from typing import NamedTuple

from brstack.model.errors import UnsupportedError
from brstack.symbols import elf

# On x86-64, on the newer processors that share one table, and on POWER.
_SYSTEM_CALLS = {
    "chdir": (80, 49, 12),
    "clone": (56, 220, 120),
    "close": (3, 57, 6),
    "dup3": (292, 24, 316),
    "execve": (59, 221, 11),
    "execveat": (322, 281, 362),
    "exit_group": (231, 94, 234),
    "fcntl": (72, 25, 55),
    "getpid": (39, 172, 20),
    "getppid": (110, 173, 64),
    "kill": (62, 129, 37),
    "madvise": (28, 233, 205),
    "mkdirat": (258, 34, 287),
    "mlock": (149, 228, 150),
    "mmap": (9, 222, 90),
    "mount": (165, 40, 21),
    "mremap": (25, 216, 163),
    "munmap": (11, 215, 91),
    "nanosleep": (35, 101, 162),
    "openat": (257, 56, 286),
    "perf_event_open": (298, 241, 319),
    "pidfd_open": (434, 434, 434),
    "pipe2": (293, 59, 317),
    "ppoll": (271, 73, 281),
    "prctl": (157, 167, 171),
    "pwrite64": (18, 68, 180),
    "read": (0, 63, 3),
    "rt_sigaction": (13, 134, 173),
    "rt_sigreturn": (15, 139, 172),
    "setsid": (112, 157, 66),
    "symlinkat": (266, 36, 295),
    "wait4": (61, 260, 114),
    "write": (1, 64, 4),
}


class Target(NamedTuple):
    """`machine` is spelled as by `uname -m`, and `debian` as in that distribution's packages."""

    machine: str
    elf_machine: int
    order: str
    triplet: str
    debian: str
    call_table: int

    def system_call(self, name: str) -> int:
        return _SYSTEM_CALLS[name][self.call_table]


TARGETS = {
    target.machine: target
    for target in (
        Target("x86_64", elf.EM_X86_64, "<", "x86_64-linux-gnu", "amd64", 0),
        Target("aarch64", elf.EM_AARCH64, "<", "aarch64-linux-gnu", "arm64", 1),
        Target("riscv64", elf.EM_RISCV, "<", "riscv64-linux-gnu", "riscv64", 1),
        Target("ppc64le", elf.EM_PPC64, "<", "powerpc64le-linux-gnu", "ppc64el", 2),
        Target("ppc64", elf.EM_PPC64, ">", "powerpc64-linux-gnu", "ppc64", 2),
    )
}


def target_of(image: elf.Elf) -> Target | None:
    for target in TARGETS.values():
        if image.is_64_bit and (image.machine, image.order) == (target.elf_machine, target.order):
            return target
    return None


def find_qemu(name: str, package: str) -> str:
    """BRSTACK_QEMU names the program to use instead."""
    chosen = os.environ.get("BRSTACK_QEMU")
    if found := shutil.which(chosen or name):
        return found
    if chosen:
        raise UnsupportedError(f"BRSTACK_QEMU is {chosen}, which is not a program")
    raise UnsupportedError(
        f"{name} is not on PATH: install Debian's {package}, or set BRSTACK_QEMU to its path"
    )
