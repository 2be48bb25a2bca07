"""Finds the QEMU for a job, and tries whether it really loads brstack's plug-in."""

import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

from brstack.model.errors import UnsupportedError

# The versions of QEMU's plug-in interface to claim: for QEMU up to 8, up to 11.0, and from 11.1.
_VERSIONS = 1, 2, 7
_TRIAL_PASSED = 42
_TRIAL_SECONDS = 60
_CONDA_MACHINES = ("aarch64",)


class Qemu(NamedTuple):
    """A QEMU program, and a version of the plug-in interface that it accepts."""

    path: str
    version: int

    def plugin_option(self, **files: str) -> str:
        """The value of QEMU's `-plugin`. With no files, the plug-in only shows that it loads."""
        plugin = os.path.join(os.path.dirname(__file__), f"plugin{EXTENSION_SUFFIXES[0]}")
        settings = {"file": plugin.replace(",", ",,"), "version": self.version, **files}
        return ",".join(f"{name}={value}" for name, value in settings.items())


def user_qemu(machine: str) -> Qemu:
    """The QEMU that runs a processor's programs. Raises UnsupportedError, with the remedy."""
    conda = "conda-forge's qemu-execve-aarch64, " * (machine in _CONDA_MACHINES)
    source = (
        f"{conda}Debian 12's qemu-user (later Debian and Ubuntu build theirs without plug-ins), or "
        f"QEMU from source with `./configure --enable-plugins --target-list={machine}-linux-user`"
    )
    # QEMU opens the program before it loads plug-ins, and looks at it only afterwards.
    return _tried(_find(f"qemu-{machine}", source), (sys.executable,), source)


def system_qemu(name: str, package: str) -> Qemu:
    """The QEMU that runs a whole machine. Raises UnsupportedError, with the remedy."""
    source = f"Debian's {package}"
    words = "-machine", "none", "-nodefaults", "-no-user-config", "-display", "none"
    return _tried(_find(name, source), words, source)


def _find(name: str, source: str) -> str:
    """BRSTACK_QEMU names the program to use instead."""
    chosen = os.environ.get("BRSTACK_QEMU")
    if found := shutil.which(chosen or name):
        return os.path.abspath(found)
    if chosen:
        raise UnsupportedError(f"BRSTACK_QEMU is {chosen}, which is not a program")
    raise UnsupportedError(f"{name} is not on PATH: {_remedy(source)}")


@cache
def _tried(path: str, words: tuple[str, ...], source: str) -> Qemu:
    for version in _VERSIONS:
        qemu = Qemu(path, version)
        try:
            done = subprocess.run(
                [path, "-plugin", qemu.plugin_option(), *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TRIAL_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UnsupportedError(f"cannot run {path} ({error}): {_remedy(source)}") from None
        if done.returncode == _TRIAL_PASSED:
            return qemu
    said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    raise UnsupportedError(
        f"{path} does not load brstack's plug-in ({said or f'status {done.returncode}'}). It must "
        f"be built with plug-ins, and be of a version from 7.2 to 11.1: {_remedy(source)}"
    )


def _remedy(source: str) -> str:
    return f"install {source}; BRSTACK_QEMU can give the program's path"
