"""What is written at random reads back the same, in each of our formats."""

import os
import threading
from random import Random

import pytest
from support import pt
from support.synthetic import mapping
from support.tools import brstack as command
from support.tools import needs_x86_64

import brstack
from brstack.formats.perf_data.writer import Writer
from brstack.formats.trace.writer import TraceWriter
from brstack.model.binary import UNKNOWN, Binary
from brstack.model.branch import Branch, BranchType
from brstack.model.description import BASIC_FIELDS, Description, SampledEvent
from brstack.model.events import Code, Comm, Exit, Fork, Lost, Mapping, TraceError
from brstack.model.filters import BranchFilter
from brstack.model.runs import ABSENT, CONTIGUOUS, STARTS, STOPS, TRACED, Run, RunBatch
from brstack.profile.counts import COLUMNS, Profile
from brstack.profile.merged_file import MergedProfile, encode, read_profile_file
from brstack.util.rows import Rows


class Maker(Random):
    def word(self, bits=64):
        """Small, large and extreme values alike."""
        return self.choice((0, 2**bits - 1, *(self.getrandbits(self.randint(1, bits)),) * 6))

    def name(self, letters=range(1, 256)):
        return os.fsdecode(bytes(self.choices(letters, k=self.randint(1, 40))))

    def branches(self, flags):
        count = self.choice((0, 1, 2, 32, 32, 33, 200))
        return tuple(Branch(self.word(), self.word(), flags()) for _ in range(count))

    def side_band(self, time):
        task = time, self.word(31), self.word(31)
        where = self.word(), self.word(), self.word(), "/" + self.name(), self.word(3)
        file = self.random() < 0.5, self.word(32), self.word(32), self.word()
        return self.choice(
            (
                Mapping(*task, *where, *file, generation=self.word()),
                Comm(*task, self.name(), self.random() < 0.5),
                Fork(*task, self.word(31), self.word(31), self.random() < 0.5),
                Exit(*task, self.word(31), self.word(31)),
                Lost(*task, self.word()),
            )
        )


def flattened(path):
    with brstack.open(path) as recording:
        return [
            each if isinstance(each, Run | Code | TraceError) else each._replace(origin=None)
            for event in recording.events()
            for each in (event if isinstance(event, RunBatch) else [event])
        ]


def write(writer, events, maker):
    for event in events:
        writer.write(RunBatch.from_runs([event]) if isinstance(event, Run) else event)
        if maker.random() < 0.05:
            writer.end_round()
    writer.close()
    assert writer.failure is None


@pytest.mark.parametrize("seed", range(12))
def test_perf_data(tmp_path, seed):
    maker, path = Maker(seed), tmp_path / "perf.data"
    optional = {field for field in ("cpu", "addr", "callchain") if maker.random() < 0.5}
    has_index = maker.random() < 0.5
    wanted = BranchFilter.ANY | BranchFilter.U | BranchFilter.HW_INDEX * has_index
    sampled = SampledEvent(maker.name(), BranchFilter(wanted), 7, fields=BASIC_FIELDS | optional)
    events = [
        maker.side_band(time)
        if maker.random() < 0.2
        else Run(
            time,
            maker.word(32),
            maker.word(32),
            cpu=maker.word(32) if "cpu" in optional else ABSENT,
            ip=maker.word(),
            period=maker.word(),
            addr=maker.word() * ("addr" in optional),
            flags=maker.word(3) | CONTIGUOUS,
            hw_index=maker.word() if has_index else ABSENT,
            branches=maker.branches(maker.word),
            call_chain=(maker.word(), maker.word())[: maker.word(2) * ("callchain" in optional)],
        )
        for time in sorted(maker.getrandbits(60) for _ in range(300))
    ]
    description = Description((sampled,), command_line=(maker.name(),), hostname=maker.name())
    if seed % 2:
        os.mkfifo(fifo := tmp_path / "fifo")
        drain = threading.Thread(target=lambda: path.write_bytes(fifo.read_bytes()))
        drain.start()
        write(Writer(fifo, description), events, maker)
        drain.join()
    else:
        write(Writer(path, description), events, maker)
    assert flattened(path) == events
    found = brstack.open(path).description
    assert found.events == description.events
    assert (found.command_line, found.hostname) == (description.command_line, description.hostname)


@pytest.mark.parametrize("seed", range(4))
def test_perf_text(tmp_path, seed):
    maker = Maker(seed)

    def flags():
        outcome = maker.randrange(3) | maker.word(2) << 2 | maker.word(16) << 4
        return outcome | maker.choice(list(BranchType)).flags | maker.word(2) << 24

    runs = [
        Run(
            time,
            maker.word(22),
            maker.word(22),
            cpu=maker.word(12),
            ip=maker.word(63),
            period=maker.word(40),
            branches=maker.branches(flags),
        )
        for time in sorted(maker.getrandbits(60) for _ in range(200))
    ]
    description = Description((SampledEvent(period=7, fields=BASIC_FIELDS | {"cpu"}),))
    write(Writer(tmp_path / "data", description), runs, maker)
    fields = "pid,tid,cpu,time,period,ip,brstack" + maker.choice(("", ",event", ",comm,event,dso"))
    text = command("script", "-i", tmp_path / "data", "--ns", "-F", fields).stdout
    (tmp_path / "text").write_text(text)
    assert [event for event in flattened(tmp_path / "text") if isinstance(event, Run)] == runs


@pytest.mark.filterwarnings("ignore:branches are missing")
@pytest.mark.parametrize("seed", range(6))
def test_trace_file(tmp_path, seed):
    maker, events = Maker(seed), []
    for time in sorted(maker.word() for _ in range(300)):
        task, branches = (time, maker.word(32), maker.word(32)), maker.branches(maker.word)
        whole = maker.word(3) | TRACED | CONTIGUOUS | STARTS | STOPS
        ends = {"addr": maker.word(), "ip": maker.word(), "period": len(branches)}
        kinds = (
            Run(*task, flags=whole, branches=branches, **ends),
            maker.side_band(time),
            Code(*task[:2], maker.word(), maker.randbytes(maker.word(10))),
            TraceError(*task, maker.word(), maker.name()),
        )
        events += maker.choices(kinds, (5, 3, 1, 1))
    write(TraceWriter(tmp_path / "trace", Description()), events, maker)
    assert flattened(tmp_path / "trace") == events


@pytest.mark.parametrize("seed", range(6))
def test_merged_profile(tmp_path, seed):
    maker, binaries = Maker(seed), [UNKNOWN]
    for _ in range(maker.word(4)):
        flags = maker.random() < 0.5, maker.random() < 0.5
        binaries.append(
            Binary(maker.randbytes(20), maker.name(), *flags, maker.word(), maker.name())
        )
    places = [(maker.randrange(len(binaries)), maker.word()) for _ in range(50)]
    rows = [
        (
            *maker.choice(places),
            *maker.choice(places),
            *(maker.word() for _ in range(len(COLUMNS) - 4)),
        )
        for _ in range(500 * seed)
    ]
    table = Rows.of((word for row in rows for word in row), COLUMNS)
    profile = Profile(tuple(binaries), table, maker.word(), maker.word(), bool(seed % 2))
    (tmp_path / "sum").write_bytes(encode(MergedProfile(profile, ("a", "b"))))
    found, recordings = read_profile_file(str(tmp_path / "sum"))
    assert (found._replace(edges=table), recordings) == (profile, ("a", "b"))
    assert sorted(found.edges) == sorted(rows)


_TYPES = {"jz": "COND", "jmp": "UNCOND", "call": "CALL", "ret": "RET"}
_TYPES |= {"jmp *%rax": "IND", "call *%rax": "IND_CALL"}


def wander(maker, folder):
    """A program of random branches, a random way through it, and that way's instructions."""
    code = maker.choices(["nop", *_TYPES], (14, 5, 1, 2, 3, 1, 1), k=80)
    targets = [maker.choice([n for n in range(80) if n != at + 1]) for at in range(80)]
    lines = (
        f"i{at}: {word}" + f" i{targets[at]}" * (word in ("jz", "jmp", "call"))
        for at, word in enumerate(code)
    )
    program = pt.assemble(folder, "\n".join([*lines, "i80: jmp *%rax"]))
    code.append("jmp *%rax")
    place = [getattr(program, f"i{at}") for at in range(81)]
    runs, executed = [], []
    for time in range(1, 12):
        at = start = maker.randrange(0, 80, 8)
        branches, returns = [], []
        for _ in range(maker.choice((1, 50, 2000))):
            executed.append(place[at])
            word, following = code[at], at + 1
            if word != "nop" and (word != "jz" or maker.random() < 0.5):
                following = (
                    targets[at] if word in ("jz", "jmp", "call") else maker.randrange(0, 80, 8)
                )
                if word == "ret" and returns and maker.random() < 0.9:
                    following = returns.pop()
                returns += [at + 1] * word.startswith("call")
                branches.append(Branch(place[at], place[following], BranchType[_TYPES[word]].flags))
            at = following
        ends = {"addr": place[start], "ip": place[at], "flags": TRACED | STARTS | STOPS}
        runs.append(Run(time, 1, 1, branches=tuple(branches), **ends))
    write(TraceWriter(folder / "trace", Description()), [mapping(program.path, 0), *runs], maker)
    return executed


@needs_x86_64
@pytest.mark.parametrize("seed", range(5))
def test_intel_pt_and_the_layers(tmp_path, seed):
    executed = wander(Maker(seed), tmp_path)
    brstack.export("intel-pt", tmp_path / "trace", tmp_path / "bundle")
    for name in "trace", "bundle":
        with brstack.open_trace(tmp_path / name) as trace:
            assert [address for part in trace.addresses() for address in part] == executed
            assert trace.count() == len(executed)
            assert_layers_nest(trace.layers(), executed)


def assert_layers_nest(layers, executed):
    """Each layer covers every instruction once, in fewer units, each made of whole lower ones."""
    assert len(layers) > 1
    below = None
    for layer in layers:
        starts, at = set(), 0
        for block in layer:
            assert block.address == executed[at]
            starts.add(at)
            at += block.instructions
        assert (at, len(starts)) == (len(executed), layer.units)
        assert below is None or starts < below
        below = starts
