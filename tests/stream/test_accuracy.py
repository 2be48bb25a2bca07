"""The stated sampling error, against the true one of simulated programs."""

import numpy
import pytest

import brstack
from brstack.formats.perf_data.rotation import RotatingWriter, SwitchRule
from brstack.model.branch import Branch
from brstack.model.description import Accuracy, Description
from brstack.model.runs import Run, RunBatch
from brstack.stream.accuracy import AccuracyMeter


def samples(edges, base=0x400000):
    branches = [
        Branch(base + 16 * edge, base + 16 * edge + 7 + edge, 0) for edge in map(int, edges)
    ]
    return RunBatch.from_runs(
        Run(branches=tuple(branches[at : at + 32])) for at in range(0, len(branches), 32)
    )


@pytest.mark.parametrize("bursts", [30, 300])
@pytest.mark.parametrize("functions", [20, 300, 3000])
def test_the_error_of_bursts_that_each_see_a_few_functions(functions, bursts):
    """A function has ten edges, and its share follows Zipf's law. Each process lies elsewhere."""
    random = numpy.random.default_rng(1)
    shares = 1 / numpy.arange(1, functions + 1)
    shares /= shares.sum()
    stated, true = [], []
    for _ in range(6):
        meter, seen = AccuracyMeter(), numpy.zeros(functions)
        for _ in range(bursts):
            meter.start_round()
            visited = random.choice(functions, 3, p=shares)
            numpy.add.at(seen, visited, 1)
            edges = [10 * function + edge for function in visited for edge in range(10)]
            meter.add(samples(edges * 2, base=int(random.integers(1 << 30)) << 12))
        stated.append(meter.accuracy().error)
        true.append(1 - numpy.minimum(seen / seen.sum(), shares).sum())
    assert numpy.mean(stated) == pytest.approx(numpy.mean(true), rel=0.2)


def test_phases_that_bursts_cover_evenly_are_no_error():
    meter = AccuracyMeter()
    for burst in range(400):
        meter.start_round()
        meter.add_time(3), meter.add_time(1, "it slept")
        meter.add(samples([burst // 100] * 32))
    assert meter.accuracy() == (0, 0.25)


@pytest.mark.parametrize(("coverage", "share"), [(0.75, 0.5), (1, 0), (32, 0)])
def test_the_more_of_the_branches_that_are_sampled_the_less_the_error(coverage, share):
    batch = samples(numpy.random.default_rng(1).integers(100, size=3200))
    sparse, dense = AccuracyMeter(), AccuracyMeter(coverage)
    sparse.add(batch), dense.add(batch)
    assert sparse.accuracy().error > 0.03
    assert dense.accuracy() == (pytest.approx(share * sparse.accuracy().error), None)


def test_each_file_of_a_recording_states_its_own(tmp_path):
    meter = AccuracyMeter()
    writer = RotatingWriter(tmp_path / "a", Description(), SwitchRule(signal=True), meter=meter)
    for unsampled in 1, 3:
        for _ in range(4):
            meter.start_round()
            meter.add_time(1), meter.add_time(unsampled, f"of cause {unsampled}")
            writer.write(samples([unsampled] * 32))
        writer.switch()
        writer.end_round()
    writer.close()
    stated = [brstack.info(path).description.accuracy for path in writer.paths]
    assert stated == [Accuracy(0, 0.5), Accuracy(0, 0.75), Accuracy(None, None)]
    assert (meter.times, meter.main_cause) == ((16, 24), "of cause 3")
    assert "0.0%, 50.0% of the processor time not sampled" in str(brstack.info(writer.paths[0]))
