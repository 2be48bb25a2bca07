"""Each optimiser builds the same profile from our export as from the perf.data itself."""

import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
from support.tools import brstack, needs_x86_64, run, tool

pytestmark = needs_x86_64

LINKS = ["pie", "fixed", "lld", "lld-fixed", "library"]
SOURCE = Path(__file__).with_name("workload.c")


def export(form, subject, folder):
    """The file, and the command that brstack suggests."""
    output = folder / f"{form}.txt"
    done = brstack(
        "export", form, "-i", subject.recording, "--binary", subject.binary, "-o", output
    )
    assert ": enough" in done.stderr
    assert not re.search("warning: (?!AutoFDO 0.19)", done.stderr)
    return output, shlex.split(done.stderr.partition("next: ")[2])


def perf2bolt(version, binary, folder, *source):
    tool("perf")
    program = Path(tool(f"llvm-bolt-{version}")).resolve().with_name("perf2bolt")
    run(program, binary, *source, "-o", folder / "out.fdata")
    counts = Counter()
    for line in (folder / "out.fdata").read_text().splitlines():
        *edge, _, count = line.split()
        counts[tuple(edge)] += int(count)
    return counts


@pytest.mark.parametrize("version", [19, 22])
@pytest.mark.parametrize("link", LINKS)
def test_bolt(build, tmp_path, link, version):
    # perf2bolt 19 finds nothing in a perf.data whose PIE has its code mapped from offset 0.
    subject = build("lld-padded" if (link, version) == ("lld", 19) else link)
    counts, _ = export("bolt", subject, tmp_path)
    ours = perf2bolt(version, subject.binary, tmp_path, "--pa", "-p", counts)
    assert len(ours) > 30 and ours.total() > 100_000
    assert ours == perf2bolt(version, subject.binary, tmp_path, "-p", subject.recording)


def test_bolt_19_gets_a_profile_for_a_small_lld_pie(build, tmp_path):
    subject = build("lld")
    counts, _ = export("bolt", subject, tmp_path)
    assert perf2bolt(19, subject.binary, tmp_path, "--pa", "-p", counts).total() > 100_000


def profgen(binary, folder, source):
    tool("perf")
    output = folder / "out.prof"
    run(tool("llvm-profgen-19"), f"--binary={binary}", source, "--format=text", "-o", output)
    return output.read_text()


@pytest.mark.parametrize("link", LINKS)
def test_llvm_profgen(build, tmp_path, link):
    subject = build(link)
    counts, _ = export("llvm", subject, tmp_path)
    ours = profgen(subject.binary, tmp_path, f"--unsymbolized-profile={counts}")
    assert re.search(r"^compare:\d{5,}:\d{4,}$", ours, re.MULTILINE)
    assert ours == profgen(subject.binary, tmp_path, f"--perfdata={subject.recording}")


@pytest.mark.parametrize("link", LINKS)
def test_autofdo(build, tmp_path, link):
    subject = build(link)
    counts, _ = export("autofdo", subject, tmp_path)
    files = f"--binary={subject.binary}", f"--profile={counts}", f"--gcov={tmp_path}/afdo"
    run(tool("create_gcov"), *files, "--profiler=text", "--gcov_version=1")
    dump = run(tool("dump_gcov"), tmp_path / "afdo", "--gcov_version=1").stdout
    heads = dict(re.findall(r"^(\w+) total:\d+ head:(\d+)", dump, re.MULTILINE))
    counts, _ = export("llvm", subject, tmp_path)
    by_llvm = profgen(subject.binary, tmp_path, f"--unsymbolized-profile={counts}")
    for function in ("rare", "descend", "choose"):
        assert re.search(rf"^{function}:\d+:{heads[function]}$", by_llvm, re.MULTILINE)


def test_the_suggested_commands_give_a_program_and_a_profile_that_clang_applies(build, tmp_path):
    subject = build("pie")
    run(*export("bolt", subject, tmp_path)[1])
    assert run(f"{subject.binary}.bolt", "99").stdout == run(subject.binary, "99").stdout
    run(*export("llvm", subject, tmp_path)[1])
    use = f"-fprofile-sample-use={subject.binary}.prof"
    code = run(tool("clang-19"), "-O2", "-g", use, "-S", "-emit-llvm", "-o-", SOURCE).stdout
    assert max(map(int, re.findall(r'"function_entry_count", i64 (\d+)', code))) > 5000
    assert "branch_weights" in code


def test_gcc_11_applies_the_autofdo_profile(build, tmp_path):
    subject = build("pie", compiler="gcc-11")
    tool("create_gcov")
    run(*export("autofdo", subject, tmp_path)[1])
    options = f"-fauto-profile={subject.binary}.afdo", "-fdump-tree-optimized=stdout"
    dump = run("gcc-11", "-O2", "-g", *options, "-c", SOURCE, cwd=tmp_path).stdout
    assert max(map(int, re.findall(r"\[count: (\d+)\]", dump))) > 5000


def test_forked_children_many_runs_and_a_renamed_binary(build, tmp_path):
    subject = build("pie")
    renamed = tmp_path / "renamed"
    renamed.write_bytes(subject.binary.read_bytes())
    script = f"{subject.binary} 100 fork; {subject.binary} 200"
    for name in ("a.data", "b.data"):
        brstack("record", "-c", "32", "-o", name, "--", "sh", "-c", script, cwd=tmp_path)
    inputs = "-i", "a.data", "-i", "b.data"
    brstack("export", "bolt", *inputs, "--binary", "renamed", "-o", "counts", cwd=tmp_path)
    counts = perf2bolt(19, renamed, tmp_path, "--pa", "-p", tmp_path / "counts")
    calls = sum(n for edge, n in counts.items() if edge[4].startswith("choose") and edge[5] == "0")
    assert calls == 2 * (100 + 200) * 8
