"""Call stacks, and `--function`, on real programs."""

import re

import pytest
from support import pt
from support.stepping import same_addresses
from support.synthetic import compile_program
from support.tools import BRSTACK, run
from support.tools import brstack as command

import brstack

SOURCE = r"""
#include <csetjmp>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <ucontext.h>
#define KEEP extern "C" __attribute__((noipa))
volatile int total;
jmp_buf landing;
sigjmp_buf escape;
ucontext_t home, away;

KEEP void mark() { total++; }
KEEP void leaf() { total++; }
KEEP void odd(int n);
KEEP void even(int n) { if (n) odd(n - 1); else leaf(); }
KEEP void odd(int n) { even(n - 1); }
KEEP void dive(int n) { if (!n) longjmp(landing, 1); dive(n - 1); total++; }
KEEP void fall(int n) { if (!n) throw n; fall(n - 1); total++; }
KEEP void handler(int) { leaf(); total++; }
KEEP void fleeing(int) { siglongjmp(escape, 1); }
KEEP void coroutine() { for (;;) swapcontext(&away, &home); }
KEEP void catcher(int n) {
    if (n == 2 && setjmp(landing)) { mark(); total++; return; }
    if (n) catcher(n - 1); else dive(1);
    total++;
}

int main(int, char **argv) {
    static char stack[1 << 16];
    getcontext(&away);
    away.uc_stack = {stack, 0, sizeof stack};
    makecontext(&away, coroutine, 0);
    signal(SIGUSR1, handler);
    signal(SIGUSR2, fleeing);
    for (volatile int round = 0; round < 5; round++) {
        if (!strcmp(argv[1], "tail")) even(1000);
        if (!strcmp(argv[1], "longjmp") && !setjmp(landing)) dive(5);
        if (!strcmp(argv[1], "throw")) try { fall(5); } catch (int) {}
        if (!strcmp(argv[1], "signal")) raise(SIGUSR1);
        if (!strcmp(argv[1], "siglongjmp") && !sigsetjmp(escape, 1)) raise(SIGUSR2);
        if (!strcmp(argv[1], "coroutine")) swapcontext(&home, &away);
        if (!strcmp(argv[1], "recursive")) catcher(3); else mark();
    }
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    return compile_program(folder, SOURCE, "-O2", "-static", compiler="g++", suffix=".cpp")


def calls_of(program, case, **options):
    result = brstack.trace([program, case], program.with_suffix(".trace"), **options)
    assert result.status == 0
    with brstack.open_trace(result.path) as trace:
        return list(trace.calls())


@pytest.mark.parametrize(
    "case", ["tail", "longjmp", "throw", "siglongjmp", "coroutine", "recursive"]
)
def test_recording_with_stack_equals_filtering_with_it_afterwards(program, tmp_path, case):
    def stacks(name, recorder, *filtering):
        path = tmp_path / name
        options = "--engine", "software", "-q", "-o", path
        run(*same_addresses(), BRSTACK, *recorder, *options, "--", program, case)
        return command("script", "-F", "ip,brstack", *filtering, "-i", path).stdout.splitlines()

    recorded = stacks("stack", ["record", "-c", "32", "-j", "stack"])
    assert len(recorded) > 20 and max(line.count("CALL") for line in recorded) > 3
    assert stacks("trace", ["trace"], "-j", "stack") == recorded


def named(calls, name):
    return [call for call in calls if call.name == name]


def ancestors(calls, call):
    around = (
        other
        for other in calls
        if other.depth < call.depth
        and other.start_instruction <= call.start_instruction < other.end_instruction
    )
    return [other.name for other in sorted(around, key=lambda other: other.depth)]


@pytest.mark.parametrize("case", ["tail", "longjmp", "throw", "signal", "siglongjmp", "coroutine"])
def test_skipped_frames_are_closed(program, case):
    calls = calls_of(program, case)
    (main,) = named(calls, "main")
    assert [mark.depth for mark in named(calls, "mark")] == [main.depth + 1] * 5
    assert max(call.depth for call in calls) < 25
    assert 0 < main.start_time <= main.end_time


def test_a_tail_call_takes_its_callers_place(program):
    calls = calls_of(program, "tail")
    assert {ancestors(calls, leaf)[-1] for leaf in named(calls, "leaf")} == {"main"}
    assert len(named(calls, "odd")) == 5 * 500


def test_a_handler_lies_on_the_stack_that_it_interrupted(program):
    calls = calls_of(program, "signal")
    for leaf in named(calls, "leaf"):
        above = ancestors(calls, leaf)
        assert above[-1] == "handler"
        assert above[above.index("main") + 1] in ("raise", "gsignal")


def test_longjmp_lands_in_the_right_call_of_a_recursive_function(program):
    calls = calls_of(program, "recursive")
    assert ancestors(calls, named(calls, "mark")[0])[-3:] == ["main", "catcher", "catcher"]


def test_the_tree_covers_every_instruction_once(program):
    path = brstack.trace([program, "throw"], program.with_suffix(".trace")).path
    count = int(command("insns", "--count", "-i", path).stdout)
    for options in (), ("--depth", "4"):
        text = command("calls", "-i", path, *options).stdout
        spans = [tuple(map(int, span)) for span in re.findall(r"(?m)  \[(\d+), (\d+)\]$", text)]
        assert [first for first, _ in spans] == [0, *(last + 1 for _, last in spans[:-1])]
        assert spans[-1][1] == count - 1
        assert "\n      program`main  [" in text
        assert ("`fall" in text) == (not options)


@pytest.mark.parametrize(
    ("case", "function"), [("tail", "even"), ("longjmp", "dive"), ("signal", "handler")]
)
def test_function_keeps_exactly_the_calls_of_that_function(program, case, function):
    """The whole trace says which instructions those are."""
    whole = calls_of(program, case)
    everything = pt.raw(program.with_suffix(".trace"))
    first = named(whole, function)
    top = min(call.depth for call in first)
    chain = (function, "odd", "leaf") if case == "tail" else (function,)
    kept = sorted(call[4:6] for call in whole if call.name in chain and call.depth == top)
    expected = [address for start, end in kept for address in everything[start:end]]
    inside = calls_of(program, case, function=function)
    assert pt.raw(program.with_suffix(".trace")) == expected
    assert max(call.depth for call in inside) <= max(call.depth for call in whole) - top


def test_a_function_that_never_ran_is_reported(program):
    with pytest.warns(brstack.BrstackWarning, match="no function named 'mian' ran"):
        result = brstack.trace([program, "tail"], program.with_suffix(".trace"), function="mian")
    assert result.branches == 0
