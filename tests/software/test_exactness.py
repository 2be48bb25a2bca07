"""Exact mode and traces, against single-stepping."""

import functools
import itertools
import tempfile
import zlib
from pathlib import Path

import numpy
import pytest
from support import random_x86
from support.programs import build
from support.random_x86 import LAYOUTS, assemble
from support.stepping import GAP, same_addresses, single_step
from support.tools import BRSTACK, record, run, tool

import brstack
from brstack import BranchType

BARE = "-nostdlib", "-static"
PROGRAMS = {
    "every kind of branch": ("every_branch.S", *BARE),
    "static and stripped": ("library_calls.c", "-static", "-s"),
    "PIE with dlopen": ("library_calls.c", "-fPIE", "-pie", "-DDYNAMIC"),
}
CALLS = {BranchType.CALL, BranchType.IND_CALL}
SELECTED = {
    "any_call": CALLS,
    "any_ret": {BranchType.RET, BranchType.ERET},
    "cond": {BranchType.COND},
    "call": {BranchType.CALL},
    "ind_call": {BranchType.IND_CALL},
    "ind_jmp": {BranchType.IND},
}


@functools.cache
def stepped(name):
    program = build(*PROGRAMS[name])
    with tempfile.TemporaryDirectory() as folder:
        return program, single_step(program, Path(folder))


def stacks(program, *options):
    done = run(*same_addresses(), BRSTACK, "record", "--engine=software", "-q", *options, program)
    assert done.stderr == ""
    with brstack.open("perf.data") as recording:
        return [[(b.source, b.target, b.type) for b in each.branches] for each in recording]


def model(branches, period, depth, types=frozenset(BranchType)):
    """The samples that `-c` promises, but for the short ones at gaps."""
    samples, stack, count = [], [], 0
    for branch in branches:
        if branch is GAP:
            stack = []
            continue
        stack += [branch] * (branch[2] in types)
        count += 1
        if count % period == 0:
            samples.append(stack[-depth:])
    return samples


def is_subsequence(wanted, found):
    rest = iter(found)
    return all(item in rest for item in wanted)


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_branch_is_recorded_once_and_no_stack_spans_a_gap(name):
    program, truth = stepped(name)
    found = stacks(program, "-c", 32, "--depth", 32)
    assert [branch for stack in found for branch in stack] == [b for b in truth.branches if b]
    counts = itertools.accumulate(branch is not GAP for branch in truth.branches)
    gaps = {count for count, branch in zip(counts, truth.branches, strict=True) if branch is GAP}
    assert gaps <= set(itertools.accumulate(map(len, found)))


def test_the_program_for_that_has_every_type_of_user_branch():
    _, truth = stepped("every kind of branch")
    types = {branch[2].name for branch in truth.branches if branch}
    assert types == {"COND", "UNCOND", "IND", "CALL", "IND_CALL", "RET", "ERET"}
    assert truth.branches.count(GAP) == 6


@pytest.mark.parametrize(
    ("period", "depth"), [(1, 4), (7, 32), (70, 32), (101, 8), (1009, 200), (2503, 32)]
)
def test_a_sample_follows_every_nth_branch(period, depth):
    program, truth = stepped("static and stripped")
    found = stacks(program, "-c", period, "--depth", depth)
    wanted = model(truth.branches, period, depth)
    assert found[: len(wanted)] == wanted
    assert len(wanted) <= len(found) <= len(wanted) + 1


@pytest.mark.parametrize(
    "words", [*SELECTED, "call,cond", "any_call,cond,any_ret", "ind_jmp,ind_call"]
)
def test_a_filter_keeps_its_types_and_no_others(words):
    program, truth = stepped("every kind of branch")
    types = set().union(*(SELECTED[word] for word in words.split(",")))
    found = stacks(program, "-c", 50, "-j", f"{words},u")
    assert is_subsequence(model(truth.branches, 50, 32, types), found)
    assert {branch[2] for stack in found for branch in stack} == types


def test_stack_holds_the_calls_not_yet_returned_from():
    program = build("library_calls.c", "-static", "-O0")
    record("-c", 1, "-j", "stack", program)
    text = run(BRSTACK, "script", "-F", "brstacksym").stdout
    callees = [[e.split("/")[1].split("+")[0] for e in line.split()] for line in text.splitlines()]
    deepest = max(callees, key=lambda names: names.count("dive"))
    assert deepest[deepest.index("dive") :][:7] == ["dive"] * 6 + ["main"]
    assert "dive" not in next(names for names in reversed(callees) if "exit" in names)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_trace_has_every_instruction(name):
    program, truth = stepped(name)
    run(*same_addresses(), BRSTACK, "trace", "--engine=software", "-o", "t", "--", program)
    lines = run(BRSTACK, "insns", "--raw", "-i", "t").stdout.split()
    assert [int(line, 16) for line in lines] == truth.addresses


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_take_the_branches_that_stepping_finds(seed, tmp_path):
    text = random_x86.program(seed, rounds=20, writable=seed % 2)
    program = assemble(text, *LAYOUTS[seed % 3])
    truth = single_step(program, tmp_path)
    assert [b for stack in stacks(program, "-c", 32) for b in stack] == truth.branches


@pytest.mark.parametrize("seed", range(20, 23))
def test_sparse_samples_of_a_long_run_are_those_of_its_trace(seed):
    program = assemble(random_x86.program(seed, rounds=20_000), *LAYOUTS[seed % 3])
    run(*same_addresses(), BRSTACK, "trace", "--engine=software", "-o", "t", "--", program)
    with brstack.open("t") as trace:
        branches = [(b.source, b.target, b.type) for each in trace for b in each.branches]
    wanted = [branches[end - 32 : end] for end in range(5003, len(branches), 5003)]
    assert len(wanted) > 3
    assert stacks(program, "-c", 5003)[: len(wanted)] == wanted


@pytest.mark.parametrize("seed", range(10, 16))
def test_signals_at_any_instruction_change_no_state_and_lose_no_branch(seed):
    def traced(program):
        done = run(BRSTACK, "trace", "-q", "--engine=software", "-o", "t", "--", program)
        symbols = run(tool("nm"), program).stdout.split()
        handler = int(symbols[symbols.index("handler") - 2], 16)
        checksum = signals = 0
        with brstack.open("t") as trace:
            for batch in trace.batches():
                entries = numpy.frombuffer(batch.entries, numpy.uint64).reshape(-1, 3)
                is_handler = entries[:, 0] == handler
                checksum = zlib.crc32(entries[~is_handler], checksum)
                signals += is_handler.sum()
        return done, checksum, signals

    # A quicker machine needs more rounds to meet as many signals.
    for rounds in (300_000 << doublings for doublings in range(6)):
        text = functools.partial(random_x86.program, seed, rounds, writable=seed % 2)
        stormy, stormy_branches, signals = traced(assemble(text(1000), *LAYOUTS[seed % 3]))
        if signals > 10:
            break
    program = assemble(text(0), *LAYOUTS[seed % 3])
    native = run(program).stdout
    calm, calm_branches, _ = traced(program)
    assert calm.stdout == stormy.stdout == native
    assert signals > 10
    # On a busy machine the signals can outrun the recorder, which must then say so.
    assert stormy_branches == calm_branches or "signals come faster" in stormy.stderr
