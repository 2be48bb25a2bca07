"""The command and its Python call: what the file holds, who can read it, and bad input."""

import collections
import os
import resource
import stat
import subprocess
from pathlib import Path

import pytest
from support.programs import REPEATS, build, hazard
from support.tools import BRSTACK, from_environment, record, reference_perf, run, tool

import brstack
from brstack.engines.software.tracing import permission


def sources_by_function(*options):
    text = run(BRSTACK, "script", "-F", "brstacksym", *options).stdout
    return collections.Counter(entry.partition("+")[0] for entry in text.split())


@pytest.mark.parametrize("flags", ["-c 1009", ""], ids=["exact", "bursts"])
def test_linux_s_own_test_passes(flags):
    script = from_environment("BRSTACK_UPSTREAM_TEST", "a runner for Linux's test_brstack.sh")
    for _ in range(REPEATS):
        settings = {"BRSTACK": BRSTACK, "RECORD_FLAGS": flags, "LC_ALL": "C"}
        done = run(script, env=os.environ | settings)
        assert done.stdout.count("[Passed]") == 8


@pytest.mark.parametrize("perf", [reference_perf, lambda: tool("perf")], ids=["6.3", "installed"])
@pytest.mark.parametrize("to_pipe", [False, True], ids=["file", "pipe"])
def test_perf_names_the_samples_of_threads_children_and_the_vdso(perf, to_pipe):
    script = f"{hazard('threads_many')}; {hazard('vdso')}; exit 0"
    output = "-o-" if to_pipe else "-operf.data"
    done = record("-c", 100_003, output, "sh", "-c", script, text=False)
    source = ["-i", "-" if to_pipe else "perf.data"]
    fields = "-F", "comm,pid,tid,ip,sym,dso"
    text = run(perf(), "script", *source, *fields, input=done.stdout * to_pipe, text=False).stdout
    rows = [line.split() for line in text.decode().splitlines()]
    threads = {row[1] for row in rows if row[0] == "threads_many"}
    assert len(threads) == 65
    assert {row[3] for row in rows if row[0] == "threads_many"} >= {"a", "b", "c"}
    assert {row[4] for row in rows if row[0] == "vdso"} >= {"([vdso])", f"({hazard('vdso')})"}
    assert "([unknown])" not in {row[4] for row in rows}


def test_build_ids_are_those_of_the_files_unless_left_out():
    program = hazard("static_pie")
    wanted = run(tool("readelf"), "-n", program).stdout.split("Build ID: ")[1].split()[0]
    record("-c", 100_003, program)
    assert f"{wanted} {program}" in run(reference_perf(), "buildid-list").stdout
    record("-c", 100_003, "--no-buildid", program)
    assert bytes.fromhex(wanted) not in Path("perf.data").read_bytes()


def test_bursts_sample_threads_that_block_signals_by_their_share_of_branches():
    record("-F", 200, build("shares.c"))
    counts = sources_by_function()
    assert 2 < counts["quick"] / counts["slow"] < 7  # it is 4; by time alone it would be 1
    assert set(sources_by_function("--comms", "slow")) >= {"slow"}


def test_bursts_sample_a_loop_of_system_calls():
    record(build("shares.c"), "calls")
    assert sources_by_function()["calls_kernel"] > 1000


def test_the_python_call_records_and_leaves_this_process_alone(tmp_path):
    other_child = subprocess.Popen(["sh", "-c", "exit 9"])
    with open("out", "w") as out:
        command = ["sh", "-c", "echo $WORD; ls /proc/self/fd; exit 4"]
        result = brstack.record(
            command, "x.data", period=101, branch_filter="cond,priv", env={"WORD": "hi"}, stdout=out
        )
    assert (result.status, result.path) == (4, str(tmp_path / "x.data"))
    assert Path("out").read_text().split() == ["hi", "0", "1", "2", "3"]
    assert other_child.wait() == 9
    with brstack.open(result.path) as recording:
        runs = list(recording)
        assert recording.description.engine == "software"
    assert len(runs) == result.samples > 100
    branches = {(b.type.name, b.privilege.name, b.cycles) for each in runs for b in each.branches}
    assert branches == {("COND", "USER", 0)}
    assert not any(each.contiguous for each in runs)


def test_the_python_call_raises_and_warns():
    with pytest.raises(brstack.BrstackError, match="command not found") as raised:
        brstack.record(["no-such-command"])
    assert raised.value.exit_status == 127
    with pytest.warns(brstack.BrstackWarning, match="no samples"):
        brstack.record(["true"], period=10**9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-j", "any_cal"], "the nearest is 'any_call'"),
        (["-j", "any,k"], "needs a kernel"),
        (["-j", "any,in_tx"], "in_tx"),
        (["-b", "-j", "any"], "not allowed with"),
        (["-o", "missing/perf.data"], "missing/perf.data"),
        (["-c", "0"], "more than 0"),
        (["-c", "5", "-F", "5"], "not both"),
        (["-F", "999999"], "at most"),
        (["--depth", "9999"], "at most"),
        (["-p", "4194304"], "no process 4194304"),
    ],
)
def test_a_bad_request_is_one_line_before_the_program_starts(options, message):
    Path("perf.data").write_text("earlier")
    done = record(*options, "--", "touch", "started", check=False)
    assert done.returncode
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
    assert os.listdir() == ["perf.data"]
    assert Path("perf.data").read_text() == "earlier"


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [([], 2, "nothing to record"), (["nowhere"], 127, "not found"), (["/etc"], 126, "denied")],
)
def test_a_command_that_cannot_run_leaves_the_earlier_file(command, status, message):
    Path("perf.data").write_text("earlier")
    done = record("--", *command, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1)
    assert message in done.stderr
    assert os.listdir() == ["perf.data"]
    assert Path("perf.data").read_text() == "earlier"


def test_a_script_without_an_interpreter_line_runs_as_in_a_shell():
    Path("script").write_text("echo $1\n")
    Path("script").chmod(0o755)
    assert record("./script", "word").stdout == "word\n"


def test_a_refused_ptrace_names_the_cause_and_the_fix():
    command = BRSTACK, "record", "--engine=software", "touch", "started"
    done = run(build("no_ptrace.c"), *command, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "seccomp" in done.stderr
    assert "SYS_PTRACE" in done.stderr
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("scope", "is_child", "fix"),
    [(1, True, None), (1, False, "scope=0"), (2, True, "scope=1"), (3, True, "reboot")],
)
def test_yama_is_named_with_the_setting_that_would_do(scope, is_child, fix, monkeypatch):
    Path("scope").write_text(f"{scope}\n")
    monkeypatch.setattr(permission, "YAMA_FILE", "scope")
    monkeypatch.setattr(permission, "may_trace_anything", lambda: False)
    refusal = permission.yama_refusal(is_child)
    assert refusal is None if fix is None else fix in refusal


def test_attaching_to_a_traced_or_exited_process_is_refused():
    inner = f"{BRSTACK} record --engine=software -o inner -p $$"
    assert "already traced" in record("-c", 100_003, "sh", "-c", f"{inner}; true").stderr
    with subprocess.Popen(["true"]) as zombie:
        os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
        assert "exited" in record("-p", zombie.pid, check=False).stderr


def test_an_idle_process_gives_an_explained_empty_recording():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        assert "no samples" in record("-p", idle.pid, "--duration", 0.1).stderr


def test_the_earlier_file_becomes_old_and_the_new_one_is_private():
    Path("perf.data").write_text("earlier")
    record("-c", 1009, "true")
    assert Path("perf.data.old").read_text() == "earlier"
    assert stat.S_IMODE(os.stat("perf.data").st_mode) == 0o600


def test_a_crash_leaves_a_whole_file():
    assert record("-c", 100_003, hazard("death_by_signal"), check=False).returncode == 139
    assert run(reference_perf(), "script", "-F", "sym,ip").stdout.count("burn") > 1000


@pytest.mark.parametrize("mode", [("-c", 1009), ("-F", 500)], ids=["exact", "bursts"])
def test_a_full_disk_stops_the_recording_but_not_the_program(mode):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))

    done = record(*mode, hazard("threads_many"), preexec_fn=limit)
    assert done.stdout == "wrong sums 0\n"
    assert "stopped early" in done.stderr
    assert len(run(reference_perf(), "script", "-F", "ip").stdout.split()) > 100
