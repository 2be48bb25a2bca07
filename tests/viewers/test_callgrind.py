"""`export callgrind`, against Valgrind's Callgrind and against the trace's own instructions."""

import re
import warnings
from collections import Counter
from pathlib import Path

import pytest
from support.programs import build
from support.synthetic import compile_program
from support.tools import brstack as command
from support.tools import record, run, tool

import brstack
from brstack.formats.trace import writer
from brstack.model.errors import UsageError

SOURCE = Path(__file__).with_name("costly.cpp")
PURE = {"leaf", "tail", "fib", "ping", "pong", "cheap", "dear", "choose", "pure"}
OWN = {*PURE, "library", "library_tail", "dive", "fall", "jumper", "catcher", "handler", "main"}


class Parsed:
    """Reads either tool's file. Callgrind calls a recursive call's callee NAME'2."""

    def __init__(self, path):
        self.own, self.calls, self.inclusive, self.taken = (Counter() for _ in range(4))
        names, now, call = {}, {}, 0
        for line in path.read_text().splitlines():
            if found := re.fullmatch(r"[cj]?(ob|fn|f[ile])=(\(\d+\))? ?(.*)", line):
                kind, number, name = found.groups()
                if number:
                    name = names.setdefault((kind if kind in ("ob", "fn") else "", number), name)
                now[line.partition("=")[0]] = name
            elif line.startswith("calls="):
                call = int(line[6:].split()[0])
            elif line.startswith("jcnd="):
                now["taken"] = int(line[5:].partition("/")[0])
            elif line.startswith("totals:"):
                self.total = int(line.split()[1])
            elif line.startswith("0x"):
                address, number, *cost = (int(word, 0) for word in line.split())
                function = now["fn"].partition("'")[0].removesuffix(".cold")
                if call:
                    self.calls[function, now["cfn"].partition("'")[0]] += call
                    self.inclusive[function, now["cfn"]] += cost[0]
                elif cost:
                    self.own[function, address, number] += cost[0]
                else:
                    self.taken[function, address] += now.pop("taken", 0)
                call = 0

    def within(self, name):
        return sum(cost for (_, callee), cost in self.inclusive.items() if callee == name)

    def spent_by(self, name):
        costs = [*self.own.items(), *self.inclusive.items()]
        return sum(cost for key, cost in costs if key[0] == name)


def of(counts, names):
    return {key: count for key, count in counts.items() if key[0] in names and count}


def exported(trace, **options):
    with warnings.catch_warnings(action="error"):
        brstack.export("callgrind", trace, trace.with_suffix(".out"), **options)
    return Parsed(trace.with_suffix(".out"))


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("callgrind") / "costly.trace"
    assert brstack.trace([build(SOURCE, "-g")], path).status == 0
    return path


@pytest.fixture(scope="module")
def ours(trace):
    return exported(trace)


@pytest.fixture(scope="module")
def theirs(trace):
    path = trace.with_name("valgrind.out")
    options = "--tool=callgrind --dump-instr=yes --collect-jumps=yes --compress-pos=no".split()  # noqa: SIM905
    run(tool("valgrind"), *options, f"--callgrind-out-file={path}", build(SOURCE, "-g"))
    return Parsed(path)


def test_each_instruction_costs_what_callgrind_says(ours, theirs):
    assert {function for function, _, _ in ours.own} >= OWN
    assert of(ours.own, OWN) == of(theirs.own, OWN)


def test_calls_and_jumps_are_callgrinds(ours, theirs):
    assert of(ours.calls, {*PURE, "handler"}) == of(theirs.calls, {*PURE, "handler"})
    # The two choose differently among a library function's names. Neither shows the PLT.
    for caller in "library", "library_tail":
        counts = [sorted(of(each.calls, {caller}).values()) for each in (ours, theirs)]
        assert counts[0] == counts[1] and 3 in counts[0]
    assert of(ours.taken, PURE) == of(theirs.taken, PURE) != {}


def test_inclusive_costs_are_callgrinds(ours, theirs):
    for name in PURE:
        assert ours.within(name) == theirs.within(name) > 0, name
    for call in ("cheap", "leaf"), ("dear", "leaf"), ("tail", "leaf"), ("pure", "fib"):
        assert ours.inclusive[call] == theirs.inclusive[call] > 0


@pytest.mark.parametrize("name", ["main", "jumper", "catcher", "signalled", "library", "thread"])
def test_a_functions_calls_cost_what_it_and_its_callees_spend(ours, name):
    assert ours.within(name) == ours.spent_by(name) > 0


def test_unwinding_ends_the_calls_and_a_handler_is_part_of_none(ours):
    assert ours.calls["dive", "dive"] == ours.calls["fall", "fall"] == 15
    assert ours.inclusive["jumper", "dive"] < ours.inclusive["main", "jumper"] < 10_000
    assert ours.within("signalled") < 10_000 < ours.spent_by("handler")


def test_callgrind_annotate_reads_it(trace, ours):
    done = run(tool("callgrind_annotate"), "--inclusive=yes", trace.with_suffix(".out"))
    assert "WARNING" not in done.stderr
    assert re.search(rf"^ *{ours.total:,} .*PROGRAM TOTALS", done.stdout, re.MULTILINE)
    assert re.search(rf"^ *{ours.within('pure'):,} .*costly.cpp:pure", done.stdout, re.MULTILINE)
    assert "KEEP void leaf(int n)" in done.stdout


@pytest.mark.parametrize("cores", [1, 3])
def test_chunks_and_cores_change_nothing(trace, ours, tmp_path, monkeypatch, cores):
    monkeypatch.setattr(writer, "LARGEST_CHUNK", 600)
    monkeypatch.setattr("brstack.execution.costs.summing.usable_cores", lambda: cores)
    path = tmp_path / "small.trace"
    with brstack.open_trace(trace) as original:
        copy = writer.TraceWriter(path, original.description)
        for event in original.events():
            copy.write(event)
        copy.close()
    assert path.read_bytes().count(b"CHNK") > 50
    again = exported(path)
    assert again.own == ours.own
    assert of(again.calls, OWN) == of(ours.calls, OWN)
    assert of(again.inclusive, OWN) == of(ours.inclusive, OWN)


def test_intel_pt_gives_the_same(trace, ours, tmp_path):
    brstack.export("intel-pt", trace, tmp_path / "bundle")
    again = exported(tmp_path / "bundle")
    assert of(again.own, OWN) == of(ours.own, OWN)
    assert of(again.inclusive, PURE) == of(ours.inclusive, PURE)


def test_a_forked_child_is_within_its_parents_calls(tmp_path):
    brstack.trace([build(SOURCE, "-g"), "fork"], tmp_path / "t")
    costs = exported(tmp_path / "t")
    assert costs.calls["main", "forker"] == 1
    assert costs.within("forker") == costs.spent_by("forker") > costs.within("child") > 200_000


def test_one_thread_can_be_chosen(trace, tmp_path):
    with brstack.open_trace(trace) as opened:
        (_, _), (tid, instructions) = opened.threads().items()
    (tmp_path / "t").symlink_to(trace)
    costs = exported(tmp_path / "t", tid=tid)
    assert costs.total == instructions
    assert of(costs.calls, OWN | {"thread"}) == {("thread", "dear"): 1, ("dear", "leaf"): 1}
    with pytest.raises(UsageError, match="thread 1 was not traced"):
        exported(tmp_path / "t", tid=1)


def test_code_that_changes_is_counted_as_it_was_then(tmp_path):
    source = r"""
        #include <dlfcn.h>
        #include <string.h>
        #include <sys/mman.h>
        #include <unistd.h>
        int main(void) {
            char *code = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            for (int nops = 0; nops < 20; nops++) {
                memset(code, 0x90, nops);
                code[nops] = 0xc3;
                for (int i = 0; i < 10; i++) ((void (*)(void))code)();
            }
            for (int i = 0; i < 4; i++)
                dlclose(dlopen(i % 2 ? "libm.so.6" : "libz.so.1", RTLD_NOW));
            return execlp("true", "true", NULL);
        }
    """
    brstack.trace([compile_program(tmp_path, source, "-O0")], tmp_path / "t")
    costs = exported(tmp_path / "t")
    with brstack.open_trace(tmp_path / "t") as opened:
        assert costs.total == costs.own.total() == sum(opened.threads().values())
    assert not any(callee == "[unknown]" for _, callee in costs.calls)
    (generated,) = (call for call in costs.calls if call[1].startswith("[perf-"))
    assert (costs.calls[generated], costs.inclusive[generated]) == (200, 10 * sum(range(1, 21)))


def test_names_stay_text(tmp_path):
    source = r"""
        int work(int n) __asm__("\"(1) a=b, c\"");
        #line 1 "(2)\nfn=forged.c"
        int work(int n) { return n + 1; }
        int main(void) { return work(-1); }
    """
    program = compile_program(tmp_path, source, "-O0", "-g", compiler="clang-19")
    brstack.trace([program, "two\nlines"], tmp_path / "t")
    costs = exported(tmp_path / "t")
    assert any("(1) a=b, c" in callee for caller, callee in costs.calls if caller == "main")
    assert "\nfn=forged" not in (tmp_path / "t.out").read_text()
    assert "WARNING" not in run(tool("callgrind_annotate"), tmp_path / "t.out").stderr


def test_a_missing_binary_is_reported(tmp_path):
    program = compile_program(tmp_path, "int main(void) { return 0; }")
    brstack.trace([program], tmp_path / "t", build_id_cache=False)
    program.unlink()
    done = command("export", "callgrind", "-i", tmp_path / "t", "-o", tmp_path / "out")
    assert re.search(r"instructions are missing .* is missing; give it with --binary", done.stderr)


def test_samples_and_counts_are_refused_with_the_cure(tmp_path):
    record("-c", "101", "-o", tmp_path / "samples", "true")
    brstack.count(["true"], tmp_path / "counts")
    for name in "samples", "counts":
        done = command("export", "callgrind", "-i", name, "-o", "out", cwd=tmp_path, check=False)
        assert done.returncode
        assert "brstack trace -- COMMAND" in done.stderr
        assert not (tmp_path / "out").exists()
