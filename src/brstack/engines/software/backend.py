"""All that the rest of the engine uses of a processor's back end. Another would be chosen here."""

from brstack.engines.software.x86_64 import machine_code, stack_walk, state_translation, syscalls
from brstack.engines.software.x86_64.registers import Registers
from brstack.engines.software.x86_64.rule_table import RuleTable
from brstack.engines.software.x86_64.translator import Translator
from brstack.engines.software.x86_64.tsc import read_ticks

__all__ = [
    "Registers",
    "RuleTable",
    "Translator",
    "machine_code",
    "read_ticks",
    "stack_walk",
    "state_translation",
    "syscalls",
]
