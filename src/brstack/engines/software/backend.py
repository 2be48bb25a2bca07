"""All that the rest of the engine uses of a processor's back end. Another would be chosen here."""

from brstack.engines.software.x86_64 import machine_code, state_translation, syscalls
from brstack.engines.software.x86_64.registers import Registers
from brstack.engines.software.x86_64.translator import Translator
from brstack.engines.software.x86_64.tsc import read_ticks

__all__ = ["Registers", "Translator", "machine_code", "read_ticks", "state_translation", "syscalls"]
