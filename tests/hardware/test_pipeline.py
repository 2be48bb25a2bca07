"""Records with branch stacks, put into a ring as the kernel would and taken through the engine."""

import itertools
import mmap
import re
import struct

import pytest
from support import pmu, power
from support.synthetic import mapping, stack
from support.tools import corpus, reference_perf, run

from brstack.engines.hardware.pipeline import Pipeline
from brstack.engines.hardware.ring import HEAD_OFFSET, drain
from brstack.formats.perf_data import encode
from brstack.formats.perf_data.attr import Attr
from brstack.formats.perf_data.encode_samples import SampleEncoder
from brstack.formats.perf_data.writer import Writer
from brstack.model.description import Description
from brstack.model.errors import BrstackWarning
from brstack.model.events import Mapping
from brstack.model.runs import RunBatch


class Ring:
    """The kernel's side of a ring. Its head is about to overflow."""

    def __init__(self, size):
        self.size, self.head = size, 2**64 - 3 * size - 8
        self.memory = mmap.mmap(-1, mmap.PAGESIZE + size)
        struct.pack_into("2Q", self.memory, HEAD_OFFSET, self.head, self.head)

    def put(self, record):
        (tail,) = struct.unpack_from("Q", self.memory, HEAD_OFFSET + 8)
        if (self.head - tail) % 2**64 + len(record) > self.size:
            return False
        start = mmap.PAGESIZE + self.head % self.size
        first, rest = record[: len(self.memory) - start], record[len(self.memory) - start :]
        self.memory[start : start + len(first)] = first
        self.memory[mmap.PAGESIZE : mmap.PAGESIZE + len(rest)] = rest
        self.head = (self.head + len(record)) % 2**64
        struct.pack_into("Q", self.memory, HEAD_OFFSET, self.head)
        return True


class Collector(list):
    write = list.append

    def end_round(self):
        pass

    def runs(self):
        return [run for event in self if isinstance(event, RunBatch) for run in event]


def pass_through(plan, records, sink):
    ring, pipeline = Ring(1 << 14), Pipeline(plan, None, sink, True)
    for record in records:
        if not ring.put(record):
            pipeline.round([drain(ring.memory)])
            assert ring.put(record)
    pipeline.round([drain(ring.memory)])
    pipeline.finish()


def sample(plan, batch):
    return bytes(SampleEncoder(plan.events[0].attr).encode(batch))


def kernel_records(path):
    """A perf.data's attr, and the records in it that the kernel could have written."""
    data = path.read_bytes()
    attr_size, attr_at, _, at, size = struct.unpack_from("<5Q", data, 16)
    records, end = [], at + size
    while at < end:
        kind, length = struct.unpack_from("<I2xH", data, at)
        records += [data[at : at + length]] if kind < 64 else []
        at += length
    return Attr.unpack(data[attr_at : attr_at + attr_size - 16]), records


def stacks_by_perf(path):
    text = run(reference_perf(), "script", "-f", "-i", path, "-F", "tid,ip,brstack").stdout
    return sorted(line.split() for line in text.splitlines())


@pytest.mark.filterwarnings("ignore:the kernel paused")
@pytest.mark.parametrize("words", ["any", "any,u"])
@pytest.mark.parametrize(
    "name",
    [
        "perf.data.branch-3.4",
        "perf.data.branch-4.14",
        "perf.data.branch_stack_spec",
        "propeller_sample.perfdata",
    ],
)
def test_real_records_come_out_as_perf_reads_them(tmp_path, name, words):
    original = corpus() / "perf-data" / name
    attr, records = kernel_records(original)
    plan = pmu.plan(words)
    plan = plan._replace(events=(plan.events[0]._replace(attr=attr),))
    writer = Writer(tmp_path / "perf.data", Description((plan.description,)))
    pass_through(plan, records, writer)
    writer.close()
    expected = stacks_by_perf(original)
    assert expected
    if words == "any,u":
        expected = sorted(
            [word for word in line if not re.search(r"0xffff\w{12}|^0x0/0x0/", word)]
            for line in expected
            if not re.fullmatch(r"ffff\w{12}", line[1])
        )
        shown = run(reference_perf(), "script", "--show-mmap-events", "-i", writer.output.path)
        assert not re.search(r"ffff[89a-f]\w{11}(?<!ffffffffff600000)", shown.stdout)
    assert stacks_by_perf(tmp_path / "perf.data") == expected


@pytest.mark.parametrize(("generation", "is_strict"), [(9, False), (10, False), (10, True)])
def test_every_combination_of_filters_works_on_power(tmp_path, generation, is_strict):
    program, entries = power.build(tmp_path)
    kinds = ("any", "any_call", "any_ret", "cond", "ind_call")
    on = pmu.host("ppc64le", None, f"POWER{generation}")
    for size in range(1, len(kinds) + 1):
        for words in map(",".join, itertools.combinations(kinds, size)):
            plan = pmu.plan(f"{words},u,save_type", on, pmu.power(generation, is_strict))
            attr = plan.events[0].attr
            applied = pmu.power_applies(attr.branch_sample_type, generation)
            recorded = stack(*(entries[label] for label in power.selected(applied.words)))
            code = encode.side_band(mapping(program, 0), attr, True)
            pass_through(plan, [code, sample(plan, recorded)], sink := Collector())
            assert [(entry.source, entry.type.name) for entry in sink.runs()[0].branches] == [
                (entries[label].source, power.BRANCHES[label][1]) for label in power.selected(words)
            ], words


def test_a_mapping_seen_late_on_one_cpu_comes_before_the_samples_of_another(tmp_path):
    program, entries = power.build(tmp_path)
    plan = pmu.plan("any_ret,u", pmu.host("ppc64le"), pmu.power(9))
    pipeline = Pipeline(plan, None, sink := Collector(), True)
    pipeline.round([sample(plan, stack(*entries.values(), time=20))])
    code = encode.side_band(mapping(program, 0, time=10), plan.events[0].attr, True)
    pipeline.round([sample(plan, stack(time=30)), code, sample(plan, stack(time=15))])
    pipeline.finish()
    assert isinstance(sink[0], Mapping)
    assert [(run.time, len(run.branches)) for run in sink.runs()] == [(15, 0), (20, 2), (30, 0)]


def test_an_oldest_entry_that_lost_its_source_is_left_out():
    plan = pmu.plan("any,u", pmu.host("ppc64le"), pmu.power(10))
    pass_through(plan, [sample(plan, stack((0, 16), (20, 32), (0, 48)))], sink := Collector())
    assert [entry[:2] for entry in sink.runs()[0].branches] == [(20, 32), (0, 48)]


def test_a_buffer_that_stays_empty_is_reported():
    plan = pmu.plan()
    with pytest.warns(BrstackWarning, match="every sample's branch stack is empty"):
        pass_through(plan, [sample(plan, stack())], Collector())


def test_throttling_is_reported():
    throttle = struct.pack("<I2H3Q2IQ", 5, 0, 48, 100, 1, 1, 1, 1, 100)
    with pytest.warns(BrstackWarning, match="paused sampling 3 times"):
        pass_through(pmu.plan(), [throttle] * 3, Collector())
