"""The default recording: whom it samples, how fairly, and how it keeps out of the way."""

import collections
import ctypes
import mmap
import os
import random
import re
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.lifetime import RECORD, has_samples, started, wait_until
from support.programs import REPEATS, build
from support.tools import complaints, missing, record, run

import brstack
from brstack.engines.common import procfs
from brstack.engines.software.cache.arena import Arena
from brstack.engines.software.cache.segment import SharedSegment
from brstack.engines.software.sampling import page_faults
from brstack.engines.software.sampling.burst_controller import (
    SAMPLED_NS,
    SLOWDOWN,
    BurstController,
    Times,
    prime_spacing,
)
from brstack.engines.software.sampling.ignored_signals import SignalRisks
from brstack.engines.software.tracing.memory import Memory

MODES = {"exact": ("-c", "100003"), "bursts": ()}
both_modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def simulate(phases, is_launched):
    """Each phase has its seconds, its branches a nanosecond in user code, and its kernel's share.

    Returns each phase's samples, and the number of bursts.
    """
    random.seed(1)
    controller = BurstController(28, 32, is_launched, may_thin=False)
    samples, bursts = [], 0
    for seconds, rate, kernel_share in phases:
        left, kept = seconds * 1e9, 0
        while left > 0:
            interval = controller.next_interval(1)
            period, weight = controller.period(), controller.start(interval)
            user = SAMPLED_NS / SLOWDOWN
            kernel = user * kernel_share / (1 - kernel_share)
            branches = rate * user * weight
            kept += (
                branches
                / period
                * controller.finish(branches, weight, Times(SAMPLED_NS, SAMPLED_NS, kernel))
            )
            left, bursts = left - interval - user - kernel, bursts + 1
        samples.append(kept)
    return samples, bursts


@pytest.mark.parametrize("is_launched", [False, True])
def test_samples_follow_branches_whatever_the_pace_and_the_kernel_s_share(is_launched):
    phases = [(0.1, 1.0, 0), (0.1, 0.2, 0), (0.1, 1.0, 0.6)]
    samples, _ = simulate(phases * 200, is_launched)
    shares = [sum(samples[n::3]) / sum(samples) for n in range(3)]
    assert shares == pytest.approx([1 / 1.6, 0.2 / 1.6, 0.4 / 1.6], abs=0.04)


def test_a_launched_program_s_start_has_more_bursts_and_no_more_than_its_share_of_samples():
    (first, second), bursts = simulate([(2, 0.5, 0), (2, 0.5, 0)], is_launched=True)
    assert first / second == pytest.approx(1, abs=0.05)
    assert bursts > 2 * simulate([(4, 0.5, 0)], is_launched=False)[1]


@pytest.mark.parametrize("rate", [0.02, 0.5, 3])
def test_a_long_run_keeps_about_as_many_branches_a_second_at_any_pace(rate):
    (samples,), _ = simulate([(120, rate, 0)], is_launched=False)
    assert 250_000 < samples * 32 / 120 < 380_000


@pytest.mark.parametrize(
    ("cost_ms", "error", "may_thin", "rate"),
    [
        (1.5, 0.2, True, 28),
        (1.5, 0.08, True, 20),
        (1.5, 0.001, True, 5),
        (100, 0.001, True, 1.75),
        (100, 0.001, False, 28),
    ],
)
def test_bursts_cost_a_share_of_the_time_that_follows_the_error(cost_ms, error, may_thin, rate):
    controller = BurstController(28, 32, False, may_thin)
    for _ in range(200):
        controller.end_round(1, int(cost_ms * 1e6))
    seconds = sum(controller.next_interval(error) for _ in range(2000)) / 1e9
    assert 2000 / seconds == pytest.approx(rate, rel=0.05)


def test_samples_are_a_prime_number_of_branches_apart():
    assert list(map(prime_spacing, (0.4, 1.9, 2, 10.5, 121, 51948))) == [1, 1, 2, 7, 113, 51941]


def test_each_fault_on_the_cache_s_pages_is_given_back_once():
    segment = SharedSegment(100 * mmap.PAGESIZE)
    arena = Arena(segment.address, is_inherited=False)
    arena.end = segment.size
    space = SimpleNamespace(arena=arena, code=SimpleNamespace(memory=Memory(os.getpid())))

    def touch(first, count):
        ctypes.memset(segment.address + first * mmap.PAGESIZE, 1, count * mmap.PAGESIZE)
        return page_faults.take_time(os.getpid(), space)

    one = touch(0, 1)
    assert one > 0
    assert [touch(0, 1), touch(0, 31)] == [0, pytest.approx(30 * one)]


def samples_by_process():
    with brstack.open("perf.data") as recording:
        return collections.Counter(
            int(pid) for each in recording.batches() for pid in each.runs["pid"]
        )


def test_a_build_of_short_processes_comes_out_much_as_in_exact_mode():
    Path("a.c").write_text("#include <stdlib.h>\nint f(int *v) { return v[rand() % 7] / 3; }\n")
    command = "sh", "-c", "for i in $(seq 60); do gcc -O2 -c a.c; done"
    record("-c", 10007, "-o", "exact.data", *command)
    record(*command)
    assert brstack.diff("exact.data", "perf.data").overlap > 0.55


def test_the_kernel_s_time_is_not_counted_as_branches_however_large_a_burst_is():
    """The kernel takes nine tenths of it. With few bursts, each has megabytes of samples."""
    command = "dd", "if=/dev/zero", "of=/dev/null", "bs=256k", "count=200000"
    totals = []
    for mode in ("-c", 10007), ():
        record(*mode, *command)
        with brstack.open("perf.data") as recording:
            totals.append(sum(int(each.runs["period"].sum()) for each in recording.batches()))
    assert 1 / 4 < totals[1] / totals[0] < 3


def test_a_recording_says_how_far_to_trust_it():
    done = run(*RECORD, sys.executable, "-c", "import argparse, json")
    stated = brstack.info().description.accuracy
    assert stated.error > 0.1 > stated.unsampled
    assert done.stderr.endswith(f"to perf.data; {stated}\n")
    assert f"sampling error is about {stated.error:.0%}; record for longer" in done.stderr


@both_modes
@pytest.mark.parametrize("inherit", [True, False])
def test_attaching_covers_existing_descendants_unless_told_not_to(mode, inherit):
    with started(build("services.c"), "parent") as service:
        child = int(service.stdout.readline())
        options = [] if inherit else ["--no-inherit"]
        timer = "sh", "-c", "echo; cat"
        with started(*RECORD, *mode, *options, "-p", service.pid, *timer) as recorder:
            recorder.stdout.readline()
            wait_until(lambda: not inherit or has_samples())
            time.sleep(0.3)  # for samples that should not come
            recorder.communicate(timeout=12)
        assert service.communicate("x", timeout=12)[0] == "told\n"
    assert set(samples_by_process()) == ({child} if inherit else set())


@both_modes
def test_a_command_s_children_can_be_left_out(mode):
    loop = "i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done"
    done = record(
        *mode, "--no-inherit", "sh", "-c", f"echo $$; {loop}; ({loop}); sh -c '{loop}'; {loop}"
    )
    assert set(samples_by_process()) == {int(done.stdout)}


def test_a_daemon_that_has_left_its_parent_is_still_sampled():
    service = build("services.c")
    script = f"mkfifo in; ({service} work <>in >pid &); cat; echo >in"
    with started(*RECORD, "sh", "-c", script) as recorder:
        wait_until(lambda: has_samples() and os.path.getsize("perf.data") > 1e6)
        recorder.communicate(timeout=12)
    assert samples_by_process()[int(Path("pid").read_text().split()[0])] > 10


def test_a_child_that_the_recorder_inherits_is_not_the_command_s():
    script = f"(while :; do :; done) >&- 2>&- & echo $!; exec {' '.join(RECORD)} sleep 0.5"
    stranger = int(run("sh", "-c", script).stdout)
    os.kill(stranger, signal.SIGKILL)
    assert stranger not in samples_by_process()


def test_leaving_in_the_middle_of_a_long_read_does_not_cut_it_short():
    with started(build("services.c"), "read") as service:
        service.stdout.readline()
        for _ in range(3):
            record("-F", 200, "-p", service.pid, "--duration", 0.3)
        assert service.communicate("x", timeout=12)[0] == "0 cut short\n"


def test_a_thread_has_no_tracer_between_its_bursts():
    with started(build("services.c"), "work") as service:
        status = Path(f"/proc/{int(service.stdout.readline())}/status")
        with started(*RECORD, "-p", service.pid):
            wait_until(has_samples)
            wait_until(lambda: "TracerPid:\t0\n" in status.read_text())


@both_modes
def test_a_recorded_program_can_trace_another(mode):
    script = f"sleep 2 & sleep 0.5; {build('services.c', '-DTRACER')} $!; kill $!"
    assert record(*mode, "sh", "-c", script).stdout == run("sh", "-c", script).stdout


def test_the_exits_of_other_threads_children_interrupt_no_wait():
    for _ in range(REPEATS):
        assert record(build("services.c"), "forks").stdout == "0 EINTR\n"


@both_modes
def test_an_ignored_timer_interrupts_no_wait_of_any_thread(mode):
    for _ in range(REPEATS):
        assert record(*mode, build("sleepers.c")).stdout == "0 EINTR\n"


def test_a_wait_keeps_its_deadline_as_exact_mode_comes_and_goes():
    start = time.monotonic()
    with started(build("sleepers.c"), 600_000) as sleeper:
        call = Path(f"/proc/{sleeper.pid}/syscall")

        def milliseconds_left():
            wait_until(lambda: call.read_text().startswith("232 "))
            return int(call.read_text().split()[4], 16)

        assert milliseconds_left() == 600_000
        time.sleep(1.5)
        record("-c", 1009, "-p", sleeper.pid, "--duration", 0.2)
        # The scheduler's clock leaves out the time that a hypervisor takes.
        assert 1 < (600_000 - milliseconds_left()) / 1000 < time.monotonic() - start


@pytest.mark.parametrize(
    ("threads", "caught", "refusals"),
    [(2, 0, [1, 0, 1, 1, 0]), (1, 0, [0] * 5), (2, 1 << signal.SIGCHLD - 1, [0] * 5)],
    ids=["exposed", "one thread", "handled"],
)
def test_threads_are_left_alone_while_children_come_and_go(threads, caught, refusals):
    risks, space = SignalRisks(), type("TracedSpace", (), {})()
    looks = (1000, 5), (1030, 5), (1060, 9), (1090, 9), (2000, 9)
    assert refusals == [
        risks.keeps_forking(
            space, procfs.Stat("R", 1, 0, 0, threads, 0, caught, faults, 0), ms * 10**6
        )
        for ms, faults in looks
    ]


@both_modes
@pytest.mark.parametrize("name", ["USR1", "USR2", "ALRM", "RTMIN"])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the recorder", "to the group"])
def test_a_signal_that_would_end_the_recorder_is_the_command_s(mode, name, send):
    script = f"trap 'echo got' {name}; echo ready; while [ ! -e done ]; do :; done"
    with started(*RECORD, *mode, "bash", "-c", script, process_group=0) as recorder:
        assert recorder.stdout.readline() == "ready\n"
        send(recorder.pid, getattr(signal, f"SIG{name}"))
        assert recorder.stdout.readline() == "got\n"
        Path("done").touch()
        assert (recorder.communicate(timeout=12)[0], recorder.returncode) == ("", 0)


@both_modes
def test_a_reader_that_never_reads_does_not_hold_up_the_program(mode):
    with started(build("services.c"), "work") as service:
        service.stdout.readline()
        with started(*RECORD, *mode, "-o-", "-p", service.pid) as recorder:
            wait_until(
                lambda: any("pipe_write" in path.read_text() for path in waits(recorder.pid))
            )
            assert service.communicate("x", timeout=12)[0] == "told\n"


def waits(pid):
    return Path(f"/proc/{pid}/task").glob("*/wchan")


@both_modes
def test_io_uring_s_threads_are_left_alone(mode):
    with started(build("services.c"), "io_uring") as service:
        if service.stdout.readline() == "none\n":
            missing("this kernel refuses io_uring")
        assert not complaints(record(*mode, "-p", service.pid, "--duration", 0.3))
        assert "SYSV" not in Path(f"/proc/{service.pid}/maps").read_text()
        assert service.communicate("x", timeout=12)[0] == "told\n"


@pytest.mark.parametrize("call", ["write", "wait"])
def test_leaving_does_not_wake_a_call_that_would_be_cut_short_or_start_again(call):
    assert any(leaves_a_sleeper_alone(call) for _ in range(10))


def leaves_a_sleeper_alone(call):
    """False if the thread happened to fall asleep in a burst."""
    Path("perf.data").unlink(missing_ok=True)
    with started(build("services.c"), call) as service:
        status = Path(f"/proc/{int(service.stdout.readline())}/status")
        with started(*RECORD, "-p", service.pid) as recorder:
            wait_until(has_samples)
            service.stdin.write("x"), service.stdin.flush()
            assert service.stdout.readline() == "told\n"
            switches = settled_switches(status)
            if "TracerPid:\t0\n" not in status.read_text():
                return False
            recorder.send_signal(signal.SIGINT)
            assert "stays mapped" in recorder.communicate(timeout=12)[1]
        assert settled_switches(status) == switches
    return True


def settled_switches(status):
    seen = []

    def has_settled():
        seen.append(re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", status.read_text())[1])
        return len(set(seen[-30:])) == 1 < 30 <= len(seen)

    wait_until(has_settled)
    return seen[-1]
