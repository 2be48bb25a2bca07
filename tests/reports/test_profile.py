"""Which edges and ranges a profile holds."""

import random
import shutil
from collections import Counter
from itertools import pairwise

import pytest
from support.synthetic import BASE, compile_program, mapping, stack, write_recording

from brstack import BranchFilter, load_profile
from brstack.model.branch import MISPREDICTED, NOT_TAKEN, SPECULATION_SHIFT, Speculation
from brstack.model.description import SampledEvent
from brstack.model.errors import BrstackWarning, UsageError
from brstack.model.events import Mapping
from brstack.profile.one_binary import OUTSIDE, counts_in
from brstack.util.rows import Rows

WRONG_PATH = Speculation.SPEC_WRONG_PATH << SPECULATION_SHIFT
KERNEL = 0xFFFF_FFFF_8100_0000


@pytest.fixture
def counted(program, tmp_path):
    """The edges and ranges of some stacks, in which small numbers are offsets in `main`."""

    def absolute(number):
        return BASE + program.main + number if 0 < number < 0x300 else number

    def relative(rows):
        return {tuple(at and at - program.main for at in row[:2]): row[2] for row in rows}

    def count(*stacks, **description):
        batches = [stack(*((absolute(s), absolute(t), *f) for s, t, *f in one)) for one in stacks]
        path = write_recording(tmp_path / "data", mapping(program.path), *batches, **description)
        counts = counts_in(load_profile(path), program.path)
        return relative(counts.edges), relative(counts.ranges)

    return count


def test_ranges_lie_between_neighbours_and_never_between_stacks(counted):
    edges, ranges = counted([(1, 10), (20, 30), (30, 10)], [(20, 30)])
    assert edges == {(1, 10): 1, (20, 30): 2, (30, 10): 1}
    assert ranges == {(10, 20): 1, (30, 30): 1}


@pytest.mark.parametrize("flags", [NOT_TAKEN, NOT_TAKEN | MISPREDICTED, WRONG_PATH])
def test_branches_that_were_not_really_taken_are_passed_over(counted, flags):
    edges, ranges = counted([(1, 10), (15, 90, flags), (20, 30)])
    assert (edges, ranges) == ({(1, 10): 1, (20, 30): 1}, {(10, 20): 1})


def test_source_zero_makes_no_edge_and_ends_no_range(counted):
    edges, ranges = counted([(1, 10), (0, 40), (50, 60)])
    assert ranges == {(40, 50): 1}
    assert {edge: n for edge, n in edges.items() if edge[0] != OUTSIDE} == {(1, 10): 1, (50, 60): 1}


def test_return_from_the_kernel_is_outside_and_breaks_the_range(counted):
    edges, ranges = counted([(1, 10), (KERNEL, 40), (50, 60)])
    assert edges == {(1, 10): 1, (OUTSIDE, 40): 1, (50, 60): 1}
    assert ranges == {(40, 50): 1}


def test_range_never_runs_backward(counted):
    assert counted([(1, 50), (20, 30)])[1] == {}


def test_filtered_recording_has_edges_but_no_ranges(counted):
    calls = SampledEvent(branch_filter=BranchFilter.ANY_CALL | BranchFilter.U, period=9)
    assert counted([(1, 10), (20, 30)], events=(calls,)) == ({(1, 10): 1, (20, 30): 1}, {})


def test_many_random_stacks_sum_as_a_plain_count_does(counted):
    chance = random.Random(1)
    stacks = [
        [(chance.randrange(1, 300), chance.randrange(1, 300)) for _ in range(depth)]
        for depth in [2000, *(chance.randrange(40) for _ in range(3000))]
    ]
    edges, ranges = counted(*stacks)
    assert edges == Counter(edge for one in stacks for edge in one)
    spans = ((first[1], second[0]) for one in stacks for first, second in pairwise(one))
    assert ranges == Counter(span for span in spans if span[0] <= span[1])


def test_layouts_and_names_do_not_matter_but_a_new_mapping_does(program, tmp_path):
    other = 0x5500_0000_0000

    def jump(base, **fields):
        return stack((base + program.main, base + program.leaf, MISPREDICTED), **fields)

    path = write_recording(
        tmp_path / "data",
        mapping(program.path),
        mapping(program.path, other, pid=2, path="/a/copy"),
        jump(BASE),
        jump(other, pid=2),
        mapping(program.path, time=3, path="/unrelated", build_id=b"unrelated"),
        jump(BASE, time=4),
    )
    renamed = shutil.copy(program.path, tmp_path / "renamed")
    assert list(counts_in(load_profile(path), renamed).edges) == [
        (program.main, program.leaf, 2, 2)
    ]
    assert counts_in(load_profile(path, tid=2), renamed).branches == 1
    with pytest.warns(BrstackWarning, match="already counted"):
        assert counts_in(load_profile([path, path]), renamed).branches == 2


def test_absent_binary_lists_those_present_and_another_build_names_both(program, tmp_path):
    events = mapping(program.path), Mapping(1, 1, 1, 0x1000, 0x1000, 0, "/lib/libm.so")
    branches = stack((0x1000, BASE + program.main), (BASE + program.main, 0x1000))
    profile = load_profile(write_recording(tmp_path / "data", *events, branches))
    with pytest.raises(UsageError, match=f"not in the recording.* {program.path}, /lib/libm.so"):
        counts_in(profile, compile_program(tmp_path, "int main() {}", name="stranger"))
    with pytest.raises(UsageError, match=f"another build.*{events[0].build_id.hex()}"):
        counts_in(profile, compile_program(tmp_path, "int main() {}"))


def test_rows_sort_and_print_words_of_every_size():
    chance = random.Random(2)
    rows = [
        tuple(chance.getrandbits(chance.choice([1, 12, 64])) for _ in "ab") for _ in range(5000)
    ]
    table = Rows.of((word for row in rows for word in row), ("a", "b"))
    assert list(table.sorted("a", "b")) == sorted(rows)
    assert list(table.sorted("b", descending=True)) == sorted(rows, key=lambda row: -row[1])
    assert table.format(b"%x:%d\n") == b"".join(b"%x:%d\n" % row for row in rows)
    with pytest.raises(ValueError):
        table.take(Rows.of([5000]))
