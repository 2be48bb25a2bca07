"""`script` beside perf 6.3, and standing in for perf."""

import os
import random
import subprocess
import sys

import pytest
from support.perf_data import Builder
from support.synthetic import compile_program, mapping, stack, write_recording
from support.tools import BRSTACK, brstack, corpus, reference_perf, run, tool

from brstack import BranchType
from brstack.model.events import Mapping

EVERYTHING = "--show-mmap-events --show-task-events --show-lost-events"
WITH_STACKS = """
    hierarchical_discriminator_test.x86_64.perf.data perf-kernel.data perf.data.branch-3.4
    perf.data.branch-4.14 perf.data.branch_stack_hw_index perf.data.branch_stack_spec perf_b.data
    perf.data.raw_callgraph_branch-3.4 propeller_sample.perfdata
"""
WITHOUT_STACKS = "hybrid_topology i686-3.4 intel_pt-4.14 weight_struct"
BEYOND_PERF = {
    "fibo.compressed2.pipe.data": 547,
    "perf.data.piped.intel_pt-4.14": 11,
    "perf.data.piped.lost_samples-4.4": 191,
    "perf.data.piped.no_attr_ids-4.14": 7,
    "sleep.compressed2.data": 7,
}


def assert_as_in_perf(path, options):
    arguments = "script", "-f", "--no-itrace", "-i", path, *options.split()
    ours, perfs = brstack(*arguments).stdout, run(reference_perf(), *arguments).stdout
    assert ours.count("\n") == perfs.count("\n") > 0
    for our_line, perfs_line in zip(ours.split("\n"), perfs.split("\n"), strict=True):
        assert our_line == perfs_line


@pytest.mark.parametrize("name", WITH_STACKS.split())
@pytest.mark.parametrize("options", [EVERYTHING, "-F comm,pid,tid,time,period,event,ip,brstack"])
def test_corpus_with_stacks(name, options):
    if name.endswith("3.4") and options == EVERYTHING:
        # perf names that old machine's vDSO from this machine's.
        options += " -F -sym,-symoff"
    assert_as_in_perf(corpus() / "perf-data" / name, options)


@pytest.mark.parametrize("name", WITHOUT_STACKS.split())
def test_corpus_without_stacks(name):
    assert_as_in_perf(corpus() / "perf-data" / f"perf.data.{name}", EVERYTHING)


@pytest.mark.parametrize(("name", "samples"), BEYOND_PERF.items())
def test_corpus_that_perf_cannot_read(name, samples):
    done = brstack("script", "--no-itrace", "-F", "tid", "-i", corpus() / "perf-data" / name)
    assert (done.stdout.count("\n"), done.stderr) == (samples, "")


@pytest.mark.parametrize(
    "options",
    [
        "--pid 765267,765268",
        "--tid 765267 -F +pid -F -period,-dso --ns",
        "--comms xargs",
        "--time 5621002.3,5621002.4",
    ],
)
def test_selection(options):
    assert_as_in_perf(corpus() / "perf-data" / "propeller_sample.perfdata", options)


@pytest.mark.parametrize("options", [EVERYTHING, "-F brstacksym", "-F +brstacksym", "-F +brstack"])
def test_own_recording(recorded, options):
    assert_as_in_perf(recorded[1], options)


def test_instructions(recorded):
    arguments = "script", "-F", "ip,brstackinsn", "-i", recorded[1]
    ours, perfs = (run(p, *arguments).stdout.split("\n") for p in (BRSTACK, reference_perf()))
    # perf leaves out a label if the last one, in another binary, covers the same offset.
    remaining = iter(ours)
    for line in perfs:
        while (own := next(remaining)) != line:
            assert own.endswith(":")
    assert len(perfs) > 1000 and not list(remaining)


def test_times_as_percentages(tmp_path):
    path = write_recording(tmp_path / "out", *(stack(time=1000 + n, ip=n) for n in range(101)))
    done = brstack("script", "-F", "ip", "--time", "10%/2,98%-100%", "-i", path)
    assert [int(ip, 16) for ip in done.stdout.split()] == [*range(10, 20), 98, 99, 100]


def test_every_type_and_flag(tmp_path):
    flags = [
        kind.flags | bits | speculation << 24 | cycles << 4 | (bits % 4) << 30
        for kind in BranchType
        for bits in range(16)
        for speculation, cycles in enumerate((0, 9, 1000, 65535))
    ]
    entries = [((2**64 - 1) >> at % 65, 1 << at % 64, word) for at, word in enumerate(flags)]
    assert_as_in_perf(write_recording(tmp_path / "out", stack(*entries)), "-F brstack")


def test_not_taken_and_a_future_type(tmp_path):
    future = 15 << 20 | 9 << 26
    entries = (1, 2, 1 << 33), (3, 4, 1 << 33 | 2), (0, 6, future), (7, 8, future | 1 << 26 | 1)
    done = brstack(
        "script", "-F", "brstack", "-i", write_recording(tmp_path / "o", stack(*entries))
    )
    expected = "0x7/0x8/M/-/-/0//- 0x0/0x6/-/-/-/0//- 0x3/0x4/PN/-/-/0//- 0x1/0x2/MN/-/-/0//-"
    assert done.stdout.split() == expected.split()
    assert done.stderr.count("later kernel") == 1


def test_offsets_follow_remapping_and_names_stay_text(tmp_path):
    first = Mapping(1, 1, 1, 0x5000, 0x1000, 0x1000, "/a\x1b[2J")
    second = first._replace(time=3, offset=0x2000, path="/b")
    events = first, stack((0x5010, 0x9000)), second, stack((0x5010, 0x9000), time=4)
    path = write_recording(tmp_path / "out", *events, comm="x\ny")
    lines = brstack("script", "-F", "comm,brstackoff,dso", "-i", path).stdout.splitlines()
    assert [line.split() for line in lines] == [
        [r"x\x0ay", r"0x1010(/a\x1b[2J)/0x9000([unknown])/-/-/-/0//-"],
        [r"x\x0ay", "0x2010(/b)/0x9000([unknown])/-/-/-/0//-"],
    ]


def test_source_lines(recorded):
    lines = brstack("script", "-F", "ip,sym,srcline", "-i", recorded[1]).stdout.splitlines()
    assert {lines[at + 1] for at, line in enumerate(lines) if line.endswith(" order")} == {
        "  program.c:6"
    }


def test_filtering_a_finished_recording(recorded):
    every = brstack("script", "-F", "brstack", "-i", recorded[1]).stdout.split()
    kept = brstack("script", "-F", "brstack", "-j", "any_ret", "-i", recorded[1]).stdout.split()
    assert kept and kept == [entry for entry in every if "/RET/" in entry]


@pytest.mark.parametrize("jobs", ["2", "5"])
def test_several_processes_print_the_same(jobs):
    path = corpus() / "perf-data" / "propeller_sample.perfdata"
    arguments = "script", "-i", path, "-F", "+brstacksym", *EVERYTHING.split(), "--jobs"
    one, several = brstack(*arguments, "1"), brstack(*arguments, jobs)
    assert (one.stdout == several.stdout, one.stderr) == (True, several.stderr)


@pytest.mark.parametrize("field", ["brstack", "brstacksym"])
def test_more_different_entries_than_are_remembered(tmp_path, field):
    source = f"int {'long' * 1500}(void) {{ return 1; }} int main(void) {{ return 0; }}"
    code, chance = mapping(compile_program(tmp_path, source)), random.Random(field)
    places = range(code.start, code.start + 2 * code.size)
    flags = 2, BranchType.CALL.flags | 1, 77 << 4 | 2
    stacks = [
        stack(*((*chance.choices(places, k=2), chance.choice(flags)) for _ in range(100)))
        for _ in range(4200)
    ]
    path = write_recording(tmp_path / "perf.data", code, *stacks, *stacks[-50:])
    options = "script", "-F", field, "-i", path
    ours, theirs = brstack(*options, "--jobs", "1"), run(reference_perf(), *options)
    assert ours.stdout.splitlines() == theirs.stdout.splitlines()


@pytest.mark.parametrize("jobs", ["1", "3"])
def test_truncating_the_input_meanwhile(saved, jobs):
    builder = Builder()
    path = saved(builder.file(*map(builder.sample, range(1, 100_000))))
    line = BRSTACK, "script", "-F", "brstack", "--jobs", jobs, "-i", path
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first = process.stdout.readline()
        os.truncate(path, 5000)
        assert set(process.stdout) == {first}
        assert b"while it was being read" in process.stderr.read()
    assert process.returncode == 0


@pytest.mark.parametrize("jobs", ["1", "3"])
def test_head_ends_quietly_and_a_full_disk_does_not(jobs):
    path = corpus() / "perf-data" / "propeller_sample.perfdata"
    line = f"{sys.executable} -m brstack script --jobs {jobs} -F brstack -i {path}"
    assert run("bash", "-o", "pipefail", "-c", f"{line} | head -1").stderr == ""
    full = run("sh", "-c", f"{line} > /dev/full", check=False)
    assert (full.returncode, full.stderr) == (1, "brstack: No space left on device\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-F brstack", "record some with"),
        ("-F addr", "do not have ADDR"),
        ("-F nonsense", "unknown field"),
        ("-F ip,+pid", "only +field"),
        ("--time 2,1", "ends before"),
        ("--pid x", "--pid"),
    ],
)
def test_refusals(options, cause):
    path = corpus() / "perf-data" / "perf.data.i686-3.4"
    done = brstack("script", "-i", path, *options.split(), check=False)
    assert done.returncode and cause in done.stderr and done.stderr.count("\n") == 1


def test_build_ids(recorded):
    for path in recorded:
        ours, perfs = (
            run(p, "buildid-list", "-i", path).stdout for p in (BRSTACK, reference_perf())
        )
        assert ours and sorted(ours.splitlines()) == sorted(perfs.splitlines())


@pytest.mark.parametrize("optimiser", ["perf2bolt-19", "llvm-profgen-19"])
def test_a_link_named_perf_serves_the_optimisers(recorded, tmp_path, optimiser):
    program, data = recorded
    profiles = []
    for name, perf in ("ours", BRSTACK), ("perfs", tool("perf")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "perf").symlink_to(perf)
        output = tmp_path / name / "profile"
        options = [program, "-p", data, "-o", output]
        if "profgen" in optimiser:
            options = ["--binary", program, "--perfdata", data, "--format=text", "--output", output]
        path = f"{tmp_path / name}:{os.environ['PATH']}"
        # BOLT knows its job by the name that it is run under.
        link = tmp_path / name / optimiser.removesuffix("-19")
        link.symlink_to(tool(optimiser))
        run(link, *options, env={**os.environ, "PATH": path}, cwd=tmp_path / name)
        profiles.append(sorted(output.read_text().splitlines()))
    assert profiles[0] == profiles[1] and any("order" in line for line in profiles[0])
