"""Times `brstack script` beside perf's, and the Python API, on the recordings given.

python benchmarks/script.py --perf /usr/bin/perf --perf "$BRSTACK_PERF" loop.data clang.data
"""

import argparse
import time
from functools import partial
from pathlib import Path

from pairs import BRSTACK, Command, Spread, compare

import brstack


def warm(path: Path) -> None:
    """Brings a file into the page cache, from which a machine may drop it within minutes."""
    with path.open("rb") as file:
        while file.read(1 << 20):
            pass


def entries_a_second(path: Path) -> float:
    warm(path)
    start = time.perf_counter()
    with brstack.open(path) as recording:
        entries = sum(len(batch.branches) for batch in recording.batches())
    return entries / (time.perf_counter() - start)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recordings", nargs="+", type=Path)
parser.add_argument("--perf", action="append", default=[], help="a perf to compare with")
parser.add_argument("--fields", nargs="*", default=["brstack", "brstacksym"])
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()

for path in arguments.recordings:
    for fields in arguments.fields:
        options: list[str | Path] = ["script", "-f", "-F", fields, "-i", path]
        commands: dict[str, Command] = {"brstack": [BRSTACK, *options]}
        commands |= {perf: [perf, *options] for perf in arguments.perf}
        print(f"\n{path.name}, {path.stat().st_size / 1e6:.0f} MB, -F {fields}\n")
        print(compare(commands, arguments.rounds, prepare=partial(warm, path)), flush=True)

# These come last, since a command's peak memory is never reported below this process's.
for path in arguments.recordings:
    rates = Spread.of([entries_a_second(path) / 1e6 for _ in range(max(arguments.rounds, 3))])
    print(f"\n{path.name}: {rates} million entries a second through the API")
