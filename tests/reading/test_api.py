"""NumPy, Arrow and Parquet, checked against perf's text."""

import io
import os
import re

import numpy
import pyarrow.parquet
import pytest
from support.synthetic import compile_program
from support.tools import brstack as command
from support.tools import corpus, needs_x86_64, reference_perf, run

import brstack


@pytest.fixture(scope="module")
def expected(recorded):
    """Each branch's source, type and source symbol, oldest first."""

    def entries(field):
        text = run(reference_perf(), "script", "-F", field, "-i", recorded[1]).stdout
        return [entry.split("/") for line in text.splitlines() for entry in line.split()[::-1]]

    pairs = zip(entries("brstack"), entries("brstacksym"), strict=True)
    return [(int(bare[0], 16), bare[6], re.sub(r"\+0x.*", "", named[0])) for bare, named in pairs]


def test_views_share_the_batchs_memory(recorded, expected):
    batches = list(brstack.open(recorded[1]).batches())
    assert numpy.shares_memory(batches[0].branches, numpy.frombuffer(batches[0].entries, "u1"))
    sources = numpy.concatenate([batch.branches["source"] for batch in batches])
    names = [brstack.BranchType(number).name for batch in batches for number in batch.types]
    assert list(zip(sources.tolist(), names, strict=True)) == [each[:2] for each in expected]
    assert sum(batch.runs["count"].sum() for batch in batches) == len(expected)


def test_names_while_iterating(recorded, expected):
    with brstack.open(recorded[1]) as recording:
        found = [recording.locate(r.pid, b.source).symbol for r in recording for b in r.branches]
    assert [name or "[unknown]" for name in found] == [each[2] for each in expected]


def test_arrow_and_parquet(recorded, expected, tmp_path):
    command("export", "parquet", "-i", recorded[1], "-o", tmp_path / "out")
    streamed = brstack.open(recorded[1]).to_arrow(names=True).read_all()
    for table in streamed, pyarrow.parquet.read_table(tmp_path / "out"):
        columns = (table[name].to_pylist() for name in ("source", "type", "source_symbol"))
        assert list(zip(*columns, strict=True)) == expected
        assert set(table["comm"].to_pylist()) == {"program"}
        assert table.schema.metadata[b"brstack.format"] == b"1"


def test_script_writes_the_commands_text_to_a_path_or_a_file(tmp_path):
    path, text = corpus() / "perf-data/propeller_sample.perfdata", io.BytesIO()
    expected = command("script", "-i", path, "-F", "pid,brstack", "--show-mmap-events").stdout
    options = {"fields": "pid,brstack", "show_events": ["mmap"], "jobs": 2}
    brstack.script(path, text, **options)
    brstack.script(path, tmp_path / "text", **options)
    assert "PERF_RECORD_MMAP" in expected
    assert text.getvalue().decode() == (tmp_path / "text").read_text() == expected
    with pytest.raises(brstack.BrstackError, match="will not write over the input"):
        brstack.script(tmp_path / "text", tmp_path / "text")


@needs_x86_64
def test_the_environment_is_the_commands_and_not_the_recorders(tmp_path):
    source = r"""#include <errno.h>
        #include <stdio.h>
        __attribute__((constructor)) void say(void) { puts(program_invocation_short_name); }"""
    library = compile_program(tmp_path, source, "-shared", "-fPIC", "-D_GNU_SOURCE")
    env = {"LD_PRELOAD": str(library), "PATH": os.defpath}
    with open(tmp_path / "output", "w") as output:
        brstack.record(["env"], tmp_path / "data", period=99, env=env, stdout=output)
    settings = [f"{name}={value}" for name, value in env.items()]
    assert (tmp_path / "output").read_text().split() == ["env", *settings]
