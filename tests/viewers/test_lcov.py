"""`export lcov`, against gcov and genhtml."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
from support.programs import build
from support.synthetic import compile_program
from support.tools import brstack as command
from support.tools import record, run, tool

import brstack
from brstack.model.errors import UsageError

SOURCE = Path(__file__).with_name("covered.c")
TEXT = dict(enumerate(SOURCE.read_text().splitlines(), 1))


def exported(inputs, path, **options):
    """Each file's fields, such as DA, each as a list of its records' words."""
    brstack.export("lcov", inputs, path, **options)
    files = {}
    for line in path.read_text().splitlines():
        key, _, value = line.partition(":")
        if key == "SF":
            fields = files[value] = defaultdict(list)
        elif value:
            fields[key].append([int(w) if w.isdigit() else w for w in value.split(",")])
    return files


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lcov")
    assert brstack.count([build(SOURCE, "-O0", "-g")], folder / "count").status == 0
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    files = exported(folder / "count", folder / "count.info")
    assert list(files) == [str(SOURCE)]
    return files[str(SOURCE)]


@pytest.fixture(scope="module")
def gcov(folder):
    run(tool("gcc"), "-O0", "--coverage", SOURCE, "-o", "counted", cwd=folder)
    run(folder / "counted")
    done = run(tool("gcov"), "--json-format", "--stdout", "-b", *folder.glob("*.gcda"), cwd=folder)
    return json.loads(done.stdout)["files"][0]


def test_lines_equal_gcovs(ours, gcov):
    # A label alone has no code.
    lines = {
        line["line_number"]: line["count"]
        for line in gcov["lines"]
        if not TEXT[line["line_number"]].endswith(":")
    }
    assert 0 in lines.values()
    # gcov takes no notice of setjmp's second return.
    lines[next(number for number, text in TEXT.items() if "setjmp(" in text)] += 1
    assert dict(ours["DA"]) == lines


def test_functions_equal_gcovs(ours, gcov):
    functions = gcov["functions"]
    assert sorted(ours["FN"]) == sorted([f["start_line"], f["name"]] for f in functions)
    assert sorted(ours["FNDA"]) == sorted([f["execution_count"], f["name"]] for f in functions)
    assert [0, "never"] in ours["FNDA"]


def test_two_way_branches_equal_gcovs(ours, gcov):
    found = defaultdict(list)
    for line, _, _, count in ours["BRDA"]:
        found[line].append(count)
    lines = [line for line in gcov["lines"] if "switch" not in TEXT[line["line_number"]]]
    for line in lines:
        counts = [branch["count"] for branch in line["branches"]]
        own = found[line["line_number"]]
        assert sorted(0 if count == "-" else count for count in own) == sorted(counts)
        assert own == ["-"] * len(own) or line["count"]
    assert ours["BRH"] == [[sum(count not in (0, "-") for *_, count in ours["BRDA"])]]


def test_genhtml_reads_it(folder, ours):
    options = "--branch-coverage", "-o", folder / "html"
    done = run(tool("genhtml"), folder / "count.info", *options)
    assert "WARNING" not in done.stderr
    for kind, name in ("L", "lines"), ("FN", "functions"), ("BR", "branches"):
        assert f"({ours[kind + 'H'][0][0]} of {ours[kind + 'F'][0][0]} {name})" in done.stdout


def test_a_trace_gives_the_same_and_inputs_add_up(folder, ours, tmp_path):
    brstack.trace([build(SOURCE, "-O0", "-g")], tmp_path / "trace")
    assert exported(tmp_path / "trace", tmp_path / "a")[str(SOURCE)] == ours
    both = exported([tmp_path / "trace", folder / "count"], tmp_path / "b")[str(SOURCE)]
    assert both["DA"] == [[line, 2 * count] for line, count in ours["DA"]]


@pytest.mark.parametrize("compiler", ["gcc", "clang-19"])
def test_optimised_code_that_ran_is_never_said_not_to(compiler, ours, tmp_path):
    run(tool(compiler), "-O2", "-g", SOURCE, "-o", tmp_path / "fast")
    brstack.count([tmp_path / "fast"], tmp_path / "count")
    lines = dict(exported(tmp_path / "count", tmp_path / "info")[str(SOURCE)]["DA"])
    for text, ran in ('puts("never")', False), ("longjmp(", True), ("printf(", True):
        (number,) = (number for number, line in TEXT.items() if text in line)
        assert bool(lines.get(number)) == ran


def test_templates_and_inline_functions_add_up(tmp_path):
    source = """
        template <class T> T twice(T n) {
            if (n > 100)
                return 0;
            return n + n;
        }
        int main() { return twice(1) + twice(2) + twice(1.5) - 9; }
    """
    program = compile_program(tmp_path, source, "-O0", "-g", compiler="g++", suffix=".cpp")
    brstack.count([program], tmp_path / "count")
    (fields,) = exported(tmp_path / "count", tmp_path / "info").values()
    assert dict(fields["DA"]) == {2: 3, 3: 3, 4: 0, 5: 3, 7: 1}
    assert sorted(fields["FNDA"]) == [[1, "_Z5twiceIdET_S0_"], [1, "main"], [2, "_Z5twiceIiET_S0_"]]


def test_a_named_binary_may_have_moved_or_never_have_run(folder, ours, tmp_path):
    moved = tmp_path / "moved"
    moved.write_bytes(build(SOURCE, "-O0", "-g").read_bytes())
    idle = compile_program(tmp_path, "int main(void) {\n return 0;\n}", "-O0", "-g")
    with pytest.warns(UserWarning, match="never ran"):
        files = exported(folder / "count", tmp_path / "info", binary=[moved, idle])
    assert files.pop(str(SOURCE)) == ours
    assert [fields["DA"] for fields in files.values()] == [[[1, 0], [2, 0]]]
    with pytest.raises(UsageError, match="another build"):
        exported(folder / "count", tmp_path / "info", binary=idle.rename(tmp_path / "covered"))


def test_names_stay_text(tmp_path):
    source = r"""
        #line 1 "a\nDA:1,5\nb.c"
        int work(int n) __asm__("one,two");
        int work(int n) { return n + 1; }
        int main(void) { return work(-1); }
    """
    program = compile_program(tmp_path, source, "-O0", "-g", compiler="clang-19")
    brstack.count([program], tmp_path / "count")
    ((path, fields),) = exported(tmp_path / "count", tmp_path / "info").items()
    assert path.endswith(r"a\x0aDA:1,5\x0ab.c")
    assert fields["DA"] == [[2, 1], [3, 1]]
    assert fields["FNDA"] == [[1, r"one\x2ctwo"], [1, "main"]]


def test_what_cannot_show_that_a_line_never_ran_is_refused(tmp_path):
    program = build(SOURCE, "-O0", "-g")
    record("-c", "1", "-o", tmp_path / "samples", program)
    brstack.trace([program], tmp_path / "part", function="classify")
    brstack.count(["true"], tmp_path / "bare")
    reasons = {"samples": "samples cannot", "part": "part of the run", "bare": "build with -g"}
    for name, reason in reasons.items():
        done = command("export", "lcov", "-i", name, "-o", "out", cwd=tmp_path, check=False)
        assert done.returncode == 2
        assert re.search(reason, done.stderr)
        assert not (tmp_path / "out").exists()
