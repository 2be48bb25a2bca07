"""Times commands in alternating rounds, since a shared machine's speed drifts by the minute.

As a command, it compares shell lines with the first:

    python benchmarks/pairs.py --rounds 7 'brstack script -i F' 'perf script -i F'
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

BRSTACK = os.environ.get("BRSTACK") or str(Path(sys.executable).with_name("brstack"))
RECORD = BRSTACK, "record", "--engine=software", "-q"

# A list of arguments, a line for the shell, or a function that does its own timing.
Command = Sequence[str | Path] | str | Callable[[], "Timing"]


class Timing(NamedTuple):
    """One run. Processor time and peak memory include the children that it waited for.

    The peak is that of the largest single process, and is never below the timing process's own.
    """

    seconds: float
    cpu_seconds: float
    peak_mb: float


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    def __str__(self) -> str:
        return f"{self.median:.3g} ({self.low:.3g} to {self.high:.3g})"


def time_command(command: Command, cwd: Path | None = None) -> Timing:
    """Runs a command with its output thrown away. A failure ends the benchmark."""
    if callable(command):
        return command()
    start = time.perf_counter()
    with subprocess.Popen(
        command,
        shell=isinstance(command, str),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stderr is not None
        complaints = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} gave {process.returncode}: {os.fsdecode(complaints[-2000:])}")
    return Timing(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


@contextlib.contextmanager
def busy_cores(wanted: bool = True) -> Iterator[None]:
    """Keeps a loop running for each core, for at most an hour."""
    loop = "import signal\nsignal.alarm(3600)\nwhile True: pass"
    count = len(os.sched_getaffinity(0)) * wanted
    loops = [subprocess.Popen([sys.executable, "-c", loop]) for _ in range(count)]
    try:
        yield
    finally:
        for each in loops:
            each.kill()
            each.wait()


class Comparison:
    """Each named command's timings, round by round."""

    def __init__(self, timings: Mapping[str, list[Timing]]) -> None:
        self.timings = timings

    def seconds(self, name: str) -> Spread:
        return Spread.of([timing.seconds for timing in self.timings[name]])

    def cpu_seconds(self, name: str) -> Spread:
        return Spread.of([timing.cpu_seconds for timing in self.timings[name]])

    def peak_mb(self, name: str) -> float:
        return max(timing.peak_mb for timing in self.timings[name])

    def ratio(self, name: str, base: str) -> Spread:
        """How many times as long `name` took as `base`, within each round."""
        pairs = zip(self.timings[name], self.timings[base], strict=True)
        return Spread.of([ours.seconds / theirs.seconds for ours, theirs in pairs])

    def __str__(self) -> str:
        """A Markdown table, with ratios to the first command."""
        base = next(iter(self.timings))
        lines = [f"| Command | Seconds | Ratio to {base} | Peak MB |", "|---|---|---|---|"]
        lines += [
            f"| {name} | {self.seconds(name)} | {self.ratio(name, base)} "
            f"| {self.peak_mb(name):.0f} |"
            for name in self.timings
        ]
        return "\n".join(lines)


def compare(
    commands: Mapping[str, Command],
    rounds: int = 5,
    cwd: Path | None = None,
    prepare: Callable[[], object] | None = None,
) -> Comparison:
    """Runs every command once a round, reversing the order each time. `prepare` is untimed."""
    timings: dict[str, list[Timing]] = {name: [] for name in commands}
    order = list(commands)
    for _ in range(rounds):
        for name in order:
            if prepare:
                prepare()
            timings[name].append(time_command(commands[name], cwd))
        order.reverse()
    return Comparison(timings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare shell commands with the first.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("commands", nargs="+")
    arguments = parser.parse_args()
    print(compare({line: line for line in arguments.commands}, arguments.rounds))
