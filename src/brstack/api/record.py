"""Records a program's branch stacks."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

from brstack.api.recorder import Job, RecordResult
from brstack.engines.request import Request
from brstack.model.errors import BrstackError, UsageError, warn
from brstack.model.filters import BranchFilter

_Path = str | os.PathLike[str]
_Stream = int | IO[Any] | None
_RECORDER = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from brstack.api.recorder import serve; serve(int(sys.argv[1]))"
)


def record(
    command: Sequence[_Path] = (),
    output: _Path = "perf.data",
    *,
    branch_filter: str | BranchFilter = "any",
    period: int | None = None,
    frequency: int | None = None,
    depth: int | None = None,
    pids: Iterable[int] = (),
    all_cpus: bool = False,
    event: str | None = None,
    duration: float | None = None,
    engine: str = "auto",
    build_ids: bool = True,
    switch_output: str | None = None,
    switch_max_files: int | None = None,
    cwd: _Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: _Stream = None,
    stdout: _Stream = None,
    stderr: _Stream = None,
) -> RecordResult:
    """Does what `brstack record` does, and returns when the recording is finished.

    The last five arguments are the command's, as for `subprocess.run`; a stream must be a file
    or a descriptor. A command that fails is no error: see the result's `status`. The recorder
    is a process of its own, so this process's signals and children are left alone.
    """
    if isinstance(command, str | os.PathLike):
        raise UsageError("the command must be a list of arguments, such as ['gzip', 'big.file']")
    if subprocess.PIPE in (stdin, stdout, stderr):
        raise UsageError("nobody would read or write subprocess.PIPE; give a file instead")
    words = branch_filter if isinstance(branch_filter, str) else branch_filter.words
    arguments = tuple(os.fspath(argument) for argument in command)
    settings = period, frequency, depth, tuple(pids), all_cpus, event, duration
    request = Request(arguments, BranchFilter.parse(words), *settings)
    path = "-" if output == "-" else os.path.abspath(output)
    job = Job(request, path, engine, build_ids, switch_output, switch_max_files, arguments)
    with tempfile.TemporaryFile() as file:
        pickle.dump(job, file)
        file.seek(0)
        recorder = subprocess.Popen(
            [sys.executable, "-I", "-c", _RECORDER, str(file.fileno()), *_import_path()],
            pass_fds=[file.fileno()],
            cwd=cwd,
            env=env,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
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
    if not isinstance(outcome, RecordResult):
        raise outcome
    for message in warned:
        warn(message)
    return outcome


def _import_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path if folder]
