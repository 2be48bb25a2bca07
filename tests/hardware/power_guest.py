"""The hardware engine on Linux's BHRB driver. `.ci/power` runs this inside a POWER10 guest.

The guest has Debian's perf, which is the reference, and spinner.c's program as /spinner.
"""

import re
import subprocess
from collections import Counter
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import pytest

KINDS = "any", "any_call", "any_ret", "cond", "ind_call"
COMBINATIONS = [",".join(kinds) for size in range(5) for kinds in combinations(KINDS, size + 1)]
# QEMU's cycles are the host's nanoseconds. Instructions make the counts the same on any host.
OFTEN = "-e", "instructions", "-c", "500009"
SPIN = "/spinner", "0.4"


def run(*command, status=0):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def record(*options, status=0):
    return run("brstack", "record", *options, status=status)


def by_perf(fields):
    """Each sample of perf.data, as a list of words."""
    return [line.split() for line in run("perf", "script", "-F", fields).stdout.splitlines()]


def spinning_threads():
    """Those in whose stacks perf sees the spinner's loop."""
    loop = re.compile(r"spin\+0x\w+/spin\+0x")
    return {words[0] for words in by_perf("tid,brstacksym") if any(map(loop.match, words))}


@contextmanager
def setting(name, value):
    path = Path(f"/proc/sys/kernel/perf_{name}")
    before = path.read_text()
    path.write_text(str(value))
    try:
        yield
    finally:
        path.write_text(before)


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def the_kernel_keeps_its_sample_rate():
    """It would lower it further and further, because emulated interrupts take so long."""
    with setting("cpu_time_max_percent", 0):
        yield


@pytest.fixture
def running():
    with subprocess.Popen(["/spinner", "600", "alone"], stdout=subprocess.PIPE, text=True) as each:
        each.tids = {each.stdout.readline().strip() for _ in range(2)}
        yield each
        each.kill()


def test_a_command_with_threads_and_a_child_under_default_settings():
    done = record("--", *SPIN, status=3)
    assert "using the hardware engine" in done.stderr
    assert spinning_threads() == set(done.stdout.split()) and len(done.stdout.split()) == 4
    samples = by_perf("comm,tid,ip,brstack")
    assert {words[0] for words in samples} == {"spinner"}
    ours = run("brstack", "script", "-F", "comm,tid,ip,brstack").stdout
    # This perf does not print the last field, which is the speculation.
    assert [line.split() for line in ours.replace("//-", "/").splitlines()] == samples
    assert " 0x0/" not in ours
    assert "spin" in run("brstack", "report", "--limit", "1").stdout.split()


def test_a_running_process(running):
    record(*OFTEN, "-p", str(running.pid), "--", *SPIN, status=3)
    assert spinning_threads() == running.tids
    assert running.poll() is None


def test_every_cpu(running):
    done = record(*OFTEN, "-a", "--", *SPIN, status=3)
    assert spinning_threads() == running.tids | set(done.stdout.split())
    assert {cpu for (cpu,) in by_perf("cpu")} == {"[000]", "[001]"}


def test_kernel_addresses_have_names_and_stay_out_under_u():
    command = "--", "dd", "if=/dev/urandom", "of=/dev/null", "bs=256", "count=20000"
    record(*OFTEN, *command)
    assert any("chacha" in symbol for _, symbol in by_perf("ip,sym"))
    record(*OFTEN, "-j", "any,u", *command)
    samples = by_perf("ip,brstack")
    assert any(words[1:] for words in samples)
    assert not re.search(r"c0\w{14}", str(samples))


def test_k_is_refused_because_the_driver_would_give_user_branches_for_it():
    assert "records only user branches" in record("-j", "any,k", "true", status=1).stderr
    run("perf", "record", "-o", "perf.data", *OFTEN, "-j", "any,k", "--", *SPIN, status=3)
    entries = [entry for words in by_perf("brstack") for entry in words]
    assert entries and not any(re.search(r"0xc0\w{14}", entry) for entry in entries)


def test_a_period_alone_is_not_taken_for_cycles():
    assert "give -c an event" in record("-c", "101", "true", status=1).stderr


def test_a_ring_that_overflows():
    run("brstack", "selftest", "--workload", "branches", "-o", "work", "2000000")
    run("brstack", "selftest", "--workload", "branches", "-o", "after", "400000")
    script = "kill -STOP $PPID; ./work; kill -CONT $PPID; sleep 2; exec ./after"
    done = record("-e", "instructions", "-c", "3001", "--", "sh", "-c", script)
    shown = run("perf", "script", "--show-lost-events", "-F", "comm").stdout
    lost = sum(map(int, re.findall(r"PERF_RECORD_LOST lost (\d+)", shown)))
    assert lost and f"lost {lost:,} records" in done.stderr
    kept = Counter(shown.split())
    assert kept["work"] > 1000 and kept["after"] > 1000


def test_the_first_stacks_hold_nothing_of_the_last_recording():
    for name in "branches", "calls":
        run("brstack", "selftest", "--workload", name, "-o", name, "3000")
    options = "-e", "instructions", "-c", "2003", "-o", "perf.data", "--"
    # Left to itself, the driver keeps the buffer about one time in three.
    for _ in range(6):
        run("perf", "record", "-bBN", "--no-bpf-event", *options, "./branches")
        record(*options, "./calls")
        ends = [entry.split("/")[:2] for words in by_perf("brstacksym") for entry in words]
        named = {end.partition("+")[0] for pair in ends for end in pair}
        assert named == {"_start", "call_bench", "leaf"}


def test_throttling_is_reported():
    with setting("cpu_time_max_percent", 25), setting("event_max_sample_rate", 100):
        done = record("-e", "instructions", "-c", "3001", "--", *SPIN, status=3)
    assert "the kernel paused sampling" in done.stderr


def test_the_remedies_for_debians_paranoid_level_work():
    def with_only(capability, status):
        limited = "setpriv", f"--bounding-set=-all,{capability}"
        return run(*limited, "brstack", "record", *OFTEN, "--", *SPIN, status=status).stderr

    assert re.search(r"is 3: .*paranoid=2.*CAP_SYS_ADMIN", with_only("+perfmon", 1))
    assert "warning: recording user code only" not in with_only("+sys_admin", 3)
    with setting("event_paranoid", 2):
        assert "warning: recording user code only" in with_only("-all", 3)
    assert len(spinning_threads()) == 4


def test_doctor():
    report = run("brstack", "doctor").stdout
    hardware = report.partition("software engine")[0]
    for line in (
        "user code +yes\n",
        r"kernel code \(-j k\) +no +POWER10",
        r"every CPU \(-a\) +yes\n",
        "-j cond +yes\n",
        "-j ind_call +yes +filtered in software",
        "-j stack +no",
    ):
        assert re.search(line, hardware)
    assert report.endswith("will use the hardware engine.\n")


@pytest.fixture(scope="session")
def selftests():
    """The result and detail for each engine, workload and filter. Each engine has one CPU."""
    command = "brstack", "selftest", "--engine"
    started = {
        engine: subprocess.Popen([*command, engine], stdout=subprocess.PIPE, text=True)
        for engine in ("hardware", "perf")
    }
    row = re.compile(r"(?m)^(\w+) +(\S+) +(pass|fail|skip) *(.*)")
    return {
        (engine, workload, words): (result, detail)
        for engine, process in started.items()
        for workload, words, result, detail in row.findall(process.communicate()[0])
    }


@pytest.mark.parametrize("kinds", COMBINATIONS)
def test_selftest_of_the_hardware_engine(selftests, kinds):
    result, detail = selftests["hardware", "branches", f"{kinds},u"]
    assert result == "pass", detail


@pytest.mark.parametrize("kinds", COMBINATIONS)
def test_selftest_of_the_driver(selftests, kinds):
    result, detail = selftests["perf", "branches", f"{kinds},u"]
    if kinds == "ind_call":
        assert result == "fail" and re.search(r"leaks: \S+ -> \S+ is (COND_)?RET", detail)
    elif kinds in ("any", "any_call", "cond"):
        # It may keep the last recording's entries, as above.
        assert result == "pass" or re.fullmatch(r"stale: [^;]*", detail), detail
    else:
        assert result == "skip" and "perf refuses it" in detail


def test_the_hardware_engine_fails_no_other_check(selftests):
    ours = {key[1:]: outcome for key, outcome in selftests.items() if key[0] == "hardware"}
    assert not {check: detail for check, (result, detail) in ours.items() if result == "fail"}
    assert all(ours["power", f"{kind},u"][0] == "pass" for kind in KINDS)
