"""`optimize`: counts a training run, and has BOLT lay binaries out anew."""

import os
import shutil
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, overload

from brstack.api.bolt_profile import write_profile
from brstack.api.count import count
from brstack.api.export.request import ExportResult
from brstack.api.open import Recording
from brstack.api.paths import Path, as_names
from brstack.api.profile import load_profile
from brstack.api.record import record
from brstack.api.subprocess import arguments_of
from brstack.engines.choose import choose
from brstack.engines.common.request import Request
from brstack.formats.whole_file import check_writable, write_whole, writing
from brstack.model.errors import BrstackError, UnsupportedError, UsageError, warn
from brstack.outputs.optimisers import bolted_file, checks
from brstack.outputs.optimisers.bolt import Bolt, check_original
from brstack.symbols.elf import Elf

# How a server's training run is ended.
_STOPPED_ON_PURPOSE = (128 + signal.SIGINT, 128 + signal.SIGTERM)


class Optimized(NamedTuple):
    """The result of `optimize`: the new binary, and the profile that went into it.

    `engine` made the recording. It is empty if the recordings were given.
    """

    path: str
    profile: ExportResult
    engine: str


def debug_file_of(output: str) -> str:
    """Where the unstripped copy of a stripped output goes."""
    return f"{output}.debug"


@overload
def optimize(  # type: ignore[overload-overlap]
    binary: Path,
    command: Sequence[str] = ...,
    *,
    inputs: Sequence[Path] = ...,
    output: Path | None = ...,
    frequency: int | None = ...,
    engine: str = ...,
    bolt: str | None = ...,
    bolt_options: Sequence[str] = ...,
    strip: bool = ...,
    optimized: Sequence[Path] = ...,
) -> Optimized: ...
@overload
def optimize(
    binary: Sequence[Path],
    command: Sequence[str] = ...,
    *,
    inputs: Sequence[Path] = ...,
    output: Path | None = ...,
    frequency: int | None = ...,
    engine: str = ...,
    bolt: str | None = ...,
    bolt_options: Sequence[str] = ...,
    strip: bool = ...,
    optimized: Sequence[Path] = ...,
) -> list[Optimized]: ...
def optimize(
    binary: Path | Sequence[Path],
    command: Sequence[str] = (),
    *,
    inputs: Sequence[Path] = (),
    output: Path | None = None,
    frequency: int | None = None,
    engine: str = "auto",
    bolt: str | None = None,
    bolt_options: Sequence[str] = (),
    strip: bool = False,
    optimized: Sequence[Path] = (),
) -> Optimized | list[Optimized]:
    """Counts `command`, or reads `inputs`, and writes BINARY.bolt. The original is untouched.

    A list of binaries gives a list of results, and its `output` is a folder. With a `frequency`,
    the command is sampled. What ran may be an earlier output, which `optimized` can help to find.

    `bolt` names the llvm-bolt to run. `bolt_options` are added to the defaults, or replace those
    of the same name. Ctrl-C ends the training run, and the work goes on. If a step after the
    recording fails, the recording is kept.
    """
    if bool(command) == bool(inputs):
        raise UsageError("give either a command to train on, after --, or recordings with -i")
    is_one = isinstance(binary, str | os.PathLike)
    binaries, sources = as_names(binary), as_names(inputs)
    outputs = [os.fspath(output)] if is_one and output else _outputs(binaries, output)
    debug_files = list(map(debug_file_of, outputs))
    tool, originals = Bolt(bolt, bolt_options), list(map(_original, binaries))
    if output and not is_one:
        with writing(os.fspath(output)):
            os.makedirs(output, exist_ok=True)
    for path in outputs + debug_files * strip:
        check_writable(path, binaries + sources)
    earlier = [*map(_checked_elf, as_names(optimized)), *debug_files, *outputs]
    with tempfile.TemporaryDirectory(prefix="brstack-") as folder:
        recording, results = f"{folder}/training.data", []
        try:
            engine = _train(command, recording, frequency, engine) if command else ""
            profile = load_profile(sources or [recording])
            checks.check_profile(profile)
            for number, (elf, path) in enumerate(zip(originals, outputs, strict=True)):
                options, counts = write_profile(profile, elf, tool, f"{folder}/counts", earlier)
                tool.optimise(elf, options, f"{folder}/{number}")
                results.append(Optimized(path, counts, engine))
            for number, (elf, path) in enumerate(zip(originals, outputs, strict=True)):
                _install(f"{folder}/{number}", path, elf, strip)
        except BrstackError as error:
            if _has_branches(recording):
                kept = shutil.move(recording, _unused_name(f"{outputs[0]}.data"))
                error.args = (f"{error} (the recording is kept as {kept}, for -i)",)
            raise
    return results[0] if is_one else results


def _outputs(binaries: list[str], folder: Path | None) -> list[str]:
    """In a folder they keep their names, so that a program finds its libraries there."""
    outputs = [
        os.path.join(folder, os.path.basename(path)) if folder else f"{path}.bolt"
        for path in binaries
    ]
    if not outputs:
        raise UsageError("give a binary to optimise")
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise UsageError("two of the binaries would be written to the same file")
    return outputs


def _original(path: str) -> Elf:
    with Elf.open(path) as elf:
        check_original(elf)
    return elf


def _checked_elf(path: str) -> str:
    Elf.open(path).close()
    return path


def _train(command: Sequence[str], recording: str, frequency: int | None, engine: str) -> str:
    """Returns the name of the engine that recorded."""
    request, name = Request(arguments_of(command)), ""
    # Branch hardware only samples. A machine that has nothing else can still be trained on.
    if frequency is None and engine != "hardware":
        with suppress(UnsupportedError):
            name = choose(request._replace(complete=True), engine, lambda _: None).NAME
    try:
        if name:
            status = count(command, recording, engine=name).status
        else:
            status = record(command, recording, frequency=frequency, engine=engine).status
    except KeyboardInterrupt:
        if not os.path.exists(recording):
            raise
        status = 0
    if status and status not in _STOPPED_ON_PURPOSE:
        raise BrstackError(f"{command[0]} failed with status {status}")
    if name:
        return name
    with Recording(recording) as finished:
        return finished.description.engine


def _install(draft: str, output: str, original: Elf, strip: bool) -> None:
    with open(draft, "rb") as file:
        data = bolted_file.with_own_build_id(file.read())
    if bolted_file.has_executable_stack(Elf(data)) > bolted_file.has_executable_stack(original):
        warn(f"{output} has an executable stack: leave out -use-gnu-stack, and use --strip")
    mode = os.stat(original.name).st_mode & 0o777
    if strip:
        write_whole(debug_file_of(output), data, mode)
        data = bolted_file.stripped(data, debug_file_of(output))
    write_whole(output, data, mode)


def _has_branches(path: str) -> bool:
    with suppress(BrstackError, OSError):
        return bool(load_profile(path).branches)
    return False


def _unused_name(path: str) -> str:
    name, number = path, 1
    while os.path.lexists(name):
        name, number = f"{path}.{number}", number + 1
    return name
