"""Converts recordings for other tools."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from brstack.analysis.binary import BinaryCounts, counts_in
from brstack.api.profile import load_profile
from brstack.formats.whole_file import check_writable, write_whole
from brstack.model.errors import UsageError, warn
from brstack.outputs.optimisers import checks, text, tools
from brstack.symbols.elf import Elf

Path = str | os.PathLike[str]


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


_OPTIMISERS = {
    "bolt": _Optimiser(checks.check_for_bolt, text.bolt_text, tools.after_bolt),
    "llvm": _Optimiser(checks.check_for_llvm, text.llvm_text, tools.after_llvm),
    "autofdo": _Optimiser(checks.check_for_autofdo, text.autofdo_text, tools.after_autofdo),
}
OPTIMISER_FORMATS = tuple(_OPTIMISERS)


def export(
    format: str,
    inputs: Path | Sequence[Path],
    output: Path,
    *,
    binary: Path,
    tid: int | None = None,
) -> Export:
    """Writes one binary's summed counts for `bolt`, `llvm` or `autofdo`. `-` is standard output.

    The inputs are recordings or merged profiles. What would give the optimiser an empty profile
    raises UsageError, and what would give it a weak one warns.
    """
    if format not in _OPTIMISERS:
        raise UsageError(f"unknown format {format!r}; the formats are {', '.join(_OPTIMISERS)}")
    optimiser = _OPTIMISERS[format]
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    output = os.fspath(output)
    check_output(output, [*paths, binary])
    with Elf.open(binary) as elf:
        optimiser.check(elf)
        profile = load_profile(paths, tid=tid)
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
        write_whole(output, optimiser.text(counts, elf))
        command = optimiser.next_command(elf, output)
    needed = checks.branches_needed(counts)
    return Export(counts.branches, profile.branches, len(counts.edges), needed, command)


def check_output(output: str, inputs: Sequence[Path]) -> None:
    for path in inputs:
        if os.path.isfile(output) and os.path.isfile(path) and os.path.samefile(output, path):
            raise UsageError(f"will not write over the input {os.fspath(path)}: choose another -o")
    check_writable(output)
