"""`record -g`: each sample's call stack, against glibc's backtrace."""

import collections
import os
import re
import struct
from operator import itemgetter

import pytest
from support.lifetime import RECORD, has_samples, started, wait_until
from support.programs import build
from support.stepping import same_addresses
from support.synthetic import compile_program
from support.tools import BRSTACK, complaints, record, reference_perf, run, tool

import brstack
from brstack.model.runs import CUT, MOST_CALLERS, USER_CONTEXT

WAYS = "tail recursion large realigned callback signal alternate cleanup catch longjmp thread child"


def samples(path="perf.data"):
    """Each with the name of the function that it ends in."""
    with brstack.open(path) as recording:
        return [(each, recording.locate(each.pid, each.ip).symbol) for each in recording]


def callers(sample):
    assert sample.call_chain[:2] == (USER_CONTEXT, sample.ip)
    return sample.call_chain[2:]


@pytest.mark.parametrize(
    ("options", "spins", "flags"),
    [
        (("-c", 1009), 20_000, ()),
        (("-c", 37), 1000, ("-O0",)),
        (("-c", 1009, "-j", "any_call"), 20_000, ("-static",)),
        (("-F", 1000), 3_000_000, ()),
    ],
    ids=["exact", "dense", "filtered", "bursts"],
)
def test_stacks_are_those_of_backtrace(options, spins, flags):
    done = record("-g", *options, build("stacks.cpp", *flags), spins)
    assert not complaints(done)
    ways = {}
    for name, tid, *frames in map(str.split, done.stdout.splitlines()):
        ways[int(tid), tuple(int(each, 16) for each in frames)] = name
    assert set(ways.values()) == set(WAYS.split())
    seen, found = collections.Counter(), samples()
    for sample, function in found:
        if function in ("spin", "tick"):
            seen[ways[sample.tid, callers(sample)[function == "tick" :]]] += 1
    # Bursts may miss a way.
    assert len(seen) >= (len(ways) if "-c" in options else 2)
    assert sum(callers(each)[-1:] == (CUT,) for each, _ in found) < 0.01 * len(found)


def record_alike(*arguments):
    """The branches before `main` depend on the environment, and so would those of each sample."""
    run(*same_addresses(), BRSTACK, "record", "--engine=software", "-q", *arguments)


@pytest.fixture(scope="module")
def true_stacks(tmp_path_factory):
    """What backtrace sees after each of the program's branches, by their number."""
    program, path = build("switches.cpp"), tmp_path_factory.mktemp("every") / "perf.data"
    output = run(program, "step", text=False).stdout
    steps = (tuple(filter(None, each)) for each in struct.iter_unpack("32Q", output))
    record_alike("-c", 32, "-o", path, program)
    every = [branch for sample in brstack.open(path) for branch in sample.branches]
    symbols = dict(line.split()[::-2] for line in run("nm", program).stdout.splitlines())
    targets = [branch.target for branch in every]
    stacks, step = {}, next(steps)
    for number in range(*(targets.index(int(symbols[name], 16)) for name in ("begin", "end"))):
        while step[0] != every[number].source:
            step = next(steps)
        stacks[number] = step = next(steps)
        assert step[0] == targets[number]
    return stacks


@pytest.mark.parametrize("period", [1, 43, 211])
def test_each_stack_is_the_one_just_after_the_newest_branch(true_stacks, period):
    record_alike("-g", "-c", period, "--depth", min(period, 8), build("switches.cpp"))
    cut = whole = 0
    for number, sample in enumerate(brstack.open("perf.data"), 1):
        ip, *truth = true_stacks.get(number * period - 1, (0,))
        if truth and callers(sample) == (CUT,):
            cut += 1
        elif truth:
            assert (sample.ip, *callers(sample)) == (ip, *truth)
            whole += 1
    assert cut < 0.02 * whole


def test_stacks_change_no_sample_and_are_there_only_when_asked_for():
    kept = []
    for options in (), ("-g",):
        record(*options, "-c", 101, build("switches.cpp"))
        kept.append([(each.ip, each.branches) for each in brstack.open("perf.data")])
        (event,) = brstack.info("perf.data").description.events
        assert ("callchain" in event.fields) == bool(options)
    assert kept[0] == kept[1]


def test_a_stack_that_cannot_be_finished_is_marked_and_does_no_harm():
    done = record("-g", "-c", 1009, build("broken_stacks.c"))
    in_generated_code, is_unharmed = (int(word, 0) for word in done.stdout.split())
    assert is_unharmed and not complaints(done)
    stacks = collections.defaultdict(collections.Counter)
    for sample, function in samples():
        stacks[function][callers(sample)] += 1
    assert stacks["under_generated"].keys() == {(in_generated_code, CUT)}
    assert stacks["wild_frame"].keys() == {(CUT,)}
    ((deepest, _),) = stacks["too_deep"].most_common(1)
    assert deepest == (deepest[0],) * MOST_CALLERS + (CUT,)


@pytest.mark.parametrize(
    "linker",
    [
        "-Wl,--ld-generated-unwind-info",
        "-Wl,--no-ld-generated-unwind-info",
        "-Wl,--no-ld-generated-unwind-info,-z,ibtplt",
        "-fuse-ld=mold",
    ],
)
def test_stacks_are_whole_in_the_loader_the_plt_and_the_vdso(tmp_path, linker):
    # The start files have no unwind tables, so the calls are kept well away from those. A
    # function whose address is taken gets a stub in .plt.got.
    source = """#include <stdlib.h>
        #include <time.h>
        void idle(void) { for (int n = 0; n < 2000; n++); }
        void work(void) { void *volatile taken = atoi; time(0); srand(atoi("1")); }
        int main(void) { idle(); work(); idle(); }"""
    if "mold" in linker:
        tool("mold")
    program = compile_program(tmp_path, source, "-O0", "-Wl,-z,lazy", linker)
    record("-g", "-c", 1, "--depth", 1, program)
    with brstack.open("perf.data") as recording:
        stacks = [
            [recording.locate(each.pid, address) for address in each.call_chain[1:]]
            for each in recording
        ]
    innermost = [stack[0].symbol for stack in stacks]
    working = stacks[innermost.index("work") : -innermost[::-1].index("work")]
    places = {name for dso, symbol, _ in map(itemgetter(0), working) for name in (dso, symbol)}
    assert {"[vdso]", "ld-linux-x86-64.so.2"} <= set(map(os.path.basename, places))
    stubs = {re.split("[@$]", each)[0] for each in places if re.search("[@$]plt", each)}
    assert stubs == {"time", "srand", "atoi"}
    for stack in working:
        names = [each.symbol for each in stack]
        assert (names[-5:-3], names[-1]) == (["work", "main"], "_start"), names


def test_perf_reads_the_stacks_and_passes_over_the_mark_of_a_cut():
    record("-g", "-c", 1009, build("broken_stacks.c"))
    options = "--no-branch-stack", "--no-children", "-g", "folded,0,caller,count", "--stdio"
    folded = run(reference_perf(), "report", *options, "--max-stack", 1000).stdout
    counts = collections.Counter(function for _, function in samples())
    assert re.search(rf"^{counts['under_generated']} 0x\w+;under_generated$", folded, re.M)
    assert re.search(rf"^\d+ (too_deep;){{{MOST_CALLERS}}}too_deep$", folded, re.M)
    assert re.search(r"^\d+ _start;.*;main;too_deep;", folded, re.M)


@pytest.mark.parametrize("options", [("-c", 10007), ("-F", 200)], ids=["exact", "bursts"])
def test_attached_threads_have_the_frames_from_before(options):
    with started(build("stacks.cpp"), 1 << 50) as process:
        _, _, *frames = process.stdout.readline().split()
        with started(*RECORD, "-g", *options, "-p", process.pid) as recorder:
            wait_until(has_samples)
            recorder.terminate()
            recorder.wait()
    stacks = {callers(each)[function == "tick" :] for each, function in samples()}
    assert stacks == {tuple(int(each, 16) for each in frames)}


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--depth", 2600), "at most 2500 branches"), (("--engine", "emulator"), "drop -g")],
)
def test_what_cannot_have_stacks_is_refused(options, message):
    done = record("-g", *options, "true", check=False)
    assert done.returncode and message in done.stderr


def test_go_s_stacks_end_at_a_goroutine_s_entry(tmp_path, tmp_path_factory):
    (tmp_path / "a.go").write_text(
        "package main\n//go:noinline\nfunc spin(n int) { for ; n > 0; n-- {} }\n"
        "func main() { spin(1000000) }"
    )
    cache = {"GOCACHE": str(tmp_path_factory.getbasetemp() / "go")}
    run(tool("go"), "build", "a.go", env=os.environ | cache)
    record("-g", "-c", 10007, "./a")
    with brstack.open("perf.data") as recording:
        stacks = {
            tuple(recording.locate(each.pid, address).symbol for address in each.call_chain[1:])
            for each in recording
        }
    assert ("main.spin", "main.main", "runtime.main", "runtime.goexit.abi0") in stacks
