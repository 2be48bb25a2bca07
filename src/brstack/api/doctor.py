"""What this machine can record, and for each thing that it cannot, the cause and the fix."""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from brstack.api.open import Recording
from brstack.api.record import record
from brstack.engines import hardware
from brstack.engines.choose import checked_engine
from brstack.engines.common.request import Request
from brstack.engines.emulator.guest.boards import BOARDS
from brstack.engines.emulator.qemu import user_qemu
from brstack.engines.emulator.targets import TARGETS
from brstack.engines.software.tracing.permission import attach_obstacle
from brstack.model.errors import BrstackError, UnsupportedError
from brstack.model.filters import KINDS, BranchFilter
from brstack.outputs.optimisers.tools import find_tool

_F = BranchFilter
_USER = Request(command=("true",), branch_filter=_F.ANY | _F.U)
_KERNEL = _USER._replace(branch_filter=_F.ANY | _F.K)
_OPTIONAL = KINDS & ~_F.ANY | _F.STACK | _F.ABORT_TX | _F.IN_TX | _F.NO_TX | _F.COUNTER
# It runs for a set CPU time, so that a quick machine takes as many samples as a slow one.
_SPIN = sys.executable, "-ISc", "import time\nwhile time.process_time() < 0.2: [0] * 9999"

# Each tool's Debian package.
_TOOLS = {"llvm-bolt": "bolt-19", "llvm-profgen": "llvm-19", "create_gcov": "autofdo"}


class Finding(NamedTuple):
    """Whether one thing works on this machine. If it does not, `detail` has the cause and the fix.

    `area` is an engine's name, or `tools`.
    """

    area: str
    subject: str
    works: bool
    detail: str = ""


def doctor() -> list[Finding]:
    """Tries each engine on a short program, and looks for the optimisers. No file is left."""
    return [*_hardware(), *_software(), *_emulator(), *_tools()]


def _hardware() -> Iterator[Finding]:
    user = _record_trial("hardware", "user code", _SPIN)
    yield user
    if not user.works:
        return
    yield _ask("hardware", "kernel code (-j k)", _KERNEL)
    yield _ask("hardware", "every CPU (-a)", _USER._replace(all_cpus=True))
    for kind in _OPTIONAL:
        request = _USER._replace(branch_filter=_F.parse(f"{kind.words},u"))
        finding = _ask("hardware", f"-j {kind.words}", request)
        if finding.works and kind in hardware.plan_for(request).software_filter:
            finding = finding._replace(detail="filtered in software")
        yield finding


def _software() -> Iterator[Finding]:
    bursts = _record_trial("software", "user code", _SPIN, frequency=200)
    exact = _record_trial("software", "exact mode (-c)", ("/bin/sh", "-c", ":"), period=1000)
    yield bursts
    if exact.detail != bursts.detail or exact.works:
        yield exact
    if bursts.works or exact.works:
        obstacle = attach_obstacle()
        yield Finding("software", "a running process (-p)", obstacle is None, obstacle or "")
        yield _ask("software", "kernel code (-j k)", _KERNEL)


def _emulator() -> Iterator[Finding]:
    wanted = {f"{name} programs": partial(user_qemu, name) for name in TARGETS}
    wanted |= {f"{name} --kernel": partial(board.find_qemu) for name, board in BOARDS.items()}
    for subject, find_qemu in wanted.items():
        try:
            yield Finding("emulator", subject, True, find_qemu().path)
        except UnsupportedError as error:
            yield Finding("emulator", subject, False, str(error))


def _record_trial(
    engine: str,
    subject: str,
    command: tuple[str, ...],
    period: int | None = None,
    frequency: int | None = None,
) -> Finding:
    """Records for real, which alone shows a sandbox's refusal or a buffer that stays empty."""
    try:
        checked_engine(engine, _USER)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            result = record(
                command,
                f"{folder}/perf.data",
                branch_filter=_USER.branch_filter,
                period=period,
                frequency=frequency,
                engine=engine,
                build_id_cache=False,
                stdin=subprocess.DEVNULL,
            )
            with Recording(result.path) as recording:
                has_branches = any(sample.branches for sample in recording)
    except (BrstackError, OSError) as error:
        return Finding(engine, subject, False, str(error))
    if result.status:
        return Finding(engine, subject, False, f"a trial program ended with status {result.status}")
    if not has_branches:
        why = "".join(f"; {warning.message}" for warning in said)
        return Finding(engine, subject, False, f"a trial recording has no branches{why}")
    return Finding(engine, subject, True)


def _tools() -> Iterator[Finding]:
    for name, package in _TOOLS.items():
        found = find_tool(name)
        yield Finding("tools", name, bool(found), found or f"not on PATH: install {package}")


def _ask(engine: str, subject: str, request: Request) -> Finding:
    """Whether the engine would take the request. The hardware engine asks the kernel."""
    try:
        checked_engine(engine, request)
    except UnsupportedError as error:
        return Finding(engine, subject, False, str(error))
    return Finding(engine, subject, True)
