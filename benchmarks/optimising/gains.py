"""What each profile gains on Lua, SQLite and CPython, trained and timed on different inputs.

    python benchmarks/optimising/gains.py WORK build --lua DIR --sqlite DIR --cpython DIR
    python benchmarks/optimising/gains.py WORK time --seconds 600
    python benchmarks/optimising/gains.py WORK training
    python benchmarks/optimising/gains.py WORK converting

The folders hold Lua 5.4's sources, SQLite's amalgamation and CPython 3.11's tree. `build` keeps the
files that WORK already has, and `time` adds to the rounds already there, so both can be run in
pieces. `training` times BOLT's instrumented binary against `brstack count`. `converting` times
`export gcc` against create_gcov, once `build --variants few_samples many_samples` has been run.
"""

import argparse
import hashlib
import json
import math
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from programs import PROGRAMS, time_command
from variants import BRSTACK, Variants

from pairs import compare  # isort: skip


class Variant(NamedTuple):
    title: str
    # The build with no profile, and the instrumented one that this is held against.
    base: str
    rival: str = ""


VARIANTS = {
    "bolt_instrumented": Variant("BOLT, instrumented", "clang"),
    "bolt_brstack": Variant("BOLT, `optimize`", "clang", "bolt_instrumented"),
    "gcc_pgo": Variant("GCC, instrumented", "gcc"),
    "gcc_brstack": Variant("GCC, `export gcc`", "gcc", "gcc_pgo"),
    "clang_pgo": Variant("Clang, instrumented", "clang"),
    "clang_brstack": Variant("Clang, `export llvm`", "clang", "clang_pgo"),
    "clang_contexts": Variant("Clang, `export llvm-contexts`", "clang", "clang_pgo"),
}
# The most points either way. BOLT's two builds are closer, so their difference needs more rounds.
WIDEST, WIDEST_FOR_BOLT = 1.5, 0.5
FEWEST_ROUNDS = 30


class Interval(NamedTuple):
    """A median, with its 95% confidence interval from the order statistics."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: list[float]) -> "Interval":
        values = sorted(values)
        rank = max(0, math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1)
        return cls(statistics.median(values), values[rank], values[-1 - rank])

    @property
    def reach(self) -> float:
        return max(self.median - self.low, self.high - self.median)

    def __str__(self) -> str:
        return f"{self.median:+.1f} ({self.low:+.1f} to {self.high:+.1f})"


class Rounds:
    """One program's timings. A round runs a plain build and some of its variants, shuffled."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._log = folder, folder / "rounds.jsonl"
        self.built = [name for name in VARIANTS if (folder / name).exists()]
        names = {*self.built, *(VARIANTS[name].base for name in self.built)}
        commands = (["sh", "timed", f"./{name}"] for name in names)
        if len({subprocess.check_output(command, cwd=folder) for command in commands}) > 1:
            raise SystemExit(f"the builds in {folder} give different answers")
        # Times are kept by content, so those of a binary that was built again no longer count.
        self._keys = {n: hashlib.sha1((folder / n).read_bytes()).hexdigest() for n in names}
        self._log.touch()
        self._rounds = [json.loads(line) for line in self._log.read_text().splitlines()]

    def points(self, name: str, other: str) -> list[float]:
        """In each round, the difference as a share of the plain build's time."""
        ours, theirs, base = (self._keys[n] for n in (name, other, VARIANTS[name].base))
        whole = (times for times in self._rounds if {ours, theirs, base} <= times.keys())
        return [100 * (times[ours] - times[theirs]) / times[base] for times in whole]

    def wanted(self) -> list[tuple[float, set[str]]]:
        """How many times too wide each interval is, and the builds that it compares."""
        found = []
        for name in self.built:
            _, base, rival = VARIANTS[name]
            for other in base, *[rival] * (rival in self.built):
                points = self.points(name, other)
                widest = WIDEST_FOR_BOLT if other == "bolt_instrumented" else WIDEST
                excess = Interval.of(points).reach / widest if points[FEWEST_ROUNDS:] else math.inf
                if excess > 1:
                    found.append((excess, {name, other, base}))
        return found

    def add(self, names: set[str]) -> None:
        times = {}
        # A file's place in memory changes its speed, so each round has new copies.
        with tempfile.TemporaryDirectory(dir=self.folder) as copies:
            order = random.sample(sorted(names), len(names))
            paths = [
                shutil.copy(self.folder / name, f"{copies}/{n}") for n, name in enumerate(order)
            ]
            for name, path in zip(order, paths, strict=True):
                timing = time_command(["sh", "timed", path], self.folder)
                times[self._keys[name]] = timing.cpu_seconds
        self._rounds.append(times)
        with open(self._log, "a") as log:
            log.write(json.dumps(times) + "\n")

    def report(self) -> None:
        print(f"\n{self.folder.name}\n")
        print("| Profile | CPU time, % | Points from instrumented | Share of its gain | Rounds |")
        print("|---|---|---|---|---|")
        for name in self.built:
            title, base, rival = VARIANTS[name]
            if not (points := self.points(name, base)):
                continue
            gain, gap, share = Interval.of(points), "", ""
            if rival in self.built and self.points(name, rival):
                gap = str(Interval.of(self.points(name, rival)))
                share = f"{gain.median / statistics.median(self.points(rival, base)):.0%}"
            print(f"| {title} | {gain} | {gap} | {share} | {len(points)} |")


def narrow(programs: list[Rounds], deadline: float) -> None:
    """Spends each round where an interval is furthest from narrow enough."""
    while time.monotonic() < deadline:
        wanted = [(excess, names, each) for each in programs for excess, names in each.wanted()]
        if not wanted:
            return
        _, widest, rounds = max(wanted, key=lambda want: want[0])
        base = widest & {"gcc", "clang"}
        rounds.add(set().union(*(n for _, n, each in wanted if each is rounds and base <= n)))


def time_training(folder: Path, rounds: int) -> None:
    train = "sh", "train"
    commands = {
        "brstack count": [BRSTACK, "count", "-o", "training_counts", "--", *train, "./clang"],
        "BOLT's instrumentation": [*train, "./bolt_counting"],
        "alone": [*train, "./clang"],
    }
    print(f"\n{folder.name}\n\n{compare(commands, rounds, folder)}", flush=True)


def time_converting(recording: Path, rounds: int) -> None:
    binary = "--binary=old_gcc"
    commands = {
        "export gcc": [BRSTACK, "export", "gcc", binary, "-i", recording, "-o", "ours.afdo"],
        "create_gcov": ["create_gcov", binary, f"--profile={recording}", "--gcov=theirs.afdo"],
    }
    title = f"{recording.parent.name}, {recording.stat().st_size / 1e6:.0f} MB"
    print(f"\n{title}\n\n{compare(commands, rounds, recording.parent)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path)
    steps = parser.add_subparsers(dest="step", required=True)
    building, timing = steps.add_parser("build"), steps.add_parser("time")
    building.add_argument("--variants", nargs="+", default=list(VARIANTS))
    for name in PROGRAMS:
        building.add_argument(f"--{name}", type=Path, metavar="DIR")
    timing.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    timing.add_argument("--jobs", type=int, default=1, help="how many rounds run at once")
    for step in "training", "converting":
        steps.add_parser(step).add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folders = [arguments.work.resolve() / name for name in PROGRAMS]
    if arguments.step == "build":
        for folder in folders:
            if source := getattr(arguments, folder.name):
                folder.mkdir(parents=True, exist_ok=True)
                program = PROGRAMS[folder.name](folder, source.resolve())
                program.write_inputs()
                for name in arguments.variants:
                    if name in VARIANTS:
                        Variants(program).make(VARIANTS[name].base)
                    Variants(program).make(name)
    elif arguments.step == "training":
        for folder in folders:
            if (folder / "bolt_counting").exists():
                time_training(folder, arguments.rounds)
    elif arguments.step == "converting":
        for folder in folders:
            for recording in sorted(folder.glob("*_samples")):
                time_converting(recording, arguments.rounds)
    else:
        deadline = time.monotonic() + arguments.seconds
        programs = [Rounds(folder) for folder in folders if folder.exists()]
        with ThreadPoolExecutor(arguments.jobs) as pool:
            list(pool.map(lambda _: narrow(programs, deadline), range(arguments.jobs)))
        for each in programs:
            each.report()


if __name__ == "__main__":
    main()
