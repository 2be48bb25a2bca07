"""What this machine can record, and for each thing that it cannot, the cause and the fix."""

import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from brstack.api.record import record
from brstack.engines import hardware
from brstack.engines.choose import checked_engine
from brstack.engines.common.request import Request
from brstack.engines.emulator.guest.boards import BOARDS
from brstack.engines.emulator.targets import TARGETS, find_qemu
from brstack.engines.software.tracing.permission import attach_obstacle
from brstack.model.errors import BrstackError, UnsupportedError
from brstack.model.filters import KINDS, BranchFilter
from brstack.outputs.optimisers.tools import find_tool

_F = BranchFilter
_USER = Request(command=("true",), branch_filter=_F.ANY | _F.U)
_KERNEL = _USER._replace(branch_filter=_F.ANY | _F.K)
_OPTIONAL = KINDS & ~_F.ANY | _F.STACK | _F.ABORT_TX | _F.IN_TX | _F.NO_TX | _F.COUNTER

# Each tool's Debian package.
_TOOLS = {"llvm-bolt": "bolt-19", "llvm-profgen": "llvm-19", "create_gcov": "autofdo"}


class Finding(NamedTuple):
    """`area` is an engine's name or `tools`. If it does not work, `detail` has cause and fix."""

    area: str
    subject: str
    works: bool
    detail: str = ""


def doctor() -> list[Finding]:
    """Asks each engine and the kernel. No file is written."""
    return [*_hardware(), *_software(), *_emulator(), *_tools()]


def _hardware() -> Iterator[Finding]:
    user = _try("hardware", "user code", _USER)
    yield user
    if not user.works:
        return
    yield _try("hardware", "kernel code (-j k)", _KERNEL)
    yield _try("hardware", "every CPU (-a)", _USER._replace(all_cpus=True))
    for kind in _OPTIONAL:
        request = _USER._replace(branch_filter=_F.parse(f"{kind.words},u"))
        finding = _try("hardware", f"-j {kind.words}", request)
        if finding.works and kind in hardware.plan_for(request).software_filter:
            finding = finding._replace(detail="filtered in software")
        yield finding


def _software() -> Iterator[Finding]:
    user = _try("software", "user code", _USER)
    if user.works:
        user = _record_nothing(user)
    yield user
    if user.works:
        obstacle = attach_obstacle()
        yield Finding("software", "a running process (-p)", obstacle is None, obstacle or "")
        yield _try("software", "kernel code (-j k)", _KERNEL)


def _emulator() -> Iterator[Finding]:
    wanted = [(f"{name} programs", f"qemu-{name}", "qemu-user") for name in TARGETS]
    wanted += [(f"{name} --kernel", board.qemu, board.package) for name, board in BOARDS.items()]
    for subject, qemu, package in wanted:
        try:
            yield Finding("emulator", subject, True, find_qemu(qemu, package))
        except UnsupportedError as error:
            yield Finding("emulator", subject, False, str(error))


def _record_nothing(finding: Finding) -> Finding:
    """Only a real attempt shows a seccomp filter or a security module that forbids ptrace."""
    with warnings.catch_warnings(action="ignore"):
        try:
            record(["/bin/sh", "-c", ":"], os.devnull, period=1000, engine=finding.area)
        except BrstackError as error:
            return finding._replace(works=False, detail=str(error))
    return finding


def _tools() -> Iterator[Finding]:
    for name, package in _TOOLS.items():
        found = find_tool(name)
        yield Finding("tools", name, bool(found), found or f"not on PATH: install {package}")


def _try(engine: str, subject: str, request: Request) -> Finding:
    try:
        checked_engine(engine, request)
    except UnsupportedError as error:
        return Finding(engine, subject, False, str(error))
    return Finding(engine, subject, True)
