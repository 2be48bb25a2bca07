"""Measures what a default recording costs a program, from on and off periods within one run.

    python benchmarks/burst_cost.py [SECONDS]

The program repeats one unit of work and never sleeps, so a unit in which it gave up the processor
holds a burst. That unit and the next, whose caches are still cold, are compared with the mean of
the undisturbed units on either side. The interval is a 95% bootstrap over those excesses.
"""

import itertools
import random
import statistics
import subprocess
import sys
from pathlib import Path

from pairs import BRSTACK

NEIGHBOURS = 3
seconds = sys.argv[1] if len(sys.argv) > 1 else "10"
program = Path(__file__).with_name("programs") / "units.py"
# The shell ends by printing the recorder's own processor time and peak memory.
SCRIPT = '"$@"; cut -d" " -f1 /proc/$PPID/schedstat; grep VmHWM /proc/$PPID/status'

print("| Work | Cost to the program | Recorder's own CPU | Recorder's peak MB |\n|---|---|---|---|")
for work in "zlib", "lzma", "bz2", "sqlite", "python":
    command = "sh", "-c", SCRIPT, "sh", "/usr/bin/python3", program, work, seconds
    recorder = BRSTACK, "record", "-q", "--engine=software", "-o", "/dev/null", "--"
    *lines, own_time, memory = subprocess.check_output([*recorder, *command]).splitlines()
    marks = [tuple(map(float, line.split())) for line in lines]
    times = [after[0] - before[0] for before, after in itertools.pairwise(marks)]
    stops = {
        i for i, (before, after) in enumerate(itertools.pairwise(marks)) if after[1] > before[1]
    }
    disturbed = stops | {i + 1 for i in stops if i + 1 < len(times)}
    excesses = []
    for i in sorted(disturbed):
        sides = range(i - 1, -1, -1), range(i + 1, len(times))
        calm = [
            times[k]
            for side in sides
            for k in itertools.islice((k for k in side if k not in disturbed), NEIGHBOURS)
        ]
        excesses.append(times[i] - statistics.mean(calm))
    alone = sum(times) - sum(excesses)
    costs = sorted(sum(random.choices(excesses, k=len(excesses))) / alone for _ in range(1000))
    cost = f"{sum(excesses) / alone:.2%} ({costs[25]:.2%} to {costs[974]:.2%})"
    own = f"{int(own_time) / 1e9 / sum(times):.1%} | {int(memory.split()[1]) / 1024:.0f}"
    print(f"| {work} | {cost} | {own} |", flush=True)
