"""The exports for optimisers: one binary's counts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from brstack.api.profile import Path, load_profile
from brstack.formats.whole_file import write_whole
from brstack.model.errors import UsageError, warn
from brstack.outputs.optimisers import checks, text, tools
from brstack.profile.one_binary import BinaryCounts, counts_in
from brstack.symbols.elf import Elf


class Export(NamedTuple):
    """`branches` of the `recorded` ones fell in the binary. About `needed` give the full gain."""

    branches: int
    recorded: int
    edges: int
    needed: int
    next_command: str

    @property
    def is_enough(self) -> bool:
        return self.branches >= self.needed


class _Optimiser(NamedTuple):
    check: Callable[[Elf], None]
    text: Callable[[BinaryCounts, Elf], bytes]
    next_command: Callable[[Elf, str], str]


OPTIMISERS = {
    "bolt": _Optimiser(checks.check_for_bolt, text.bolt_text, tools.after_bolt),
    "llvm": _Optimiser(checks.check_for_llvm, text.llvm_text, tools.after_llvm),
    "autofdo": _Optimiser(checks.check_for_autofdo, text.autofdo_text, tools.after_autofdo),
}


def export_counts(
    format: str, paths: Sequence[Path], output: str, binary: Path, tid: int | None = None
) -> Export:
    """Writes one binary's counts, summed over recordings and merged profiles.

    What would give the optimiser an empty profile raises UsageError, and a weak one warns.
    """
    optimiser = OPTIMISERS[format]
    with Elf.open(binary) as elf:
        optimiser.check(elf)
        profile = load_profile(paths, tid=tid)
        if tid is not None and not profile.samples:
            raise UsageError(f"the recording has no samples of thread {tid}")
        checks.check_profile(profile)
        counts = counts_in(profile, binary)
        checks.check_counts(counts, elf)
        if format != "bolt":
            checks.check_source_lines(counts, elf)
        elif not checks.has_relocations(elf) and not checks.is_bolted(elf):
            warn(
                f"{elf.name} has no relocations, so BOLT cannot move its functions: "
                f"{checks.RELOCATIONS_CURE}"
            )
        write_whole(output, optimiser.text(counts, elf), sync=False)
        command = optimiser.next_command(elf, output)
    needed = checks.branches_needed(counts)
    return Export(counts.branches, profile.branches, len(counts.edges), needed, command)
