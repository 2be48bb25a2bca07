"""Finds the installed optimisers, and spells the commands that take an export further."""

import os
import re
import shlex
from contextlib import suppress

from brstack.outputs.optimisers.checks import has_relocations, is_bolted, wants_gcov_2
from brstack.symbols.elf import Elf
from brstack.symbols.files import has_section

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


def after_llvm(elf: Elf, debug_info: Elf, export: str) -> str:
    separate = [] if debug_info is elf else [f"--debug-binary={debug_info.name}"]
    options = f"--binary={elf.name}", *separate, f"--unsymbolized-profile={export}"
    tool = find_tool("llvm-profgen") or "llvm-profgen"
    return shlex.join([tool, *options, f"--output={elf.name}.prof"])


def after_autofdo(elf: Elf, debug_info: Elf, export: str) -> str:
    options = f"--binary={debug_info.name}", "--profiler=text", f"--profile={export}"
    version = f"--gcov_version={2 if wants_gcov_2(elf) else 1}"
    return shlex.join(["create_gcov", *options, f"--gcov={elf.name}.afdo", version])
