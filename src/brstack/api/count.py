"""Counts exactly what a program executes."""

from collections.abc import Iterable, Mapping, Sequence

from brstack.api.count_job import CountJob, CountResult, run_count
from brstack.api.paths import Path
from brstack.api.subprocess import Stream, absolute, arguments_of, run_in_subprocess
from brstack.engines.common.request import Request
from brstack.symbols.build_id_cache import cache_root


def count(
    command: Sequence[Path] = (),
    output: Path | None = None,
    *,
    fixed_addresses: bool = False,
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
) -> CountResult:
    """Does what `brstack count` does. With an `output`, it also writes the profile there.

    `fixed_addresses` turns address randomisation off. The rest is as for `record`.
    """
    request = Request(
        arguments_of(command), pids=tuple(pids), duration=duration, fixed_addresses=fixed_addresses
    )
    request = request.emulated(sysroot, kernel, copy, append)
    path = None if output is None else absolute(output)
    job = CountJob(request, path, engine, cache_root() if build_id_cache else "")
    return run_in_subprocess(run_count, job, cwd, env, (stdin, stdout, stderr))
