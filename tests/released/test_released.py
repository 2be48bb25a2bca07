"""What users stored with a release opens for ever, and gives the output that the release gave."""

import re
from pathlib import Path

import pyarrow.parquet
import pytest
from support.tools import brstack

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/output.txt"))
TRANSCRIPT = re.compile(r"^\$ brstack (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
# A line that says what the shares are shares of, which the first release did not print.
LEGEND = re.compile(r"^# percent(?:: of | of: ).*\n", re.MULTILINE)


@pytest.fixture(autouse=True)
def empty_build_id_cache(monkeypatch, tmp_path):
    """The guest's names must come from the recording."""
    monkeypatch.setenv("PERF_BUILDID_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("release", "command", "expected"),
    [
        pytest.param(release, command, expected, id=f"{release.name} {command}")
        for release in RELEASES
        for command, expected in TRANSCRIPT.findall((release / "output.txt").read_text())
    ],
)
def test_a_stored_file_gives_the_same_output(release, command, expected):
    output = brstack(*command.split(), cwd=release).stdout
    assert LEGEND.sub("", output) == LEGEND.sub("", expected)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_new_parquet_joins_the_stored(release, tmp_path):
    arguments = "-i", "samples.data", "--binary", "program", "-o", tmp_path / "new.parquet"
    brstack("export", "parquet", *arguments, cwd=release)
    new = pyarrow.parquet.read_table(tmp_path / "new.parquet")
    stored = pyarrow.parquet.read_table(release / "samples.parquet")
    assert new.schema.equals(stored.schema, check_metadata=True)
    assert new.to_pylist() == stored.to_pylist()


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_stored_profile_knows_the_recordings_in_it(release, tmp_path):
    """Otherwise `merge -o all.brprof all.brprof incoming/` would count them twice."""
    again = tmp_path / "again.brprof"
    brstack("merge", "-o", again, "merged.brprof", "samples.data", "program.trace", cwd=release)
    report = "report", "--binary", "program", "--view", "blocks", "-i"
    expected = brstack(*report, "merged.brprof", cwd=release).stdout
    assert brstack(*report, again, cwd=release).stdout == expected
