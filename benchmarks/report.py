"""Times `brstack report` beside perf's, on the recordings given.

python benchmarks/report.py --perf /usr/bin/perf --perf "$BRSTACK_PERF" loop.data clang.data
"""

import argparse
from pathlib import Path

from pairs import BRSTACK, Command, compare

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recordings", nargs="+", type=Path)
parser.add_argument("--perf", action="append", default=[], help="a perf to compare with")
parser.add_argument("--views", nargs="*", default=[], help="other views to time as well")
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()

for path in arguments.recordings:
    commands: dict[str, Command] = {"brstack": [BRSTACK, "report", "-i", path]}
    commands |= {view: [BRSTACK, "report", "-i", path, "--view", view] for view in arguments.views}
    commands |= {
        perf: [perf, "report", "-b", "--stdio", "-f", "-i", path] for perf in arguments.perf
    }
    print(f"\n{path.name}, {path.stat().st_size / 1e6:.0f} MB\n")
    print(compare(commands, arguments.rounds), flush=True)
