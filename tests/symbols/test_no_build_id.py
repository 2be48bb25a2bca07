"""Recordings that know a file only by its path and inode, as some of perf's do."""

import os
import shutil

import pytest
from support.synthetic import BASE, addresses, compile_program, mapping, stack, write_recording
from support.tools import brstack, needs_x86_64, reference_perf, run

pytestmark = needs_x86_64

SOURCE = "void NAME(void) { for (volatile int i = 0; i < 30000000; i++); } int main() { NAME(); }"


def build(folder, name, *flags):
    folder.mkdir(exist_ok=True)
    return compile_program(folder, SOURCE, f"-DNAME={name}", "-Wl,--build-id=none", *flags)


def names(path, *options):
    done = brstack("script", "-i", path, "-F", "ip,sym", *options)
    return {line.split()[1] for line in done.stdout.splitlines()} & {"old", "new"}, done.stderr


@pytest.mark.parametrize("change", ["replaced", "overwritten"])
def test_perfs_recording_of_a_program_that_has_changed(tmp_path, change):
    program, other = build(tmp_path, "old"), build(tmp_path / "other", "new")
    path = tmp_path / "perf.data"
    if run(
        reference_perf(), "record", "-e", "cpu-clock:u", "-o", path, program, check=False
    ).returncode:
        pytest.skip("perf cannot record here")
    assert names(path) == ({"old"}, "")
    saved = shutil.copy(program, tmp_path / "other/program.old")
    if change == "replaced":  # by a file that is older than the recording, as in an upgrade
        other.rename(program)
    else:
        program.write_bytes(other.read_bytes())
        os.utime(program, ns=(0, path.stat().st_mtime_ns + 1))
    found, complaint = names(path)
    assert (found, f"not using '{program}'" in complaint) == (set(), True)
    os.rename(saved, other)
    assert names(path, "--binary", other) == ({"old"}, "")


def test_another_machines_file_is_doubted_and_must_fit(tmp_path):
    program = build(tmp_path, "old")
    sample = stack((0, BASE + addresses(program)["old"]))
    path = write_recording(tmp_path / "out", mapping(program, inode=1), sample, hostname="far")
    found, complaint = names(path)
    assert (found, "cannot check" in complaint) == ({"old"}, True)
    assert names(path, "--symfs", "/") == ({"old"}, "")
    write_recording(path, mapping(program, inode=1, size=1 << 24), sample, hostname="far")
    found, complaint = names(path)
    assert (found, "does not lie where" in complaint) == (set(), True)


def test_two_files_at_one_path_stay_apart(tmp_path):
    program, here = build(tmp_path, "new"), os.uname()
    ends, inode = (BASE + addresses(program)["new"],) * 2, program.stat().st_ino
    earlier = mapping(program, inode=inode + 1), stack(ends, ends)
    later = mapping(program, inode=inode, time=3), stack(ends, time=4)
    machine = {"hostname": here.nodename, "os_release": here.release}
    path = write_recording(tmp_path / "out", *earlier, *later, **machine)
    table = brstack("report", "-i", path, "--sort", "symbol_from", "--format=csv").stdout
    assert [line.split(",")[-1][:2] for line in table.splitlines()[1:]] == ["0x", "ne"]
