"""Shows how `brstack merge` scales with the number of recordings.

It makes a fleet out of one real recording. Each member holds some of its samples, with the whole
address space moved by a different amount.

    python benchmarks/merge.py clang.data
"""

import argparse
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy
from pairs import BRSTACK, Command, compare

import brstack
from brstack.formats.perf_data.writer import Writer
from brstack.model.events import Mapping
from brstack.model.runs import RunBatch


def make_fleet(source: Path, folder: Path, members: int, batches_each: int) -> list[Path]:
    with brstack.open(source) as recording:
        events = list(islice(recording.events(), 5000))
        description = recording.description
    batches = [event for event in events if isinstance(event, RunBatch) and len(event) > 100]
    side_band = [event for event in events if not isinstance(event, RunBatch)]
    chance = random.Random(0)
    paths = [folder / f"{member}.data" for member in range(members)]
    for member, path in enumerate(paths):
        shift = member << 12
        writer = Writer(path, description)
        for event in side_band:
            moved = isinstance(event, Mapping)
            writer.write(event._replace(start=event.start + shift, time=1) if moved else event)
        for batch in chance.sample(batches, batches_each):
            entries = numpy.frombuffer(batch.entries, numpy.uint64).reshape(-1, 3).copy()
            entries[:, :2] += numpy.uint64(shift)
            writer.write(RunBatch(batch.headers, entries.tobytes(), batch.chains))
        writer.close()
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--members", type=int, default=1000)
    parser.add_argument("--batches", type=int, default=2, help="for each member, about 1 MB each")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In another process, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as maker:
            sizes = arguments.members, arguments.batches
            paths = maker.submit(make_fleet, arguments.recording, folder, *sizes).result()
        counts = [arguments.members // part for part in (8, 4, 2, 1)]
        commands: dict[str, Command] = {
            str(count): [BRSTACK, "merge", "-o", folder / f"{count}.brprof", *paths[:count]]
            for count in counts
        }
        commands["one job"] = [*commands[str(counts[-1])], "--jobs", "1"]
        result = compare(commands, arguments.rounds)
        print("| Recordings | MB | Seconds | MB a second | Distinct edges | Peak MB |")
        print("|---|---|---|---|---|---|")
        for label, count in zip(commands, [*counts, counts[-1]], strict=True):
            size = sum(path.stat().st_size for path in paths[:count]) / 1e6
            seconds = result.seconds(label)
            edges = len(brstack.load_profile(folder / f"{count}.brprof").edges())
            print(
                f"| {label} | {size:.0f} | {seconds} | {size / seconds.median:.0f} | {edges} "
                f"| {result.peak_mb(label):.0f} |"
            )


if __name__ == "__main__":
    main()
