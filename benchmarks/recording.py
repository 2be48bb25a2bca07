"""Times exact mode, `trace` and `count` beside the program alone, QEMU and callgrind.

python benchmarks/recording.py FOLDER [--rounds 3] [--with exact,trace,count,qemu,callgrind]
    [NAME...]
"""

import argparse
import statistics
from pathlib import Path

import workloads
from pairs import BRSTACK, RECORD, compare

PREFIXES = {
    "exact": [*RECORD, "-c", "10007", "-o", "exact.data", "--"],
    "stacks": [*RECORD, "-g", "-c", "10007", "-o", "exact.data", "--"],
    "trace": [BRSTACK, "trace", "--engine=software", "-o", "all.trace", "--"],
    "count": [BRSTACK, "count", "--engine=software", "-o", "all.count", "--"],
    "qemu": ["qemu-x86_64"],
    "callgrind": ["valgrind", "--tool=callgrind", "--collect-jumps=yes", "--callgrind-out-file=cg"],
}

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("names", nargs="*", default=workloads.NAMES)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--scale", type=float, default=1)
parser.add_argument("--with", dest="tools", default="exact,trace,qemu")
arguments = parser.parse_intermixed_args()
folder, tools = arguments.folder.absolute(), arguments.tools.split(",")
folder.mkdir(exist_ok=True)


def tidy():
    for name in "exact.data", "all.trace", "all.count":
        (folder / name).unlink(missing_ok=True)


print("| Program | Seconds alone |", " | ".join(tools), "|")
print("|---" * (len(tools) + 2) + "|")
medians = {tool: [] for tool in tools}
for name in arguments.names:
    command = workloads.command(name, folder, arguments.scale)
    commands = {"alone": command} | {tool: PREFIXES[tool] + command for tool in tools}
    result = compare(commands, arguments.rounds, folder, tidy)
    ratios = {tool: result.ratio(tool, "alone") for tool in tools}
    for tool, ratio in ratios.items():
        medians[tool].append(ratio.median)
    row = name, f"{result.seconds('alone').median:.2g}", *map(str, ratios.values())
    print("|", " | ".join(row), "|", flush=True)
means = (f"{statistics.geometric_mean(values):.3g}" for values in medians.values())
print("| Geometric mean | |", " | ".join(means), "|")
