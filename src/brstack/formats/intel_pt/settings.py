"""What a decoder must be told about the processor and the way that it was set up."""

from collections.abc import Callable
from typing import NamedTuple

from brstack.symbols.space import Space


def _family(family: int, *models: int) -> set[tuple[int, int]]:
    return {(family, model) for model in models}


# The processors whose errata change what packets mean. Tolerating the other errata
# (BDM70, SKD010, APL11, APL12, SKL168, SKZ84) does no harm on any processor.
_SKYLAKE = _family(6, 0x4E, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6)
_BDM64 = _family(6, 0x3D, 0x47, 0x4F, 0x56)
_SKL014 = _SKYLAKE | _family(6, 0x55, 0x66, 0x6A, 0x6C, 0x7D, 0x7E, 0x8C, 0x8D, 0xA7, 0xA8)
_SKD022 = _SKL014 | _family(6, 0x8F, 0x97, 0x9A, 0xAA, 0xAC, 0xAD, 0xAE, 0xB5, 0xB7, 0xBA, 0xBD)
_SKD022 |= _family(6, 0xBF, 0xC5, 0xC6, 0xCC, 0xCF, 0xD5) | _family(18, 1, 3) | _family(19, 1)


class TscConversion(NamedTuple):
    """perf's conversion from the time-stamp counter to nanoseconds."""

    multiplier: int
    shift: int
    zero: int

    def tsc_at(self, time: int) -> int:
        return ((time - self.zero) % 2**64 << self.shift) // max(self.multiplier, 1) % 2**64

    @property
    def tick(self) -> float:
        return self.multiplier / (1 << self.shift)


class Settings(NamedTuple):
    """How to read a recording's packets. `cpu` is an Intel processor's family and model.

    An MTC packet comes every 2**`mtc_shift` ticks of the crystal, each `crystal_ratio` TSC ticks.
    With `resumes_early`, decoding goes on after an error at the next address, not the next PSB.
    """

    cpu: tuple[int, int] = (0, 0)
    clock: TscConversion | None = None
    crystal_ratio: float = 0
    mtc_shift: int = 0
    base_ratio: int = 0
    resumes_early: bool = False
    is_filtered_out: Callable[[Space, int], bool] | None = None

    @property
    def garbles_branch_before_abort(self) -> bool:
        """Erratum BDM64."""
        return self.cpu in _BDM64

    @property
    def overflows_within_cyc(self) -> bool:
        """Erratum SKD007."""
        return self.cpu in _SKYLAKE

    @property
    def hides_filter_exit(self) -> bool:
        """Erratum SKL014: a direct branch out of the address filter gives no target."""
        return self.cpu in _SKL014

    @property
    def interrupts_vm_entry(self) -> bool:
        """Erratum SKD022."""
        return self.cpu in _SKD022
