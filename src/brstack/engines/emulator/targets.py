"""The processors that the emulator engine knows."""

from brstack.arch.processors import PROCESSORS, Processor
from brstack.symbols.elf import Elf

TARGETS = {machine: each for machine, each in PROCESSORS.items() if each.bits == 64}


def target_of(image: Elf) -> Processor | None:
    found = image.processor
    return found if found and found.bits == 64 and image.is_64_bit else None
