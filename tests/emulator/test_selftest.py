"""`brstack selftest` passes on right recorders, and fails on wrong ones."""

import os
import re
import sys

import pytest
from support.foreign import TRIPLETS, cross_compile, disassembly, kernel, named_branches
from support.tools import brstack, needs_x86_64, run

import brstack as api
from brstack.engines.conformance.workloads import build
from brstack.engines.emulator.targets import TARGETS


@pytest.mark.parametrize("engine, arch", [("emulator", "ppc64"), ("software", "x86_64")])
def test_all_31_combinations_pass_and_each_skip_has_a_reason(engine, arch):
    if engine == "software" and os.uname().machine != arch:
        pytest.skip("needs an x86-64 host")
    result = api.selftest(engine, arch)
    kinds = {"any", "any_call", "any_ret", "cond", "ind_call", "u"}
    passed = {
        o.branch_filter for o in result.outcomes if (o.workload, o.result) == ("branches", "pass")
    }
    assert sum(set(words.split(",")) <= kinds for words in passed) == 31
    assert result.passed and all(o.detail for o in result.outcomes if o.result == "skip")


@pytest.mark.parametrize("arch", ["x86_64", "arm64", "ppc64le", "riscv64"])
def test_the_other_processors_in_tap(arch):
    only = "branches (any|any_call|any_ret|cond|ind_call|ind_jmp|stack),u|syscalls any,k"
    text = brstack(
        "selftest", "--engine", "emulator", "--arch", arch, "--only", only, "--format", "tap"
    ).stdout
    assert text.startswith("TAP version 13\n1..8\n")
    assert len(re.findall(r"(?m)^ok \d - branches \S+$", text)) == 7
    assert re.search(r"ok 8 - syscalls any,k # SKIP .*--kernel", text)


@pytest.mark.parametrize(
    "machine, only", [("x86_64", "faults any,(k|u,k)"), ("aarch64", "traps any,(k|u$)")]
)
def test_the_levels_in_a_guest(machine, only):
    result = api.selftest(kernel=kernel(machine), only=only)
    assert [outcome.result for outcome in result.outcomes] == ["pass", "pass"]


@pytest.mark.parametrize("machine", TRIPLETS)
def test_the_known_branches_are_where_binutils_sees_them(machine, tmp_path):
    workload = build("branches", TARGETS[machine], 1)
    (tmp_path / "workload").write_bytes(workload.program)
    code = disassembly(machine, tmp_path / "workload")
    for source, target, (kind,), _ in workload.round:
        assert re.match("b|cb|j|call|ret", code[source][1]) and target in code
        assert kind.name not in ("CALL", "COND", "UNCOND") or f"{target:x} <" in code[source][1]


@pytest.mark.parametrize("machine", ["ppc64", "ppc64le"])
def test_power_passes_exactly_the_filters_of_its_kernel_patch(machine, tmp_path):
    source = """main() { for (int i = 0; i < 40; i++) asm volatile(
        "b 2f; 1: blr; 2: cmpd 0, 0; bcl 12, 2, 1b; mflr 9; addi 9, 9, -12;"
        "mtctr 9; bcctrl 12, 2; mtlr 9; bclrl 12, 2" ::: "r9", "lr", "ctr", "cr0"); }"""
    program, data = cross_compile(tmp_path, machine, source, "-static"), tmp_path / "data"
    code = disassembly(machine, program)
    bclrl = next(at for at, (_, text) in code.items() if text.startswith("beqlrl"))
    names = {bclrl: "bclrl", bclrl - 8: "bcctrl", bclrl - 24: "bcl", bclrl - 32: "blr"}
    for words, expected in {
        "any": {"bcl", "bcctrl", "bclrl", "blr"},
        "any_call": {"bcl", "bcctrl", "bclrl"},
        "any_ret": {"blr"},
        "cond": {"bcl", "bcctrl", "bclrl"},
        "ind_call": {"bcctrl", "bclrl"},
    }.items():
        api.record([program], data, branch_filter=words, period=7)
        with api.open(data) as recording:
            sources = {branch.source for sample in recording for branch in sample.branches}
        assert {names[at] for at in sources & set(names)} == expected


# Stands in for perf on a machine whose driver changes each stack as FAULT says.
_WRONG_PERF = """#!{python}
import sys, brstack
from brstack import BranchType as T
from brstack.formats.perf_data.writer import Writer
words, output, program = (sys.argv[sys.argv.index(flag) + 1] for flag in ("-j", "-o", "--"))
words = {words}
brstack.record([program], output + ".right", branch_filter=words, period=10007)
with brstack.open(output + ".right") as recording:
    writer = Writer(output, recording.description)
    runs = list(recording)
first = runs[0].time
runs = [run._replace(branches=tuple({stack})) for run in runs]
writer.write(brstack.RunBatch.from_runs(runs))
writer.close()
"""


@needs_x86_64
@pytest.mark.parametrize(
    "complaint, kinds, words, stack",
    [
        (None, "any_call", "words", "run.branches"),
        (
            r"mislabels: branch_bench\S+ -> leaf\+0x0 is CALL, not IND_CALL",
            "any_call",
            "words",
            "b._replace(flags=T.CALL.flags) for b in run.branches",
        ),
        ("leaks: .* is COND", "any_call", "words + ',cond'", "run.branches"),
        (
            "leaks: kernel -> .* has a kernel address",
            "any",
            "words",
            "[*run.branches, brstack.Branch(2**64 - 4096, run.ip, T.ERET.flags)]",
        ),
        ("drops: branch_bench", "any", "words", "b for b in run.branches if b.type != T.IND"),
        ("drops: .* missing from a stack", "any", "words", "run.branches[:9] + run.branches[10:]"),
        (
            r"stale: only the first stacks are wrong \(invents: 0x10 -> 0x20 [^;]*$",
            "any",
            "words",
            "[brstack.Branch(16, 32, 0)] * (run.time == first) + list(run.branches)",
        ),
        ("drops: no ", "cond", "words", "()"),
        ("invents: ", "any", "words", "b._replace(source=b.source + 1) for b in run.branches"),
        ("has returned", "stack", "'any_call,u'", "run.branches"),
    ],
)
def test_a_wrong_recorder_fails(complaint, kinds, words, stack, tmp_path):
    perf = tmp_path / "perf"
    perf.write_text(_WRONG_PERF.format(python=sys.executable, words=words, stack=stack))
    perf.chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = brstack(
        "selftest", "--engine", "perf", "--only", f"branches {kinds},u", check=False, env=env
    )
    assert done.returncode == (complaint is not None)
    assert re.search(f"(?m)fail  .*{complaint}" if complaint else "1 passed, 0 failed", done.stdout)


@needs_x86_64
def test_a_workload_runs_alone_and_can_be_recorded(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    for arch in "x86_64", "aarch64":
        done = brstack("selftest", "--arch", arch, "--workload", "calls", 5, env=env)
        assert done.stdout + done.stderr == ""
    brstack("selftest", "--workload", "calls", 12, "-o", tmp_path / "calls")
    run(tmp_path / "calls")
    api.record([tmp_path / "calls"], tmp_path / "data", period=32)
    entries = [entry[2:] for entry in named_branches(tmp_path / "data")]
    assert entries.count(("call_bench", "leaf", "IND_CALL")) == 12


def test_bad_options_get_one_line():
    for words, message in (
        (["--workload", "nope"], "the workloads are"),
        (["--workload", "calls", "0"], "number of loops"),
        (["--arch", "vax"], "--arch takes"),
        (["--only", "("], "not a regular expression"),
        (["--only", "nothing"], "no check matches"),
        (["5"], "for --workload"),
    ):
        done = brstack("selftest", *words, check=False)
        assert done.returncode == 2 and re.fullmatch(f"brstack: .*{message}.*\n", done.stderr)
