"""The processors that the emulator engine knows, and the programs that emulate them."""

import os
import shutil

from brstack.arch.processors import PROCESSORS, Processor
from brstack.model.errors import UnsupportedError
from brstack.symbols.elf import Elf

TARGETS = {machine: each for machine, each in PROCESSORS.items() if each.bits == 64}


def target_of(image: Elf) -> Processor | None:
    found = image.processor
    return found if found and found.bits == 64 and image.is_64_bit else None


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
