"""`export bolt`, `llvm` and `autofdo`: one binary's counts, for an optimiser."""

from brstack.api.export.request import ExportRequest, ExportResult
from brstack.api.profile import load_profile
from brstack.formats.whole_file import write_whole
from brstack.model.errors import UsageError, warn
from brstack.outputs.optimisers import checks, text, tools
from brstack.profile.one_binary import counts_in
from brstack.symbols.elf import Elf
from brstack.symbols.files import has_code, open_elf

_TEXTS = {"bolt": text.bolt_text, "llvm": text.llvm_text, "autofdo": text.autofdo_text}


def export_counts(request: ExportRequest) -> ExportResult:
    """Writes one binary's counts, summed over recordings and merged profiles.

    What would give the optimiser an empty profile raises UsageError, and a weak one warns.
    """
    format, paths, output, symbols, tid, _ = request
    programs = [path for path in symbols.binaries if not _is_debug_file(path)] or symbols.binaries
    if len(programs) != 1:
        raise UsageError(f"export {format} needs --binary ELF, once: the file to optimise")
    binary = programs[0]
    with Elf.open(binary) as elf:
        debug_info = elf if format == "bolt" else checks.checked_debug_info(elf, symbols)
        if format == "bolt":
            checks.check_for_bolt(elf)
            command = tools.after_bolt(elf, output)
        elif format == "llvm":
            command = tools.after_llvm(elf, debug_info, output)
        else:
            checks.check_for_autofdo(debug_info)
            command = tools.after_autofdo(elf, debug_info, output)
        profile = load_profile(paths, tid=tid)
        if tid is not None and not profile.samples:
            raise UsageError(f"the recording has no samples of thread {tid}")
        checks.check_profile(profile)
        counts = counts_in(profile, binary)
        checks.check_counts(counts, elf)
        if format != "bolt":
            checks.check_source_lines(counts, debug_info, symbols)
        elif not checks.has_relocations(elf) and not checks.is_bolted(elf):
            warn(
                f"{elf.name} has no relocations, so BOLT cannot move its functions: "
                f"{checks.RELOCATIONS_CURE}"
            )
        write_whole(output, _TEXTS[format](counts, elf), sync=False)
    needed = checks.branches_needed(counts)
    totals = counts.branches, profile.branches, needed
    return ExportResult(len(counts.edges), "edges", *totals, command)


def _is_debug_file(path: str) -> bool:
    elf = open_elf(path)
    return elf is not None and not has_code(elf)
