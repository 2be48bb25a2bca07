import random
import struct

import pytest

import brstack
from brstack.formats.trace.layout import CHUNK_HEADER, FILE_HEADER
from brstack.formats.trace.writer import TraceWriter
from brstack.model.branch import Branch, BranchType
from brstack.model.description import Description
from brstack.model.errors import BrstackWarning, FormatError
from brstack.model.events import KERNEL_PID, Code, Comm, Exit, Fork, Lost, Mapping, TraceError
from brstack.model.runs import MODE_USER, STARTS, STOPS, TRACED, Run, RunBatch


def random_runs(count, edges=300, seed=1):
    """Three threads' runs, as an engine gives them: with addresses only at the gaps."""
    generator = random.Random(seed)
    word = generator.getrandbits
    types = list(BranchType)
    known = [Branch(word(64), word(64), generator.choice(types).flags) for _ in range(edges)]
    running = set()
    for number in range(count):
        tid, stops = generator.choice((7, 8, 9)), generator.random() < 0.1
        flags = MODE_USER | TRACED | (0 if tid in running else STARTS) | (STOPS if stops else 0)
        (running.discard if stops else running.add)(tid)
        size = generator.choice((0, 1, 63, 64, 65, 256, 256, 9000 if number % 50 == 0 else 2))
        branches = tuple(generator.choices(known, k=size))
        time = 1000 * number + word(9)
        yield Run(time, 7, tid, addr=word(64), ip=word(64), flags=flags, branches=branches)


def story(events):
    """Everything that happened, whichever way it was divided into runs."""
    told = []
    for event in events:
        if not isinstance(event, RunBatch):
            told.append(event)
            continue
        for run in event:
            told += [("start", run.tid, run.addr)] * bool(run.flags & STARTS)
            told += [(run.tid, run.time, branch) for branch in run.branches]
            told += [("stop", run.tid, run.ip)] * bool(run.flags & STOPS)
    return told


def write(path, events, **options):
    writer = TraceWriter(path, Description(engine="software", command_line=("a", "b")), **options)
    for event in events:
        writer.write(event)
    writer.close()
    return writer


def read(path):
    with brstack.open(path) as recording:
        return list(recording.events())


def chunk_ends(data):
    offset = FILE_HEADER.size + FILE_HEADER.unpack_from(data)[2]
    while offset < len(data):
        header = CHUNK_HEADER.unpack_from(data, offset)
        offset += CHUNK_HEADER.size + header[1] + header[2]
        yield offset, header[4]


@pytest.mark.filterwarnings("ignore:branches are missing")
def test_events_and_runs_come_back_in_their_order(tmp_path):
    runs = list(random_runs(400))
    events = [
        Mapping(1, KERNEL_PID, 0, 2**63, 4096, 0, "/odd \udcff\n name", build_id=b"\1\2"),
        Comm(2, 7, 7, "main", is_exec=True),
        RunBatch.from_runs(runs[:100]),
        Fork(3, 7, 8, 7, 7),
        Code(4, 7, 0x7000, b"\x90\xc3"),
        RunBatch.from_runs(runs[100:]),
        Lost(5, 7, 8, 1),
        TraceError(6, 7, 8, 0x1234, "overflow"),
        Exit(7, 7, 8, 7, 7),
    ]
    write(tmp_path / "t", events)
    assert story(read(tmp_path / "t")) == story(events)
    with brstack.open(tmp_path / "t") as recording:
        described = recording.description
    assert described.is_trace
    assert (described.engine, described.command_line) == ("software", ("a", "b"))


def test_each_run_read_starts_where_its_thread_was(tmp_path):
    write(tmp_path / "t", [RunBatch.from_runs(random_runs(3000, edges=200_000))])
    assert len(list(chunk_ends((tmp_path / "t").read_bytes()))) > 3
    position = {}
    for run in (run for batch in read(tmp_path / "t") for run in batch):
        assert run.flags & STARTS or run.addr == position[run.tid]
        position[run.tid] = run.branches[-1].target if run.branches else run.addr
        assert run.flags & STOPS or run.ip == position[run.tid]


def test_runs_that_span_chunks_are_whole(tmp_path):
    events = [RunBatch.from_runs(random_runs(1500, edges=200_000))]
    write(tmp_path / "t", events)
    assert story(read(tmp_path / "t")) == story(events)


def test_a_threads_time_never_falls(tmp_path):
    stamps = (7, 50), (8, 20), (7, 40), (8, 30), (7, 60)
    runs = (Run(time, 7, tid, flags=TRACED | STARTS) for tid, time in stamps)
    write(tmp_path / "t", [RunBatch.from_runs(runs)])
    assert [run.time for batch in read(tmp_path / "t") for run in batch] == [50, 20, 50, 30, 60]


def test_last_keeps_the_end_and_every_mapping(tmp_path):
    mapping = Mapping(1, 7, 7, 0x1000, 4096, 0, "/bin/early")
    events = [mapping, RunBatch.from_runs(random_runs(4000))]
    writer = write(tmp_path / "t", events, last=200_000)
    assert 150_000 < (tmp_path / "t").stat().st_size < 201_000
    kept = story(read(tmp_path / "t"))
    branches = [each for each in kept[1:] if isinstance(each[2], Branch)]
    everything = [each for each in story(events)[1:] if isinstance(each[2], Branch)]
    assert kept[0] == mapping
    assert kept[1][0] == "start"
    assert branches == everything[-writer.branches :] != everything


@pytest.mark.parametrize("flaw", ["cut short", "damaged"])
def test_a_flawed_trace_gives_its_whole_chunks(tmp_path, flaw):
    write(tmp_path / "t", [RunBatch.from_runs(random_runs(2000))], last=1 << 20)
    data = bytearray((tmp_path / "t").read_bytes())
    ends = list(chunk_ends(data))
    place = ends[2][0] + 100
    data[place:] = b"" if flaw == "cut short" else bytes([data[place] ^ 1]) + data[place + 1 :]
    (tmp_path / "t").write_bytes(data)
    with pytest.warns(BrstackWarning, match=f"{flaw}.* up to offset {ends[2][0]}"):
        batches = read(tmp_path / "t")
    assert sum(batch.entry_count for batch in batches) == sum(count for _, count in ends[:3])


def test_a_later_version_is_refused(tmp_path):
    (tmp_path / "t").write_bytes(b"BRSTRACE" + struct.pack("<II", 2, 0) + bytes(99))
    with pytest.raises(FormatError, match="version 2: upgrade"):
        brstack.open(tmp_path / "t")
