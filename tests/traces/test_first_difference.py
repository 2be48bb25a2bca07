"""Where did two runs part? The program says where it will."""

import functools
import json
import os
from pathlib import Path

import pytest
from support.programs import build
from support.tools import brstack as command

import brstack
from brstack import first_difference

SOURCE = Path(__file__).with_name("programs") / "parts.c"
ROUND = 40_000


def line_of(comment):
    lines = SOURCE.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"// {comment}"))


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    @functools.cache
    def traced(way, text="x", *more, flags=()):
        path = tmp_path_factory.mktemp("parts") / "trace"
        brstack.trace([build(SOURCE, *flags), way, str(ROUND), text, *more], path, cwd=path.parent)
        return path

    return traced


def address_at(path, way):
    with brstack.open_trace(path) as trace:
        return next(trace.addresses(way.tid, range(way.instruction, way.instruction + 1)))[0]


@pytest.mark.parametrize("cores", [1, 2])
def test_a_conditional_branch_with_its_line_stack_and_place_in_each(traced, cores, monkeypatch):
    monkeypatch.setattr("brstack.api.first_difference.usable_cores", lambda: cores)
    paths = traced("-"), traced("c", "long" * 100)
    for order in paths, paths[::-1]:
        parting = first_difference(*order)
        assert (parting.branch.function, parting.branch.line) == ("check", line_of("conditional"))
        ways = dict(zip(order, (parting.a, parting.b), strict=True))
        assert [ways[path].what for path in paths] == ["taken", "not taken"]
        assert ways[paths[1]].target.line == line_of("conditional") + 1
        assert [(frame.function, frame.line) for frame in parting.stack[:3]] == [
            ("check", line_of("conditional")),
            ("work", line_of("loop")),
            ("main", line_of("start")),
        ]
        for path, way in ways.items():
            assert address_at(path, way) == way.source.address
    with brstack.open_trace(paths[0]) as trace:
        before = range(ways[paths[0]].instruction)
        assert trace.call_summary("check", within=before).facts["calls"] == ROUND + 1


def test_an_indirect_call(traced):
    parting = first_difference(traced("-"), traced("i"))
    assert parting.branch.line == line_of("indirect") and parting.text.startswith("call *")
    assert (parting.a.target.function, parting.b.target.function) == ("usual", "unusual")


def test_a_run_that_crashes_without_going_another_way(traced):
    for at, order in (1, (traced("-"), traced("x"))), (0, (traced("x"), traced("-"))):
        parting = first_difference(*order)
        crashed = (parting.a, parting.b)[at]
        assert crashed.what == "ended" and crashed.ending.cause.name == "SIGSEGV"
        assert parting.stack[0].function == "check"


def test_chosen_binaries_functions_and_threads(traced):
    alike = traced("-"), traced("-", "long" * 100)
    assert first_difference(*alike).branch is None
    in_libc = first_difference(*alike, only=brstack.Only(dsos=["libc.so.6"]))
    assert os.path.basename(in_libc.branch.binary) == "libc.so.6"
    assert (
        first_difference(traced("-"), traced("c"), only=brstack.Only(functions=["work"])).branch
        is None
    )
    paths = traced("-", "x", "thread"), traced("c", "x", "thread")
    assert first_difference(*paths).branch is None
    tids = []
    for path in paths:
        with brstack.open_trace(path) as trace:
            tids.append(list(trace.threads())[1])
    assert first_difference(*paths, tids=tuple(tids)).branch.line == line_of("conditional")
    with pytest.raises(brstack.BrstackError, match="thread 1 was not traced"):
        first_difference(*paths, tids=(tids[0], 1))
    with pytest.raises(brstack.BrstackError, match="check --dsos"):
        first_difference(*paths, only=brstack.Only(dsos=["absent"]))


def test_the_command(traced):
    text = command("diff", "--first", traced("-"), traced("i")).stdout
    assert f"at parts.c:{line_of('indirect')}" in text and "taken, to parts`unusual+0x0" in text
    options = "--first", "--format", "json", "-d", "parts"
    assert (
        json.loads(command("diff", *options, traced("-"), traced("c")).stdout)["b"]["what"]
        == "not taken"
    )


def test_two_builds_are_refused(traced):
    with pytest.raises(brstack.BrstackError, match="different builds of parts"):
        first_difference(traced("-"), traced("-", flags=("-O1",)))
