"""The variants of perf.data, and damage to it."""

import gzip
import os
import random
import signal
import sys
import warnings

import pytest
import zstandard
from support import perf_data
from support.perf_data import Builder
from support.tools import brstack as command
from support.tools import corpus, reference_perf, run

import brstack
from brstack import Branch, BranchType, BrstackError, BrstackWarning
from brstack.formats.perf_data import walk

pytestmark = pytest.mark.filterwarnings("error")
B = Builder()


def times(path):
    with brstack.open(path) as recording:
        return [each.time for each in recording]


@pytest.mark.parametrize("form", ["file", "pipe"])
@pytest.mark.parametrize("attr_size", [80, 104, 136, 512])
def test_unknown_records_and_any_attr_size(saved, form, attr_size):
    b = Builder(attr_size=attr_size)
    unknown = [b.record(kind, bytes(24)) for kind in (15, 19, 63, 79, 32769)]
    trace = b.record(71, b.words(24, 0, 0, 0, 0)) + b"\xff" * 24
    assert times(saved(getattr(b, form)(b.sample(1), *unknown, trace, b.sample(2)))) == [1, 2]


@pytest.mark.parametrize("kind", [81, 83])
def test_compressed_records_may_split_a_sample(saved, kind):
    data = b"".join(B.sample(time) for time in range(1, 200))
    stream, records = zstandard.ZstdCompressor().compressobj(), []
    for at in range(0, len(data), 1001):
        part = stream.compress(data[at : at + 1001]) + stream.flush(
            zstandard.COMPRESSOBJ_FLUSH_BLOCK
        )
        padded = B.words(len(part)) + part + bytes(-len(part) % 8)
        records.append(B.record(kind, part if kind == 81 else padded))
    assert times(saved(B.file(*records))) == list(range(1, 200))


def test_big_endian_prints_as_in_perf(saved):
    b = Builder(">")
    flags = 1 << 63 | 1 << 61 | 777 << 44 | 5 << 40
    path = saved(b.file(b.sample(5, [(2**63 + 1, 0x20, flags)])))
    (only,) = brstack.open(path)
    (branch,) = only.branches
    assert (only.pid, only.tid, only.time, branch.source) == (7, 8, 5, 2**63 + 1)
    assert (branch.type, branch.cycles, branch.mispredicted) == (BranchType.IND_CALL, 777, True)
    options = "script", "-F", "pid,tid,brstack", "-i", path
    assert command(*options).stdout == run(reference_perf(), *options).stdout


def test_hw_index_counters_raw_data_and_call_chain(saved):
    fields = perf_data.USUAL | perf_data.CALLCHAIN | perf_data.RAW
    b = Builder(fields=fields, branches=perf_data.ANY | perf_data.HW_INDEX | perf_data.COUNTERS)
    before = b.words(2, 0xA, 0xB) + b.pack("I", 12) + bytes(12)
    sample = b.sample(1, [(3, 4, 0), (1, 2, 0)], before, b.words(9), b.words(22, 11))
    (batch,) = brstack.open(saved(b.file(sample))).batches()
    (only,) = batch
    assert (only.hw_index, only.call_chain) == (9, (0xA, 0xB))
    assert only.branches == (Branch(1, 2, 0), Branch(3, 4, 0))
    assert bytes(batch.counters) == b.words(11, 22)


def test_call_stack_mode_prints_as_in_perf(saved):
    b = Builder(fields=perf_data.USUAL | perf_data.CALLCHAIN, branches=perf_data.CALL_STACK | 1)
    chain = b.words(4, 2**64 - 128, 2**64 - 2**20, 2**64 - 512, 0x99)
    path = saved(b.file(b.sample(1, [(0x30, 0x40, 0), (0x10, 0x20, 0)], chain)))
    options = "script", "-F", "ip,brstack", "-i", path
    assert command(*options).stdout == run(reference_perf(), *options).stdout
    assert not next(iter(brstack.open(path))).contiguous


@pytest.mark.parametrize("rounds", [True, False])
def test_time_order(saved, rounds):
    records = []
    for start in range(1, 90_000, 300):
        for cpu in range(3):
            records += (B.sample(time) for time in range(start + cpu, start + 300, 3))
        records += [B.round()] * rounds
    assert times(saved(B.file(*records))) == list(range(1, 90_001))


def test_a_stream_too_disordered_for_memory_loses_nothing(saved, monkeypatch):
    monkeypatch.setattr(walk, "_MOST_BYTES", 1000)
    data = gzip.compress(B.pipe(*(B.sample(time) for time in range(40_000, 0, -1))))
    with pytest.warns(BrstackWarning, match="time order"):
        assert sorted(times(saved(data))) == list(range(1, 40_001))


@pytest.mark.parametrize(
    "options",
    [["--threads"], ["--threads", "-z"], ["-g", "-z"], ["-e", "{cpu-clock,task-clock}:S"]],
)
def test_what_perf_records_here(tmp_path, options):
    perf, path = reference_perf(), tmp_path / "out"
    work = "for n in 1 2; do head -c 8M /dev/zero | md5sum & done; wait"
    event = [] if "-e" in options else ["-e", "cpu-clock"]
    if run(
        perf, "record", "-N", *event, *options, "-o", path, "sh", "-c", work, check=False
    ).returncode:
        pytest.skip("perf cannot record here")
    script = "script", "-F", "comm,tid,time,period,event,ip", "--ns", "-G", "-i", path
    ours = command(*script)
    assert ours.stdout and (ours.stdout, ours.stderr) == (run(perf, *script).stdout, "")


@pytest.mark.parametrize("form", ["file", "pipe"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress])
def test_standard_input(form, pack):
    data = pack(getattr(B, form)(B.sample(2), B.sample(1, [(1, 2, 2)])))
    done = command("script", "-F", "brstack", input=data, text=False)
    assert done.stdout == b" 0x1/0x2/P/-/-/0//- \n 0x10/0x20/-/-/-/0//- \n"


@pytest.mark.parametrize("form", ["file", "pipe"])
def test_a_cut_file_gives_its_whole_samples_and_the_offset(saved, form):
    data = getattr(B, form)(*map(B.sample, (1, 2, 3)))
    with pytest.warns(BrstackWarning, match=f"offset {len(data) - len(B.sample(3))}$"):
        assert times(saved(data[:-5])) == [1, 2]


@pytest.mark.parametrize("left", [0, 1_000_001, -30])
def test_a_file_truncated_while_it_is_read_ends_with_a_warning(saved, left):
    path = saved(B.file(*(B.sample(time) for time in range(1, 50_000))))
    runs = iter(brstack.open(path))
    read = [next(runs)]
    os.truncate(path, left % path.stat().st_size)
    with pytest.warns(BrstackWarning, match="while it was being read"):
        read += runs
    assert [(each.time, each.branches) for each in read] == [
        (time, (Branch(0x10, 0x20, 0),)) for time in range(1, len(read) + 1)
    ]


def test_a_fault_in_the_callers_own_mapping_is_not_hidden(saved):
    program = """if True:
        import brstack, mmap, resource, sys
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        recording, file = brstack.open(sys.argv[1]), open(sys.argv[2], "r+b")
        memory = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        memory[0]
    """
    paths = saved(B.file(B.sample(1))), saved(b"other", "other")
    assert run(sys.executable, "-c", program, *paths, check=False).returncode == -signal.SIGBUS


def test_a_sample_that_overruns_its_record_is_skipped(saved):
    bad = B.sample(2).replace(B.words(2, 1), B.words(2, 2**61 + 1))
    with pytest.warns(BrstackWarning, match="1 damaged"):
        assert times(saved(B.file(B.sample(1), bad, B.sample(3)))) == [1, 3]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\x7fELF" + bytes(60), "ELF binary"),
        (b"Dear diary,\n12 o'clock\n", "neither perf.data nor"),
        (random.Random(1).randbytes(5000), "neither perf.data nor"),
        (b"PERFILE2" + bytes(20), "ends inside its header"),
    ],
    ids=range(5),
)
def test_a_file_of_another_kind(saved, data, cause):
    done = command("script", "-i", saved(data), check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and cause in done.stderr


@pytest.mark.parametrize(
    "name", ["perf.data.branch-4.14", "sleep.compressed2.data", "perf.data.piped.lost_samples-4.4"]
)
def test_random_damage_gives_only_our_errors(saved, name):
    data, chance, opened = (corpus() / "perf-data" / name).read_bytes(), random.Random(name), 0
    for _ in range(300):
        damaged = bytearray(data)
        for _ in range(8):
            at = chance.randrange(chance.choice([400, len(data)]))
            damaged[at] = chance.choice([0, 255, chance.randrange(256)])
        with warnings.catch_warnings(action="ignore", category=BrstackWarning):
            try:
                opened += bool(times(saved(damaged)))
            except BrstackError as error:
                assert "input" in str(error)
    assert opened > 30
