"""Records loaded servers by default, on loopback: how right the result is, and what it costs.

    python benchmarks/servers.py FOLDER [accuracy] [cost] [stacks] [--seconds 20] [--rounds 3]
        [--only NAME]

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

from pairs import RECORD, Spread

import brstack
from brstack.model.runs import CUT

NGINX = """daemon off; worker_processes 2; pid nginx.pid; events {{}}
http {{
    access_log off; keepalive_requests 1000000;
    server {{ listen 127.0.0.1:{port}; root .; }}
}}
"""
SETTLING_SECONDS = 10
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
def nginx(folder):
    port = free_port()
    (folder / "nginx.conf").write_text(NGINX.format(port=port))
    (folder / "index.html").write_text("<p>A line of a page.</p>\n" * 40)
    with serving(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port) as pid:

        def load(seconds):
            command = "wrk", "-t1", "-c32", f"-d{seconds}", f"http://127.0.0.1:{port}/"
            text = subprocess.check_output(command, text=True)
            if "Non-2xx" in text:
                raise SystemExit(f"nginx's workers cannot read {folder}")
            return float(re.search(r"Requests/sec: *([\d.]+)", text)[1])

        yield pid, load


@contextlib.contextmanager
def memcached(folder):
    port = free_port()
    command = "memcached", "-u", "nobody", "-l", "127.0.0.1", "-p", port, "-t", "4"
    with serving(command, port) as pid:

        def load(seconds):
            command = "memcaslap", "-s", f"127.0.0.1:{port}", "-t", f"{seconds}s", "-B"
            text = subprocess.check_output(command, text=True)
            return float(re.search(r"TPS: (\d+)", text)[1])

        yield pid, load


SERVERS = {
    "redis": redis,
    "PostgreSQL": postgres,
    "PostgreSQL -C": lambda folder: postgres(folder, "-C"),
    "nginx": nginx,
    "memcached": memcached,
}


def processor_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)


@contextlib.contextmanager
def recording(pid, path, *options):
    path.unlink(missing_ok=True)
    with subprocess.Popen([*RECORD, "-o", path, "-p", str(pid), *options]) as recorder:
        try:
            yield recorder.pid
        finally:
            recorder.terminate()


def accuracy(folder, names, seconds, rounds):
    exact, default = folder / "exact.data", folder / "default.data"
    print("| Server | Overlap with exact mode, % | Stated error, % |\n|---|---|---|")
    for name in names:
        with SERVERS[name](folder) as (pid, load):
            load(SETTLING_SECONDS)  # a cache that is still filling does other work
            with recording(pid, exact, "-c", "10007"):
                load(seconds // 2)
            overlaps, errors = [], []
            for _ in range(rounds):
                with recording(pid, default):
                    load(seconds)
                overlaps.append(100 * brstack.diff(str(exact), str(default)).overlap)
                errors.append(100 * brstack.info(default).description.accuracy.error)
        print(f"| {name} | {Spread.of(overlaps)} | {Spread.of(errors)} |", flush=True)


def cost(folder, names, seconds, rounds):
    """The load and the server keep both cores busy, so the recorder's own work counts."""
    print("| Server | Throughput lost, % | Recorder's share of one core, % |\n|---|---|---|")
    for name in names:
        with SERVERS[name](folder) as (pid, load):
            losses, shares, part = [], [], max(seconds // 4, 1)
            load(1)
            before = load(part)
            for _ in range(rounds):
                with recording(pid, folder / "default.data") as recorder:
                    start = time.monotonic()
                    while time.monotonic() < start + SETTLING_SECONDS:
                        load(2)
                    start, used = time.monotonic(), processor_seconds(recorder)
                    during = load(part)
                    used = processor_seconds(recorder) - used
                    shares.append(100 * used / (time.monotonic() - start))
                after = load(part)
                losses.append(100 * (1 - during / statistics.mean((before, after))))
                before = after
        print(f"| {name} | {Spread.of(losses)} | {Spread.of(shares)} |", flush=True)


def stacks(folder, names, seconds, rounds):
    """What `-g` adds to the recorder's own work, from the moment that it has attached."""
    print("| Server | Recorder's share of one core, % | With `-g` | Whole stacks, % |")
    print("|---" * 4 + "|")
    for name in names:
        with SERVERS[name](folder) as (pid, load):
            shares, whole, path = {(): [], ("-g",): []}, [], folder / "default.data"
            load(1)
            for options in list(shares) * rounds:
                with recording(pid, path, *options) as recorder:
                    time.sleep(0.5)
                    start, used = time.monotonic(), processor_seconds(recorder)
                    while time.monotonic() < start + seconds:
                        load(2)
                    used = processor_seconds(recorder) - used
                    shares[options].append(100 * used / (time.monotonic() - start))
                if options:
                    ends = [sample.call_chain[-1] for sample in brstack.open(path)]
                    whole.append(100 - 100 * ends.count(CUT) / len(ends))
        cells = *map(Spread.of, shares.values()), f"{min(whole):.2f}"
        print(f"| {name} |", " | ".join(map(str, cells)), "|", flush=True)


JOBS = {job.__name__: job for job in (accuracy, cost, stacks)}
parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("jobs", nargs="*", default=list(JOBS))
parser.add_argument("--seconds", type=int, default=20)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--only", action="append", choices=SERVERS)
arguments = parser.parse_intermixed_args()
arguments.folder.mkdir(exist_ok=True)
for job in arguments.jobs:
    JOBS[job](
        arguments.folder.absolute(), arguments.only or SERVERS, arguments.seconds, arguments.rounds
    )
