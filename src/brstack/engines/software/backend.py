"""All that the rest of the engine uses of a processor's back end. Another would be chosen here."""

from brstack.engines.software.x86_64 import entry, machine_code, state_translation, syscalls
from brstack.engines.software.x86_64.registers import Registers
from brstack.engines.software.x86_64.translator import Translator

__all__ = ["Registers", "Translator", "entry", "machine_code", "state_translation", "syscalls"]
