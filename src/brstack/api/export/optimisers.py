"""`export bolt`, `llvm` and `autofdo`: one binary's counts, for an optimiser."""

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.profile import load_profile
from brstack.formats.whole_file import write_whole
from brstack.model.errors import UsageError, warn
from brstack.outputs.optimisers import checks, text, tools
from brstack.profile.one_binary import counts_in
from brstack.symbols.elf import Elf

# For each: the check of the binary, the text, and the command that takes that further.
_OPTIMISERS = {
    "bolt": (checks.check_for_bolt, text.bolt_text, tools.after_bolt),
    "llvm": (checks.check_for_llvm, text.llvm_text, tools.after_llvm),
    "autofdo": (checks.check_for_autofdo, text.autofdo_text, tools.after_autofdo),
}


def export_counts(request: ExportRequest) -> ExportResult:
    """Writes one binary's counts, summed over recordings and merged profiles.

    What would give the optimiser an empty profile raises UsageError, and a weak one warns.
    """
    format, paths, output, symbols, tid, _ = request
    if len(symbols.binaries) != 1:
        raise UsageError(f"export {format} needs --binary ELF, once: the file to optimise")
    (check, text_of, next_command), binary = _OPTIMISERS[format], symbols.binaries[0]
    with Elf.open(binary) as elf:
        check(elf)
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
        write_whole(output, text_of(counts, elf), sync=False)
        command = next_command(elf, output)
    needed = checks.branches_needed(counts)
    totals = counts.branches, profile.branches, needed
    return ExportResult(len(counts.edges), "edges", *totals, command)
