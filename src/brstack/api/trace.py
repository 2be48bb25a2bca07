"""Records every branch of a program."""

from collections.abc import Iterable, Mapping, Sequence

from brstack.api.paths import Path
from brstack.api.subprocess import Stream, absolute, arguments_of, run_in_subprocess
from brstack.api.trace_job import TraceJob, TraceResult, run_trace
from brstack.engines.common.request import Request
from brstack.formats.detect import DEFAULT_TRACE
from brstack.symbols.build_id_cache import cache_root


def trace(
    command: Sequence[Path] = (),
    output: Path = DEFAULT_TRACE,
    *,
    function: str | None = None,
    last: int | str | None = None,
    pids: Iterable[int] = (),
    duration: float | None = None,
    engine: str = "auto",
    sysroot: Path | None = None,
    kernel: Path | None = None,
    copy: Iterable[Path] = (),
    append: str = "",
    build_id_cache: bool = True,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
) -> TraceResult:
    """Does what `brstack trace` does, and returns when the file is finished.

    `last` is a number of bytes, or a size such as "64M". The rest is as for `record`.
    """
    arguments = arguments_of(command)
    request = Request(arguments, pids=tuple(pids), duration=duration)
    request = request.emulated(sysroot, kernel, copy, append)
    cache = cache_root() if build_id_cache else ""
    job = TraceJob(request, absolute(output), engine, function, last, arguments, cache)
    return run_in_subprocess(run_trace, job, cwd, env, (stdin, stdout, stderr))
