"""Records a program's branch stacks."""

from collections.abc import Iterable, Mapping, Sequence

from brstack.api.paths import Path
from brstack.api.record_job import Job, RecordResult, run_job
from brstack.api.subprocess import Stream, absolute, arguments_of, run_in_subprocess
from brstack.engines.common.request import Request
from brstack.model.filters import BranchFilter
from brstack.symbols.build_id_cache import cache_root


def record(
    command: Sequence[Path] = (),
    output: Path = "perf.data",
    *,
    branch_filter: str | BranchFilter = "any",
    period: int | None = None,
    frequency: int | None = None,
    depth: int | None = None,
    call_graph: bool = False,
    pids: Iterable[int] = (),
    inherit: bool = True,
    all_cpus: bool = False,
    event: str | None = None,
    duration: float | None = None,
    engine: str = "auto",
    sysroot: Path | None = None,
    kernel: Path | None = None,
    copy: Iterable[Path] = (),
    append: str = "",
    build_ids: bool = True,
    build_id_cache: bool = True,
    switch_output: str | None = None,
    switch_max_files: int | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
) -> RecordResult:
    """Does what `brstack record` does, and returns when the recording is finished.

    The last five arguments are the command's, as for `subprocess.run`; a stream must be a file
    or a descriptor. A command that fails is no error: see the result's `status`. The recorder
    is a process of its own, so this process's signals and children are left alone.
    """
    words = branch_filter if isinstance(branch_filter, str) else branch_filter.words
    arguments = arguments_of(command)
    settings = period, frequency, depth, tuple(pids), all_cpus, event, duration
    request = Request(arguments, BranchFilter.parse(words), *settings, inherit=inherit)
    request = request._replace(call_graph=call_graph).emulated(sysroot, kernel, copy, append)
    path = absolute(output)
    job = Job(request, path, engine, build_ids, switch_output, switch_max_files, arguments)
    job = job._replace(cache=cache_root() if build_id_cache else "")
    return run_in_subprocess(run_job, job, cwd, env, (stdin, stdout, stderr))
