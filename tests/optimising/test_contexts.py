"""`export llvm-contexts`, and the verdict on the number of samples, against llvm-profgen."""

import re
from collections import Counter

import pytest
from support.tools import brstack, needs_x86_64, record, run, tool

import brstack as api
from brstack.model.errors import UsageError

pytestmark = needs_x86_64

PROBES = "-g", "-fpseudo-probe-for-profiling"
SOURCE = """
#include <stdlib.h>
#define APART __attribute__((noinline, disable_tail_calls))
static volatile unsigned sink;
APART void tiny(void) { sink++; }
APART void leaf(unsigned x) { if (x) tiny(); sink += 2; }
APART void left(unsigned x) { leaf(1); sink += x; }
APART void right(unsigned x) { leaf(0); sink += rand() & x; }
int main(int count, char **words) {
  for (int x = strtol(words[1], 0, 10); x; x--) {
    left(x);
    if (x % 4 == 0) right(x);
  }
}
"""
PLAIN_CONTEXTS = (
    "--csspgo-preinliner=0",
    "--gen-cs-nested-profile=0",
    "--csprof-merge-cold-context=0",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contexts")
    run(tool("clang-19"), "-O2", *PROBES, "-xc", "-", "-o", "program", input=SOURCE, cwd=folder)
    return folder


def profile_of(folder, recording, form="llvm-contexts", *options):
    arguments = "-i", recording, "--binary", "program", "-o", "out"
    command = brstack("export", form, *arguments, cwd=folder).stderr.split("next: ")[1].split()
    done = run(tool("llvm-profgen-19"), *command[1:], "--format=text", *options, cwd=folder)
    assert "mmap" not in done.stderr
    return (folder / "program.prof").read_text()


def entries_by_context(profile):
    """A function's first probe counts its entries."""
    found = re.findall(r"(?m)^\[(.*)\]:\d+:\d+\n 1: (\d+)", profile)
    return Counter({re.sub(r":\d+", "", context): int(count) for context, count in found})


def test_a_trace_gives_exact_contexts(folder):
    brstack("trace", "-o", "trace", "--", "./program", "4000", cwd=folder)
    assert entries_by_context(profile_of(folder, "trace", "llvm-contexts", *PLAIN_CONTEXTS)) == {
        "main": 1,
        "main @ left": 4000,
        "main @ left @ leaf": 4000,
        "main @ left @ leaf @ tiny": 4000,
        "main @ right": 1000,
        "main @ right @ leaf": 1000,
    }


def test_a_copy_of_a_recording_counts_once(folder):
    record("-g", "-c", "101", "-o", "one", "--", "./program", "4000", cwd=folder)
    (folder / "copy").write_bytes((folder / "one").read_bytes())
    command = "export", "llvm-contexts", "--binary", "program", "-o-", "-i", "one"
    assert (
        brstack(*command, cwd=folder).stdout == brstack(*command, "-i", "copy", cwd=folder).stdout
    )


def test_samples_keep_their_contexts_and_few_branches_are_dropped(folder):
    record("-g", "-c", "101", "-o", "stacks", "--", "./program", "40000", cwd=folder)
    profile = profile_of(folder, "stacks", "llvm-contexts", *PLAIN_CONTEXTS)
    entries = entries_by_context(profile)
    assert entries.keys() - {"main"} == {
        "main @ left",
        "main @ left @ leaf",
        "main @ left @ leaf @ tiny",
        "main @ right",
        "main @ right @ leaf",
    }
    assert entries["main @ left @ leaf"] / entries["main @ right @ leaf"] == pytest.approx(4, 0.1)
    flat = re.search(r"(?m)^leaf:\d+:\d+\n 1: (\d+)", profile_of(folder, "stacks", "llvm"))
    kept = entries["main @ left @ leaf"] + entries["main @ right @ leaf"]
    assert 0.9 < kept / int(flat[1]) <= 1


def test_a_recording_without_call_stacks(folder):
    record("-c", "101", "-o", "flat", "--", "./program", "400", cwd=folder)
    with pytest.raises(UsageError, match="no call stacks: make it with `brstack record -g`"):
        api.export("llvm-contexts", folder / "flat", folder / "no", binary=folder / "program")
    assert not (folder / "no").exists()


@pytest.mark.filterwarnings("ignore:.*too few")
@pytest.mark.parametrize("flags", [PROBES, ("-g", "-fdebug-info-for-profiling")])
def test_enough_means_what_llvm_profgen_means(build, tmp_path, flags):
    subject = build("pie", *flags)
    record("-c", "10007", "-o", tmp_path / "few", "--", subject.program, "1000")
    for recording, is_enough in (subject.recording, True), (tmp_path / "few", False):
        result = api.export("llvm", recording, tmp_path / "out", binary=subject.binary)
        done = run(*result.next_command.split(), "--show-density")
        assert result.is_enough == is_enough == ("more samples" not in done.stderr)
        density = float(re.search(r"density >= ([\d.]+)", done.stdout)[1])
        assert 50 * result.branches / result.needed == pytest.approx(density, rel=0.05)
