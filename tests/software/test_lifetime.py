"""Attaching, leaving, signals to the recorder, and its death."""

import contextlib
import itertools
import os
import pty
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.lifetime import RECORD, has_samples, started, wait_until
from support.programs import REPEATS, build
from support.tools import BRSTACK, record

import brstack

MODES = {"exact": ("-c", "100003"), "bursts": ("-F", "500")}
both_modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def sample_count(path="perf.data"):
    with brstack.open(path) as recording:
        count = sum(map(len, recording.batches()))
        assert not recording.damage
    return count


def state_of(pid):
    """All that the recorder could have left changed."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    vdso = next(line for line in lines if "[vdso]" in line)
    start, end = (int(part, 16) for part in vdso.split()[0].split("-"))
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        code = os.pread(memory.fileno(), end - start, start)
    wanted = "TracerPid", "SigBlk", "SigIgn", "SigCgt", "SigPnd", "ShdPnd"
    statuses = sorted(Path(f"/proc/{pid}/task").glob("*/status"))
    fields = [
        line for s in statuses for line in s.read_text().split("\n") if line.startswith(wanted)
    ]
    return lines, code, fields, sorted(os.listdir(f"/proc/{pid}/fd"))


def is_traced(pid, tracer):
    statuses = Path(f"/proc/{pid}/task").glob("*/status")
    return any(f"TracerPid:\t{tracer}\n" in status.read_text() for status in statuses)


@contextlib.contextmanager
def steady_program():
    with started(build("steady.c")) as process:
        process.stdout.readline()
        time.sleep(0.1)
        yield process
        assert process.communicate(timeout=12)[0] == "wrong 0\n"


def ask_until(port, stop):
    count = 0
    with socket.create_connection(("127.0.0.1", port), timeout=12) as link:
        while not stop.is_set():
            link.sendall(struct.pack("Q", count))
            answer = link.makefile("rb").read(8 << 15)
            assert struct.unpack_from("Q", answer, (8 << 15) - 8) == (count + (1 << 15) - 1,)
            count += 1
    return count


@both_modes
def test_a_loaded_server_fails_no_request_and_keeps_nothing_of_ours(mode):
    stop = threading.Event()
    with started(build("server.c")) as server, ThreadPoolExecutor(3) as pool:
        port = int(server.stdout.readline())
        clients = [pool.submit(ask_until, port, stop) for _ in range(3)]
        try:
            wait_until(lambda: len(os.listdir(f"/proc/{server.pid}/task")) == 4)
            time.sleep(0.1)
            before, samples, rounds = state_of(server.pid), 0, 0
            while rounds < 10 * REPEATS or samples <= 100:
                assert rounds < 100 * REPEATS
                rounds += 1
                record(*mode, "-p", server.pid, "--duration", 0.1)
                assert state_of(server.pid) == before
                samples += sample_count()
        finally:
            stop.set()
        assert all(client.result() > 10 for client in clients)
        assert server.poll() is None


@both_modes
@pytest.mark.parametrize("ending", ["interrupt", "command"])
def test_attaching_ends_on_ctrl_c_or_with_a_command(mode, ending):
    with steady_program() as program:
        before = state_of(program.pid)
        timer = ["--", "cat"] if ending == "command" else []
        as_with_ampersand = "sh", "-c", 'trap "" INT; exec "$@"', "sh"
        with started(*as_with_ampersand, *RECORD, *mode, "-p", program.pid, *timer) as recorder:
            wait_until(has_samples)
            if ending == "interrupt":
                recorder.send_signal(signal.SIGINT)
            else:
                recorder.stdin.close()
            assert recorder.wait(12) == 0
        assert state_of(program.pid) == before
        assert sample_count() > 10


@both_modes
def test_a_stopped_process_stays_stopped(mode):
    with steady_program() as program, started(*RECORD, *mode, "-p", program.pid) as recorder:
        wait_until(has_samples)
        program.send_signal(signal.SIGSTOP)
        time.sleep(0.1)
        recorder.send_signal(signal.SIGINT)
        assert recorder.wait(12) == 0
        wait_until(lambda: "T (stopped)" in Path(f"/proc/{program.pid}/status").read_text())
        assert "SYSV" not in Path(f"/proc/{program.pid}/maps").read_text()
        program.send_signal(signal.SIGCONT)


@both_modes
def test_the_process_outlives_a_killed_recorder(mode):
    with steady_program() as program:
        for attempt in range(4 * REPEATS):
            with started(*RECORD, *mode, "-p", program.pid) as recorder:
                wait_until(lambda: is_traced(program.pid, recorder.pid))
                time.sleep(0.002 * 4 ** (attempt % 4))
            time.sleep(0.1)


@both_modes
def test_a_command_outlives_a_killed_recorder_and_what_was_written_opens(mode):
    with started(*RECORD, *mode, build("steady.c")) as recorder:
        wait_until(has_samples)
        recorder.kill()
        assert recorder.communicate(timeout=12)[0].endswith("wrong 0\n")
    with pytest.warns(match="unfinished"), brstack.open("perf.data") as recording:
        assert sum(map(len, recording.batches())) > 10


@both_modes
def test_a_command_outlives_a_recorder_that_fails(mode):
    failing = (
        "import sys; from brstack.cli.main import main\n"
        "from brstack.engines.common.output import Output\n"
        "Output.end_round = lambda self, now, rounds=[*range(4)]: rounds.pop()\n"
        "sys.exit(main())"
    )
    with started(sys.executable, "-c", failing, *RECORD[1:], *mode, build("steady.c")) as recorder:
        assert recorder.wait(12) == 1
        assert recorder.communicate(timeout=12)[0].endswith("wrong 0\n")


@both_modes
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the recorder", "to the group"])
def test_an_interrupt_reaches_the_command_once(mode, send):
    script = "trap 'echo got' INT; echo ready; while [ ! -e done ]; do :; done; exit 5"
    with started(*RECORD, *mode, "bash", "-c", script, process_group=0) as recorder:
        assert recorder.stdout.readline() == "ready\n"
        send(recorder.pid, signal.SIGINT)
        assert recorder.stdout.readline() == "got\n"
        wait_until(has_samples)
        time.sleep(0.3)  # for a second copy of the signal to show
        Path("done").touch()
        assert recorder.communicate(timeout=12)[0] == ""
        assert recorder.returncode == 5
    assert sample_count() > 0


@both_modes
def test_ctrl_z_fg_and_ctrl_c_work_in_a_shell(mode):
    pid, terminal = pty.fork()
    if pid == 0:
        os.execvpe("bash", ["bash", "--norc", "-i"], {**os.environ, "HISTFILE": "/dev/null"})

    def type_and_await(keys, text):
        os.write(terminal, keys.encode())
        seen = b""
        while text.encode() not in seen:
            seen += os.read(terminal, 4096)

    watchdog = threading.Timer(20, os.kill, (pid, signal.SIGKILL))
    watchdog.start()
    try:
        type_and_await(f"{' '.join(RECORD + mode)} {build('steady.c')}\n", "steady")
        wait_until(has_samples)
        type_and_await("\x1a", "Stopped")
        size = os.path.getsize("perf.data")
        type_and_await("fg\n", "steady")
        wait_until(lambda: os.path.getsize("perf.data") > size + 50_000)
        type_and_await("\x03", "samples")
        type_and_await("echo status $?\n", "status 130")
    finally:
        watchdog.cancel()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(terminal)
    assert sample_count() > 10


@both_modes
def test_a_daemon_is_let_go_when_the_command_ends(mode):
    script = f"exec 3<&0; {build('steady.c')} <&3 & until [ -e done ]; do sleep .05; done"
    with started(*RECORD, *mode, "sh", "-c", script) as recorder:
        pid = int(recorder.stdout.readline())
        wait_until(has_samples)
        Path("done").touch()
        assert recorder.wait(12) == 0
        assert "SYSV" not in Path(f"/proc/{pid}/maps").read_text()
        assert recorder.communicate(timeout=12)[0] == "wrong 0\n"


def test_switched_files_each_stand_alone():
    with steady_program() as program:
        options = "--switch-output=100K", "--switch-max-files", 2
        with started(*RECORD, "-F", 200, *options, "-p", program.pid) as recorder:
            finished = (line for line in recorder.stderr if "finished" in line)
            assert len(list(itertools.islice(finished, 3))) == 3
            recorder.send_signal(signal.SIGINT)
            recorder.communicate(timeout=12)
    files = sorted(Path().glob("perf.data.*"))
    assert len(files) == 2
    text = subprocess.check_output([BRSTACK, "script", "-F", "comm,brstacksym", "-i", files[0]])
    assert b"steady" in text
    assert b"compare+0x0" in text
