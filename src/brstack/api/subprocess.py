"""Runs a recorder in a process of its own, so that the caller's signals and children are safe."""

import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, TypeVar, cast

from brstack.api.paths import Path
from brstack.engines.common.launch import replace_environment
from brstack.engines.common.request import Notify
from brstack.model.errors import BrstackError, UsageError, warn

Stream = int | IO[Any] | None
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_RECORDER = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from brstack.api.subprocess import serve; serve(int(sys.argv[1]))"
)


def arguments_of(command: Sequence[Path]) -> tuple[str, ...]:
    if isinstance(command, str | os.PathLike):
        raise UsageError("the command must be a list of arguments, such as ['gzip', 'big.file']")
    return tuple(os.fspath(argument) for argument in command)


def absolute(output: Path) -> str:
    return "-" if output == "-" else os.path.abspath(output)


def run_in_subprocess(
    run: Callable[[_Job, Notify], _Result],
    job: _Job,
    cwd: Path | None,
    env: Mapping[str, str] | None,
    streams: tuple[Stream, Stream, Stream],
) -> _Result:
    """Returns, raises and warns as `run` does."""
    if subprocess.PIPE in streams:
        raise UsageError("nobody would read or write subprocess.PIPE; give a file instead")
    import_path = [os.path.abspath(folder) for folder in sys.path if folder]
    settings = None if env is None else {os.fsencode(k): os.fsencode(v) for k, v in env.items()}
    with tempfile.TemporaryFile() as file:
        pickle.dump((run, job, settings), file)
        file.seek(0)
        recorder = subprocess.Popen(
            [sys.executable, "-I", "-c", _RECORDER, str(file.fileno()), *import_path],
            pass_fds=[file.fileno()],
            cwd=cwd,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
        )
        try:
            recorder.wait()
        finally:
            recorder.terminate()  # it passes this on to the command, then finishes the file
            recorder.wait()
        if recorder.returncode:
            raise BrstackError(f"the recorder ended with status {recorder.returncode}")
        file.seek(0)
        outcome, warned = pickle.load(file)
    if isinstance(outcome, Exception):
        raise outcome
    for message in warned:
        warn(message)
    return cast(_Result, outcome)


def serve(descriptor: int) -> None:
    """Runs the job that the caller has left in a file, and puts the outcome in its place."""
    os.set_inheritable(descriptor, False)
    with open(descriptor, "r+b") as file, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run, job, settings = pickle.load(file)
        if settings is not None:
            replace_environment(settings)
        try:
            outcome = run(job, lambda note: None)
        except (BrstackError, OSError) as error:
            outcome = error
        file.seek(0)
        pickle.dump((outcome, [str(each.message) for each in caught]), file)
