"""`optimize`: records a training run, and has BOLT lay the binary out anew."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from brstack.api.export import export
from brstack.api.export.request import ExportResult
from brstack.api.open import Recording
from brstack.api.paths import Path, as_names
from brstack.api.record import record
from brstack.formats.whole_file import check_writable, write_whole
from brstack.model.errors import BrstackError, UnsupportedError, UsageError, warn
from brstack.outputs.optimisers import checks, tools
from brstack.symbols.elf import Elf

# How a server's training run is ended.
_STOPPED_ON_PURPOSE = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_MOST_SKIPPED_FUNCTIONS = 16


class Optimized(NamedTuple):
    """The result of `optimize`: the new binary, and the profile that went into it.

    `engine` made the recording. It is empty if the recordings were given.
    """

    path: str
    profile: ExportResult
    engine: str


def optimize(
    binary: Path,
    command: Sequence[str] = (),
    *,
    inputs: Sequence[Path] = (),
    output: Path | None = None,
    frequency: int | None = None,
    engine: str = "auto",
    bolt: str | None = None,
    bolt_options: Sequence[str] = (),
) -> Optimized:
    """Records `command`, or reads `inputs`, and writes BINARY.bolt. The original is untouched.

    `bolt` names the llvm-bolt to run. `bolt_options` are added to the defaults, or replace those
    of the same name. Ctrl-C ends the training run, and the work goes on. If a step after the
    recording fails, the recording is kept.
    """
    if bool(command) == bool(inputs):
        raise UsageError("give either a command to train on, after --, or recordings with -i")
    output = os.fspath(output or f"{os.fspath(binary)}.bolt")
    check_writable(output, as_names([binary, *inputs]))
    bolt_command = [_find_bolt(bolt), os.path.abspath(binary), *_options(binary, bolt_options)]
    with tempfile.TemporaryDirectory(prefix="brstack-") as folder:
        recording, counts, draft = (f"{folder}/{name}" for name in ("perf.data", "counts", "new"))
        try:
            engine = _train(command, recording, frequency, engine) if command else ""
            profile = export("bolt", inputs or [recording], counts, binary=binary)
            _run_bolt([*bolt_command, "--pa", "-p", counts, "-o", draft])
            with open(draft, "rb") as file:
                write_whole(output, file.read(), os.stat(binary).st_mode & 0o777)
        except BrstackError as error:
            if _has_samples(recording):
                kept = shutil.move(recording, _unused_name(f"{output}.data"))
                error.args = (f"{error} (the recording is kept as {kept}, for -i)",)
            raise
    return Optimized(output, profile, engine)


def _find_bolt(name: str | None) -> str:
    found = shutil.which(name or tools.find_tool("llvm-bolt") or "llvm-bolt")
    if not found:
        raise UnsupportedError(
            f"{name or 'llvm-bolt'} is not installed: install BOLT (on Debian, bolt-19), "
            "or name it with --bolt"
        )
    # BOLT looks for its run-time libraries beside the path that it was started by.
    real = os.path.realpath(found)
    return real if os.path.basename(real) == "llvm-bolt" else found


def _options(binary: Path, added: Sequence[str]) -> list[str]:
    with Elf.open(binary) as elf:
        if checks.is_bolted(elf):
            raise UsageError(f"BOLT wrote {elf.name} and cannot take it again: give the original")
        checks.check_for_bolt(elf)
        if not checks.has_relocations(elf):
            raise UsageError(f"{elf.name} has no relocations: {checks.RELOCATIONS_CURE}")
        defaults = tools.bolt_options(elf)
    names = {_option_name(option) for option in added}
    return [*(option for option in defaults if _option_name(option) not in names), *added]


def _option_name(option: str) -> str:
    return option.lstrip("-").partition("=")[0]


def _train(command: Sequence[str], recording: str, frequency: int | None, engine: str) -> str:
    """Returns the name of the engine that recorded."""
    try:
        status = record(command, recording, frequency=frequency, engine=engine).status
    except KeyboardInterrupt:
        if not os.path.exists(recording):
            raise
        status = 0
    if status and status not in _STOPPED_ON_PURPOSE:
        raise BrstackError(f"{command[0]} failed with status {status}")
    with Recording(recording) as finished:
        return finished.description.engine


def _run_bolt(command: list[str]) -> None:
    """Where BOLT names a function that it cannot rewrite, tries again without it."""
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
            if re.search(r"BOLT-INFO: 0 out of \d+ functions .* non-empty execution profile", log):
                raise BrstackError("BOLT matched the profile to none of the binary's functions")
            return
        culprit = re.search(r"in function (\S+?)(\(\*\d+\))?\. Consider adding .*skip-funcs", log)
        if not culprit or (skip := f"-skip-funcs={re.escape(culprit[1])}") in command:
            break
        warn(f"BOLT cannot rewrite {culprit[1]}, so it stays as it is: try a newer BOLT")
        command = [*command, skip]
    lines = log.strip().splitlines() or [""]
    reason = next((line for line in lines if "ERROR" in line), lines[0])
    raise BrstackError(f"{command[0]} failed with status {done.returncode}: {reason}")


def _has_samples(path: str) -> bool:
    with suppress(BrstackError, OSError), Recording(path) as recording:
        return any(recording.batches())
    return False


def _unused_name(path: str) -> str:
    name, number = path, 1
    while os.path.lexists(name):
        name, number = f"{path}.{number}", number + 1
    return name
