"""Which call was slow? The program's own clock is the reference."""

import csv
import io
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from support.programs import build
from support.tools import brstack as command
from support.tools import tool

import brstack

SOURCE = Path(__file__).with_name("programs") / "waits.c"
WAYS = "nap", "until_signal", "restarted"
MILLISECOND = 1_000_000


def traced(folder, *options):
    """The trace, and each waiting call's name with the times before and after it."""
    path = folder / "waits.trace"
    lines = command("trace", "-q", "-o", path, *options, "--", build(SOURCE)).stdout.splitlines()
    return path, [(name, int(began), int(ended)) for name, began, ended in map(str.split, lines)]


@pytest.fixture(scope="module")
def waits(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("waits"))


@pytest.fixture(scope="module")
def calls(waits):
    with brstack.open_trace(waits[0]) as trace:
        return [call for tid in trace.threads() for call in trace.calls(tid)]


def errors(path, readings):
    """By name, how far each call's length is from the program's own measure."""
    with brstack.open_trace(path) as trace:
        found = [call for call in trace.calls(min(trace.threads())) if call.name in WAYS]
    assert [call.name for call in found] == [name for name, *_ in readings]
    result = defaultdict(list)
    for call, (name, began, ended) in zip(found, readings, strict=True):
        result[name].append(max(abs(call.start_time - began), abs(ended - call.end_time)))
    return result


def test_a_wait_belongs_to_the_call_that_waited(waits):
    # On a busy machine, a thread may be preempted between its own reading and the call.
    for name, each in errors(*waits).items():
        assert statistics.median(each) < MILLISECOND, name


def test_so_it_does_in_the_emulator(tmp_path):
    tool("qemu-x86_64")
    for name, each in errors(*traced(tmp_path, "--engine", "emulator")).items():
        assert statistics.median(each) < MILLISECOND, name


def test_a_wait_is_not_charged_to_a_handler_or_to_later_calls(calls):
    for name in "handler", "tiny":
        times = sorted(call.end_time - call.start_time for call in calls if call.name == name)
        assert times[-4] < 5 * MILLISECOND


def test_a_trace_of_one_function_leaves_out_the_time_between_its_calls(tmp_path):
    path, readings = traced(tmp_path, "--function", "until_signal")
    wanted = [reading for reading in readings if reading[0] == "until_signal"]
    assert statistics.median(errors(path, wanted)["until_signal"]) < MILLISECOND


def test_the_summary_is_that_of_the_calls(waits, calls):
    by_name = defaultdict(list)
    for call in calls:
        if not call.began_earlier:
            by_name[call.binary, call.name].append(call)
    text = command("calls", "--summary", "--limit", 0, "--format", "json", "-i", waits[0]).stdout
    rows = json.loads(text)["rows"]
    assert [row["longest_us"] for row in rows] == sorted(
        (row["longest_us"] for row in rows), reverse=True
    )
    assert sum(row["calls"] for row in rows) == sum(map(len, by_name.values()))
    own = {row["function"]: row for row in rows if row["binary"] == "waits"}
    assert [own[name]["calls"] for name in (*WAYS, "tiny")] == [5, 5, 5, 3000]
    for name, row in own.items():
        each = by_name["waits", name]
        lengths = [call.end_instruction - call.start_instruction for call in each]
        times = [(call.end_time - call.start_time) / 1000 for call in each]
        assert (row["median_insns"], row["longest_insns"]) == (
            statistics.median_low(lengths),
            max(lengths),
        )
        assert row["longest_us"] == max(times)
        assert abs(row["median_us"] - statistics.median_low(times)) <= min(
            1, max(row["median_us"] / 100, 0.04)
        )
        for unit, values in ("us", times), ("insns", lengths):
            longest = [
                call for call, value in zip(each, values, strict=True) if value == max(values)
            ]
            places = [(c.tid, f"{c.start_instruction}:{c.end_instruction}") for c in longest]
            assert (row[f"tid_{unit}"], row[f"range_{unit}"]) in places


def test_the_summary_is_the_same_from_two_cores(waits, monkeypatch):
    with brstack.open_trace(waits[0]) as trace:
        alone = list(trace.call_summary(limit=0))
        module = sys.modules[type(trace).__module__]
        monkeypatch.setattr(module, "_WORTH_SHARING", 0)
        monkeypatch.setattr(module, "usable_cores", lambda: 2)
        assert list(trace.call_summary(limit=0)) == alone


def test_one_functions_longest_calls_and_the_stack_at_one(waits, calls):
    options = "--function", "tiny", "--limit", 7, "--format", "csv", "-i", waits[0]
    rows = list(csv.DictReader(io.StringIO(command("calls", *options).stdout)))
    times = sorted(
        (call.end_time - call.start_time) / 1000 for call in calls if call.name == "tiny"
    )
    assert [float(row["us"]) for row in rows] == times[:-8:-1]
    stack = command(
        "calls",
        "--backtrace",
        "--range",
        f":{int(rows[0]['range'].split(':')[0]) + 1}",
        "-i",
        waits[0],
    )
    assert "#0" in stack.stdout and [
        line.split("`")[1][:4] for line in stack.stdout.splitlines()[1:3]
    ] == ["tiny", "main"]
    missing = command("calls", "--function", "nothing", "-i", waits[0], check=False)
    assert "nothing called 'nothing'" in missing.stderr


def test_the_arrow_table_holds_every_threads_calls(waits, calls):
    with brstack.open_trace(waits[0]) as trace:
        table = trace.calls_to_arrow().read_all()
    assert tuple(table.schema.names) == calls[0]._fields
    assert sorted(tuple(row.values()) for row in table.to_pylist()) == sorted(calls)
