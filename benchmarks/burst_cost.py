"""Measures what a default recording costs a program, from on and off periods within one run.

    python benchmarks/burst_cost.py [SECONDS [WORK...]]

The program repeats one small unit of work, and notes the time after each. The work done
in a window around each burst is compared with that in the quiet time just before and after. The
interval is a 95% bootstrap over the bursts.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
from pairs import BRSTACK

import brstack

# The edges of the windows, in seconds from the start of a burst.
EDGES = numpy.array([-6.5e-3, -2.5e-3, 4e-3, 8e-3])
seconds = sys.argv[1] if len(sys.argv) > 1 else "10"
program = Path(__file__).with_name("programs") / "units.py"
# The shell ends by printing the recorder's own processor time and peak memory.
SCRIPT = '"$@"; cut -d" " -f1 /proc/$PPID/schedstat; grep VmHWM /proc/$PPID/status'


def measure(work, output):
    command = "sh", "-c", SCRIPT, "sh", "/usr/bin/python3", program, work, seconds
    recorder = BRSTACK, "record", "-q", "--engine=software", "-o", output, "--"
    *lines, own_time, memory = subprocess.check_output([*recorder, *command]).splitlines()
    marks = numpy.array(lines, float)
    with brstack.open(output) as recording:
        times = numpy.concatenate([batch.runs["time"] / 1e9 for batch in recording.batches()])
    bursts = times[numpy.diff(times, prepend=0) > EDGES[-1]]
    bursts = bursts[(bursts + EDGES[0] > marks[0]) & (bursts + EDGES[-1] < marks[-1])]
    done = numpy.diff(numpy.interp(bursts[:, None] + EDGES, marks, range(len(marks))))
    before, during, after = numpy.diff(EDGES)
    duration = marks[-1] - marks[0]

    def cost(rows):
        pace = (rows[:, 0] + rows[:, 2]).sum() / (before + after)
        lost = (during - rows[:, 1].sum() / pace) * len(rows)
        return lost / (duration - lost)

    random = numpy.random.default_rng(0)
    low, high = numpy.percentile(
        [cost(random.choice(done, len(done))) for _ in range(1000)], [2.5, 97.5]
    )
    own = f"{int(own_time) / 1e9 / duration:.1%} | {int(memory.split()[1]) / 1024:.0f}"
    return f"{len(bursts)} | {cost(done):.2%} ({low:.2%} to {high:.2%}) | {own}"


print("| Work | Bursts | Cost to the program | Recorder's own CPU | Recorder's peak MB |")
print("|---|---|---|---|---|")
for work in sys.argv[2:] or ("zlib", "lzma", "bz2", "sqlite", "python"):
    with tempfile.TemporaryDirectory() as folder:
        print(f"| {work} | {measure(work, f'{folder}/perf.data')} |", flush=True)
