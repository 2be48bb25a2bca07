"""One description of each supported processor, holding what other packages need to know of it."""

import importlib
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, cast

from brstack.arch.system_calls import GENERIC, I386, POWER, X86_64
from brstack.util.libraries import needs_library

if TYPE_CHECKING:
    from brstack.arch.instruction import InstructionDecoder

# ELF's numbers for processors.
EM_386 = 3
EM_PPC64 = 21
EM_ARM = 40
EM_X86_64 = 62
EM_AARCH64 = 183
EM_RISCV = 243


class Processor(NamedTuple):
    """A processor that brstack can decode, and perhaps emulate."""

    # As `uname -m` gives it.
    machine: str
    elf_machine: int
    # The module and class, in this package, that read its instructions.
    decoder: str
    system_calls: Mapping[str, int]
    # Its names in the GNU toolchain and in Debian's packages.
    gnu: str
    debian: str
    # The byte order, as `struct` spells it.
    order: str = "<"
    bits: int = 64
    # A Linux program's `e_flags`: POWER's second ABI, RISC-V's compressed code and doubles.
    elf_flags: int = 0
    # False if one branch type stands for instructions that different filters select.
    type_gives_kinds: bool = True
    # The direction bits of an ioctl that has no argument.
    ioctl_none: int = 0

    @property
    def triplet(self) -> str:
        return f"{self.gnu}-linux-gnu"

    def system_call(self, name: str) -> int:
        return self.system_calls[name]


_POWER = Processor("ppc64le", EM_PPC64, "power.Power", POWER, "powerpc64le", "ppc64el", elf_flags=2)
_POWER = _POWER._replace(type_gives_kinds=False, ioctl_none=0x20000000)
_ALL = (
    Processor("x86_64", EM_X86_64, "apx.X86WithApx", X86_64, "x86_64", "amd64"),
    Processor("i686", EM_386, "x86_64.X86", I386, "i686", "i386", bits=32),
    Processor("aarch64", EM_AARCH64, "arm64.Arm64", GENERIC, "aarch64", "arm64"),
    Processor("riscv64", EM_RISCV, "riscv64.RiscV64", GENERIC, "riscv64", "riscv64", elf_flags=5),
    _POWER,
    _POWER._replace(machine="ppc64", order=">", gnu="powerpc64", debian="ppc64"),
)
PROCESSORS = {each.machine: each for each in _ALL}
_OTHER_NAMES = {"i386": "i686", "i486": "i686", "i586": "i686", "arm64": "aarch64"}


def processor_named(machine: str) -> Processor | None:
    """Takes a name as `uname -m` and a perf.data header give it. None if it is not supported."""
    return PROCESSORS.get(_OTHER_NAMES.get(machine, machine))


@cache
def decoder_for(machine: str) -> "InstructionDecoder | None":
    """Imports only that processor's module, since disassemblers are slow to load."""
    found = processor_named(machine)
    if found is None:
        return None
    module, name = found.decoder.split(".")
    # The other processors' modules import no library.
    with needs_library("iced-x86", "decoding x86 code"):
        kind = getattr(importlib.import_module(f"brstack.arch.{module}"), name)
    return cast("InstructionDecoder", kind(found))


def kernel_start(machine: str) -> int:
    """The lowest kernel address."""
    found = processor_named(machine)
    is_32_bit = found.bits == 32 if found else machine.startswith("armv")
    return 0xC0000000 if is_32_bit else 1 << 63
