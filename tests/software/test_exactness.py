"""Exact mode and traces, against single-stepping."""

import functools
import itertools
import tempfile
from pathlib import Path

import pytest

import brstack
from brstack import BranchType
from support import random_x86
from support.programs import build
from support.stepping import GAP, same_addresses, single_step
from support.tools import BRSTACK, record, run, tool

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


@pytest.fixture(autouse=True)
def one_environment(monkeypatch):
    """The C library's branches depend on it, and pytest puts each test's name there."""
    monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "")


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


@pytest.mark.parametrize(("period", "depth"), [(1, 4), (7, 32), (70, 32), (101, 8), (1009, 200)])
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


def assemble(text, *flags):
    Path("random.S").write_text(text)
    run(tool("cc"), "random.S", "-nostdlib", "-o", "random", *flags)
    return Path("random").absolute()


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_take_the_branches_that_stepping_finds(seed, tmp_path):
    text = random_x86.program(seed, rounds=20, writable=seed % 2)
    program = assemble(text, "-static" if seed < 2 else "-static-pie")
    truth = single_step(program, tmp_path)
    assert [b for stack in stacks(program, "-c", 32) for b in stack] == truth.branches


@pytest.mark.parametrize("seed", range(10, 16))
def test_signals_at_any_instruction_change_no_state_and_lose_no_branch(seed):
    """Linked far up, the program's data is out of the cache's reach."""
    flags = ("-static", "-Wl,-Ttext-segment=0x7000000000") if seed % 3 else ("-static-pie",)
    text = functools.partial(random_x86.program, seed, 1_000_000, writable=seed % 2)

    def outcome(program):
        done = run(BRSTACK, "trace", "-q", "--engine=software", "-o", "t", "--", program)
        with brstack.open("t") as trace:
            return done, sum(batch.entry_count for batch in trace.batches())

    native = run(assemble(text(0), *flags)).stdout
    calm, calm_count = outcome("./random")
    stormy, stormy_count = outcome(assemble(text(700), *flags))
    assert calm.stdout == stormy.stdout == native
    if not stormy.stderr:
        returns = run(BRSTACK, "script", "-i", "t", "-F", "brstacksym").stdout.count("handler+0x0/")
        assert stormy_count - returns == calm_count
        assert returns > 10
