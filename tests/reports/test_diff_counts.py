"""`diff` of two counts, as a check in CI."""

import json
import shutil

import pytest
from support.synthetic import compile_program
from support.tools import brstack as command
from support.tools import needs_x86_64

import brstack
from brstack import Only
from brstack.model.errors import BrstackWarning, UsageError
from brstack.outputs.table import Report

# `NAME(n)` runs 2 * n + 1 instructions.
SOURCE = r"""
#define SPIN(name) void name(long n); asm(".text; .type " #name ", @function;" \
    #name ": dec %rdi; jnz " #name "; ret; .size " #name ", . - " #name);
#define SPIN_AS(name) SPIN(name)
SPIN_AS(EXTRA) SPIN(grows) SPIN(stays)
int main(void) { EXTRA(10); grows(TURNS); stays(500000); }
"""
OWN = Only(functions=["grows", "stays"])


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    """Two builds under different names, which are gone, and were not put in the cache."""
    folder, paths = tmp_path_factory.mktemp("counts"), []
    for name, turns in ("old", 499_999), ("new", 519_999):
        built = tmp_path_factory.mktemp(name)
        program = compile_program(
            built, SOURCE, f"-DEXTRA={name}_only", f"-DTURNS={turns}", name=name
        )
        paths.append(brstack.count([program], folder / name, build_id_cache=False).path)
        shutil.rmtree(built)
    return paths


@needs_x86_64
def test_functions_that_grew_are_named_without_the_binaries(counts):
    result = brstack.diff(*counts, fail_above=1)
    first = next(iter(result))
    assert (first["function"], first["instructions_a"], first["growth"]) == (
        "grows",
        999_999,
        40_000,
    )
    assert "stays" not in result.columns["function"]
    assert (result.only_in_a, result.only_in_b) == (["old_only"], ["new_only"])
    assert "most in grows" in result.failure
    assert brstack.report(counts[0], "functions", limit=1).columns["function"] == ["stays"]
    total = brstack.merge(counts).profile
    assert brstack.report(total, "functions", limit=1).columns["function"] == ["grows"]


@needs_x86_64
def test_the_status_says_whether_the_growth_is_above_the_limit(counts):
    # These two functions grow from 2,000,000 instructions by exactly 2%.
    assert brstack.diff(*counts, fail_above=1.999, only=OWN).failure
    assert not brstack.diff(*counts, fail_above=2, only=OWN).failure
    assert not brstack.diff(*counts[::-1], fail_above=0).failure
    assert "# ran only in a: old_only\n" in command("diff", "--fail-above", "5%", *counts).stdout
    done = command("diff", "--fail-above=1", "--format=json", *counts, check=False)
    assert done.returncode == 1
    assert json.loads(done.stdout)["failure"] in done.stderr


@needs_x86_64
def test_a_short_count_on_either_side_fails(counts):
    whole = brstack.load_profile(counts[0])
    for pair in (whole, whole._replace(is_short=True)), (whole._replace(is_short=True), whole):
        assert "is short" in brstack.diff(*pair, fail_above=100).failure
        with pytest.warns(BrstackWarning, match="is short"):
            brstack.diff(*pair)


@needs_x86_64
def test_exclusive_keeps_what_ran_in_one(counts):
    result = brstack.diff(*counts, sort="symbol_to", exclusive=True, only=Only(dsos=["old", "new"]))
    assert {"old_only", "new_only"} <= set(result.columns["symbol_to"])
    assert not any(row["count_a"] and row["count_b"] for row in result)


@needs_x86_64
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fail_above": 1}, "holds samples, which give no total"),
        ({"exclusive": True, "sort": "dso"}, "cannot show that something never ran"),
        ({"fail_above": float("nan")}, "takes a percentage"),
        ({"fail_above": 1, "sort": "dso"}, "--sort is for the edges view"),
    ],
)
def test_samples_and_bad_limits_are_refused(counts, options, message):
    samples = brstack.load_profile(counts[0])._replace(is_exact=False, executed=None)
    with pytest.raises(UsageError, match=message):
        brstack.diff(samples, counts[1], **options)


def test_a_notebook_gets_a_table_in_which_names_stay_text():
    names = ["<img src=x>", "a$b$c", *["f"] * 200]
    report = Report({"percent": [0.5] * 202, "function": names}, {"view": "<b>"}, 300)
    html = report._repr_html_()
    assert html.count("<tr>") == 101 and "200 more rows" in html and ">0.50%<" in html
    assert "&lt;img src=x&gt;" in html and "&lt;b&gt;" in html and "a$b" not in html
