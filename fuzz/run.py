"""Fuzzes brstack's parsers through its commands. fuzz/README.md says how to use it."""

import argparse
import os
import sys
import time
from pathlib import Path

import sanitizer
import seeds
from campaign import Campaign
from targets import TARGETS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("targets", nargs="*", metavar="TARGET", help=f"default: all of {', '.join(TARGETS)}")
    add("--seconds", type=float, default=60, help="for each target (default: 60)")
    add("--cases", type=int, default=sys.maxsize, help="at most this many for each target")
    add("--first", type=int, default=time.time_ns() // 1000, help="the first case's number")
    add("--work", type=Path, default=sanitizer.ROOT / "build" / "fuzz", help="default: build/fuzz")
    add("--plain", action="store_true", help="without AddressSanitizer")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(unknown)}")
    work = arguments.work.resolve()
    seeds.make(work / "seeds")
    if not arguments.plain:
        environment = sanitizer.build(work / "src")
        os.execve(sys.executable, [sys.executable, *sys.argv, "--plain"], os.environ | environment)
    faults = 0
    for name in arguments.targets or TARGETS:
        campaign = Campaign(name, work)
        campaign.run(arguments.first, arguments.cases, arguments.seconds)
        print(campaign.summary(), flush=True)
        faults += len(campaign.faults)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
