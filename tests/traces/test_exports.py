"""A real program's trace, through each export and the commands made for samples."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import pytest
from support import pt, trace_processor
from support.synthetic import compile_program
from support.tools import brstack as command
from support.tools import reference_perf, run

import brstack
from brstack.execution import span_table
from brstack.formats.intel_pt import reader as pt_reader
from brstack.formats.trace.writer import TraceWriter
from brstack.model.branch import Branch, BranchType
from brstack.model.description import Description
from brstack.model.events import Code, Fork
from brstack.model.runs import STARTS, STOPS, TRACED, Run, RunBatch

SOURCE = r"""
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
jmp_buf landing;
int compare(const void *a, const void *b) { return *(int *)a - *(int *)b; }
int deep(int n) { return n ? 1 + deep(n - 1) : 0; }
void handler(int number) { deep(3); }
void *work(void *unused) {
    int values[600];
    for (int at = 0; at < 600; at++) values[at] = at * 7919 % 601;
    qsort(values, 600, sizeof(int), compare);
    return NULL;
}
int main(void) {
    struct timespec now;
    pthread_t thread;
    char *code = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, "\x90\x90\xc3", 3);
    ((void (*)(void))code)();
    clock_gettime(CLOCK_MONOTONIC, &now);
    signal(SIGUSR1, handler);
    raise(SIGUSR1);
    if (!setjmp(landing)) longjmp(landing, deep(200));
    pthread_create(&thread, NULL, work, NULL);
    pthread_join(thread, NULL);
    return !!work(NULL);
}
"""


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    program = compile_program(folder, SOURCE, "-pthread", "-g")
    return Path(brstack.trace([program], folder / "program.trace").path)


@pytest.fixture(scope="module")
def bundle(traced):
    command("export", "intel-pt", "-i", traced, "-o", traced.with_name("bundle"))
    return traced.with_name("bundle") / "trace.json"


def threads(path):
    with brstack.open_trace(path) as trace:
        return trace.threads()


def branches(path):
    """Each thread's, in order."""
    found = {}
    with brstack.open(path) as recording:
        for each in recording:
            found.setdefault(each.tid, []).extend(each.branches)
    return found


def test_libipt_and_lldb_decode_an_export_to_the_same_instructions(traced, bundle, libipt):
    assert len(threads(traced)) == 2
    for index, tid in enumerate(threads(traced), 1):
        expected = pt.raw(traced, "--tid", tid)
        assert (bundle.parent / f"{tid}.intelpt").read_bytes().count(pt.PSB) > 1
        assert pt.raw(bundle, "--tid", tid) == expected
        assert run(*pt.libipt_command(libipt, "list", bundle, tid)).stdout.split() == expected
        assert pt.by_lldb(bundle, index) == expected
    assert branches(bundle) == branches(traced)


def test_counting_on_several_cores_gives_the_same(traced, bundle, monkeypatch):
    monkeypatch.setattr(pt_reader, "_BYTES_A_WORKER", 1000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(5))
    assert threads(bundle) == threads(traced)


def test_forgetting_spans_to_save_memory_changes_nothing(traced, monkeypatch):
    def everything():
        with brstack.open_trace(traced) as trace:
            tid = next(iter(trace.threads()))
            addresses = [each for chunk in trace.addresses(tid) for each in chunk]
            return addresses, list(trace.calls(tid)), list(trace.layers(tid)[1])

    expected = everything()
    monkeypatch.setattr(span_table, "_MOST_KEPT", 10)
    assert everything() == expected


def test_a_bundle_never_replaces_other_files(traced, bundle):
    done = command("export", "intel-pt", "-i", traced, "-o", traced.parent, check=False)
    assert "new or empty folder" in done.stderr


def test_perf_reads_every_branch_of_an_export(traced, tmp_path):
    command("export", "perf", "-i", traced, "-o", tmp_path / "perf.data")
    fields = "-F", "tid,brstack"
    by_perf = run(reference_perf(), "script", "-i", tmp_path / "perf.data", *fields).stdout
    found = {}
    for line in by_perf.splitlines():
        pairs = re.findall(r"(0x\w+)/(0x\w+)/", line)[::-1]
        assert 0 < len(pairs) <= 32
        found.setdefault(int(line.split()[0]), []).extend(pairs)
    assert found == {
        tid: [(hex(each.source), hex(each.target)) for each in own]
        for tid, own in branches(traced).items()
    }
    direct = command("script", "-i", traced, *fields).stdout
    assert sorted(direct.splitlines()) == sorted(by_perf.splitlines())


@pytest.mark.parametrize("source", ["traced", "bundle"])
def test_a_profile_has_every_edge_and_every_range(request, traced, source, tmp_path):
    path, program = request.getfixturevalue(source), traced.with_name("program")
    with brstack.open_trace(traced) as trace:
        compared = sum(c.name == "compare" for tid in trace.threads() for c in trace.calls(tid))
    start = pt.addresses(program)["compare"]
    text = command("export", "autofdo", "-i", path, "--binary", program, "-o", "-").stdout
    assert re.findall(rf"(?m)^{start:x}-\w+:(\d+)$", text) == [str(compared)]
    assert brstack.load_profile(path).branches == sum(map(len, branches(traced).values()))
    assert "compare" in command("report", "-i", path).stdout


@pytest.mark.parametrize("axis", ["time", "instructions"])
def test_perfettos_trace_processor_finds_the_calls(traced, tmp_path, axis):
    done = command("export", "perfetto", "-i", traced, "-o", tmp_path / "t", "--axis", axis)
    assert f"axis of {axis}" in done.stderr
    tables = "from slice join thread_track on track_id = thread_track.id join thread using (utid)"
    slices, complaints = trace_processor.query(
        tmp_path / "t",
        (["tid", "depth", "slice.name", "ts", "ts + dur"], tables),
        (["name", "value"], "from stats where value and severity != 'info'"),
    )
    assert not complaints
    with brstack.open_trace(traced) as trace:
        calls = [call for tid in trace.threads() for call in trace.calls(tid)]
    span = slice(6, 8) if axis == "time" else slice(4, 6)
    found = Counter(
        (tid, depth, name.rpartition("`")[2], *ends) for tid, depth, name, *ends in slices
    )
    assert found == Counter(tuple(map(str, (c.tid, c.depth, c.name, *c[span]))) for c in calls)


def test_each_version_of_generated_code_is_decoded_as_it_was(tmp_path):
    """The child keeps the code that its parent goes on to replace."""

    def ran(pid, source):
        branch = Branch(0x1000 + source, 0x1010, BranchType.UNCOND.flags)
        fields = {"addr": 0x1000, "ip": 0x1011, "flags": TRACED | STARTS | STOPS}
        return RunBatch.from_runs([Run(1, pid, pid, branches=(branch,), **fields)])

    writer = TraceWriter(tmp_path / "t", Description(arch="x86_64"))
    first, second = b"\x90\x90\xeb\x0c" + b"\x90" * 13, b"\x66\x90"
    events = Code(1, 5, 0x1000, first), ran(5, 2), Fork(1, 6, 6, 5, 5), Code(1, 5, 0x1000, second)
    for event in *events, ran(5, 2), ran(6, 2):
        writer.write(event)
    writer.close()
    old, new = ["0x1000", "0x1001", "0x1002", "0x1010"], ["0x1000", "0x1002", "0x1010"]
    assert pt.raw(tmp_path / "t", "--tid", "5") == old + new
    assert pt.raw(tmp_path / "t", "--tid", "6") == old
    done = command("export", "intel-pt", "-i", tmp_path / "t", "-o", tmp_path / "b")
    assert "code was replaced 1 times" in done.stderr
    described = json.loads((tmp_path / "b/trace.json").read_text())["processes"]
    tids = [process["threads"][0]["tid"] for process in described]
    assert [pt.raw(tmp_path / "b", "--tid", tid) for tid in tids] == [old, new, old]


def test_a_binary_that_has_gone_is_named_and_the_rest_is_decoded(tmp_path):
    program = compile_program(tmp_path, "int main(void) { return 0; }")
    path = brstack.trace([program], tmp_path / "t", build_id_cache=False).path
    whole = pt.raw(path)
    program.rename(tmp_path / "moved")
    done = command("insns", "--raw", "-i", path)
    assert re.search(rf"no code at 0x\w+: {program} is missing", done.stderr)
    assert done.stdout.split()[-5:] == whole[-5:]
    assert pt.raw(path, "--binary", tmp_path / "moved") == whole
