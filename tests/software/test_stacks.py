"""`record -g`: each sample's call stack, against glibc's backtrace."""

import collections
import struct

import pytest
from support.programs import build
from support.tools import complaints, record, run

import brstack
from brstack.model.runs import CUT, USER_CONTEXT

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


@pytest.fixture(scope="module")
def true_stacks(tmp_path_factory):
    """What backtrace sees after each of the program's branches, by their number."""
    program, path = build("switches.cpp"), tmp_path_factory.mktemp("every") / "perf.data"
    output = run(program, "step", text=False).stdout
    steps = (tuple(filter(None, each)) for each in struct.iter_unpack("32Q", output))
    record("-c", 32, "-o", path, program)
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
    record("-g", "-c", period, "--depth", min(period, 8), build("switches.cpp"))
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
