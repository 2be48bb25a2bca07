"""A trace, its merged profile and each export give the same edges and ranges."""

import re
from collections import Counter

import pyarrow.parquet
import pytest
from support import random_x86
from support.synthetic import addresses, compile_program

import brstack
from brstack.model.runs import STARTS, STOPS
from brstack.profile.one_binary import counts_in
from brstack.symbols.elf import Elf

pytestmark = pytest.mark.filterwarnings("ignore::brstack.BrstackWarning")


def counted_plainly(trace):
    """The edges and ranges of a program with one thread. A range includes its end."""
    edges, ranges, start = Counter(), Counter(), None
    for run in brstack.open(trace):
        start = run.addr if run.flags & STARTS else start
        for source, target, _ in run.branches:
            edges[source, target] += 1
            ranges[start, source] += 1
            start = target
        if run.flags & STOPS and run.ip > start:
            ranges[start, run.ip - 1] += 1
    return edges, ranges


def tallied(rows):
    counts = Counter()
    for first, second, count, *_ in rows:
        counts[first, second] += count
    return counts


def covered(ranges):
    return tallied((at, 0, n) for (start, end), n in ranges.items() for at in range(start, end + 1))


def matches(pattern, text, base=0):
    found = re.findall(f"^{pattern}", text, re.MULTILINE)
    return tallied((int(a, 16) + base, int(b, 16) + base, int(n)) for a, b, n in found)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_with_signals(tmp_path, seed):
    source = random_x86.program(seed, rounds=3000, signal_interval_us=300 * (seed % 2))
    source += ".type _start, @function; .type f0, @function\n"
    program = compile_program(tmp_path, source, "-nostdlib", "-static", "-g", suffix=".s")
    trace = brstack.trace([program], tmp_path / "trace", engine="software").path
    merged, bundle, out = tmp_path / "merged", tmp_path / "bundle", tmp_path / "out"
    brstack.merge(trace, merged)
    edges, ranges = counted_plainly(trace)
    assert len(edges) > 5 and addresses(program)["_start"] in {start for start, _ in ranges}

    def exported(format, source, **options):
        brstack.export(format, source, out, binary=program, **options)
        return out

    with Elf.open(program) as elf:
        first, code = elf.segments[0].address, next(s for s in elf.segments if s.executable).address
    for source in trace, merged:
        counts = counts_in(brstack.load_profile(source), program)
        assert (tallied(counts.edges), tallied(counts.ranges)) == (edges, ranges)
        text = exported("bolt", source).read_text()
        assert matches(r"B (\w+) (\w+) (\d+)", text) == edges
        assert matches(r"[Ff] (\w+) (\w+) (\d+)", text) == ranges
        for format, base in ("llvm", code & ~0xFFF), ("autofdo", first):
            text = exported(format, source).read_text()
            assert matches(r"(\w+)->(\w+):(\d+)", text, base) == edges
            assert matches(r"(\w+)-(\w+):(\d+)", text, base) == ranges
        blocks = brstack.report(source, "blocks")
        assert (
            tallied((int(b["start"], 16), int(b["end"], 16), b["count"]) for b in blocks) == ranges
        )
        assert brstack.info(source).branches == edges.total()
        assert [binary.branches for binary in brstack.info(source).binaries] == [edges.total()]
    for name in "_start", "f0":
        assert brstack.annotate(name, trace) == brstack.annotate(name, merged)

    brstack.export("intel-pt", trace, bundle)
    counts = counts_in(brstack.load_profile(bundle / "trace.json"), program)
    # Intel PT stops at each system call, which cuts a range in two.
    assert (tallied(counts.edges), covered(tallied(counts.ranges))) == (edges, covered(ranges))

    table = pyarrow.parquet.read_table(exported("parquet", trace))
    assert (
        Counter(zip(*table.select(["source", "target"]).to_pydict().values(), strict=True)) == edges
    )

    # Samples hold only the ranges between two branches, and overlap if they are to hold them all.
    assert tallied(counts_in(brstack.load_profile(exported("perf", trace)), program).edges) == edges
    counts = counts_in(brstack.load_profile(exported("perf", trace, period=1, depth=2)), program)
    sources, targets = ({edge[side] for edge in edges} for side in (0, 1))
    assert tallied(counts.ranges) <= ranges
    if not seed % 2:
        between = {key: n for key, n in ranges.items() if key[0] in targets and key[1] in sources}
        assert tallied(counts.ranges) == between
