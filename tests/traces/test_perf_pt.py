"""Intel PT in perf.data, and `trace --engine hardware` with a stand-in for perf."""

import gzip
import os
import re
import struct
import sys

import pytest
from support import pt
from support.pt import fup, pgd, pge, psb, tnt, tsc
from support.pt_perf import NO_CPU, aux, kernels, perf_data
from support.synthetic import mapping
from support.tools import brstack as command
from support.tools import corpus, reference_perf, run

import brstack
from brstack.model.events import TraceError
from brstack.model.runs import STARTS

SOURCE = "top: nop\nagain: jnz top\nleave: jmp away\naway: nop\nedge: jz away\nend: hlt"


@pytest.fixture
def p(tmp_path):
    return pt.assemble(tmp_path, SOURCE)


def spin(p, times):
    return pge(p.top) + tnt("t" * (times - 1) + "n") + fup(p.leave) + pgd()


def test_threads_come_from_the_switches_and_times_from_mtc_and_cyc(p):
    clock = pt.PSB + tsc(1000) + b"\x02\x73\x0a\0\0\x05\0" + b"\x02\x03\x05\0" + pt.PSBEND
    first = clock + pt.MODE_64 + spin(p, 2) + b"\x59\x03" + spin(p, 3) + b"\x53" + spin(p, 4)
    switches = [
        kernels(14, b"", 2000, misc=1 << 13),
        kernels(14, b"", 2100, tid=8),
        kernels(14, b"", 5000, tid=7, cpu=1),
    ]
    path = perf_data(p, *switches, aux(psb(time=6000) + spin(p, 5), cpu=1), aux(first))
    assert command("insns", "--count", "--all", "-i", path).stdout == "7 14\n8 14\n"
    with brstack.open(path) as recording:
        starts = [(run.tid, run.cpu, run.time) for run in recording if run.flags & STARTS]
    # Crystal tick 24 is 14 after tick 10, which was 5 ns before the TSC. A cycle takes 2 ns.
    assert starts == [(7, 0, 1000), (8, 0, 2395), (8, 0, 2415), (7, 1, 6000)]
    piped = command(
        "insns", "--count", "-i", "-", "--tid", "8", input=path.read_bytes(), text=False
    )
    assert piped.stdout == b"14\n"
    assert f"{p.again:#x}/{p.top:#x}" in command("script", "-F", "brstack", "-i", path).stdout


def start_times(path):
    with brstack.open(path) as recording:
        return [run.time for run in recording if run.flags & STARTS]


def test_an_mtc_that_repeats_has_gone_all_the_way_round(p):
    clock = pt.PSB + tsc(1000) + b"\x02\x73\x08" + bytes(4) + pt.PSBEND
    packets = clock + (b"\x59\x02" + spin(p, 1)) * 2
    assert start_times(perf_data(p, aux(packets))) == [1800, 1800 + 256 * 800]


def test_the_top_byte_of_the_tsc_comes_from_the_records_reference(p):
    times = [(3 << 56) - 500, (3 << 56) + 500]
    packets = b"".join(psb(time=time % 2**56) + spin(p, 1) for time in times)
    for reference in times:
        assert start_times(perf_data(p, aux(packets, reference=reference))) == times


def test_after_missing_code_decoding_goes_on_at_the_next_fup(p):
    packets = psb(0x999000, 10) + pt.TSX_BEGIN + fup(p.top) + tnt("n") + fup(p.leave) + pgd()
    assert pt.raw(perf_data(p, aux(packets))) == [hex(p.top), hex(p.again)]


def test_a_packet_may_be_split_between_records(p):
    packets = psb(time=10) + spin(p, 20)
    for cut in range(1, len(packets)):
        path = perf_data(p, aux(packets[:cut], cpu=NO_CPU), aux(packets[cut:], cut, NO_CPU))
        with brstack.open_trace(path) as trace:
            assert trace.count() == 40


def test_a_streamed_trace_is_decoded_or_else_mentioned(p):
    path = perf_data(p, aux(psb(time=10) + spin(p, 3)))
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert command("insns", "--count", "-i", path).stdout == "6\n"
    assert "holds an instruction trace" in command("script", "-i", path).stderr


def test_lost_packets_are_a_gap(p):
    first, second = psb(p.top, 10) + tnt("t"), tnt("tt") + psb(time=20) + spin(p, 1)
    truncated = kernels(11, struct.pack("<3Q", 0, len(first), 1), 15)
    done = command("insns", "--count", "-i", perf_data(p, truncated, aux(first + second)))
    assert (done.stdout, "perf's buffer was full" in done.stderr) == ("4\n", True)


def test_what_two_snapshots_share_counts_once(p):
    one, two, three = (psb(time=time) + spin(p, 30) + pt.PAD * 40 for time in (10, 20, 30))
    path = perf_data(p, aux(one + two), aux(one[-9:] + two + three, 999), snapshot=1)
    done = command("insns", "--count", "-i", path)
    assert (done.stdout, done.stderr) == ("180\n", "")


def test_skl014_with_the_filter_that_perf_recorded(p):
    code = mapping(p.path, base=0)
    filters = f"filter {code.offset:#x}/{p.away - p.top:#x}@{code.path}".encode()
    packets = psb(time=10) + pge(p.top) + tnt("tn") + pgd() + spin(p, 1)
    expected = [p.top, p.again] * 2 + [p.leave, p.top, p.again]
    assert pt.raw(perf_data(p, aux(packets), filters=filters)) == list(map(hex, expected))


@pytest.mark.parametrize("name", ["perf.data.intel_pt-4.14", "perf.data.piped.intel_pt-4.14"])
def test_a_real_recording_starts_where_and_when_perf_says(name):
    """Its binaries are not at hand, so both decoders can tell only where they lack code."""
    path = corpus() / "perf-data" / name
    text = run(reference_perf(), "script", "--itrace=e", "--ns", "-i", path.with_name(
        "perf.data.intel_pt-4.14")).stdout  # fmt: skip
    found = re.search(r"error type 1 time (\S+) cpu 3 pid (\d+) tid (\d+) ip (\w+)", text)
    with brstack.open_trace(path) as trace:
        error = next(event for event in trace.events() if isinstance(event, TraceError))
    assert error.address == int(found[4], 16)
    if "piped" not in name:
        assert (error.pid, error.tid) == (int(found[2]), int(found[3]))
        assert error.time == pytest.approx(float(found[1]) * 1e9, abs=1000)


def test_the_hardware_engine_has_perf_record_and_keeps_a_trace_file(p, tmp_path):
    recorded = perf_data(p, aux(psb(time=10) + spin(p, 3)))
    script = f'#!/bin/sh\necho "$@" > {tmp_path}/said\ncp {recorded} "${{4#*=}}"\nshift 6\n"$@"'
    (tmp_path / "perf").write_text(script)
    (tmp_path / "perf").chmod(0o755)
    main = (
        "import sys, brstack.cli.main, brstack.engines.intel_pt as pt; "
        "pt.PMU = sys.argv.pop(1); sys.exit(brstack.cli.main.main())"
    )
    words = "trace", "--engine", "hardware", "-o", tmp_path / "t", "--", "sh", "-c", "exit 3"
    options = {"env": {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}, "check": False}
    refused = run(sys.executable, "-c", main, tmp_path / "none", *words, **options)
    assert "no Intel PT" in refused.stderr
    assert run(sys.executable, "-c", main, tmp_path, *words, **options).returncode == 3
    assert (tmp_path / "said").read_text().startswith("record --event=intel_pt//u ")
    assert (tmp_path / "t").read_bytes().startswith(b"BRSTRACE")
    assert pt.raw(tmp_path / "t") == [hex(p.top), hex(p.again)] * 3
