"""Keeps the privileges of setuid programs, which the kernel withholds from a traced one.

Such a program is let go as it starts, and made to run exec again. That takes a write to its memory,
which is refused if we cannot read its file. Then the thread has to be let go before its exec.
"""

import os
import stat
from contextlib import suppress
from functools import cache

from brstack.engines.software.backend import Registers, machine_code, syscalls
from brstack.engines.software.tracing import permission
from brstack.engines.software.tracing.memory import Memory

_CURRENT_FOLDER = -100 % 2**32
_SETGID = stat.S_ISGID | stat.S_IXGRP


def are_lost(path: str) -> bool:
    """Whether the kernel would withhold this program's privileges while we trace it."""
    with suppress(OSError):
        file = os.stat(path)
        gains = (
            (file.st_mode & stat.S_ISUID and file.st_uid != os.geteuid())
            or (file.st_mode & _SETGID == _SETGID and file.st_gid != os.getegid())
            or "security.capability" in os.listxattr(path)
        )
        if gains and not os.statvfs(path).f_flag & os.ST_NOSUID:
            return permission.withholds_privileges()
    return False


def are_lost_by_call(tid: int, number: int, arguments: tuple[int, ...], memory: Memory) -> bool:
    """Whether an exec that a traced thread is about to make would lose them for good."""
    folder, address = (
        (_CURRENT_FOLDER, arguments[0]) if number == syscalls.EXECVE else arguments[:2]
    )
    name = os.fsdecode(memory.read(address).partition(b"\0")[0])
    if name.startswith("/"):
        start = "root"
    else:
        start = "cwd" if folder % 2**32 == _CURRENT_FOLDER else f"fd/{folder % 2**32}"
    return _are_lost_for_good(f"/proc/{tid}/{start}/{name}".removesuffix("/"))


@cache
def are_at_risk_in_path() -> bool:
    """Whether some command would lose them for good, if seized in the middle of its exec."""
    if not permission.withholds_privileges():
        return False
    for folder in set(map(os.path.realpath, os.get_exec_path())):
        with suppress(OSError):
            if any(_are_lost_for_good(f"{folder}/{name}") for name in os.listdir(folder)):
                return True
    return False


def exec_again(tid: int, registers: Registers, memory: Memory) -> None:
    """Has a program that has just started run exec once more, with the same arguments."""
    count = memory.words(registers.sp, 1)[0]
    path = os.readlink(os.fsencode(f"/proc/{tid}/exe")) + b"\0"
    memory.write(registers.sp - len(path), path)
    memory.write(registers.pc, machine_code.FINAL_CALL)
    arguments = registers.sp - len(path), registers.sp + 8, registers.sp + 8 * (count + 2)
    registers.prepare_call(registers.pc, syscalls.EXECVE, arguments)


def _are_lost_for_good(path: str) -> bool:
    return not os.access(path, os.R_OK, effective_ids=True) and are_lost(path)
