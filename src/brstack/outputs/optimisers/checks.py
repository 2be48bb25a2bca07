"""Finds beforehand what would make an optimiser fail, or write an empty profile and succeed."""

import os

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


def check_program(elf: Elf) -> None:
    if elf.kind not in (ET_EXEC, ET_DYN) or not any(s.executable for s in elf.segments):
        raise UsageError(f"{elf.name} is neither a linked program nor a shared library")
    if not has_code(elf):
        raise UsageError(f"{elf.name} holds only debug info: give the unstripped binary")


def has_relocations(elf: Elf) -> bool:
    return has_section(elf, ".rela.text")


def is_bolted(elf: Elf) -> bool:
    return has_section(elf, ".note.bolt_info")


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


def check_for_linker(elf: Elf) -> None:
    check_program(elf)
    if not has_section(elf, ".symtab"):
        raise UsageError(
            f"{elf.name} is stripped of its functions' names: give the unstripped build"
        )


def check_profile(profile: Profile) -> None:
    if not profile.contiguous:
        raise UsageError(
            "the recording's filter hid branches, so the code between its entries is unknown: "
            "record again with -b or -j any,u"
        )
    if not profile.branches:
        raise UsageError("the recording holds no branches: record a longer run, or raise -F")


def branches_needed(counts: BinaryCounts) -> int:
    """About how many branches BOLT or a linker needs for this much code."""
    return max(_FEWEST_BRANCHES, _FEWEST_PER_EDGE * len(counts.edges))


def check_counts(counts: BinaryCounts, elf: Elf) -> None:
    if not counts.branches:
        raise UsageError(f"{elf.name} was loaded, but none of the recorded branches fall in it")
    if not counts.ranges:
        raise UsageError(
            f"no two neighbouring branches fall in {elf.name}, so nothing says what ran: "
            "record a longer run, with a --depth of 2 or more"
        )


def check_enough(counts: BinaryCounts, elf: Elf, needed: int, is_exact: bool) -> None:
    if counts.branches < needed:
        cure = "record for longer, raise -F, or give several recordings"
        warn(
            f"{counts.branches:,} branches in {elf.name} are too few for the full gain, which "
            f"takes about {needed:,}: {'train on more work' if is_exact else cure}"
        )
