"""Times what reads call stacks and counts, as commands and as calls, beside perf where it can.

    python benchmarks/stacks.py FOLDER --period 3001 -- clang++-19 -c big.cpp

FOLDER keeps the command's recording and count, which are made once.
"""

import argparse
import os
import subprocess
from functools import partial
from pathlib import Path

from all import time_call
from pairs import BRSTACK, RECORD, compare

PERF = os.environ.get("BRSTACK_PERF") or "perf"
# Each job's command, its Python call, and the nearest that perf has.
JOBS = {
    "functions": (
        "report --view functions -i stacks.data",
        "brstack.report('stacks.data', 'functions')",
        "report -f --stdio --no-branch-stack --no-inline -g none -s dso,sym -i stacks.data",
    ),
    # This is only the first half of perf's way: stackcollapse-perf.pl has yet to read the text.
    "folded": (
        "export folded -i stacks.data -o /dev/null",
        "brstack.export('folded', 'stacks.data', '/dev/null')",
        "script -f --no-inline -F comm,period,ip,sym -i stacks.data",
    ),
    "pprof": (
        "export pprof -i stacks.data -o /dev/null",
        "brstack.export('pprof', 'stacks.data', '/dev/null')",
        "",
    ),
    "count-functions": (
        "report --view functions -i count.brprof",
        "brstack.report('count.brprof', 'functions')",
        "",
    ),
    "count-diff": (
        "diff --fail-above 1 count.brprof count.brprof",
        "brstack.diff('count.brprof', 'count.brprof', fail_above=1)",
        "",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--period", default="3001")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("command", nargs="*")
    arguments = parser.parse_intermixed_args()
    folder = arguments.folder
    folder.mkdir(exist_ok=True)
    recorders = {
        "stacks.data": (*RECORD, "-g", "-c", arguments.period),
        "count.brprof": (BRSTACK, "count"),
    }
    for name, recorder in recorders.items():
        if not (folder / name).exists():
            words = *recorder, "-o", folder / name, "--", *arguments.command
            subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    for name in arguments.jobs:
        ours, call, theirs = JOBS[name]
        commands = {name: [BRSTACK, *ours.split()], "call": partial(time_call, call, folder)}
        if theirs:
            commands["perf"] = [PERF, *theirs.split()]
        print(compare(commands, arguments.rounds, folder), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
