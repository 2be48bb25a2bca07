"""For tests that watch a recorder while it runs."""

import contextlib
import os
import subprocess
import time

from support.tools import BRSTACK

RECORD = BRSTACK, "record", "--engine=software"


@contextlib.contextmanager
def started(*command, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(map(str, command)), text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_samples():
    return os.path.exists("perf.data") and os.path.getsize("perf.data") > 50_000
