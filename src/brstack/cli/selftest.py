"""`brstack selftest`: checks a recorder and prints the outcomes, or just runs one workload."""

import argparse
import os
import warnings
from collections import Counter

from brstack.api.record_job import Job, run_job
from brstack.api.selftest import PERF, SelfTest, selftest, target_for, write_workload
from brstack.cli.terminal import note
from brstack.engines.choose import ENGINE_NAMES
from brstack.engines.common.request import Request
from brstack.engines.conformance.workloads import WORKLOADS
from brstack.model.errors import UsageError
from brstack.util.text import printable

EXAMPLES = """
brstack selftest --engine software
brstack selftest --arch aarch64 --only 'branches any_call'
brstack selftest --kernel bzImage --format tap
"""

_DEFAULT_LOOPS = 1_000_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "workloads:" + "".join(f"\n  {n:12}{what}" for n, what in WORKLOADS.items())
    add = parser.add_argument
    add("--engine", choices=(*ENGINE_NAMES, PERF), default="auto", help="perf is the installed one")
    add("--arch", help="the workloads' processor, such as aarch64")
    add("--kernel", metavar="IMAGE", help="run them in a guest with this kernel")
    add("--only", default="", metavar="PATTERN", help="run the checks whose names match")
    add("--format", choices=("table", "tap"), default="table")
    add("-w", "--workload", metavar="NAME", help="only run this workload, without recording it")
    add("-o", "--output", metavar="FILE", help="write the workload's program, and do not run it")
    add("loops", nargs="?", type=int, help=f"how often the workload repeats ({_DEFAULT_LOOPS:,})")


def run(arguments: argparse.Namespace) -> int:
    if arguments.workload:
        return _run_workload(arguments)
    if arguments.loops is not None or arguments.output:
        raise UsageError("a number of loops and -o are for --workload NAME")
    if arguments.kernel:
        note("each check boots the kernel, which takes a few seconds")
    result = selftest(arguments.engine, arguments.arch, arguments.kernel, arguments.only)
    (_print_tap if arguments.format == "tap" else _print_table)(result)
    return 0 if result.passed else 1


def _run_workload(arguments: argparse.Namespace) -> int:
    target = target_for(arguments.arch, arguments.kernel)
    loops = _DEFAULT_LOOPS if arguments.loops is None else arguments.loops
    path = arguments.output
    if not path:
        # The file stays, so that whoever records it can name its functions afterwards.
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        os.makedirs(f"{cache}/brstack", exist_ok=True)
        path = f"{cache}/brstack/{arguments.workload}-{target.machine}-{loops}"
    write_workload(path, arguments.workload, target, loops)
    if arguments.output:
        return 0
    if target.machine == os.uname().machine and not arguments.kernel:
        os.execv(path, [path])
    request = Request((path,), period=100, duration=1e-3, kernel=arguments.kernel)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the recording has no samples")
        return run_job(Job(request, os.devnull), lambda text: None).status


def _print_table(result: SelfTest) -> None:
    width = max(len(outcome.branch_filter) for outcome in result.outcomes) + 2
    print(f"{'workload':10}{'filter':{width}}result")
    for workload, words, verdict, detail in result.outcomes:
        print(f"{workload:10}{words:{width}}{verdict:6}{printable(detail)}".rstrip())
    counts = Counter(outcome.result for outcome in result.outcomes)
    print(
        f"\n{result.engine} on {result.arch}: "
        f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped"
    )


def _print_tap(result: SelfTest) -> None:
    print(f"TAP version 13\n1..{len(result.outcomes)}\n# {result.engine} on {result.arch}")
    for number, (workload, words, verdict, detail) in enumerate(result.outcomes, 1):
        line = f"{'not ok' if verdict == 'fail' else 'ok'} {number} - {workload} {words}"
        separator = " # SKIP " if verdict == "skip" else "\n# "
        print(line + separator + printable(detail) if detail else line)
