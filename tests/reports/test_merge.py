"""`merge`, the file that it writes, and `diff`."""

import importlib
import json
import os
import shutil
import signal
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.synthetic import BASE, mapping, stack, write_recording
from support.tools import brstack as command

import brstack
from brstack.model.errors import BrstackError, BrstackWarning, FormatError
from brstack.profile.one_binary import counts_in


@pytest.fixture
def record(program, tmp_path):
    """Writes a recording with some jumps from `main` to `work` and to `leaf`, at a new base."""
    template = mapping(program.path)
    (tmp_path / "in").mkdir()

    def write(name, to_work=1, to_leaf=0, **changes):
        base = BASE + (zlib.crc32(name.encode()) << 12)
        event = template._replace(start=template.start - BASE + base, **changes)
        targets = [program.work] * to_work + [program.leaf] * to_leaf
        stacks = [stack((base + program.main, base + target)) for target in targets]
        return write_recording(tmp_path / "in" / name, event, *stacks)

    return write


def totals(path, program):
    edges = counts_in(brstack.load_profile(path), program.path).edges
    return [count for _, _, count, _ in edges]


def test_sum_is_the_same_for_any_number_of_jobs(record, program, tmp_path):
    for number in range(20):
        record(str(number), number, 2, path=f"/host{number}/program")
    for jobs in (1, 3):
        command("merge", tmp_path / "in", "-o", tmp_path / f"sum{jobs}", "-j", jobs)
    assert (tmp_path / "sum1").read_bytes() == (tmp_path / "sum3").read_bytes()
    assert totals(tmp_path / "sum3", program) == [190, 40]
    result = brstack.report(
        tmp_path / "sum3", symbols=brstack.SymbolOptions(binaries=(program.path,))
    )
    assert [(row["symbol_to"], row["count"]) for row in result] == [("work", 190), ("leaf", 40)]
    assert brstack.info(tmp_path / "sum3").recordings == 20


def test_damaged_files_are_named_and_the_rest_is_summed(record, program, tmp_path):
    record("good", 5), record("fine", 2)
    cut = record("cut", 300)
    os.truncate(cut, cut.stat().st_size // 2)
    (tmp_path / "in/notes").write_text("hello")
    done = command("merge", tmp_path / "in", tmp_path / "gone", "-o", tmp_path / "sum", check=False)
    assert done.returncode == 1
    named = [line.split()[3] for line in done.stderr.splitlines() if "left out" in line]
    assert sorted(named) == [f"{tmp_path}/{name}:" for name in ("gone", "in/cut", "in/notes")]
    assert totals(tmp_path / "sum", program) == [7]


def test_nothing_is_counted_twice(record, program, tmp_path):
    first, second, third = record("a", 1), record("b", 10), record("c", 100)
    shutil.copy(first, tmp_path / "in/copy")
    (tmp_path / "in/link").symlink_to(second)
    brstack.merge([first, second], tmp_path / "in/earlier")
    output = tmp_path / "in/sum"
    for _ in range(2):
        result = brstack.merge([tmp_path / "in", third], output)
        assert (len(result.repeats), result.failures) == (5, [])
        assert totals(output, program) == [111]
    brstack.merge([output, record("d", 1000), first], output)
    assert totals(output, program) == [1111]


def test_sums_that_share_only_some_recordings_are_not_added(record, tmp_path):
    a, b, c = record("a"), record("b"), record("c")
    brstack.merge([a, b], tmp_path / "ab")
    brstack.merge([b, c], tmp_path / "bc")
    result = brstack.merge([tmp_path / "ab", tmp_path / "bc"])
    assert result.profile.samples == 2
    assert [problem.path for problem in result.failures] == [str(tmp_path / "bc")]
    with pytest.raises(BrstackError, match="will not replace"):
        brstack.merge([tmp_path / "ab", tmp_path / "bc"], tmp_path / "bc")


def test_large_files_that_differ_in_one_byte_both_count(record, program):
    first = record("a", 10_000)
    data = bytearray(first.read_bytes())
    period = data.index(struct.pack("<QQ", 1, 1), 5000)
    data[period] = 2
    first.with_name("b").write_bytes(data)
    assert brstack.merge(first.parent).profile.samples == 20_000


def test_output_never_replaces_a_recording_or_appears_empty(record, tmp_path):
    first = record("a")
    before = first.read_bytes()
    assert "will not replace" in command("merge", "-o", first, record("b"), check=False).stderr
    assert first.read_bytes() == before
    assert command("merge", "gone", "-o", "sum", cwd=tmp_path, check=False).returncode == 1
    assert os.listdir(tmp_path) == ["in"]


def test_list_of_files_as_windows_saves_it(record, program, tmp_path):
    (tmp_path / "list").write_text(f"\ufeff{record('a b')}\r\n\r\n{record('c')}", newline="")
    command("merge", "--files-from", "list", cwd=tmp_path)
    assert totals(tmp_path / "merged.brprof", program) == [2]


def test_damaged_or_newer_profile_is_refused(record, tmp_path):
    path = tmp_path / "sum"
    brstack.merge(record("a"), path)
    whole = path.read_bytes()
    size = struct.unpack_from("<Q", whole, 16)[0]

    def with_header(**changes):
        header = json.dumps(json.loads(whole[24 : 24 + size]) | changes).encode()
        body = header + whole[24 + size :]
        return whole[:12] + struct.pack("<IQ", zlib.crc32(body), len(header)) + body

    path.write_bytes(with_header(added_later=True))
    assert brstack.load_profile(path).samples == 1
    altered = with_header(binaries=[]), with_header(traces=9), with_header(samples="many")
    for data in (whole[:9], whole[:-1], whole[:-1] + b"?", *altered):
        path.write_bytes(data)
        with pytest.raises(FormatError, match="damaged profile"):
            brstack.load_profile(path)
    path.write_bytes(whole[:8] + b"\3" + whole[9:])
    with pytest.raises(FormatError, match="version 3"):
        brstack.load_profile(path)


def test_cluster_survives_a_worker_killed_midway(record, program, tmp_path):
    from distributed import Client, LocalCluster

    for number in range(40):
        record(str(number), number, 1)
    marker = tmp_path / "held"

    def hold_next_task():
        def hang(path):
            marker.symlink_to(str(os.getpid()))
            time.sleep(60)

        importlib.import_module("brstack.api.merge")._load_sound = hang

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, local_directory=tmp_path, **options
        ) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor() as background,
    ):
        client.run(hold_next_task, workers=list(client.nthreads())[:1])
        arguments = "merge", "in", "-o", "sum", "--scheduler", cluster.scheduler_address
        merging = background.submit(command, *arguments, cwd=tmp_path)
        while not marker.is_symlink() and not merging.done():
            time.sleep(0.01)
        os.kill(int(os.readlink(marker)), signal.SIGKILL)
        assert "merged 40 of 40" in merging.result().stderr
    assert totals(tmp_path / "sum", program) == [780, 40]


def test_overlap_and_what_moved(record):
    result = brstack.diff(record("a", 3, 1), record("b", 10, 30))
    assert result.overlap == 0.5
    assert [(row["target"], row["change"], row["count_b"]) for row in result] == [
        ("work+0x0", -50, 10),
        ("leaf+0x0", 50, 30),
    ]
    assert brstack.diff(record("c", 1, 2), record("d", 7, 14)).overlap == 1
    assert brstack.diff(record("e", 1, 0), record("f", 0, 1)).overlap == 0


def test_diff_takes_merged_profiles_and_recordings_without_ids(record, tmp_path):
    brstack.merge([record("a", 1, 0), record("b", 0, 3)], tmp_path / "sum")
    done = command("diff", tmp_path / "sum", record("c", 1, 1, build_id=b""), "--format", "json")
    assert json.loads(done.stdout)["overlap_percent"] == 75


def test_other_builds_compare_only_by_name(record, program, tmp_path):
    rebuilt = tmp_path / "program"
    old_id = mapping(program.path).build_id
    rebuilt.write_bytes(program.path.read_bytes().replace(old_id, old_id[::-1]))
    sides = record("a", 1, 1), record("b", 1, 3, path=str(rebuilt), build_id=old_id[::-1])
    with pytest.warns(BrstackWarning, match="builds differ"):
        assert brstack.diff(*sides).overlap == 0
    assert brstack.diff(*sides, sort="symbol_from,symbol_to").overlap == 0.75


def test_diff_of_an_empty_recording_says_so(record):
    with pytest.raises(BrstackError, match="b has no branches"):
        brstack.diff(record("a"), record("b", 0))
