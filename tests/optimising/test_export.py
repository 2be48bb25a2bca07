"""The exports' text on hand-made recordings, and the checks against an empty profile."""

import re
from pathlib import Path

import pyarrow.parquet
import pytest
from support.synthetic import BASE, addresses, compile_program, mapping, stack, write_recording
from support.tools import brstack, needs_x86_64, run, tool

import brstack as api
from brstack.model.branch import MISPREDICTED, NOT_TAKEN, SPECULATION_SHIFT
from brstack.model.description import SampledEvent
from brstack.model.filters import BranchFilter

pytestmark = needs_x86_64

SOURCE = "int twice(int x) { return 2 * x; }\nint main(int n) { return twice(n) + twice(3); }\n"
ELSEWHERE = 0x7FFF_0000_0000


def program_in(folder, *flags, name="program"):
    return compile_program(folder, SOURCE, *flags, name=name)


def recording_of(program, *batches, **description):
    main = BASE + addresses(program)["main"]
    batches = batches or [stack((main + 9, main), (main + 9, main))]
    return write_recording(
        program.with_name("perf.data"), mapping(program), *batches, **description
    )


@pytest.fixture
def program(tmp_path):
    return program_in(tmp_path, "-gdwarf-4", "-Wl,--emit-relocs")


def export(form, program, *options):
    arguments = "export", form, "--binary", program, "-o", "out", *options
    return brstack(*arguments, cwd=program.parent, check=False)


def test_what_is_counted_and_what_is_left_out(program):
    at = addresses(program)
    main, twice = at["main"], at["twice"]
    m, t = BASE + main, BASE + twice
    recording = recording_of(
        program,
        stack(
            (ELSEWHERE, m),
            (m + 1, m + 30, NOT_TAKEN),
            (m + 2, m + 30, 1 << SPECULATION_SHIFT),
            (m + 4, t, MISPREDICTED),
            (t + 3, m + 9),
            (m + 12, m + 9),
            (m + 12, ELSEWHERE),
        ),
        # A signal that the hardware hid leads from one function into another.
        stack((m + 4, t), (m + 12, m + 9)),
        stack((m + 20, m + 21), tid=2),
    )

    def lines(form):
        with pytest.warns(api.BrstackWarning, match="too few|AutoFDO 0.19"):
            result = api.export(form, recording, program.with_name("out"), binary=program, tid=1)
        assert (result.branches, result.number, result.is_enough) == (7, 5, False)
        return program.with_name("out").read_text().splitlines()

    assert set(lines("bolt")) == {
        f"B 0 {main:x} 1 0",
        f"B {main + 4:x} {twice:x} 2 1",
        f"B {twice + 3:x} {main + 9:x} 1 0",
        f"B {main + 12:x} {main + 9:x} 2 0",
        f"B {main + 12:x} 0 1 0",
        f"f {main:x} {main + 4:x} 1",
        f"f {twice:x} {twice + 3:x} 1",
        f"f {twice:x} {main + 12:x} 1",
        f"f {main + 9:x} {main + 12:x} 1",
        f"F {main + 9:x} {main + 12:x} 1",
    }
    assert lines("autofdo") == [
        "3",
        f"{twice:x}-{twice + 3:x}:1",
        f"{main:x}-{main + 4:x}:1",
        f"{main + 9:x}-{main + 12:x}:2",
        "0",
        "3",
        f"{twice + 3:x}->{main + 9:x}:1",
        f"{main + 4:x}->{twice:x}:2",
        f"{main + 12:x}->{main + 9:x}:2",
    ]


def test_a_merged_profile_and_standard_output(program):
    recording_of(program)
    export("bolt", program)
    brstack("merge", "-o", "merged", "perf.data", cwd=program.parent)
    done = export("bolt", program, "-i", "merged", "-o-")
    assert done.stdout == program.with_name("out").read_text() != ""
    assert "2 of 2 branches (100%)" in done.stderr


def refusal(form, program, *options):
    program.with_name("out").write_text("earlier")
    done = export(form, program, *options)
    assert done.returncode and done.stderr.count("\n") == 1, done.stderr
    assert program.with_name("out").read_text() == "earlier"
    return done.stderr


def test_a_binary_that_is_not_the_recorded_one(program, tmp_path):
    recording_of(program)
    other = program_in(tmp_path, "-O1", name="other")
    assert f"not in the recording, whose branches fall in {program}" in refusal("bolt", other)
    other.replace(program)
    assert "another build" in refusal("bolt", program)


def test_files_that_no_optimiser_takes(program, tmp_path):
    recording = recording_of(program)
    run(tool("objcopy"), "--only-keep-debug", program, tmp_path / "debug")
    run(tool("strip"), program, "-o", tmp_path / "stripped")
    assert "only debug info" in refusal("llvm", tmp_path / "debug")
    assert "stripped" in refusal("bolt", tmp_path / "stripped")
    assert "compile with -g" in refusal("llvm", tmp_path / "stripped")
    assert "compile with -g" in refusal("autofdo", tmp_path / "stripped")
    assert "linked program" in refusal("bolt", program_in(tmp_path, "-c", name="object"))
    assert "not an ELF file" in refusal("bolt", recording)
    assert "No such file" in refusal("bolt", tmp_path / "absent")


def test_recordings_that_would_give_an_empty_profile(program):
    main = BASE + addresses(program)["main"]
    recording_of(program, events=(SampledEvent(branch_filter=BranchFilter.ANY_CALL),))
    assert "-j any,u" in refusal("bolt", program)
    recording_of(program, stack())
    assert "no branches" in refusal("bolt", program)
    recording_of(program, stack((main + 9, main)))
    assert "--depth" in refusal("llvm", program)
    recording_of(program, stack((ELSEWHERE, ELSEWHERE)))
    assert "fall in" in refusal("bolt", program)


def test_outputs_that_cannot_or_must_not_be_written(program):
    before = recording_of(program).read_bytes(), program.read_bytes()
    assert "will not write over" in refusal("bolt", program, "-o", "perf.data")
    assert "will not write over" in refusal("bolt", program, "-o", "./program")
    assert "cannot write" in refusal("bolt", program, "-o", "absent/out")
    assert (program.with_name("perf.data").read_bytes(), program.read_bytes()) == before


def test_warnings_give_the_flag(tmp_path):
    program = program_in(tmp_path, "-gdwarf-5")
    recording_of(program)
    notes = export("bolt", program).stderr
    assert "-Wl,--emit-relocs" in notes and "reorder-functions" not in notes
    assert "next: brstack export gcc" in export("autofdo", program).stderr
    assert "debug info" not in export("llvm", program).stderr


def test_autofdo_gets_the_addresses_that_its_version_takes(tmp_path):
    linkers = Path(tool("ld.lld-19")).resolve().parent
    program = program_in(tmp_path, "-g", f"-B{linkers}", "-fuse-ld=lld")
    recording_of(program)
    listing = run(tool("objdump"), "-F", "--disassemble=main", program).stdout
    address, offset = re.search(r"0*(\w+) <main> \(File Offset: 0x(\w+)\)", listing).groups()
    assert address != offset
    for version, start in ("0.19", address), ("0.20", offset):
        export("autofdo", program, f"--autofdo-version={version}")
        assert program.with_name("out").read_text().startswith(f"1\n{start}-")


def test_debug_info_that_covers_only_a_library(tmp_path):
    library = compile_program(tmp_path, "int f(void) { return 1; }", "-g", "-c", name="f.o")
    program = program_in(tmp_path, library)
    recording_of(program)
    assert "only 0% of the hot code" in export("llvm", program).stderr


def test_parquet_to_a_file_and_a_pipe(program):
    recording = recording_of(program)
    brstack("export", "parquet", "-i", recording, "-o", program.with_name("out"))
    assert pyarrow.parquet.read_table(program.with_name("out")).num_rows == 2
    piped = brstack("export", "parquet", "-i", recording, "-o-", text=False).stdout
    assert piped == program.with_name("out").read_bytes()
    assert "one recording" in refusal("parquet", program, "-i", recording, "-i", recording)
