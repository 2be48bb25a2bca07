"""The writer, its output file, and rotation."""

import os
import sys

import pytest
from support.synthetic import stack, write_recording
from support.tools import reference_perf, run, tool

import brstack
from brstack import BrstackError, BrstackWarning
from brstack.formats.perf_data.rotation import RotatingWriter, SwitchRule
from brstack.formats.perf_data.writer import Writer
from brstack.model.description import Description
from brstack.model.events import Comm, Exit, Fork, Mapping

CHILD = """
import os, resource, signal, sys
from brstack import Branch, Run, RunBatch
from brstack.formats.perf_data.writer import Description, Writer
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
writer = Writer(sys.argv[1], Description())
try:
    for time in range(1, 1001):
        writer.write(RunBatch.from_runs([Run(time, 1, 1, branches=(Branch(1, 2, 0),))]))
        time % 100 or writer.end_round()
except OSError:
    pass
if sys.argv[3] == "killed":
    os._exit(0)
writer.close()
"""


def stacks_in_both_perfs(path, **options):
    outputs = [
        run(perf, "script", "-F", "brstack", "-i", path, **options).stdout
        for perf in (reference_perf(), tool("perf"))
    ]
    (count,) = {output.count(b"0x1/0x2/") for output in outputs}
    return count


def test_pipe_mode_opens_in_perf():
    data = run(sys.executable, "-c", CHILD, "-", 10**9, "whole", text=False).stdout
    assert stacks_in_both_perfs("-", input=data, text=False) == 1000


def test_a_full_disk_leaves_a_whole_file(tmp_path):
    run(sys.executable, "-c", CHILD, tmp_path / "out", 20_000, "whole")
    recording = brstack.open(tmp_path / "out")
    assert 200 < len(list(recording)) == stacks_in_both_perfs(tmp_path / "out", text=False) < 300
    assert not recording.damage


def test_a_killed_recorder_leaves_a_file_that_opens(tmp_path):
    run(sys.executable, "-c", CHILD, tmp_path / "out", 10**9, "killed")
    with pytest.warns(BrstackWarning, match="unfinished.*offset"):
        assert len(list(brstack.open(tmp_path / "out"))) == 1000
    assert stacks_in_both_perfs(tmp_path / "out", text=False) == 1000


def test_the_earlier_file_is_kept(tmp_path):
    path = tmp_path / "out"
    path.write_text("earlier")
    abandoned = Writer(path, Description())
    abandoned.write(stack((1, 2)))
    abandoned.abandon()
    assert (os.listdir(tmp_path), path.read_text()) == (["out"], "earlier")
    write_recording(path, stack((1, 2)))
    assert ((tmp_path / "out.old").read_text(), path.stat().st_mode & 0o777) == ("earlier", 0o600)


def test_a_fifo_is_written_in_place(tmp_path):
    os.mkfifo(tmp_path / "out")
    reader = os.open(tmp_path / "out", os.O_RDONLY | os.O_NONBLOCK)
    write_recording(tmp_path / "out", stack((1, 2)))
    assert (os.read(reader, 8), os.listdir(tmp_path)) == (b"PERFILE2", ["out"])
    os.close(reader)


@pytest.mark.parametrize("name", ["missing/out", "."])
def test_an_unwritable_output_is_refused_at_once(tmp_path, name):
    with pytest.raises(BrstackError, match="cannot write"):
        Writer(tmp_path / name, Description())


def test_each_rotated_file_stands_alone(tmp_path):
    writer = RotatingWriter(tmp_path / "out", Description(), SwitchRule.parse("1B"), max_files=2)
    mapping = Mapping(2, 1, 1, 0x1000, 0x1000, 0, "/gone", build_id=b"x" * 20)
    for event in Comm(1, 1, 1, "parent", True), mapping, Fork(3, 2, 2, 1, 1), Exit(4, 1, 1, 0, 0):
        writer.write(event)
    for time in 10, 11, 12:
        writer.end_round()
        writer.write(stack((0x1100, 0x1200), pid=2, time=time))
    writer.close()
    assert sorted(map(str, tmp_path.iterdir())) == list(writer.paths) and len(writer.paths) == 2
    for path in writer.paths:
        text = run(reference_perf(), "script", "-F", "comm,ip,dso", "-i", path).stdout
        assert text.split() == ["parent", "1200", "(/gone)"]
        assert brstack.open(path).description.build_ids == {"/gone": b"x" * 20}
