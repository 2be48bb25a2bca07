"""Real events and real rings, with the software clock in place of a hardware counter."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
from support.synthetic import build_id, compile_program
from support.tools import reference_perf, run, tool

import brstack
from brstack.engines.common.request import Request
from brstack.engines.hardware import existing, session
from brstack.model.events import Comm, Lost

HERE = Path(__file__).parent
SPINNER = (HERE / "spinner.c").read_text()
ENVIRONMENT = os.environ | {"PYTHONPATH": str(HERE.parent)}


@pytest.fixture(scope="module")
def spinner(tmp_path_factory):
    return str(
        compile_program(tmp_path_factory.mktemp("spin"), SPINNER, "-pthread", name="spinner")
    )


@pytest.fixture
def output(tmp_path):
    return tmp_path / "perf.data"


@pytest.fixture
def running(spinner):
    with subprocess.Popen([spinner, "30", "alone"], stdout=subprocess.PIPE) as process:
        process.tids = {int(process.stdout.readline()) for _ in range(2)}
        yield process
        process.kill()


def recorder(output, **fields):
    return [sys.executable, HERE / "clock_recorder.py", output, json.dumps(fields)]


def record(output, **fields):
    return run(*recorder(output, **fields), env=ENVIRONMENT, check=False)


def perf_script(output):
    """Each sample's thread, name and symbol, according to perf."""
    lines = run(reference_perf(), "script", "-i", output, "-F", "comm,tid,ip,sym").stdout
    return [(int(tid), comm, sym) for comm, tid, _, sym, *_ in map(str.split, lines.splitlines())]


def listed_build_ids(output):
    return run(reference_perf(), "buildid-list", "-i", output).stdout


def events_of(output, kind):
    with brstack.open(output) as recording:
        return [event for event in recording.events() if isinstance(event, kind)]


def test_every_thread_and_child_is_sampled_through_a_ring_that_wraps(spinner, output):
    # 24-byte and 32-byte records do not divide the ring, so some straddle its end.
    done = record(output, command=[spinner, "0.25"], frequency=4000, ring_size=1 << 15)
    assert done.returncode == 3
    samples = perf_script(output)
    counts = Counter(tid for tid, _, _ in samples)
    assert set(counts) == set(map(int, done.stdout.split())) and len(counts) == 4
    assert sum(sample[1:] == ("spinner", "spin") for sample in samples) > 0.9 * len(samples)
    lost = sum(event.number for event in events_of(output, Lost))
    assert len(samples) * 40 > 2 * 2**15
    assert len(samples) + lost == pytest.approx(4 * 0.25 * 4000, rel=0.3)
    assert f"{build_id(spinner).hex()} {spinner}" in listed_build_ids(output)


def test_the_kernel_s_call_chains_reach_perf(tmp_path, output):
    flags = "-pthread", "-O0", "-fno-omit-frame-pointer"
    spinner = str(compile_program(tmp_path, SPINNER, *flags, name="spinner"))
    record(output, command=[spinner, "0.05"], call_graph=True)
    text = run(reference_perf(), "script", "-i", output, "-F", "ip,sym").stdout
    assert re.search(r" spin\n.* main\n", text)


def test_losses_are_counted_and_reported(spinner, output):
    done = record(output, command=[spinner, "0.15"], period=100_000, ring_size=4096, stall=0.2)
    lost = sum(event.number for event in events_of(output, Lost))
    kept = len(perf_script(output))
    assert f"lost {lost:,} records" in done.stderr
    assert lost > kept
    assert lost + kept == pytest.approx(4 * 0.15 * 10_000, rel=0.3)


def test_the_rings_are_emptied_while_proc_is_read_and_before_the_command_starts():
    ring, unread, written = [], [], []
    counters, pipeline, command = Mock(has_live_threads=False), Mock(), Mock()
    counters.drain = lambda: [ring.pop(0) for _ in ring[:]]
    pipeline.write = pipeline.round = written.extend
    command.start = lambda: unread.append(len(ring))

    def slow_proc():
        for number in range(3):
            ring.append(f"sample {number}")
            time.sleep(0.06)
            yield f"mapping {number}"
            unread.append(len(ring))
        ring.append("sample 3")

    attached = session._Session(Request(all_cpus=True), command, Mock())
    attached.record(counters, pipeline, slow_proc())
    assert unread == [0, 0, 0, 0]
    assert written == [f"mapping {n}" for n in range(3)] + [f"sample {n}" for n in range(4)]


def test_attaching_names_what_was_already_there_and_leaves_it_running(running, spinner, output):
    assert record(output, command=[], pids=[running.pid], duration=0.3).returncode == 0
    samples = perf_script(output)
    assert {tid for tid, _, _ in samples} == running.tids
    assert Counter(sample[1:] for sample in samples).most_common(1)[0][0] == ("spinner", "spin")
    assert f"{build_id(spinner).hex()} {spinner}" in listed_build_ids(output)
    assert running.poll() is None


def test_a_command_sets_the_duration_and_is_not_recorded(running, output):
    command = ["sh", "-c", "sleep 0.3; exit 5"]
    assert record(output, command=command, pids=[running.pid]).returncode == 5
    assert {tid for tid, _, _ in perf_script(output)} == running.tids


@pytest.mark.parametrize("ending", ["interrupt", "exit"])
def test_an_attached_recording_ends_cleanly(running, output, ending):
    command = recorder(output, command=["sleep", "60"], pids=[running.pid])
    with subprocess.Popen(command, env=ENVIRONMENT) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size > 9000):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT) if ending == "interrupt" else running.kill()
        assert process.wait(10) == 0
    assert perf_script(output)


def test_a_signal_reaches_the_recorded_command(spinner, output):
    command = recorder(output, command=[spinner, "30", "alone"])
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(10) == 128 + signal.SIGTERM
    assert "spinner" in [event.name for event in events_of(output, Comm)]


def test_the_command_outlives_a_full_disk_and_the_duration(spinner, output):
    assert record("/dev/full", command=[spinner, "0.1"]).returncode == 3
    assert record(output, command=[spinner, "0.2"], duration=0.05).returncode == 3
    assert len(perf_script(output)) < 0.5 * 4 * 0.2 * 4000


def test_kernel_samples_have_names_and_only_when_asked_for(output):
    if os.geteuid():
        pytest.skip("sampling the kernel needs root")
    command = ["dd", "if=/dev/urandom", "of=/dev/null", "bs=64k", "count=500"]
    record(output, command=command, words="any,u,k")
    assert any(re.search("chacha|random", symbol) for _, _, symbol in perf_script(output))
    record(output, command=command, words="any,u")
    assert not re.search(rb"(?s)[\x80-\xbf]\xff\xff\xff\xff", output.read_bytes())


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"command": ["no-such-program"]}, 127, "no-such-program: command not found\n"),
        ({"command": ["true"], "pids": [2**22 + 1]}, 1, "no such process: 4194305\n"),
    ],
)
def test_bad_input(output, fields, status, message):
    output.write_text("earlier")
    done = record(output, words="any", **fields)
    assert (done.returncode, done.stderr) == (status, message)
    assert output.read_text() == "earlier"


def test_a_process_that_has_exited(output):
    with subprocess.Popen(["true"]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert "exited before" in record(output, command=[], pids=[process.pid]).stderr
    assert list(existing.process_events(process.pid)) == []
    assert os.getpid() in existing.every_pid()


def test_without_privilege_the_rings_shrink_and_others_processes_are_refused(spinner, output):
    if os.geteuid():
        pytest.skip("starting a process as another user needs root")
    limited = tool("prlimit"), "--memlock=65536", tool("setpriv"), "--bounding-set=-all"
    done = run(*limited, *recorder(output, command=[spinner, "0.05"]), env=ENVIRONMENT, check=False)
    assert (done.returncode, done.stderr) == (3, "")
    assert perf_script(output)
    with subprocess.Popen(["sleep", "60"], user=65534) as other:
        command = recorder(output, command=["true"], pids=[other.pid])
        done = run(*limited, *command, env=ENVIRONMENT, check=False)
        other.kill()
    assert f"no permission to record {other.pid}" in done.stderr
