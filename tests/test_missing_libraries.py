"""An installation on POWER has no iced-x86, a plain one has no extras, and any may lack libdw."""

import sys
from pathlib import Path

import pytest
from support.tools import run, tool

STORED = Path(__file__).parent / "released" / "0.1.0"
LAUNCHER = """
import ctypes, sys
load = ctypes.CDLL.__init__
ctypes.CDLL.__init__ = lambda self, name, **options: load(
    self, name and name.replace("libdw", "absent"), **options
)
sys.modules.update(dict.fromkeys(["iced_x86", "pyarrow", "distributed"]))
from brstack.cli.main import main
sys.exit(main())
"""


def lean_brstack(*arguments, **options):
    return run(sys.executable, "-c", LAUNCHER, *arguments, cwd=STORED, **options)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("script -i samples.data -F brstacksym --binary program", "halve+0xe/collatz+0x25"),
        ("report -i samples.data --binary program", "fibonacci"),
        ("report -i merged.brprof --binary program --view calls", "halve"),
        ("info program.trace", "183"),
        ("export bolt -i samples.data --binary program -o -", "B 400171 4001db 10 0"),
    ],
)
def test_x86_recordings_are_read_without_decoding_their_code(command, expected):
    assert expected in lean_brstack(*command.split()).stdout


@pytest.mark.parametrize(
    ("command", "package"),
    [
        ("annotate collatz -i samples.data --binary program", "iced-x86"),
        ("insns -i program.trace --binary program --all", "iced-x86"),
        ("export parquet -i samples.data -o {output}", "pyarrow"),
        ("merge --scheduler tcp://127.0.0.1:1 -o {output} samples.data", "distributed"),
    ],
)
def test_a_feature_names_its_missing_library(command, package, tmp_path):
    done = lean_brstack(*command.format(output=tmp_path / "output").split(), check=False)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert f"run `pip install {package}`" in line
    assert not list(tmp_path.iterdir())


def test_a_listing_does_without_source_lines(tmp_path):
    program, recording = tmp_path / "program", tmp_path / "perf.data"
    source = Path(__file__).parents[1] / "docs" / "example.c"
    run(tool("aarch64-linux-gnu-gcc"), "-O2", "-g", "-static", source, "-o", program)
    tool("qemu-aarch64")
    lean_brstack("record", "-o", recording, "-c", "1009", "--", program, "1")
    listing = lean_brstack("annotate", "scan", "-i", recording)
    assert "ldrb" in listing.stdout
    export = lean_brstack("export", "llvm", "-i", recording, "--binary", program, "-o", "-")
    for done in listing, export:
        assert done.stderr.count("install libdw1") == 1
        assert " -g" not in done.stderr
