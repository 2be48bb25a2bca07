"""Compares a default recording's edges with exact mode's.

python benchmarks/burst_accuracy.py FOLDER [--scale 4] [--rounds 3] [NAME...]

`clang`, `g++` and `build` take a few seconds at any scale. At 4, the others take 6 to 12.
The last two columns are for each CPU-second.
"""

import argparse
import statistics
import subprocess
import warnings
from pathlib import Path

import workloads
from pairs import BRSTACK, Spread

import brstack

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("names", nargs="*", default=workloads.NAMES)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--scale", type=float, default=4)
arguments = parser.parse_intermixed_args()
folder = arguments.folder.absolute()
folder.mkdir(exist_ok=True)
warnings.simplefilter("ignore", brstack.BrstackWarning)  # the table has the errors
scratch = folder / "bursts.data"


def record(command, **options):
    scratch.unlink(missing_ok=True)
    return brstack.record(command, scratch, engine="software", stdout=subprocess.DEVNULL, **options)


def measure(command, exact):
    times = folder / "times"
    result = record(["bash", "-c", f'"$@"; times >{times}', "bash", *command])
    seconds = sum(
        60 * float(minutes) + float(rest[:-1])
        for minutes, rest in (word.split("m") for word in times.read_text().split())
    )
    branches = brstack.info(scratch).branches
    overlap = 100 * brstack.diff(str(exact), str(scratch)).overlap
    error = 100 * result.accuracy.error
    return seconds, overlap, error, branches / seconds, result.size / 1e6 / seconds


print("| Program | CPU seconds | Overlap, % | Stated error, % | Fewest branches | Most MB |")
print("|---|---|---|---|---|---|")
for name in arguments.names:
    command = workloads.command(name, folder, arguments.scale)
    exact = folder / f"{name}-{arguments.scale:g}.exact"
    if not exact.exists():
        record(command, period=round(7500 * arguments.scale) | 1)
        subprocess.run([BRSTACK, "merge", "-o", exact, scratch], check=True, capture_output=True)
    rounds = [measure(command, exact) for _ in range(arguments.rounds)]
    seconds, overlaps, errors, branches, sizes = zip(*rounds, strict=True)
    overlap = f"{Spread.of(overlaps)} | {Spread.of(errors)}"
    rates = f"{min(branches):,.0f} | {max(sizes):.1f}"
    print(f"| {name} | {statistics.median(seconds):.0f} | {overlap} | {rates} |", flush=True)
