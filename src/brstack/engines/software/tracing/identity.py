"""Whose a process is, and what limits it: that decides which cache it may share, and how."""

import os
import resource
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from brstack.engines.common import procfs

_FIELDS = ("Uid", "Gid", "Seccomp", "Seccomp_filters")


class Identity(NamedTuple):
    # The users that it can act as, or root alone if that is one of them.
    owners: frozenset[int]
    uid: int
    gid: int
    has_own_filter: bool
    # In bytes, or None.
    address_limit: int | None

    @property
    def has_address_limit(self) -> bool:
        return self.address_limit is not None

    @property
    def must_borrow(self) -> bool:
        return self.uid != os.geteuid()

    @property
    def cache_key(self) -> tuple[frozenset[int], bool]:
        """A cache shows its code to all who share it, and counts whole against their limits."""
        return self.owners, self.has_address_limit


def identity_of(tid: int) -> Identity:
    status = procfs.status(tid, _FIELDS)
    uids = [int(word) for word in status["Uid"].split()[:3]]
    return Identity(
        frozenset([0] if 0 in uids else uids),
        uids[1],
        int(status["Gid"].split()[1]),
        has_own_filter(status),
        _address_limit(tid),
    )


def has_own_filter(status: dict[str, str]) -> bool:
    """A seccomp filter that we share has already let us make the same calls."""
    return status.get("Seccomp") == "1" or status.get("Seccomp_filters", "0") != _own_filters()


def shares_ipc_namespace(tid: int) -> bool:
    return os.stat(f"/proc/{tid}/ns/ipc").st_ino == _own_ipc_namespace()


def _address_limit(tid: int) -> int | None:
    with suppress(PermissionError):  # it needs a capability that root often lacks in a container
        limit = resource.prlimit(tid, resource.RLIMIT_AS)[0]
        return None if limit == resource.RLIM_INFINITY else limit % 2**64
    # That of a process which is ending is empty.
    soft, *_ = procfs.read(tid, "limits").partition("Max address space")[2].split() or ["0"]
    return None if soft == "unlimited" else int(soft)


@cache
def _own_filters() -> str:
    return procfs.status(os.getpid()).get("Seccomp_filters", "0")


@cache
def _own_ipc_namespace() -> int:
    return os.stat("/proc/self/ns/ipc").st_ino
