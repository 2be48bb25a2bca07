"""Times every command and its Python call, beside their peers, on five programs at three sizes.

    python benchmarks/all.py FOLDER
    python benchmarks/all.py FOLDER 'script-*' report --subjects clang --sizes large,tenfold
    python benchmarks/all.py FOLDER --rounds 0

FOLDER keeps the inputs (25 GB in all) and the latest result of each case, so a long run can be
split into short ones. With no rounds, it prints the results that it has.
"""

import argparse
import json
import shutil
import sys
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from pairs import Command, Comparison, Timing, compare, time_command
from suite.inputs import SIZES, SUBJECTS, Inputs, files_in
from suite.jobs import JOBS, Case

WAYS = ("command", "call", "peers")
HEADING = (
    "| Job | Subject | Size | Work | Command, s | Call, s | CPU, s | Work a second | Peak MB "
    "| Growth | Peers' time over the command's |\n" + "|---" * 11 + "|"
)
# A program that makes such calls has started already, and has imported the API and NumPy.
TIMED_CALL = """import time, numpy, brstack
[getattr(brstack, name) for name in brstack.__all__]
start = time.perf_counter()
{}
print(time.perf_counter() - start, file=open("seconds", "w"))"""


def time_call(call: str, scratch: Path) -> Timing:
    timing = time_command([sys.executable, "-c", TIMED_CALL.format(call)], scratch)
    return timing._replace(seconds=float((scratch / "seconds").read_text()))


def prepare(source: Path | None, scratch: Path) -> None:
    """Brings the input into the page cache, from which a machine may drop it within minutes."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, files_in(source) if source else ()):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def measure(case: Case, ways: list[str], rounds: int, scratch: Path) -> dict[str, list[Timing]]:
    commands: dict[str, Command] = {}
    if case.command and "command" in ways:
        commands["command"] = case.command
    if case.call and "call" in ways:
        commands["call"] = partial(time_call, case.call, scratch)
    if "peers" in ways:
        commands |= case.peers
    return dict(compare(commands, rounds, scratch, partial(prepare, case.source, scratch)).timings)


class Results:
    """Each case's latest timings, in a file of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def save(self, key: tuple[str, ...], case: Case, timings: dict[str, list[Timing]]) -> None:
        if timings:
            self._path(key).write_text(json.dumps([case.work, case.unit, timings]))

    def row(self, key: tuple[str, ...]) -> str | None:
        """Growth is the time for a unit of work, over that at the size before."""
        if not self._path(key).exists():
            return None
        work, unit, result, ours = self._load(key)
        seconds, growth, large = result.seconds(ours[0]).median, "", (*key[:2], "large")
        if key[2] == "tenfold" and self._path(large).exists():
            less, _, before, ways = self._load(large)
            growth = f"{seconds / work / (before.seconds(ways[0]).median / less):.2f}"
        peers = [name for name in result.timings if name not in ours]
        cells = (
            *key,
            f"{work:.4g} {unit}",
            *(str(result.seconds(way)) if way in ours else "" for way in WAYS[:2]),
            f"{result.cpu_seconds(ours[0]).median:.3g}",
            f"{work / seconds:.4g}",
            f"{result.peak_mb(ours[0]):.0f}",
            growth,
            "; ".join(f"{peer} {result.ratio(peer, ours[0])}" for peer in peers),
        )
        return f"| {' | '.join(cells)} |"

    def _path(self, key: tuple[str, ...]) -> Path:
        return self._folder / ".".join((*key, "json"))

    def _load(self, key: tuple[str, ...]) -> tuple[float, str, Comparison, list[str]]:
        work, unit, saved = json.loads(self._path(key).read_text())
        timings = {name: [Timing(*each) for each in saved[name]] for name in saved}
        return work, unit, Comparison(timings), [way for way in WAYS if way in timings]


def choice_of(known: tuple[str, ...]) -> dict[str, object]:
    def parse(text: str) -> list[str]:
        if set(text.split(",")) - set(known):
            raise ValueError(text)
        return text.split(",")

    return {"type": parse, "default": known, "metavar": ",".join(known)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("jobs", nargs="*", default=["*"], help=f"patterns for {', '.join(JOBS)}")
    parser.add_argument("--subjects", **choice_of(SUBJECTS))
    parser.add_argument("--sizes", **choice_of(SIZES))
    parser.add_argument("--ways", **choice_of(WAYS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prepare", action="store_true", help="only make the inputs")
    arguments = parser.parse_intermixed_args()
    results = Results(arguments.folder / "results")
    keys = [
        (name, subject, size)
        for name, job in JOBS.items()
        if any(fnmatch(name, pattern) for pattern in arguments.jobs)
        for subject in job.subjects
        if subject in arguments.subjects
        for size in job.sizes
        if size in arguments.sizes
    ]
    if not keys:
        parser.error("no case matches")
    print(HEADING)
    failures = []
    for key in keys:
        try:
            if arguments.rounds:
                case = JOBS[key[0]].case(Inputs(arguments.folder, *key[1:]))
                rounds, scratch = arguments.rounds, arguments.folder / "scratch"
                if not arguments.prepare:
                    results.save(key, case, measure(case, arguments.ways, rounds, scratch))
        except SystemExit as failure:
            failures.append(f"{' '.join(key)}: {failure}")
            continue
        if not arguments.prepare and (row := results.row(key)):
            print(row, flush=True)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
