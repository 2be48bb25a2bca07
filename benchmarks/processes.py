"""Measures what processes cost the recorder: stops, memory for many workers, and runtimes.

python benchmarks/processes.py FOLDER [translation] [events] [loops] [pause] [workers] [runtimes]
"""

import argparse
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import workloads
from pairs import RECORD, Spread, compare

HERE = Path(__file__).parent.absolute()
DEFAULT = [*RECORD, "-o", "out.data"]
MODES = {"exact": [*DEFAULT, "-c", "10007", "--"], "default": [*DEFAULT, "--"]}
EVENTS = {"signal": 20_000, "fork": 3000, "thread": 6000, "exec": 1000}
# Prints the longest time, in milliseconds, for which it did not run.
WATCHING_THE_CLOCK = """
import time
longest, last = 0, time.monotonic()
end = last + 3
while last < end:
    now = time.monotonic()
    longest, last = max(longest, now - last), now
print(longest * 1000)
"""
COUNTING_RECORDER = """
from brstack.cli.main import main
from brstack.engines.software.cache.code_cache import CodeCache
caches, make = [], CodeCache.__init__
CodeCache.__init__ = lambda cache, *args: caches.append(cache) or make(cache, *args)
main()
print(sum(cache.translator.block_count for cache in caches))
"""


def build_events(program, *flags):
    source = HERE / "programs/events.c"
    subprocess.run(["cc", "-O2", "-pthread", *flags, source, "-o", program], check=True)
    return program


def figure_of(command, folder, is_attached):
    """The number that a command prints, alone or with a default recorder attached throughout."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        if is_attached:
            subprocess.run([*DEFAULT, "-p", str(process.pid)], cwd=folder, check=True)
        return float(process.stdout.read())


def loops(folder, rounds):
    """Each loop runs for about five seconds."""
    program = build_events(folder / "events")
    print("| Loop of | Microseconds each, alone | Slower with bursts, % |\n|---|---|---|")
    for name, count in EVENTS.items():
        each = figure_of([program, name, str(count)], folder, False)
        command = [program, name, str(int(5e6 / each))]
        runs = [figure_of(command, folder, turn % 2) for turn in range(2 * rounds + 1)]
        losses = [200 * runs[n] / (runs[n - 1] + runs[n + 1]) - 100 for n in range(1, len(runs), 2)]
        print(f"| {name} | {runs[0]:.3g} | {Spread.of(losses)} |", flush=True)


def pause(folder, rounds):
    command = ["/usr/bin/python3", "-c", WATCHING_THE_CLOCK]
    for is_attached, label in (False, "alone"), (True, "attached"):
        pauses = [figure_of(command, folder, is_attached) for _ in range(rounds)]
        print(f"The longest pause, {label}: {Spread.of(pauses)} ms")


def events(folder, rounds):
    program, tracer = build_events(folder / "events"), build_events(folder / "tracer", "-DTRACER")
    prefixes = {"alone": [], "C tracer": [tracer], "exact": MODES["exact"]}
    print("| Microseconds each |", " | ".join(prefixes), "|\n" + "|---" * 4 + "|")
    for name, count in EVENTS.items():
        commands = [[*prefix, program, name, str(count)] for prefix in prefixes.values()]
        runs = [
            [subprocess.check_output(each, cwd=folder) for each in commands] for _ in range(rounds)
        ]
        medians = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
        print(f"| {name} |", " | ".join(f"{each:.0f}" for each in medians), "|", flush=True)


def workers(folder, rounds):
    print("| Python workers | Seconds alone | Mode | Times native | Peak MB |\n" + "|---" * 5 + "|")
    for count in 30, 300:
        command = ["/usr/bin/python3", "-c", workloads.POOL, str(count), "2000"]
        commands = {"alone": command} | {mode: each + command for mode, each in MODES.items()}
        result = compare(commands, rounds, folder)
        for mode in MODES:
            row = count, f"{result.seconds('alone').median:.2g}", mode, result.ratio(mode, "alone")
            print("|", " | ".join(map(str, row)), f"| {result.peak_mb(mode):.0f} |", flush=True)


def runtimes(folder, rounds):
    programs = HERE / "programs"
    subprocess.run(["javac", "-d", folder, programs / "Mix.java"], check=True)
    subprocess.run(["go", "build", "-o", folder / "mix", programs / "mix.go"], check=True)
    commands = {
        "JVM": ["java", "Mix", "1"],
        "Go": ["./mix", "1"],
        "Erlang": ["escript", programs / "mix.erl", "1.0"],
        "Node.js": ["node", programs / "mix.js", "1"],
    }
    print("| Runtime | Seconds alone | Exact mode |\n|---|---|---|")
    for name, command in commands.items():
        pair = {"alone": command, "exact": MODES["exact"] + command}
        outputs = {subprocess.check_output(each, cwd=folder) for each in pair.values()}
        if len(outputs) > 1:
            raise SystemExit(f"{name} gave other output when it was recorded")
        result = compare(pair, rounds, folder)
        seconds = result.seconds("alone").median
        print(f"| {name} | {seconds:.2g} | {result.ratio('exact', 'alone')} |", flush=True)


def translation(folder, rounds):
    """A compiler's second run needs no translation, so the first's extra time is all for that."""
    compiler = shlex.join(map(str, workloads.command("clang", folder)))
    script = f"TIMEFORMAT=%R; {{ time {compiler}; time {compiler}; }} 2>&1"
    recorder = sys.executable, "-c", COUNTING_RECORDER, *MODES["exact"][1:]
    costs = []
    for _ in range(rounds):
        output = subprocess.check_output([*recorder, "bash", "-c", script], cwd=folder)
        first, second, blocks = map(float, output.split())
        costs.append((first - second) / blocks * 1e6)
    print(f"{blocks:,.0f} blocks, at {Spread.of(costs)} microseconds each")


JOBS = {job.__name__: job for job in (translation, events, loops, pause, workers, runtimes)}
parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("jobs", nargs="*", default=list(JOBS))
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_intermixed_args()
arguments.folder.mkdir(exist_ok=True)
for job in arguments.jobs:
    JOBS[job](arguments.folder.absolute(), arguments.rounds)
