"""The buffers that `trace --engine hardware` asks perf for."""

import os
import sys

import pytest
from support.tools import run, tool

# Locks what perf would on every CPU, so that the kernel judges the sum. A software event has no
# buffer for packets, so two rings of other events stand in for it and for the side-band one.
LOCK = """
import mmap, os, re, sys
from support import pmu
from brstack.engines import intel_pt
from brstack.engines.common.request import Request
from brstack.engines.hardware import kernel
command = " ".join(intel_pt.perf_command(Request(), "-"))
side_band, aux = (int(size) << 10 for size in re.search(r"=(\\d+)K,(\\d+)K", command).groups())
(event,) = pmu.plan("any,u").events
event = event._replace(attr=event.attr._replace(type=1, sample_type=7, branch_sample_type=0))
rings = [
    mmap.mmap(kernel.open_event(event, 0, 0), mmap.PAGESIZE + size)
    for size in (side_band, aux * int(sys.argv[1])) * os.cpu_count()
]
print(aux >> 10)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="setting limits and capabilities needs root")
def test_an_ordinary_user_gets_the_largest_buffer_that_the_kernel_allows():
    def lock(factor):
        limit = tool("prlimit"), f"--memlock={os.cpu_count() << 20}"
        # A user of its own, since the kernel counts each user's buffers together.
        user = tool("setpriv"), "--ruid=54321", "--bounding-set=-ipc_lock"
        env = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(__file__))}
        return run(*limit, *user, sys.executable, "-c", LOCK, factor, env=env, check=False)

    assert lock(1).stdout == "1024\n"
    assert "PermissionError" in lock(2).stderr
