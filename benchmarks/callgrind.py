"""Times `count`, and `trace` with `export callgrind`, beside Valgrind's Callgrind."""

import argparse
from pathlib import Path

import workloads
from pairs import BRSTACK, Spread, compare

COLUMNS = "Program", "Alone, s", "Callgrind, s", "`count`, s", "`trace`, s", "`export`, s"
COLUMNS += "`count`, times as fast", "To a file, times as fast"


def row(name: str, folder: Path, scale: float, rounds: int) -> list[object]:
    command = workloads.command(name, folder, scale)
    valgrind = "valgrind", "--tool=callgrind", "--trace-children=yes"
    commands = {
        "alone": command,
        "callgrind": [*valgrind, "--callgrind-out-file=theirs.out", *command],
        "count": [BRSTACK, "count", "-o", "t.count", "--", *command],
        "trace": [BRSTACK, "trace", "-q", "-o", "t.trace", "--", *command],
        "export": [BRSTACK, "export", "callgrind", "-i", "t.trace", "-o", "ours.out"],
    }
    # `compare` reverses the order in every second round, and the export needs the trace.
    times = [
        {key: each.seconds(key).median for key in commands}
        for each in (compare(commands, 1, folder) for _ in range(rounds))
    ]
    (folder / "t.trace").unlink()
    seconds = [f"{Spread.of([each[key] for each in times]).median:.3g}" for key in commands]
    ratios = [each["callgrind"] / (each["trace"] + each["export"]) for each in times]
    counting = [each["callgrind"] / each["count"] for each in times]
    return [name, *seconds, Spread.of(counting), Spread.of(ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=workloads.NAMES)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for name in arguments.names:
        cells = row(name, folder, arguments.scale, arguments.rounds)
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
