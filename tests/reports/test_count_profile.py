"""What a count holds, from totals that the test chooses."""

import json
import struct
import zlib
from array import array
from itertools import chain

import pytest
from support.synthetic import BASE, mapping, stack, write_recording

import brstack
from brstack import BranchType
from brstack.model.counts import Alias, Counts
from brstack.model.errors import FormatError
from brstack.outputs.optimisers.text import bolt_text
from brstack.profile.counts import sum_profiles
from brstack.profile.from_counts import CountBuilder
from brstack.profile.function_names import names_in
from brstack.profile.merged_file import MergedProfile, encode, read_profile_file
from brstack.profile.one_binary import counts_in
from brstack.symbols.elf import Elf
from brstack.symbols.images import Images
from brstack.symbols.spaces import AddressSpaces

CALL, COND, RET = BranchType.CALL.flags, BranchType.COND.flags, BranchType.RET.flags


def packed(rows):
    return array("Q", chain(*rows)).tobytes()


def counted(program, pids=(1,), is_short=False):
    """In each process, `main` calls `work`, whose loop turns ten times, and then exits."""
    spaces = AddressSpaces({})
    builder = CountBuilder(spaces)
    for pid in pids:
        base = BASE + (pid << 32)
        spaces.apply(mapping(program.path, base, pid))
        main, work = base + program.main, base + program.work
        edges = [(main + 4, work, CALL, 1), (work + 30, main + 9, RET, 1), (work, work, COND, 0)]
        edges += [(work + 20, work + 8, COND, 4), (work + 20, work + 8, COND, 5)]
        ranges = [(main, main + 4, 1, 2, 1), (work, work + 20, 1, 6, 1)]
        ranges += [(work + 8, work + 20, 8, 4, 1), (work + 8, work + 30, 1, 7, 2)]
        ranges += [(main + 9, main + 15, 1, 2, 0)]
        builder.add(Counts(pid, packed(edges), packed(ranges)))
    return builder.finish(is_short)


def stored(profile, path):
    path.write_bytes(encode(MergedProfile(profile, (path.name,))))
    return path


def test_processes_add_up_wherever_they_were_loaded(program):
    profile = counted(program, pids=(1, 2, 3))
    assert (profile.branches, profile.instructions) == (3 * 11, 3 * 49)
    assert profile.executed.total("branch_instructions") == 3 * 12
    (loop,) = brstack.report(profile, "loops")
    assert (loop["head"], loop["iterations"], loop["entries"]) == ("work+0x8", 30, 3)


def test_bolt_is_told_which_ranges_were_entered_from_another_function(program):
    main, work = program.main, program.work
    with Elf.open(program.path) as elf:
        text = bolt_text(counts_in(counted(program), program.path), elf).decode()
    assert set(text.splitlines()) == {
        f"B {main + 4:x} {work:x} 1 0",
        f"B {work + 20:x} {work + 8:x} 9 0",
        f"B {work + 30:x} {main + 9:x} 1 0",
        f"F {work + 8:x} {work + 20:x} 8",
        f"F {work + 8:x} {work + 30:x} 1",
        f"f {main:x} {main + 4:x} 1",
        f"f {main + 9:x} {main + 15:x} 1",
        f"f {work:x} {work + 20:x} 1",
    }


@pytest.mark.parametrize("is_short", [False, True])
def test_sum_of_counts_is_a_count(program, tmp_path, is_short):
    parts = counted(program), counted(program, (1, 2), is_short)
    paths = [stored(part, tmp_path / str(n)) for n, part in enumerate(parts)]
    brstack.merge(paths, tmp_path / "sum")
    total = read_profile_file(str(tmp_path / "sum")).profile
    assert (total.is_exact, total.is_short, total.instructions) == (True, is_short, 3 * 49)


def test_sum_with_samples_is_not_exact_and_keeps_version_1(program, tmp_path):
    at = BASE + program.main
    samples = write_recording(tmp_path / "data", mapping(program.path), stack((at, at + 9)))
    total = sum_profiles([counted(program, is_short=True), brstack.load_profile(samples)])
    assert (total.is_exact, total.is_short, total.instructions) == (False, False, None)
    assert stored(total, tmp_path / "sum").read_bytes()[8] == 1


def test_pieces_under_an_alias_are_joined_where_no_branch_explains_the_rest(program):
    spaces, main = AddressSpaces({}), (1 << 50) + program.main
    builder = CountBuilder(spaces)
    spaces.apply(mapping(program.path))
    builder.add_alias(Alias(1, BASE, BASE + (1 << 20), -2, 1 << 50))
    spaces.apply(mapping(program.path, path="/another", build_id=b"other"))
    # Two system calls, of which the second once never returns; then an exit, before other code.
    pieces = [
        (main, main + 4, 5, 2, 0),
        (main + 5, main + 9, 5, 2, 0),
        (main + 30, main + 39, 1, 3, 0),
    ]
    ranges = [(main + 10, main + 20, 4, 3, 1), (main + 40, main + 50, 4, 1, 1)]
    builder.add(
        Counts(-2, packed([(main + 20, main + 40, COND, 4)]), packed(ranges), packed(pieces))
    )
    profile = builder.finish(False)
    found = [
        (a - program.main, b - program.main, n)
        for a, b, n in counts_in(profile, program.path).ranges
    ]
    assert found == [(0, 9, 1), (0, 20, 4), (30, 39, 1), (40, 50, 4)]
    assert profile.instructions == 39


def test_a_count_whose_parts_do_not_fit_is_refused(program, tmp_path):
    profile = counted(program)
    profile = profile._replace(names=names_in(profile, Images()))
    whole = stored(profile, tmp_path / "count").read_bytes()
    assert read_profile_file(str(tmp_path / "count")).profile.names == profile.names != {}
    size = struct.unpack_from("<Q", whole, 16)[0]
    header = json.loads(whole[24 : 24 + size])
    for changes in (
        {"executed": header["executed"] + 1},
        {"functions": header["functions"] - 1, "names": header["names"] + 24},
        {"binaries": header["binaries"][:1]},
        {"names": -1},
    ):
        text = json.dumps(header | changes).encode()
        body = text + whole[24 + size :]
        data = whole[:12] + struct.pack("<IQ", zlib.crc32(body), len(text)) + body
        (tmp_path / "count").write_bytes(data)
        with pytest.raises(FormatError, match="damaged profile"):
            brstack.load_profile(tmp_path / "count")
