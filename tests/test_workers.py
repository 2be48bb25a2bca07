"""Forked workers, and files that appear whole."""

import os
import signal

import pytest

from brstack.formats.whole_file import whole_file
from brstack.model.errors import BrstackError, BrstackWarning, warn
from brstack.util.workers import fork_map


def gathered(work, count=3):
    with fork_map(work, count) as results:
        return [list(items) for items in results]


def test_items_come_in_order_and_each_warning_once():
    def work(number):
        warn("in all")
        warn(f"in {number}")
        return [number, os.getpid()]

    with pytest.warns(BrstackWarning) as caught:
        numbers, pids = zip(*gathered(work), strict=True)
    assert numbers == (0, 1, 2) and pids[0] == os.getpid() and len(set(pids)) == 3
    assert [str(each.message) for each in caught] == ["in all", "in 0", "in 1", "in 2"]


def test_a_workers_error_keeps_its_kind_and_its_death_is_named():
    with pytest.raises(MemoryError):
        gathered(lambda number: [bytes(number << 60)])
    with pytest.raises(BrstackError, match="a worker process was killed"):
        gathered(lambda number: [number and os.kill(os.getpid(), signal.SIGKILL)])


def test_only_the_outputs_own_failure_is_blamed_on_it(tmp_path):
    with pytest.raises(FileNotFoundError, match="input"), whole_file(str(tmp_path / "output")):
        (tmp_path / "input").read_bytes()
    assert list(tmp_path.iterdir()) == []
    full = pytest.raises(BrstackError, match="cannot write /dev/full: No space")
    with full, whole_file("/dev/full") as file:
        file.write(b"data")
