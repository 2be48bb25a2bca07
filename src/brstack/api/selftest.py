"""Checks a recorder against workloads whose branches are known."""

import os
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import Literal, NamedTuple

from brstack.api.open import Recording
from brstack.api.record import record
from brstack.api.subprocess import Path
from brstack.arch.processors import Processor
from brstack.engines import hardware
from brstack.engines.choose import choose
from brstack.engines.common.request import Request
from brstack.engines.conformance.checks import Checker
from brstack.engines.conformance.workloads import build
from brstack.engines.emulator.guest.boards import kernel_machine
from brstack.engines.emulator.targets import TARGETS
from brstack.formats.whole_file import write_whole
from brstack.model.errors import BrstackError, BrstackWarning, UnsupportedError, UsageError
from brstack.model.filters import BranchFilter
from brstack.util import progress

# This "engine" is the installed perf, whose entries reach the checks just as the driver gave them.
PERF = "perf"

_COMBINED = ("any", "any_call", "any_ret", "cond", "ind_call")
_OTHERS = "call ind_jmp stack priv no_flags no_cycles in_tx no_tx abort_tx hw_index counter"
# A period and a number of loops. A stack is longer than the first period, so nothing is missed.
_EXACTLY, _BY_HARDWARE = (31, 100), (10_007, 300_000)


class Outcome(NamedTuple):
    """One recording's result. `detail` gives one fault of each kind, or the reason for a skip."""

    workload: str
    branch_filter: str
    result: Literal["pass", "fail", "skip"]
    detail: str = ""


class SelfTest(NamedTuple):
    engine: str
    arch: str
    outcomes: list[Outcome]

    @property
    def passed(self) -> bool:
        """Nothing failed, and something ran."""
        return {outcome.result for outcome in self.outcomes} - {"skip"} == {"pass"}


def selftest(
    engine: str = "auto", arch: str | None = None, kernel: Path | None = None, only: str = ""
) -> SelfTest:
    """Records each workload with each filter. `only` is a pattern for "WORKLOAD FILTER"."""
    image = None if kernel is None else os.fspath(kernel)
    target = target_for(arch, image)
    try:
        cases = [case for case in _cases() if re.search(only, " ".join(case))]
    except re.error as error:
        raise UsageError(f"{only!r} is not a regular expression: {error}") from None
    if not cases:
        raise UsageError(f"no check matches {only!r}; their names are like 'branches any_call,u'")
    with tempfile.TemporaryDirectory(prefix="brstack-") as folder:
        bench = _Bench(engine, target, image, folder)
        workers = 1 if bench.is_hardware else min(len(os.sched_getaffinity(0)), 8)
        with warnings.catch_warnings(action="ignore", category=BrstackWarning):
            pool = ThreadPoolExecutor(workers)
            try:
                checks = [pool.submit(bench.check, *case) for case in cases]
                outcomes = [each.result() for each in progress.each(checks, "checking", "checks")]
            finally:
                pool.shutdown(cancel_futures=True)
    return SelfTest(bench.engine, target.machine, outcomes)


def target_for(arch: str | None, kernel: str | None) -> Processor:
    """By default, the kernel image's processor or else this machine's."""
    name = arch or (kernel_machine(kernel) if kernel else os.uname().machine)
    for target in TARGETS.values():
        if name.replace("-", "_") in (target.machine, target.debian):
            return target
    raise UsageError(f"there are no workloads for {name}; --arch takes {', '.join(TARGETS)}")


def write_workload(path: str, name: str, target: Processor, loops: int) -> None:
    write_whole(path, build(name, target, loops).program, 0o777)


def _cases() -> Iterator[tuple[str, str]]:
    for count in range(1, len(_COMBINED) + 1):
        for kinds in combinations(_COMBINED, count):
            yield "branches", f"{','.join(kinds)},u"
    for word in _OTHERS.split():
        yield "branches", f"{word},u"
    yield "branches", "any,hv"
    yield from (("power", f"{kind},u") for kind in _COMBINED)
    for workload in "syscalls", "traps", "faults":
        for words in "any,u", "any,k", "any,u,k,priv", "any_call,u,k", "any_ret,u,k":
            yield workload, words


class _Bench:
    def __init__(self, engine: str, target: Processor, kernel: str | None, folder: str) -> None:
        self._target, self._kernel, self._folder = target, kernel, folder
        if engine != PERF:
            program = os.path.join(folder, "probe")
            write_workload(program, "calls", target, 1)
            request = Request((program,), BranchFilter.parse("any,u"), kernel=kernel)
            engine = choose(request, engine, lambda note: None).NAME
        elif kernel or target.machine != os.uname().machine:
            raise UsageError("perf records only this machine; drop --arch and --kernel")
        elif not shutil.which(PERF):
            raise UnsupportedError("perf is not on PATH: install Debian's linux-perf")
        self.engine = engine
        self.is_hardware = engine in (PERF, hardware.NAME)
        self._period, self._loops = _BY_HARDWARE if self.is_hardware else _EXACTLY

    def check(self, name: str, words: str) -> Outcome:
        wanted = BranchFilter.parse(f"{words},save_type")
        program = os.path.join(self._folder, f"{name}-{words}")
        output = f"{program}.data"
        try:
            workload = build(name, self._target, self._loops)
            write_whole(program, workload.program, 0o777)
            note = self._record(program, wanted, output)
            with Recording(output) as recording:
                promised = None if self.is_hardware else self._period
                faults = Checker(workload, wanted).faults(recording, promised)
            os.unlink(output)
        except UnsupportedError as error:
            return Outcome(name, words, "skip", str(error))
        except BrstackError as error:
            return Outcome(name, words, "fail", str(error))
        shown = list({fault.partition(":")[0]: fault for fault in reversed(faults)}.values())
        shown += [f"and {len(faults) - len(shown)} more"] if len(faults) > len(shown) else []
        return Outcome(name, words, "fail" if faults else "pass", "; ".join(shown) or note)

    def _record(self, program: str, wanted: BranchFilter, output: str) -> str:
        """Returns what the engine did in place of the hardware, if anything."""
        if self.engine == PERF:
            _record_with_perf(program, wanted, output, self._period)
            return ""
        result = record(
            [program],
            output,
            branch_filter=wanted,
            period=self._period,
            engine=self.engine,
            kernel=self._kernel,
            stdin=subprocess.DEVNULL,
        )
        if result.status:
            raise BrstackError(f"the workload ended with status {result.status}")
        if self.engine != hardware.NAME:
            return ""
        return "; ".join(hardware.plan_for(Request((program,), wanted, self._period)).compromises)


def _record_with_perf(program: str, wanted: BranchFilter, output: str, period: int) -> None:
    levels = "".join(word[0] for word in wanted.words.split(",") if word in ("u", "k", "hv"))
    options = "-e", f"branches:{levels}", "-c", str(period), "-j", wanted.words, "-o", output
    done = subprocess.run(
        [PERF, "record", "-N", *options, "--", program],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if line.strip() not in ("", "Error:")]
        raise UnsupportedError(f"perf refuses it: {next(iter(lines), done.returncode)}")
