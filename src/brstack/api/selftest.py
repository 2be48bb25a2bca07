"""Checks an engine or a kernel's branch driver, by recording programs whose branches are known."""

import os
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import combinations
from typing import Literal, NamedTuple

from brstack.api.open import Recording
from brstack.api.paths import Path
from brstack.api.record import record
from brstack.arch.processors import Processor
from brstack.engines import hardware
from brstack.engines.choose import choose
from brstack.engines.common.request import Request
from brstack.engines.conformance.checks import Checker
from brstack.engines.conformance.workloads import build
from brstack.engines.emulator.guest.boards import kernel_machine
from brstack.engines.emulator.targets import TARGETS
from brstack.engines.hardware.host import BRS_EVENT, discover
from brstack.formats.whole_file import write_whole
from brstack.model.errors import BrstackError, BrstackWarning, UnsupportedError, UsageError
from brstack.model.filters import BranchFilter
from brstack.util import progress

# This "engine" is the installed perf, whose entries reach the checks just as the driver gave them.
PERF = "perf"

_COMBINED = ("any", "any_call", "any_ret", "cond", "ind_call")
_OTHERS = "call ind_jmp stack priv no_flags no_cycles in_tx no_tx abort_tx hw_index counter"
# A period and a number of loops. A stack is longer than the first period, so nothing is missed.
# The second period is in instructions, which every PMU counts, even an emulated one.
_EXACTLY, _BY_HARDWARE = (31, 100), (10_007, 100_000)
# Each loop of these runs thousands of the kernel's instructions, so hardware needs fewer loops.
_KERNEL_WORKLOADS, _KERNEL_LOOPS = ("syscalls", "traps", "faults"), 10_000


class Outcome(NamedTuple):
    """One recording's result. `detail` gives one fault of each kind, or the reason for a skip."""

    workload: str
    branch_filter: str
    result: Literal["pass", "fail", "skip"]
    detail: str = ""


class SelfTest(NamedTuple):
    """The outcome of every check, and the engine and processor that they were made with."""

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
        runner = _Runner(engine, target, image, folder)
        workers = 1 if runner.is_hardware else min(len(os.sched_getaffinity(0)), 8)
        with warnings.catch_warnings(action="ignore", category=BrstackWarning):
            pool = ThreadPoolExecutor(workers)
            try:
                checks = [pool.submit(runner.check, *case) for case in cases]
                outcomes = [each.result() for each in progress.each(checks, "checking", "checks")]
            finally:
                pool.shutdown(cancel_futures=True)
    return SelfTest(runner.engine, target.machine, outcomes)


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
    for workload in _KERNEL_WORKLOADS:
        for words in "any,u", "any,k", "any,u,k,priv", "any_call,u,k", "any_ret,u,k":
            yield workload, words


class _Runner:
    """Makes single checks: builds a workload, records it with one filter, and judges the result."""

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
        self._event = _hardware_event() if self.is_hardware else None
        self._period, self._loops = _BY_HARDWARE if self.is_hardware else _EXACTLY

    def check(self, name: str, words: str) -> Outcome:
        wanted = BranchFilter.parse(f"{words},save_type")
        program = os.path.join(self._folder, f"{name}-{words}")
        output = f"{program}.data"
        try:
            loops = min(self._loops, _KERNEL_LOOPS) if name in _KERNEL_WORKLOADS else self._loops
            workload = build(name, self._target, loops)
            write_whole(program, workload.program, 0o777)
            wanted, note = self._record(program, wanted, output)
            with Recording(output) as recording:
                promised = None if self.is_hardware else self._period
                faults = Checker(workload, wanted, self.engine == PERF).faults(recording, promised)
            os.unlink(output)
        except UnsupportedError as error:
            return Outcome(name, words, "skip", str(error))
        except BrstackError as error:
            return Outcome(name, words, "fail", str(error))
        shown = list({_kind_of(fault): fault for fault in reversed(faults)}.values())
        shown += [f"and {len(faults) - len(shown)} more"] if len(faults) > len(shown) else []
        return Outcome(name, words, "fail" if faults else "pass", "; ".join(shown) or note)

    def _record(self, program: str, wanted: BranchFilter, output: str) -> tuple[BranchFilter, str]:
        """Returns the filter that the file must satisfy, and any note on how it was recorded."""
        if self.engine == PERF:
            try:
                self._record_with_perf(program, wanted, output)
            except UnsupportedError:
                # POWER's and Zen 3's drivers save no types, but their filters can still be judged.
                wanted &= ~BranchFilter.SAVE_TYPE
                self._record_with_perf(program, wanted, output)
                return wanted, "the driver saves no types"
            return wanted, ""
        result = record(
            [program],
            output,
            branch_filter=wanted,
            period=self._period,
            event=self._event,
            engine=self.engine,
            kernel=self._kernel,
            build_id_cache=False,
            stdin=subprocess.DEVNULL,
        )
        if result.status:
            raise BrstackError(f"the workload ended with status {result.status}")
        if self.engine != hardware.NAME:
            return wanted, ""
        plan = hardware.plan_for(Request((program,), wanted, self._period, event=self._event))
        return wanted, "; ".join(plan.fallbacks)

    def _record_with_perf(self, program: str, wanted: BranchFilter, output: str) -> None:
        levels = "".join(word[0] for word in wanted.words.split(",") if word in ("u", "k", "hv"))
        event = f"cpu/{BRS_EVENT}/" if self._event == BRS_EVENT else f"{self._event}:"
        options = "-e", event + levels, "-c", str(self._period), "-j", wanted.words, "-o", output
        done = subprocess.run(
            [PERF, "record", "-N", *options, "--", program],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            lines = map(str.strip, done.stderr.splitlines())
            reason = next((line for line in lines if line not in ("", "Error:")), done.returncode)
            if os.path.exists(output) and os.path.getsize(output):
                raise BrstackError(f"perf failed while it recorded: {reason}")
            raise UnsupportedError(f"perf refuses it: {reason}")


def _kind_of(fault: str) -> tuple[str, ...]:
    """Its verb and any branch types: leaks of returns and of jumps are both worth showing."""
    return fault.partition(":")[0], *re.findall(r"\b[A-Z][A-Z_]+\b", fault)


def _hardware_event() -> str:
    with suppress(UnsupportedError):
        if discover().has_brs:
            return BRS_EVENT
    return "instructions"
