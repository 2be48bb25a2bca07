import itertools
import struct

import pytest
from support import power
from support.synthetic import BASE, addresses, compile_program, mapping, stack
from support.tools import needs_x86_64

from brstack.model.branch import ABORT, IN_TRANSACTION, PRIVILEGE_SHIFT, Branch, Privilege
from brstack.model.branch import BranchType as T
from brstack.model.errors import BrstackWarning
from brstack.model.filters import BranchFilter
from brstack.model.runs import Run, RunBatch
from brstack.stream.filter import RunFilter
from brstack.symbols.spaces import AddressSpaces

KERNEL = 0xFFFFFFFF81000000


def make_filter(words, *mappings, machine="x86_64", **options):
    spaces = AddressSpaces({})
    for event in mappings:
        spaces.apply(event)
    return RunFilter(BranchFilter.parse(words), spaces, machine, **options)


def kept(words, branches, *mappings, **options):
    (run,) = make_filter(words, *mappings, **options).apply(stack(*branches))
    return list(run.branches)


@pytest.mark.parametrize(
    ("words", "types"),
    [
        ("call", "CALL"),
        ("ind_call,ind_jmp", "IND IND_CALL"),
        ("cond", "COND COND_CALL COND_RET"),
        ("any_ret", "RET SYSRET COND_RET ERET"),
        ("any_call", "CALL IND_CALL SYSCALL COND_CALL IRQ SERROR FAULT_ALGN FAULT_DATA FAULT_INST"),
    ],
)
def test_saved_types_need_no_code(words, types):
    branches = [(0x1000, 0x2000, found.flags) for found in T if found]
    assert [entry.type.name for entry in kept(words, branches)] == types.split()


@pytest.mark.parametrize("typed", [False, True])
def test_every_combination_on_power_goes_by_kinds_and_not_by_type(tmp_path, typed):
    program, entries = power.build(tmp_path)
    with_types = {
        label: entry._replace(flags=T[power.BRANCHES[label][1]].flags)
        for label, entry in entries.items()
    }
    given, code = (with_types if typed else entries).values(), mapping(program, 0)
    kinds = ("any", "any_call", "any_ret", "cond", "ind_call", "call", "ind_jmp")
    for size in range(1, len(kinds) + 1):
        for words in map(",".join, itertools.combinations(kinds, size)):
            expected = [with_types[label] for label in power.selected(words)]
            assert kept(f"{words},save_type", given, code, machine="ppc64le") == expected, words


@pytest.fixture(scope="module")
def x86(tmp_path_factory):
    source = """.globl main
        main: nop
        jump: jne main
        calls: call main
        enters: syscall
        traps: int3
        returns: ret
        .section .note.GNU-stack"""
    program = compile_program(tmp_path_factory.mktemp("x86"), source, suffix=".s")
    return mapping(program), {name: BASE + at for name, at in addresses(program).items()}


@needs_x86_64
def test_entries_into_the_kernel_are_interrupts_unless_the_instruction_enters_it(x86):
    code, at = x86
    branches = [(at[name], KERNEL) for name in ("enters", "traps", "main", "calls", "jump")]
    types = [entry.type for entry in kept("any_call,save_type", branches, code)]
    assert types == [T.SYSCALL, T.UNKNOWN, T.IRQ, T.IRQ, T.IRQ]
    assert kept("call,cond", branches, code) == []
    assert len(kept("any_ret", [(KERNEL, at["main"])], code)) == 1


@needs_x86_64
def test_one_address_in_two_processes_and_after_a_new_mapping(x86):
    code, at = x86
    spaces = AddressSpaces({})
    moved = code._replace(start=code.start + at["calls"] - at["jump"])
    spaces.apply(code)
    spaces.apply(moved._replace(pid=2, tid=2))
    selector = RunFilter(BranchFilter.parse("any,save_type"), spaces, "x86_64")
    batch = RunBatch.from_runs(
        Run(pid=pid, branches=(Branch(at["calls"], at["main"], 0),)) for pid in (1, 2, 1)
    )
    assert [run.branches[0].type for run in selector.apply(batch)] == [T.CALL, T.COND, T.CALL]
    spaces.apply(moved)
    assert [run.branches[0].type for run in selector.apply(batch)] == [T.COND] * 3


def test_unreadable_code_is_dropped_aloud_only_when_its_kind_matters():
    batch = stack((0x1000, 0x2000), (0x3000, 0x4000, T.CALL.flags))
    assert make_filter("any,save_type").apply(batch).entry_count == 2
    selector = make_filter("any_call")
    assert selector.apply(batch).entry_count == 1
    with pytest.warns(BrstackWarning, match="left out 1 branches.*could not be read"):
        selector.warn()


def test_levels():
    within, enters, inside, leaves = (1, 2), (3, KERNEL), (KERNEL, KERNEL + 1), (KERNEL, 4)
    hidden_target, hypervisor = (KERNEL, 0), (KERNEL, KERNEL, 3 << PRIVILEGE_SHIFT)
    branches = [within, enters, inside, leaves, hidden_target, hypervisor]

    def ends(words):
        return [entry[:2] for entry in kept(words, branches)]

    assert ends("u") == [within]
    assert ends("k") == [enters, inside, hidden_target]
    assert ends("u,k") == branches[:5]
    assert ends("hv") == [hypervisor[:2]]
    assert len(ends("any")) == 6
    levels = [entry.privilege for entry in kept("priv", [within, enters, hypervisor])]
    assert levels == [Privilege.USER, Privilege.KERNEL, Privilege.HYPERVISOR]
    assert kept("u", [(0xC1000000, 0x8048000)], machine="i686") == []


def test_transactions_and_erased_flags():
    plain, inside, aborts = (1, 2, 1 | 9 << 4), (3, 4, IN_TRANSACTION), (5, 6, ABORT)
    branches = [plain, inside, aborts]
    assert kept("in_tx", branches) == [inside]
    assert kept("no_tx", branches) == [plain, aborts]
    assert kept("abort_tx", branches) == [aborts]
    assert [entry.flags for entry in kept("no_flags", branches)] == [9 << 4, 0, 0]
    assert kept("no_cycles", [plain]) == [(1, 2, 1)]


def test_stack_keeps_the_calls_not_yet_returned_from():
    def open_calls(*branches):
        given = [(source, target, found.flags) for source, target, found in branches]
        return [entry.source for entry in kept("stack", given)]

    a, b, c = (100, 200, T.CALL), (210, 300, T.IND_CALL), (310, 400, T.COND_CALL)
    assert open_calls((9, 50, T.RET), a, (201, 205, T.COND), b, (301, 212, T.RET), c) == [100, 310]
    # After a longjmp from c to a, a's return ends all three calls.
    assert open_calls(a, b, c, (401, 220, T.IND), (230, 105, T.RET), (110, 500, T.CALL)) == [110]
    # Neither a system call nor a call to the next instruction opens one.
    assert open_calls(a, (201, KERNEL, T.SYSCALL), (203, 208, T.CALL)) == [100]


def test_depth_counts_after_filtering_and_the_rest_of_the_run_follows():
    types = (T.CALL, T.CALL, T.COND, T.CALL, T.COND)
    branches = tuple(Branch(number, 1, found.flags) for number, found in enumerate(types))
    runs = [Run(time=7, branches=branches, call_chain=(8, 9)), Run(ip=KERNEL), Run(time=9)]
    batch = RunBatch.from_runs(runs)
    batch.counters = struct.pack("5Q", 10, 11, 12, 13, 14)
    result = make_filter("call,u", depth=2, user_runs_only=True).apply(batch)
    first, last = result
    assert first._replace(flags=runs[0].flags) == runs[0]._replace(branches=branches[1:4:2])
    assert struct.unpack("2Q", result.counters) == (11, 13)
    assert last.time == 9
    assert not first.contiguous
    assert [run.contiguous for run in make_filter("any,u").apply(batch)] == [True] * 3


@needs_x86_64
def test_more_addresses_than_the_cache_holds(x86):
    code, at = x86
    branches = [(at["calls"], 1), *((n, 1) for n in range(1, 140_000)), (at["calls"], 1)]
    assert kept("call", branches, code) == [(at["calls"], 1, 0)] * 2
