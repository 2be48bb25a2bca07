"""The readers, on a file that Linux's BHRB driver and perf 6.1 wrote in .ci/power's guest.

    brstack selftest --workload branches -o /tmp/branches 1000
    perf record -b -e instructions -c 2003 --no-bpf-event -o bhrb.data -- /tmp/branches
    perf script -i bhrb.data -F comm,pid,tid,time,period,event,ip,dso,brstack >addresses.txt
    perf script -i bhrb.data -F ip,sym,brstacksym >names.txt

Its stacks have no types, and the oldest entry of some has no source.
"""

import re
from pathlib import Path

from support.tools import brstack

import brstack as api

FOLDER = Path(__file__).parent / "power10"
DATA = FOLDER / "bhrb.data"


def script(*options):
    """Without each entry's last field, which that perf does not print."""
    return brstack("script", "-i", DATA, "--symfs", FOLDER, *options).stdout.replace("//-", "/")


def entries(text):
    return re.findall(
        r"(?:(?:_start|branch_bench|(?:conditional_)?leaf)\+\w+|\[unknown])/\S+", text
    )


def test_script_prints_what_perf_printed():
    fields = "comm,pid,tid,time,period,event,ip,dso,brstack"
    assert script("-F", fields) == (FOLDER / "addresses.txt").read_text()
    named = entries((FOLDER / "names.txt").read_text())
    assert entries(script("-F", "brstacksym")) == named and len(named) == 182


def test_perfs_text_reads_as_the_same_samples():
    def samples(path):
        with api.open(path) as recording:
            return [(run.tid, run.ip, run.branches) for run in recording]

    assert samples(FOLDER / "addresses.txt") == samples(DATA)


def test_a_filter_tells_the_kinds_from_the_code():
    # bctrl, bcctrl and bclrl.
    calls = tuple(f"branch_bench+{offset:#x}/" for offset in (0x14, 0x64, 0x78))
    expected = [e for e in entries((FOLDER / "names.txt").read_text()) if e.startswith(calls)]
    assert entries(script("-j", "ind_call", "-F", "brstacksym")) == expected != []
