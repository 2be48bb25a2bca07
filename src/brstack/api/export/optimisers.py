"""`export bolt`, `llvm` and `autofdo`: one binary's counts, for an optimiser."""

from collections.abc import Callable
from typing import NamedTuple

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.profile import load_profile
from brstack.formats.whole_file import write_whole
from brstack.model.errors import UsageError, warn
from brstack.outputs.optimisers import checks, text, tools
from brstack.profile.one_binary import BinaryCounts, counts_in
from brstack.symbols.elf import Elf


class _Optimiser(NamedTuple):
    check: Callable[[Elf], None]
    text: Callable[[BinaryCounts, Elf], bytes]
    next_command: Callable[[Elf, str], str]


_OPTIMISERS = {
    "bolt": _Optimiser(checks.check_for_bolt, text.bolt_text, tools.after_bolt),
    "llvm": _Optimiser(checks.check_for_llvm, text.llvm_text, tools.after_llvm),
    "autofdo": _Optimiser(checks.check_for_autofdo, text.autofdo_text, tools.after_autofdo),
}


def export_counts(request: ExportRequest) -> ExportResult:
    """Writes one binary's counts, summed over recordings and merged profiles.

    What would give the optimiser an empty profile raises UsageError, and a weak one warns.
    """
    format, paths, output, symbols, tid, _ = request
    if len(symbols.binaries) != 1:
        raise UsageError(f"export {format} needs --binary ELF, once: the file to optimise")
    optimiser, binary = _OPTIMISERS[format], symbols.binaries[0]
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
    totals = counts.branches, profile.branches, needed
    return ExportResult(len(counts.edges), "edges", *totals, command)
