"""A short, seeded campaign finds nothing, and does find a planted fault."""

import os
import sys
from pathlib import Path

import pytest
from support.tools import needs_x86_64, run

pytestmark = needs_x86_64
FUZZER = Path(__file__).parents[2] / "fuzz" / "run.py"
PLANTED = """
import runpy, sys
from brstack.formats.perf_script import samples
samples.Collector.add_record = lambda self, event: {}
sys.argv.pop(0)
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return "--plain", "--first", 0, "--work", tmp_path_factory.mktemp("fuzz")


def test_every_target_runs_clean(options):
    lines = run(sys.executable, FUZZER, *options, "--cases", 100).stdout.splitlines()
    assert len(lines) == 9
    assert all(int(line.split()[5]) > 20 for line in lines), "too few cases got through"


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("__import__('os').abort()", "the worker died"),
        ("print('\\x1b')", "a control character"),
    ],
)
def test_a_planted_fault_is_found(options, fault, kind):
    words = "-c", PLANTED.format(fault), FUZZER, *options, "--cases", 10, "perf-text"
    done = run(sys.executable, *words, check=False, env=os.environ | {"BRSTACK_CORPUS": ""})
    assert done.returncode == 1
    assert kind in done.stdout
