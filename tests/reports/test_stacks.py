"""The functions view and the exports of call stacks, from every kind of input."""

import random
import re
from array import array
from collections import Counter

import pytest
from support.synthetic import BASE, compile_program, mapping, stack, write_recording
from support.tools import brstack as command
from support.tools import corpus, needs_x86_64, reference_perf, run, tool

import brstack
from brstack import BranchFilter, Only
from brstack.model.description import BASIC_FIELDS, SampledEvent
from brstack.model.errors import FormatError, UnsupportedError, UsageError
from brstack.model.events import Comm
from brstack.model.runs import CUT, USER_CONTEXT
from brstack.profile.call_tree import CUT_LABEL, CallTree

# `often` makes 100 of the 101 calls of `work`, but `once` causes ten times as much of it.
# `work` runs 2 * n + 1 instructions.
SOURCE = r"""
void work(long n);
asm(".text; .type work, @function; work: .cfi_startproc; dec %rdi; jnz work; ret;"
    ".cfi_endproc; .size work, . - work");
void down(int depth) { if (depth) down(depth - 1); else work(10); }
void often(void) { for (int i = 0; i < 100; i++) work(1000); }
void once(void) { work(1000000); }
int main(void) { often(); once(); down(3); }
"""
WORK = 100 * 2001 + 2000001 + 21
CHAINS = SampledEvent("cpu-clock", fields=BASIC_FIELDS - {"brstack"} | {"callchain"}, frequency=99)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    program = compile_program(folder, SOURCE, "-g")
    ways = {
        "trace": ["trace"],
        "count": ["count"],
        "chains": ["record", "-g", "-c", "101"],
        "calls": ["record", "-j", "stack", "-c", "101"],
        "branches": ["record", "-c", "101"],
        "filtered": ["record", "-j", "any_call", "-c", "101"],
    }
    for name, words in ways.items():
        command(*words, "--engine=software", "-o", folder / name, program)
    return folder


def functions(source, **options):
    return {row["function"]: row for row in brstack.report(source, "functions", **options)}


def folded(source, **options):
    brstack.export("folded", source, f"{source}.folded", **options)
    with open(f"{source}.folded") as lines:
        pairs = [line.rsplit(" ", 1) for line in lines]
    assert len(pairs) == len(dict(pairs))
    return {path: int(weight) for path, weight in pairs}


def pprof(source, *options):
    brstack.export("pprof", source, f"{source}.pb.gz")
    return run(tool("go"), "tool", "pprof", *options, f"{source}.pb.gz").stdout


def sample(*chain, period=1, **fields):
    addresses = [at if at == CUT or at < 0x100 else BASE + at for at in chain]
    return stack(ip=addresses[0], call_chain=(USER_CONTEXT, *addresses), period=period, **fields)


@needs_x86_64
@pytest.mark.parametrize("name", ["trace", "count"])
def test_exact_instructions_and_calls(folder, name):
    result = brstack.report(folder / name, "functions", limit=1)
    (row,) = result
    assert (row["function"], row["instructions"], row["calls"]) == ("work", WORK, 102)
    assert result.facts["percent_of"] == "instructions"
    assert row["percent"] == pytest.approx(100 * WORK / result.facts["instructions"])


@needs_x86_64
def test_a_count_and_a_trace_agree_on_the_programs_functions(folder):
    def own(name):
        rows = functions(folder / name, only=Only(dsos=["program"])).items()
        return {key: (row["instructions"], row["calls"]) for key, row in rows}

    assert own("count") == own("trace")


@needs_x86_64
@pytest.mark.parametrize("name", ["trace", "chains", "calls"])
def test_callers_get_the_work_that_they_cause_and_not_their_share_of_calls(folder, name):
    rows = functions(folder / name)
    assert next(iter(rows)) == "work"
    assert rows["once"]["percent"] < 0.1
    ratio = rows["once"]["inclusive_percent"] / rows["often"]["inclusive_percent"]
    assert ratio == pytest.approx(10, 0.01)
    assert max(row["inclusive_percent"] for row in rows.values()) <= 100
    stacks = folded(folder / name)
    assert re.fullmatch("program;_start;.*;main;once;work", max(stacks, key=stacks.get))


@needs_x86_64
def test_each_kind_of_samples_says_what_its_shares_are_of(folder):
    bases = {"branches": "sampled instructions", "filtered": "sampled branches"}
    for name, basis in bases.items():
        result = brstack.report(folder / name, "functions", limit=1)
        assert (result.facts["percent_of"], result.columns["function"]) == (basis, ["work"])
        assert result.columns["inclusive_percent"] == [None]
    assert "not work done" in brstack.report(folder / "calls").facts["percent_of"]
    assert brstack.report(folder / "count", "calls").facts["percent_of"] == "calls"
    with pytest.raises(UnsupportedError, match="profile of filtered branches"):
        brstack.report(brstack.load_profile(folder / "calls"), "functions")
    with pytest.raises(UsageError, match="sorting by inclusive needs call stacks"):
        brstack.report(folder / "count", "functions", sort="inclusive")


@needs_x86_64
def test_folded_stacks_of_a_trace_hold_every_instruction_and_each_level_of_recursion(folder):
    stacks = folded(folder / "trace")
    assert sum(stacks.values()) == brstack.open_trace(folder / "trace").count()
    assert [n for path, n in stacks.items() if path.endswith("main" + ";down" * 4 + ";work")] == [
        21
    ]
    assert not any("[cut]" in path for path in stacks)


@needs_x86_64
def test_pprof_agrees_with_the_functions_view(folder):
    text = pprof(folder / "trace", "-top", "-nodefraction=0")
    found = {
        name: (int(a), int(b))
        for a, b, name in re.findall(r"(\d+) +\S+% +\S+% +(\d+) +\S+% +(.*)", text)
    }
    result = brstack.report(
        folder / "trace", "functions", only=Only(functions=["work", "down", "main"])
    )
    assert len(result) == 3
    for row in result:
        inclusive = round(row["inclusive_percent"] * result.facts["instructions"] / 100)
        assert found[row["function"]] == (row["instructions"], inclusive)
    assert re.search(r"once .*program.c:7\n", pprof(folder / "chains", "-top", "-lines"))


@needs_x86_64
@pytest.mark.parametrize("name", ["count", "branches"])
def test_an_export_without_stacks_says_how_to_get_some(folder, name):
    with pytest.raises(FormatError, match="no call stacks: record some with"):
        brstack.export("pprof", folder / name, folder / "out")
    assert not (folder / "out").exists()


def test_periods_weigh_samples_and_broken_chains_are_cut(program, tmp_path):
    main, work, leaf = program.main + 1, program.work + 1, program.leaf
    samples = [
        sample(leaf, work, work, main, period=700),
        # The call is the last instruction of `main`, so its return address is in `work`.
        sample(leaf, program.work, period=100),
        sample(leaf, CUT, period=100),
        sample(work, main, 0x10, period=100),
        Comm(3, 1, 2, "other"),
        sample(main, period=1000, tid=2, time=4),
    ]
    path = write_recording(tmp_path / "data", mapping(program.path), *samples, events=(CHAINS,))
    result = brstack.report(path, "functions", sort="inclusive", only=Only(comms=["program"]))
    shares = [(row["function"], row["percent"], row["inclusive_percent"]) for row in result]
    assert shares == [("leaf", 90, 90), ("main", 0, 90), ("work", 10, 80)]
    assert result.facts["percent_in_cut_stacks"] == 20
    assert result.facts["percent_of"] == "sampled processor time (cpu-clock)"
    assert folded(path, tid=2) == {"other;main": 1000}
    assert folded(path, tid=1) == {
        "program;main;work;work;leaf": 700,
        "program;main;leaf": 100,
        "program;[cut];leaf": 100,
        "program;[cut];main;work": 100,
    }
    assert re.search(r"comm: +other\n +1us +main\n", pprof(path, "-traces"))


def test_a_full_stack_of_calls_is_cut(program, tmp_path):
    call = BASE + program.main, BASE + program.work
    event = SampledEvent(branch_filter=BranchFilter.STACK | BranchFilter.U, period=1)
    runs = stack(call), stack(*[call] * 32)
    path = write_recording(tmp_path / "data", mapping(program.path), *runs, events=(event,))
    assert folded(path) == {"program;main;work": 1, f"program;[cut];{'main;' * 32}work": 1}


def test_names_stay_text(program, tmp_path):
    names = "a;b\nc", 'x "y" 12'
    changes = (
        f"--redefine-sym={old}={new}" for old, new in zip(("main", "leaf"), names, strict=True)
    )
    run(tool("objcopy"), *changes, program.path, tmp_path / "renamed")
    events = mapping(tmp_path / "renamed"), sample(program.leaf, program.main + 1, period=5)
    path = write_recording(tmp_path / "data", *events, events=(CHAINS,), comm="# ;\x1b")
    assert folded(path) == {'#_:\\x1b;a:b\\x0ac;x "y"_12': 5}
    assert re.search(r'x "y" 12\n +a;b\\x0ac\n', pprof(path, "-traces"))


@pytest.mark.filterwarnings("ignore::brstack.BrstackWarning")
def test_shares_of_a_real_recording_equal_perfs():
    path = corpus() / "perf-data/perf.data.raw_callgraph_branch-3.4"
    options = "-f", "--stdio", "--no-branch-stack", "--no-children", "-g", "none", "-s", "dso"
    text = run(reference_perf(), "report", *options, "-i", path).stdout
    theirs = {dso: float(share) for share, dso in re.findall(r"(?m)^ +([\d.]+)% +(\S+)", text)}
    ours = Counter()
    for row in brstack.report(path, "functions"):
        ours[row["dso"]] += row["percent"]
    assert len(theirs) > 2
    assert sorted((+ours).values()) == pytest.approx(sorted(theirs.values()), abs=0.006)


@pytest.mark.parametrize("limits", [{"most": 500}, {"deepest": 4}])
def test_a_tree_that_is_too_large_keeps_heavy_stacks_and_each_labels_own_weight(limits):
    tree, own, chance = CallTree(**limits), Counter(), random.Random(0)
    stacks = [([1, *chance.choices(range(2, 9), k=chance.randint(1, 9))], 1) for _ in range(5000)]
    # The heavy one comes when the tree has long been full.
    for labels, weight in [*stacks, ([1, 9, 8, 7], 1000), *stacks]:
        tree.add(array("I", labels).tobytes(), weight)
        own[labels[-1]] += weight
    found = {
        text: weight for text, _, weight, _ in tree.stacks([bytes([n]) for n in range(10)], False)
    }
    assert found[bytes([1, 9, 8, 7])] == 1000
    real = {bytes(labels) for labels, _ in stacks} | {bytes([1, 9, 8, 7])}
    assert all(CUT_LABEL in text for text in found.keys() - real) and found.keys() - real
    assert len(tree) <= limits.get("most", len(tree))
    for text, weight in found.items():
        own[text[-1]] -= weight
    assert set(own.values()) == {0}
