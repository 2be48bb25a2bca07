"""Records loaded servers by default, on loopback: how right the result is, and what it costs.

    python benchmarks/servers.py FOLDER [accuracy] [cost] [--seconds 20] [--rounds 3]

As root, PostgreSQL runs as the user `postgres`, who must be able to reach FOLDER.
"""

import argparse
import contextlib
import os
import re
import shutil
import socket
import statistics
import subprocess
import time
from pathlib import Path

from pairs import BRSTACK, Spread

import brstack

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextlib.contextmanager
def serving(command, port, **options):
    with subprocess.Popen(command, **QUIET, **options) as server:
        try:
            for _ in range(100):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            time.sleep(0.5)
            yield server.pid
        finally:
            server.terminate()


@contextlib.contextmanager
def postgres(folder, *load_options):
    """Yields the server's id, and a function that loads it and returns its requests a second."""
    tools = max(Path("/usr/lib/postgresql").glob("*/bin"))
    data, port = folder / "postgres", free_port()
    user = {"user": "postgres"} if os.geteuid() == 0 else {}
    shutil.rmtree(data, ignore_errors=True)
    data.mkdir()
    if user:
        shutil.chown(data, "postgres")
    subprocess.run([tools / "initdb", "-U", "bench", data], check=True, cwd=data, **QUIET, **user)
    command = tools / "postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", data
    with serving(command, port, cwd=data, **user) as pid:
        pgbench = tools / "pgbench", "-h", "127.0.0.1", "-p", port, "-U", "bench", "postgres"
        subprocess.run([*pgbench, "-i", "-s", "5"], check=True, **QUIET)

        def load(seconds):
            options = "-n", "-S", "-c", "4", "-T", str(seconds), *load_options
            text = subprocess.check_output([*pgbench, *options], text=True)
            return float(re.search(r"tps = ([\d.]+)", text)[1])

        yield pid, load


@contextlib.contextmanager
def redis(folder):
    port = free_port()
    command = "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""
    with serving(command, port, cwd=folder) as pid:

        def load(seconds):
            options = "-t", "set", "-r", "100000", "-P", "16", "-n", str(500_000 * seconds), "--csv"
            text = subprocess.check_output(["redis-benchmark", "-p", port, *options], text=True)
            return float(text.splitlines()[-1].split(",")[1].strip('"'))

        yield pid, load


@contextlib.contextmanager
def recording(pid, path, *options):
    path.unlink(missing_ok=True)
    command = BRSTACK, "record", "--engine=software", "-q", "-o", path, "-p", str(pid), *options
    with subprocess.Popen(command) as recorder:
        try:
            yield
        finally:
            recorder.terminate()


def accuracy(folder, seconds, rounds):
    exact, default = folder / "exact.data", folder / "default.data"
    print("| Server | Overlap with exact mode, % |\n|---|---|")
    for name, server in {"PostgreSQL": postgres(folder), "redis": redis(folder)}.items():
        with server as (pid, load):
            load(1)
            with recording(pid, exact, "-c", "10007"):
                load(seconds // 2)
            overlaps = []
            for _ in range(rounds):
                with recording(pid, default):
                    load(seconds)
                overlaps.append(100 * brstack.diff(str(exact), str(default)).overlap)
        print(f"| {name} | {Spread.of(overlaps)} |", flush=True)


def cost(folder, seconds, rounds):
    """The load and the server keep both cores busy, so the recorder's own work counts."""
    servers = {
        "redis": redis(folder),
        "PostgreSQL": postgres(folder),
        "PostgreSQL, a fork for each request": postgres(folder, "-C"),
    }
    print("| Server | Throughput lost, % |\n|---|---|")
    for name, server in servers.items():
        with server as (pid, load):
            losses, part = [], max(seconds // 4, 1)
            for _ in range(rounds):
                before = load(part)
                with recording(pid, folder / "default.data"):
                    load(part)  # while most of its code is translated
                    during = load(part)
                losses.append(100 * (1 - during / statistics.mean((before, load(part)))))
        print(f"| {name} | {Spread.of(losses)} |", flush=True)


JOBS = {job.__name__: job for job in (accuracy, cost)}
parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("jobs", nargs="*", default=list(JOBS))
parser.add_argument("--seconds", type=int, default=20)
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_intermixed_args()
arguments.folder.mkdir(exist_ok=True)
for job in arguments.jobs:
    JOBS[job](arguments.folder.absolute(), arguments.seconds, arguments.rounds)
