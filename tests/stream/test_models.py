"""The compiled loops against plain models of them, on random input."""

import struct
from random import Random

import pytest

from brstack.model.branch import ABORT, IN_TRANSACTION, Branch
from brstack.model.branch import BranchType as T
from brstack.model.filters import BranchFilter
from brstack.model.runs import STOPS, Run, RunBatch
from brstack.stream.filter import RunFilter
from brstack.stream.order import TimeOrder
from brstack.stream.sample import Sampler
from brstack.symbols.spaces import AddressSpaces

KERNEL = 0xFFFFFFFF81000000
TYPES = [each for each in T if each]
EXCEPTIONS = {T.IRQ, T.SERROR, T.FAULT_ALGN, T.FAULT_DATA, T.FAULT_INST}
SELECTED = {
    "any": set(T),
    "any_call": {T.CALL, T.IND_CALL, T.COND_CALL, T.SYSCALL, *EXCEPTIONS},
    "any_ret": {T.RET, T.COND_RET, T.SYSRET, T.ERET},
    "cond": {T.COND, T.COND_CALL, T.COND_RET},
    "call": {T.CALL},
    "ind_call": {T.IND_CALL},
    "ind_jmp": {T.IND},
    "abort_tx": set(),
}


def passes(branch, words):
    kinds = [word for word in words if word in SELECTED]
    if not any(branch.type in SELECTED[kind] for kind in kinds) and not (
        "abort_tx" in words and branch.abort
    ):
        return False
    if {"in_tx", "no_tx"} & words and ("in_tx" if branch.in_transaction else "no_tx") not in words:
        return False
    if "k" in words:
        return "u" in words or branch.target >= KERNEL
    return "u" not in words or max(branch.source, branch.target) < KERNEL


@pytest.mark.parametrize("seed", range(40))
def test_filter(seed):
    random = Random(seed)
    words = {*random.sample(list(SELECTED), random.randint(1, 3))}
    words |= {word for word in ("u", "k", "in_tx", "no_tx", "no_cycles") if random.random() < 0.3}
    depth = random.choice((None, 1, 4, 32))

    def branch():
        ends = (random.choice((0x1000, KERNEL)) + random.getrandbits(12) for _ in range(2))
        flags = random.getrandbits(20) & ~(ABORT | IN_TRANSACTION) | random.getrandbits(2) << 2
        return Branch(*ends, flags | random.choice(TYPES).flags)

    runs = [
        Run(n, branches=tuple(branch() for _ in range(random.randrange(70)))) for n in range(30)
    ]
    wanted = BranchFilter.parse(",".join(words))
    found = RunFilter(wanted, AddressSpaces({}), "x86_64", depth).apply(RunBatch.from_runs(runs))
    erased = 0xFFFF0 * ("no_cycles" in words)
    for before, after in zip(runs, found, strict=True):
        kept = [b._replace(flags=b.flags & ~erased) for b in before.branches if passes(b, words)]
        assert list(after.branches) == kept[-(depth or 99) :]
        assert after.contiguous == ("any" in words and not {"in_tx", "no_tx"} & words)


@pytest.mark.parametrize("seed", range(40))
def test_sampler(seed):
    random = Random(seed)
    kind = random.choice(("any", "any_ret", "cond", "ind_jmp"))
    depth, period = random.choice((1, 3, 32, 200)), random.choice((1, 2, 32, 33, 500))
    sampler = Sampler(BranchFilter.parse(kind), depth, period)
    branches = [Branch(n, n + 1, random.choice(TYPES[:12]).flags) for n in range(1, 2000)]
    samples, at = [], 0
    while at < len(branches):
        part = tuple(branches[at : (at := at + random.choice((0, 1, 7, 300)))])
        sampler.feed(RunBatch.from_runs([Run(period=len(part), branches=part)]))
        samples += sampler.take()
    expected, stack = [], []
    for number, branch in enumerate(branches, 1):
        stack += [branch] * (branch.type in SELECTED[kind])
        if number % period == 0:
            expected.append((branch.target, tuple(stack[-depth:])))
    assert [(sample.ip, sample.branches) for sample in samples] == expected


@pytest.mark.parametrize("seed", range(20))
def test_the_sampler_and_the_filter_match_calls_and_returns_alike(seed):
    """A longjmp drops frames unseen, so the next return ends those calls too."""
    random, branches, frames, open_calls, expected = Random(seed), [], [], [], []
    for number in range(1, 200):
        site, action = 100 * number, random.choice(["call"] * 4 + ["return"] * 2 + ["longjmp"])
        if action == "call" or not frames:
            branch = Branch(site, site + 50, random.choice((T.CALL, T.IND_CALL, T.COND_CALL)).flags)
            frames.append(branch)
            open_calls.append(branch)
        elif action == "return":
            call = frames.pop()
            branch = Branch(site, call.source + random.randint(2, 7), T.RET.flags)
            del open_calls[open_calls.index(call) :]
        else:
            branch = Branch(site, site + 50, T.IND.flags)
            del frames[random.randrange(len(frames)) :]
        branches.append(branch)
        expected.append(tuple(open_calls))
    sampler = Sampler(BranchFilter.STACK, 200, 1)
    sampler.feed(RunBatch.from_runs([Run(period=len(branches), branches=tuple(branches))]))
    assert [sample.branches for sample in sampler.take()] == expected
    so_far = (Run(branches=tuple(branches[:end])) for end in range(1, 200))
    selector = RunFilter(BranchFilter.STACK, AddressSpaces({}), "x86_64")
    assert [run.branches for run in selector.apply(RunBatch.from_runs(so_far))] == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_period_of_the_depth_keeps_each_branch_once_and_spans_no_gap(seed):
    random, stretches = Random(seed), []
    depth = random.choice((1, 5, 32))
    sampler = Sampler(BranchFilter.ANY, depth, depth)
    for stretch in range(30):
        part = tuple(Branch(stretch, n, 0) for n in range(random.randrange(100)))
        sampler.feed(RunBatch.from_runs([Run(period=len(part), flags=STOPS, branches=part)]))
        stretches += part
    samples = list(sampler.take())
    assert [branch for sample in samples for branch in sample.branches] == stretches
    assert all(len({branch.source for branch in sample.branches}) == 1 for sample in samples)


@pytest.mark.parametrize("seed", range(10))
def test_time_order(seed):
    """A round's records may be older than the last round's, but not than the one's before."""
    random, order, tickets = Random(seed), TimeOrder(), []
    floor = youngest = 1
    for _ in range(30):
        times = [floor + random.randrange(40) for _ in range(random.choice((0, 1, 60)))]
        new = [(time, len(tickets) + number) for number, time in enumerate(times)]
        order.add(bytearray(b"".join(struct.pack("=2Q", *ticket) for ticket in new)))
        order.end_round()
        tickets += new
        floor, youngest = youngest, max([youngest, *times])
    assert order.ready
    order.release()
    assert list(struct.iter_unpack("=2Q", order.ready)) == sorted(tickets)
