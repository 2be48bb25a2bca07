"""Runs llvm-bolt: to lay a binary out, and to map its output's counts back to the original."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

from brstack.model.errors import BrstackError, UnsupportedError, UsageError, warn
from brstack.outputs.optimisers import checks, tools
from brstack.symbols.elf import Elf

# Leaves a map of the output's addresses in it, in a section that is not loaded.
_KEEPS_MAP = "-enable-bat"
_MOST_SKIPPED_FUNCTIONS = 16


class Bolt:
    """One llvm-bolt, and the user's options for it."""

    def __init__(self, name: str | None, options: Sequence[str]) -> None:
        found = shutil.which(name or tools.find_tool("llvm-bolt") or "llvm-bolt")
        if not found:
            raise UnsupportedError(
                f"{name or 'llvm-bolt'} is not installed: install BOLT (on Debian, bolt-19), "
                "or name it with --bolt"
            )
        # BOLT looks for its run-time libraries beside the path that it was started by.
        real = os.path.realpath(found)
        self._program = real if os.path.basename(real) == "llvm-bolt" else found
        self._added = options

    def optimise(self, elf: Elf, profile: Sequence[str], output: str) -> None:
        """`profile` is the options that name it. A function that BOLT cannot rewrite is skipped."""
        names = {_option_name(option) for option in self._added}
        defaults = dict.fromkeys((*tools.bolt_options(elf), _KEEPS_MAP))
        options = [*(each for each in defaults if _option_name(each) not in names), *self._added]
        log = self._run(elf, [*options, *profile, "-o", output])
        if re.search(r"BOLT-INFO: 0 out of \d+ functions .* non-empty execution profile", log):
            raise BrstackError(f"BOLT matched the profile to none of the functions of {elf.name}")

    def translate(self, optimised: Elf, counts: str, output: str) -> None:
        """Writes the original's .fdata, from the counts of a binary that BOLT made of it."""
        self._run(optimised, ["--pa", "-p", counts, "-aggregate-only", "-o", output])

    def _run(self, elf: Elf, options: list[str]) -> str:
        command = [self._program, os.path.abspath(elf.name), *options]
        for _ in range(_MOST_SKIPPED_FUNCTIONS):
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            log = done.stdout
            if not done.returncode:
                return log
            found = re.search(r"in function (\S+?)(\(\*\d+\))?\. Consider adding .*skip-funcs", log)
            if not found or (skip := f"-skip-funcs={re.escape(found[1])}") in command:
                break
            warn(f"BOLT cannot rewrite {found[1]}, so it stays as it is: try a newer BOLT")
            command = [*command, skip]
        lines = log.strip().splitlines() or [""]
        reason = next((line for line in lines if "ERROR" in line), lines[0])
        raise BrstackError(f"{command[0]} failed with status {done.returncode}: {reason}")


def check_original(elf: Elf) -> None:
    if checks.is_bolted(elf):
        raise UsageError(
            f"BOLT wrote {elf.name} and cannot take it again: give the original, "
            "which can be trained on a run of this one"
        )
    checks.check_for_bolt(elf)
    if not checks.has_relocations(elf):
        raise UsageError(f"{elf.name} has no relocations: {checks.RELOCATIONS_CURE}")


def _option_name(option: str) -> str:
    return option.lstrip("-").partition("=")[0]
