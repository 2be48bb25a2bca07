"""`count`: its totals against single-stepping, and its profile against a trace's."""

import json
import os
import re
import shutil
import struct
import subprocess
from collections import Counter

import pytest
from support.foreign import cross_compile
from support.programs import build, hazard
from support.stepping import _classify, same_addresses, single_step
from support.synthetic import compile_program
from support.tools import BRSTACK, needs_x86_64, run
from support.tools import brstack as command

import brstack
from brstack import BranchType
from brstack.model.errors import BrstackWarning, UsageError
from brstack.profile.executed import executed_of
from brstack.profile.symbolizer import Symbolizer
from brstack.symbols.images import Images

pytestmark = needs_x86_64

# 1 + 1000 * (call, ret, subs, b.ne) + 3 instructions.
ARM64_LOOP = r"""
asm(".globl _start; _start: mov x1, 1000; 1: bl leaf; subs x1, x1, 1; b.ne 1b;"
    "mov x0, 7; mov x8, 93; svc 0; leaf: ret");
"""
# Each version of the generated function is one instruction longer than the last.
GENERATES = r"""
#include <string.h>
#include <sys/mman.h>
int main(void) {
    char *code = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int nops = 0; nops < 5; nops++) {
        memset(code, 0x90, nops);
        code[nops] = 0xc3;
        for (int i = 0; i < 100; i++) ((void (*)(void))code)();
    }
}
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_path(profile, rows, *columns):
    """A table's last column, summed by the others, with each binary's name for its number."""
    sums = Counter()
    for *key, value in rows[columns]:
        names = zip(columns, key, strict=False)
        sums[tuple(profile.binaries[n].path if "binary" in c else n for c, n in names)] += value
    return sums


def test_totals_equal_single_stepping_with_every_kind_of_branch_and_signals(tmp_path):
    program = build("every_branch.S", "-nostdlib", "-static")
    truth = single_step(program, tmp_path)
    kinds = Counter(branch[2] for branch in truth.branches if branch)
    steps = struct.iter_unpack("Qq16s", (tmp_path / "steps").read_bytes())
    branches = {pc for pc, _, code in steps if _classify(code)[1] not in (None, BranchType.ERET)}

    done = run(*same_addresses(), BRSTACK, "count", "--format=json", program)
    totals = json.loads(done.stderr)
    assert totals["instructions"] == len(truth.addresses)
    assert totals["branches"] == sum(address in branches for address in truth.addresses)
    assert totals["taken_branches"] == kinds.total() - kinds[BranchType.ERET]
    assert totals["calls"] == kinds[BranchType.CALL] + kinds[BranchType.IND_CALL]
    assert not totals["is_short"]


def test_profile_has_the_edges_and_instructions_of_a_trace_of_several_processes():
    program = build("library_calls.c", "-fPIE", "-pie", "-DDYNAMIC")
    for name in "count", "trace":
        script = f"{program}; {program}; exit 0"
        run(*same_addresses(), BRSTACK, name, "-o", name, "/bin/sh", "-c", script)
    count, trace = brstack.load_profile("count"), brstack.load_profile("trace")
    assert (count.is_exact, count.is_short, trace.is_exact) == (True, False, True)
    assert all(binary for binary, *_ in count.branch_counts()["target_binary", "target"])

    def edges(profile):
        rows = profile.branch_counts()
        return {k: n for k, n in by_path(profile, rows, *rows.columns).items() if str(program) in k}

    assert edges(count) == edges(trace) != {}
    decoded, missing = executed_of(trace, Symbolizer(trace.binaries, Images()))
    assert not missing
    for column in "instructions", "branch_instructions":
        ours = by_path(count, count.executed, "binary", column)
        assert (
            ours[(str(program),)] == by_path(trace, decoded, "binary", column)[(str(program),)] > 0
        )


def test_generated_code_is_counted_as_it_was_when_it_ran(tmp_path):
    result = brstack.count([compile_program(tmp_path, GENERATES)], "count")
    profile = brstack.load_profile("count")
    executed = by_path(profile, profile.executed, "binary", "instructions")
    (generated,) = (n for (path,), n in executed.items() if path.startswith("/tmp/perf-"))
    assert generated == 100 * (1 + 2 + 3 + 4 + 5)
    assert profile.instructions == result.instructions


def test_another_processor_is_counted_under_the_emulator(tmp_path):
    result = brstack.count([cross_compile(tmp_path, "aarch64", ARM64_LOOP, "-nostdlib", "-static")])
    assert result == (4004, 3000, 2999, 1000, False, 7, "emulator", None)


def test_totals_stay_out_of_the_programs_output_and_its_status_is_kept():
    done = command("count", "sh", "-c", "echo out; exit 3", check=False)
    assert (done.returncode, done.stdout, os.listdir()) == (3, "out\n", [])
    names = re.findall(r"(?m)^ +[\d,]+ +(.*)", done.stderr)
    assert names == ["instructions", "branches", "taken branches", "calls"]
    done = command("count", "--format=json", "--totals=totals", "sh", "-c", "echo error >&2")
    assert done.stderr == "error\n"
    with open("totals") as file:
        assert json.load(file)["status"] == 0


@pytest.mark.parametrize("engine", ["software", "emulator"])
def test_fixed_addresses_repeat(engine):
    maps = {
        command(
            "count", "-R", "--engine", engine, "sh", "-c", "read a < /proc/self/maps; echo ${a%% *}"
        ).stdout
        for _ in "ab"
    }
    assert len(maps) == 1


def test_a_process_that_outlives_the_command_makes_it_short():
    reader, writer = os.pipe()
    with pytest.warns(BrstackWarning, match="counts are short: process \\d+ outlived"):
        result = brstack.count(["sh", "-c", "exec 3<&0; read a <&3 &"], "count", stdin=reader)
    os.close(reader)
    os.close(writer)
    assert result.is_short
    assert brstack.load_profile("count").is_short


def test_a_process_that_runs_unrecorded_makes_it_short():
    done = command("count", hazard("sandboxed"))
    assert "counts are short: part of the program ran unrecorded" in done.stderr
    assert "Short counts for" in done.stderr


def test_a_running_process_is_counted_for_a_while():
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as busy:
        try:
            result = brstack.count(pids=[busy.pid], duration=0.3)
            assert busy.poll() is None
        finally:
            busy.kill()
    assert result.instructions > result.branches > result.taken_branches > result.calls > 0
    assert not result.is_short


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"duration": 1}, "--duration is for -p"),
        ({"output": "-"}, "regular file"),
        ({"output": "program"}, "will not replace"),
        ({"output": "."}, "is a folder"),
    ],
)
def test_bad_requests_are_refused_before_the_command_runs(options, message):
    shutil.copy("/bin/true", "program")
    with pytest.raises(UsageError, match=message):
        brstack.count(["touch", "ran"], **options)
    assert os.listdir() == ["program"]
