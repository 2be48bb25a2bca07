"""The branch view has perf 6.3's counts on real recordings."""

import re
import warnings
from collections import Counter

import pytest
from support.tools import corpus, reference_perf, run

import brstack

WITH_BRANCHES = [
    "hierarchical_discriminator_test.x86_64.perf.data",
    "perf-kernel.data",
    "perf.data.branch-3.4",
    "perf.data.branch-4.14",
    "perf.data.branch_stack_hw_index",
    "perf.data.branch_stack_spec",
    "perf.data.raw_callgraph_branch-3.4",
    "perf_b.data",
    "propeller_sample.perfdata",
]
SORTS = [
    "comm,dso_from,symbol_from,symbol_to,cycles",
    "dso_from,dso_to,mispredict,in_tx,abort",
    "comm,dso",
    "dso_from,addr_from,dso_to,addr_to",
]


def canonical(cell):
    """perf marks an address's side, pads it, omits `+0x0`, and prints many cycles as negative."""
    text = re.sub(r"^\[.\] |\+0x0$", "", "-" if cell is None else str(cell).strip())
    if re.fullmatch(r"-\d+", text):
        return str(int(text) + 2**16)
    return hex(int(text, 16)) if re.fullmatch(r"0x[0-9a-f]+|0{16}", text) else text


def perf_counts(path, sort, *options):
    command = "report", "-b", "--stdio", "-n", "-g", "none", "--no-children", "-f", "-t", "|"
    width = len(sort.split(","))
    widths = ",".join(["80"] * (width + 2))
    text = run(reference_perf(), *command, "-s", sort, "-w", widths, "-i", path, *options).stdout
    counts = Counter()
    for line in text.splitlines():
        if line and not line.startswith("#"):
            _, count, *keys = line.split("|")
            counts[tuple(map(canonical, keys[:width]))] += int(count)
    return counts


@pytest.mark.parametrize("sort", SORTS)
@pytest.mark.parametrize("name", WITH_BRANCHES)
def test_counts_equal_perfs(name, sort, tmp_path):
    path = corpus() / "perf-data" / name
    with warnings.catch_warnings(action="ignore"):
        rows = list(brstack.report(path, sort=sort))
    ours = Counter()
    for row in rows:
        _, count, *keys = row.values()
        ours[tuple(map(canonical, keys))] += count
    assert ours
    # perf would name these old kernels' vDSO from this machine's, if it could find files.
    options = ("--symfs", tmp_path) if name.endswith("-3.4") else ()
    assert ours == perf_counts(path, sort, *options)
