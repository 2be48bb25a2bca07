"""Each view of `report`, its formats, and `info`."""

import csv
import io
import json
import random
from collections import Counter
from itertools import pairwise

import pytest
from support.synthetic import BASE, addresses, compile_program, mapping, stack, write_recording
from support.tools import brstack as command
from support.tools import corpus, needs_x86_64

import brstack
from brstack import BranchFilter, BranchType, Only
from brstack.model.branch import CYCLES_SHIFT, MISPREDICTED, PREDICTED
from brstack.model.description import SampledEvent
from brstack.model.errors import BrstackWarning
from brstack.model.events import Comm, Lost, Mapping
from brstack.profile import build

COND, JUMP, CALL, IND_CALL, RET = (
    BranchType[name].flags for name in ("COND", "UNCOND", "CALL", "IND_CALL", "RET")
)


def pick(result, *columns):
    return [tuple(row[column] for column in columns) for row in result]


def at_base(branches):
    return stack(*((BASE + source, BASE + target, flags) for source, target, flags in branches))


@pytest.fixture(scope="module")
def recording(program, tmp_path_factory):
    """`main` calls `work` 3 times, whose loop calls `leaf` through a pointer 5 times."""
    main, work, leaf = program.main, program.work, program.leaf
    turn = [(work + 0x20, leaf, IND_CALL), (leaf + 8, work + 0x22, RET | 7 << CYCLES_SHIFT)]
    back = [(work + 0x30, work + 0x10, COND | PREDICTED)]
    missed = [(work + 0x30, work + 0x10, COND | MISPREDICTED)]
    call = [(main + 4, work, CALL), *turn, *missed, *(turn + back) * 3, *turn]
    branches = at_base([*call, (work + 0x40, main + 9, RET)])
    path = tmp_path_factory.mktemp("views") / "perf.data"
    return write_recording(path, mapping(program.path), *[branches] * 3, Lost(3, 1, 1, 2))


def test_branches_by_function(recording):
    result = brstack.report(recording, sort="symbol_from,symbol_to")
    assert pick(result, "count", "symbol_from", "symbol_to") == [
        (15, "work", "leaf"),
        (15, "leaf", "work"),
        (12, "work", "work"),
        (3, "main", "work"),
        (3, "work", "main"),
    ]
    assert result.columns["percent"][0] == pytest.approx(100 * 15 / 48)


def test_text_with_names_and_no_addresses(tmp_path):
    stack = "f+0x8/main+0x9/P/-/-/0/RET/- main+0x4/f+0x0/P/-/-/0/CALL/- \n"
    (tmp_path / "text").write_text(stack * 2)
    assert pick(brstack.report(tmp_path / "text", "calls"), "symbol_to", "count") == [("f", 2)]
    assert pick(brstack.report(tmp_path / "text", "blocks"), "block", "end") == [("f+0x0", "0x8")]


def test_grouping_in_parts_gives_the_same_counts(monkeypatch):
    path = corpus() / "perf-data/propeller_sample.perfdata"
    whole = sorted(map(str, brstack.report(path)))
    monkeypatch.setattr(build, "_PART_EDGES", 1)
    assert sorted(map(str, brstack.report(path))) == whole


def test_limits_and_choices(recording):
    def counts(**options):
        return brstack.report(recording, sort="addr_from", **options).columns["count"]

    assert counts(limit=1) == [15]
    assert counts(percent_limit=25) == [15, 15, 12]
    assert counts(only=Only(functions=["main"])) == [3, 3]
    assert counts(only=Only(dsos=["libc.so.6"])) == counts(only=Only(comms=["other"])) == []
    assert counts(only=Only(dsos=["program"], pids=[1], comms=["program"])) == counts()


def test_types(tmp_path):
    branches = [(0x1000, 0x1010, COND), (0x1010, 0x1010, COND), (0x1FF0, 0x2000, CALL)]
    branches += [(0x1000, 0x201000, CALL), (0, 0x1000, RET), (0x1000, 0x9000, 0)]
    with pytest.warns(BrstackWarning, match="may miss 1 branches"):
        result = brstack.report(write_recording(tmp_path / "data", stack(*branches)), "types")
    assert pick(result, "type", "percent") == [
        ("COND", 50),
        ("CALL", 50),
        ("COND_BWD", 25),
        ("COND_FWD", 25),
        ("CROSS_2M", 25),
        ("CROSS_4K", 25),
    ]


@needs_x86_64
def test_types_and_lines_come_from_the_binary(tmp_path):
    source = 'void f(void) {}\nint main(void) { asm("site: call f; pointer: call *%rax"); }'
    binary = compile_program(tmp_path, source, "-g")
    at = addresses(binary)
    branches = at_base([(at["site"], at["f"], 0), (at["pointer"], at["f"], 0)])
    path = write_recording(tmp_path / "data", mapping(binary), branches)
    assert pick(brstack.report(path, sort="type,srcline_from"), "type", "srcline_from") == [
        ("CALL", "program.c:2"),
        ("IND_CALL", "program.c:2"),
    ]


def test_blocks_have_elf_addresses_and_the_cycles_of_their_last_branch(recording, program):
    blocks = pick(brstack.report(recording, "blocks"), "block", "end", "count", "average_cycles")
    assert blocks[:3] == [
        ("leaf+0x0", hex(program.leaf + 8), 15, 7),
        ("work+0x22", hex(program.work + 0x30), 12, None),
        ("work+0x10", hex(program.work + 0x20), 12, None),
    ]
    assert pick(brstack.report(recording, "cycles", limit=1), "cycles", "percent") == [(105, 100)]


def test_mispredicts(recording):
    result = brstack.report(recording, "mispredicts")
    assert pick(result, "branch", "mispredicts", "percent_of_taken") == [("work+0x30", 3, 25)]


def test_calls(recording):
    result = brstack.report(recording, "calls")
    assert pick(result, "symbol_from", "symbol_to", "count") == [
        ("work", "leaf", 15),
        ("main", "work", 3),
    ]


def test_indirect_targets_stay_with_their_site(program, tmp_path):
    main, work, leaf = program.main, program.work, program.leaf
    branches = (
        [(main, work, IND_CALL)] + [(main, leaf, IND_CALL)] * 4 + [(work, leaf, IND_CALL)] * 3
    )
    path = write_recording(tmp_path / "data", mapping(program.path), at_base(branches))
    assert pick(brstack.report(path, "indirect"), "site", "target", "percent_of_site") == [
        ("main+0x0", "leaf+0x0", 80),
        ("main+0x0", "work+0x0", 20),
        ("work+0x0", "leaf+0x0", 100),
    ]


def test_loop_through_a_call(recording):
    result = brstack.report(recording, "loops")
    assert pick(result, "head", "iterations", "entries", "trip_count") == [("work+0x10", 15, 3, 5)]


def test_loop_entered_at_its_test_with_code_out_of_line(program, tmp_path):
    work = program.work
    cold = [(work + 0x14, work + 0x80, COND), (work + 0x88, work + 0x18, JUMP)]
    back = [(work + 0x30, work + 0x10, COND)]
    branches = [(work + 2, work + 0x28, JUMP), *back, *cold, *back * 6, (work + 0x40, 0, RET)]
    path = write_recording(tmp_path / "data", mapping(program.path), at_base(branches))
    assert pick(brstack.report(path, "loops"), "head", "trip_count") == [("work+0x28", 8)]


def test_inner_loop_of_a_loop_whose_entry_was_not_sampled(program, tmp_path):
    work = program.work
    turn = [(work + 0x40, work + 0x10, COND), *[(work + 0x30, work + 0x20, COND)] * 3]
    stacks = at_base([*turn * 5, turn[0]])
    path = write_recording(tmp_path / "data", mapping(program.path), stacks)
    loops = pick(brstack.report(path, "loops"), "head", "depth", "trip_count")
    assert loops == [("work+0x20", 2, 4), ("work+0x10", 1, None)]


@needs_x86_64
@pytest.mark.parametrize("level", ["-O0", "-O1", "-O2"])
def test_trip_counts_of_a_real_program(level, tmp_path):
    source = """
        volatile int sink, rows = 50, columns = 20;
        __attribute__((noinline)) void odd(int n) { sink += n; }
        int main(void) {
            int row = 0;
            do {
                int column = 0;
                do { if (column % 3) odd(column); else sink--; } while (++column < columns);
            } while (++row < rows);
        }"""
    binary = compile_program(tmp_path, source, level, "-fno-thread-jumps", "-fno-tree-ch")
    path = brstack.record([binary], tmp_path / "data", period=2000, depth=2000).path
    result = brstack.report(path, "loops", only=Only(functions=["main"]))
    assert pick(result, "depth", "trip_count") == [
        (2, pytest.approx(20, rel=0.06)),
        (1, pytest.approx(50, rel=0.06)),
    ]


def test_paths_do_not_span_stacks(recording):
    result = brstack.report(recording, "paths", path_length=2)
    assert pick(result, "count", "path")[0] == (
        15,
        "work+0x20 -> leaf+0x0 ... leaf+0x8 -> work+0x22",
    )
    assert sum(result.columns["count"]) == 3 * 15


def test_many_random_paths_sum_as_a_plain_count_does(tmp_path):
    chance = random.Random(3)
    stacks = [
        [(chance.randrange(50, 99), chance.randrange(1, 50)) for _ in range(20)]
        for _ in range(2000)
    ]
    path = write_recording(tmp_path / "data", *(stack(*branches) for branches in stacks))
    expected = Counter(
        " ... ".join(f"{source:#x} -> {target:#x}" for source, target in pair)
        for branches in stacks
        for pair in pairwise(branches)
    )
    assert dict(pick(brstack.report(path, "paths", path_length=2), "path", "count")) == expected


def test_formats_agree_and_keep_names_inert(program, tmp_path):
    name = '=a,"b"\x1b[2J\n'
    events = Comm(1, 1, 1, name), mapping(program.path), at_base([(program.main, program.leaf, 0)])
    path = write_recording(tmp_path / "data", *events)
    text, table, document = (
        command("report", "-b", "--stdio", "-i", path, "--format", form).stdout
        for form in ("text", "csv", "json")
    )
    shown = '=a,"b"\\x1b[2J\\x0a'
    assert text.splitlines()[-1].split() == ["100.00%", "1", shown, "program", "main", "leaf"]
    assert list(csv.reader(io.StringIO(table))) == [
        ["percent", "count", "comm", "dso_from", "symbol_from", "symbol_to", "cycles"],
        ["100.0", "1", f"'{shown}", "program", "main", "leaf", ""],
    ]
    assert json.loads(document)["rows"] == list(brstack.report(path))


@pytest.mark.parametrize("form", ["text", "csv", "json"])
@pytest.mark.parametrize("view", ["branches", "types", "blocks", "indirect", "loops", "paths"])
def test_recording_with_no_samples(view, form, tmp_path):
    text = io.StringIO()
    brstack.report(write_recording(tmp_path / "data"), view).write(text, form)
    if form == "json":
        assert json.loads(text.getvalue())["rows"] == []
    else:
        assert text.getvalue().splitlines()[-1].startswith("percent")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sort nonsense", "unknown sort key 'nonsense'"),
        ("--view loops --sort comm", "apply to the branches and functions views"),
        ("--view blocks", "was filtered"),
        ("--event cycles", "there are branches:u"),
        ("--limit -1", "at least 0"),
        ("--percent-limit nan", "at most 100"),
        ("--view paths --path-length 0", "1 to 32"),
    ],
)
def test_bad_request_gets_one_line(arguments, message, tmp_path):
    calls = SampledEvent(branch_filter=BranchFilter.ANY_CALL | BranchFilter.U, period=9)
    path = write_recording(tmp_path / "data", stack((1, 2)), events=(calls,))
    done = command("report", "-i", path, *arguments.split(), check=False)
    assert done.returncode and not done.stdout
    assert message in done.stderr and done.stderr.count("\n") == 1


def test_samples_without_stacks_have_a_summary_but_no_report():
    path = corpus() / "perf-data/perf.data.i686-3.4"
    assert "perf record -b" in command("report", "-i", path, check=False).stderr
    assert brstack.info(path).samples == sum(map(len, brstack.open(path).batches())) > 0


def test_info(recording, program):
    summary = json.loads(command("info", "-i", recording, "--format", "json").stdout)
    assert [summary[key] for key in ("samples", "branches", "threads", "lost")] == [3, 48, 1, 2]
    assert summary["recorded"] == ["types", "predictions", "cycles"]
    assert [(row["path"], row["build_id"], row["branches"]) for row in summary["binaries"]] == [
        (str(program.path), mapping(program.path).build_id.hex(), 48)
    ]
    assert "branches    48 (16.0 a sample)" in command("info", recording).stdout


@pytest.mark.parametrize("options", [{"sort": "pid,dso_from,addr_to"}, {"view": "blocks"}])
def test_two_processes_count_the_same_and_warn_once(tmp_path, monkeypatch, options):
    chance, events = random.Random(0), []
    # Each half meets binaries and threads that the other does not.
    for pid in range(1, 7):
        path = f"/missing/{7 - pid}.so"
        events.append(Mapping(pid, pid, pid, BASE, 4096, 0, path))
        for _ in range(150):
            places = [BASE + chance.randrange(300) for _ in range(200)]
            events.append(stack(*zip(places[::2], places[1::2], strict=True), pid=pid, time=pid))
    path = write_recording(tmp_path / "perf.data", *events)
    path.write_bytes(path.read_bytes()[:-20_000])
    monkeypatch.setattr(build, "_LARGE_FILE", 0)
    results = []
    for cores in 1, 2:
        monkeypatch.setattr(build, "usable_cores", lambda cores=cores: cores)
        with pytest.warns(BrstackWarning) as caught:
            text = str(brstack.report(path, **options))
        results.append((text, [str(each.message) for each in caught]))
    assert results[0] == results[1]
    assert all(f"{number}.so" in text for number in range(1, 7))
