"""Finds beforehand what would make an optimiser fail, or write an empty profile and succeed."""

import os
import re

from brstack.arch.processors import EM_AARCH64, EM_RISCV, EM_X86_64
from brstack.model.errors import UsageError, warn
from brstack.profile.counts import Profile
from brstack.profile.one_binary import BinaryCounts
from brstack.symbols.elf import ET_DYN, ET_EXEC, Elf
from brstack.symbols.files import BuildFiles, has_code, has_section
from brstack.symbols.options import SymbolOptions

RELOCATIONS_CURE = "link it with -Wl,--emit-relocs"

# On SQLite, BOLT's gain is three quarters there at 7 branches an edge, and whole at 40.
_FEWEST_BRANCHES = 80_000
_FEWEST_PER_EDGE = 30
_HOT_RANGES = 200


def check_program(elf: Elf) -> None:
    if elf.kind not in (ET_EXEC, ET_DYN) or not any(s.executable for s in elf.segments):
        raise UsageError(f"{elf.name} is neither a linked program nor a shared library")
    if not has_code(elf):
        raise UsageError(f"{elf.name} holds only debug info: give the unstripped binary")


def has_relocations(elf: Elf) -> bool:
    return has_section(elf, ".rela.text")


def is_bolted(elf: Elf) -> bool:
    return has_section(elf, ".note.bolt_info")


def wants_gcov_2(elf: Elf) -> bool:
    """GCC 12 changed the profile's format. The start-up files may come from a later compiler."""
    comment = elf.section(".comment")
    versions = re.findall(rb"GCC: \(.*?\) (\d{1,3})\.", elf.contents(comment) if comment else b"")
    return min(map(int, versions), default=12) >= 12


def check_for_bolt(elf: Elf) -> None:
    check_program(elf)
    if elf.machine not in (EM_X86_64, EM_AARCH64, EM_RISCV):
        raise UsageError(f"BOLT takes only x86-64, arm64 and RISC-V, and {elf.name} is none")
    if not has_section(elf, ".symtab"):
        raise UsageError(
            f"{elf.name} is stripped, which BOLT refuses: give the unstripped build, "
            f"or leave out -s and {RELOCATIONS_CURE}"
        )
    if is_bolted(elf) and not has_section(elf, ".note.bolt_bat"):
        raise UsageError(
            f"BOLT wrote {elf.name} and cannot map it back: record the original, "
            "or run llvm-bolt with -enable-bat"
        )


def checked_debug_info(elf: Elf, options: SymbolOptions) -> Elf:
    """The file with a program's DWARF: itself, or its debug file from the usual places."""
    check_program(elf)
    if has_section(elf, ".debug_info", ".zdebug_info"):
        return elf
    path = os.path.realpath(elf.name)
    # The program's own path is on this machine, even if there is a --symfs.
    for each in dict.fromkeys((options._replace(symfs=None), options)):
        if found := BuildFiles(elf.name, [path], elf.build_id, each).debug_info:
            return found
    raise UsageError(
        f"{elf.name} has no debug info, so its profile would be empty: compile with -g or "
        "-gline-tables-only, and give the unstripped binary, or its debug file too"
    )


def check_for_autofdo(elf: Elf) -> None:
    """Takes the file with the DWARF."""
    if has_section(elf, ".debug_line_str", ".debug_str_offsets"):
        warn(f"{elf.name} has DWARF 5, in which AutoFDO 0.19 finds nothing: compile with -gdwarf-4")
    if wants_gcov_2(elf):
        warn("GCC 12 crashes on what AutoFDO 0.19 writes: use GCC 11, or a later AutoFDO")


def check_profile(profile: Profile) -> None:
    if not profile.contiguous:
        raise UsageError(
            "the recording's filter hid branches, so the code between its entries is unknown: "
            "record again with -b or -j any,u"
        )
    if not profile.branches:
        raise UsageError("the recording holds no branches: record a longer run, or raise -F")


def branches_needed(counts: BinaryCounts) -> int:
    """About how many branches make a profile of this much code worth using."""
    return max(_FEWEST_BRANCHES, _FEWEST_PER_EDGE * len(counts.edges))


def check_counts(counts: BinaryCounts, elf: Elf) -> None:
    if not counts.branches:
        raise UsageError(f"{elf.name} was loaded, but none of the recorded branches fall in it")
    if not counts.ranges:
        raise UsageError(
            f"no two neighbouring branches fall in {elf.name}, so nothing says what ran: "
            "record a longer run, with a --depth of 2 or more"
        )
    if counts.branches < (needed := branches_needed(counts)):
        warn(
            f"{counts.branches:,} branches in {elf.name} are too few for the full gain, which "
            f"takes about {needed:,}: record for longer, raise -F, or give several recordings"
        )


def check_source_lines(counts: BinaryCounts, elf: Elf, options: SymbolOptions) -> None:
    """A library linked in can bring debug info to a program that has none of its own."""
    from brstack.symbols.lines import LineTable

    # Pseudo-probes describe the code in place of its lines.
    if has_section(elf, ".pseudo_probe"):
        return
    lines = LineTable(elf, options, bytes)
    hot = counts.ranges.sorted("count", descending=True).head(_HOT_RANGES)
    covered = sum(count for start, _, count in hot if lines.line(start))
    if lines.was_read and covered < hot.total("count") / 2:
        warn(
            f"only {covered:.0%} of the hot code in {elf.name} has source lines, "
            "and the profile will lack the rest: compile every file with -g"
        )
