"""Compares a default recording's edges with exact mode's, on runs of ten seconds or more.

python benchmarks/burst_accuracy.py FOLDER [NAME...]
"""

import os
import subprocess
import sys
from pathlib import Path

import workloads
from pairs import BRSTACK

import brstack

folder = Path(sys.argv[1]).absolute()
folder.mkdir(exist_ok=True)
scratch = folder / "bursts.data"


def record(command, **options):
    scratch.unlink(missing_ok=True)
    brstack.record(command, scratch, engine="software", stdout=subprocess.DEVNULL, **options)


print("| Program | CPU seconds | Overlap | Branches per CPU-second | MB per CPU-second |")
print("|---|---|---|---|---|")
for name in sys.argv[2:] or workloads.NAMES:
    command = workloads.command(name, folder, 4)
    exact = folder / f"{name}.exact"
    if not exact.exists():
        record(command, period=30011)
        subprocess.run([BRSTACK, "merge", "-o", exact, scratch], check=True, capture_output=True)
    times = folder / "times"
    record(["bash", "-c", f'"$@"; times >{times}', "bash", *command])
    seconds = sum(
        60 * float(minutes) + float(rest[:-1])
        for minutes, rest in (word.split("m") for word in times.read_text().split())
    )
    with brstack.open(scratch) as recording:
        branches = sum(batch.entry_count for batch in recording.batches())
    overlap = brstack.diff(str(exact), str(scratch)).overlap
    rates = f"{branches / seconds:,.0f} | {os.path.getsize(scratch) / 1e6 / seconds:.1f}"
    print(f"| {name} | {seconds:.0f} | {overlap:.1%} | {rates} |", flush=True)
