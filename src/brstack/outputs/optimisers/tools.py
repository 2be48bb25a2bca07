"""Finds the installed optimisers, and spells the commands that take an export further."""

import os
import re
import shlex
from contextlib import suppress
from typing import TYPE_CHECKING

from brstack.outputs.optimisers.checks import has_relocations, is_bolted
from brstack.symbols.elf import Elf
from brstack.symbols.files import has_section

if TYPE_CHECKING:
    from brstack.outputs.optimisers.sources import Sources

BOLT_OPTIONS = ("-reorder-blocks=ext-tsp", "-split-functions", "-split-all-cold", "-split-eh")
RELOCATION_OPTIONS = ("-reorder-functions=cdsort",)


def find_tool(name: str) -> str | None:
    """The tool on PATH by its plain name, or else its highest version, as in `llvm-bolt-19`."""
    versions = []
    for folder in os.get_exec_path():
        if os.access(os.path.join(folder, name), os.X_OK):
            return name
        with suppress(OSError):
            names = "\n".join(os.listdir(folder))
            versions += re.findall(rf"^{name}-(\d+)$", names, re.MULTILINE)
    return f"{name}-{max(versions, key=int)}" if versions else None


def bolt_options(elf: Elf) -> list[str]:
    options = [*BOLT_OPTIONS, *(RELOCATION_OPTIONS if has_relocations(elf) else ())]
    return [*options, "-update-debug-sections"] if has_section(elf, ".debug_info") else options


def after_bolt(elf: Elf, export: str) -> str:
    # Not perf2bolt: under a name such as perf2bolt-19, it takes itself for llvm-bolt.
    command = [find_tool("llvm-bolt") or "llvm-bolt", elf.name, "--pa", "-p", export]
    if is_bolted(elf):
        return shlex.join([*command, "-aggregate-only", "-o", f"{elf.name}.fdata"])
    return shlex.join([*command, "-o", f"{elf.name}.bolt", *bolt_options(elf)])


def after_llvm(elf: Elf, debug_info: Elf, source: str) -> str:
    """`source` is the option that gives the export."""
    separate = [] if debug_info is elf else [f"--debug-binary={debug_info.name}"]
    tool = find_tool("llvm-profgen") or "llvm-profgen"
    return shlex.join(
        [tool, f"--binary={elf.name}", *separate, source, f"--output={elf.name}.prof"]
    )


def after_gcc(export: str, version: int) -> str:
    # A profile turns the vectoriser on, which then crashes GCC 11 and 12 on SQLite.
    options = [f"-fauto-profile={os.path.abspath(export)}"] + ["-fno-tree-vectorize"] * (
        version < 13
    )
    return f"build again with GCC {version}, adding {shlex.join(options)}"


def after_lld(export: str) -> str:
    option = f"-Wl,--call-graph-ordering-file={os.path.abspath(export)}"
    return f"compile with -ffunction-sections, and link with -fuse-ld=lld {shlex.quote(option)}"


def after_mold(export: str) -> str:
    return (
        f"compile with -ffunction-sections, run `objcopy @{shlex.quote(export)} OBJECT` on each "
        "object, and link with -fuse-ld=mold -Wl,-z,keep-text-section-prefix"
    )


def has_old_autofdo() -> bool:
    """Whether the installed AutoFDO is before 0.20. It gives no version, but its help differs."""
    import subprocess

    try:
        done = subprocess.run(["create_gcov", "--help"], capture_output=True, input=b"")
    except OSError:
        return False
    return b" -gcov_version " in done.stdout


def after_autofdo(elf: Elf, sources: "Sources", export: str, is_old: bool) -> str | None:
    """None if that AutoFDO is known to fail, to find nothing or to crash the compiler."""
    from brstack.outputs.optimisers.afdo import FILE_VERSIONS

    options = f"--binary={sources.elf.name}", "--profiler=text", f"--profile={export}"
    gcc = sources.main_gcc_version()
    has_dwarf_5 = has_section(sources.elf, ".debug_line_str", ".debug_str_offsets")
    if is_old and (has_dwarf_5 or not 0 < gcc < 12):
        return None
    if not gcc:
        return shlex.join(["create_llvm_prof", *options, f"--out={elf.name}.prof"])
    version = FILE_VERSIONS[min(max(gcc, min(FILE_VERSIONS)), max(FILE_VERSIONS))]
    output = f"--gcov={elf.name}.afdo", f"--gcov_version={version}"
    return shlex.join(["create_gcov", *options, *output])
