"""Finds the reference tools. A missing one skips the test, or fails it in CI."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BRSTACK = str(Path(sys.executable).with_name("brstack"))
# Even a bare environment has this, or the recorder would fill the real home folder's cache.
SHARED_CACHE = os.environ.get("PERF_BUILDID_DIR", "")

needs_x86_64 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def tool(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def from_environment(variable, what):
    """An empty variable says that the thing cannot be had here, and skips even in CI."""
    if os.environ.get(variable) == "":
        pytest.skip(f"{variable} is empty: it would be {what}")
    return os.environ.get(variable) or missing(f"set {variable} to {what}")


def reference_perf():
    return from_environment("BRSTACK_PERF", "the path of perf 6.3")


def corpus():
    return Path(from_environment("BRSTACK_CORPUS", "a folder of real recordings"))


def run(*command, check=True, timeout=60, **options):
    """Runs a command to its end and captures its output, as text unless told otherwise."""
    options.setdefault("text", True)
    if options.get("env") is not None:
        options["env"] = {"PERF_BUILDID_DIR": SHARED_CACHE, **options["env"]}
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, f"{command} gave {done.returncode}: {done.stderr}"
    return done


def brstack(*arguments, **options):
    return run(BRSTACK, *arguments, **options)


def hooked(hook):
    """The command, with a few lines of Python run first."""
    code = f"import sys; from brstack.cli.main import main\n{hook}\nsys.exit(main())"
    return sys.executable, "-c", code


def record(*arguments, **options):
    """Records with the software engine, and says nothing but warnings."""
    return brstack("record", "--engine", "software", "-q", *arguments, **options)


def complaints(done):
    """The lines of standard error, but for those which say that a run was too short to sample."""
    lines = done.stderr.splitlines()
    return [line for line in lines if "has no samples" not in line and "sampling error" not in line]
