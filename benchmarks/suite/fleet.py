"""Makes a fleet out of one recording: `python fleet.py RECORDING FOLDER MEMBERS`.

Each member holds some of its samples, with the whole address space moved by a different amount.
"""

import random
import sys
from itertools import islice
from pathlib import Path

import numpy

import brstack
from brstack.formats.perf_data.writer import Writer
from brstack.model.events import Mapping
from brstack.model.runs import RunBatch

SAMPLES_EACH = 700

source, folder, members = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
with brstack.open(source) as recording:
    events = list(islice(recording.events(), 5000))
    description = recording.description
batches = [event for event in events if isinstance(event, RunBatch)]
side_band = [event for event in events if not isinstance(event, RunBatch)]
chance = random.Random(0)
folder.mkdir()
for member in range(members):
    shift = member << 12
    writer = Writer(folder / f"{member}.data", description)
    for event in side_band:
        moved = isinstance(event, Mapping)
        writer.write(event._replace(start=event.start + shift, time=1) if moved else event)
    samples = 0
    while samples < SAMPLES_EACH:
        batch = chance.choice(batches)
        entries = numpy.frombuffer(batch.entries, numpy.uint64).reshape(-1, 3).copy()
        entries[:, :2] += numpy.uint64(shift)
        writer.write(RunBatch(batch.headers, entries.tobytes(), batch.chains))
        samples += len(batch)
    writer.close()
