"""`export gcc`: each GCC reads the profile, and finds the counts that the program really had."""

import re
from functools import cache
from pathlib import Path

import pytest
from support.tools import brstack, from_environment, needs_x86_64, run, tool

import brstack as api

pytestmark = needs_x86_64

KNOWN = Path(__file__).with_name("known.c")
CALLS = {"often": 2250, "seldom": 750, "inner": 300}


def gcc(version):
    """Those from conda-forge only compile, and the system's assembles and links."""
    if version <= 12:
        return tool(f"gcc-{version}")
    return from_environment(f"BRSTACK_GCC_{version}", f"the path of GCC {version}")


def built_and_traced(folder, version, *sources, flags=()):
    for source in sources:
        run(gcc(version), "-O2", "-g", "-fPIE", *flags, "-S", source, cwd=folder)
    assembly = (f"{Path(source).stem}.s" for source in sources)
    run(tool("gcc"), *assembly, "-o", "program", cwd=folder)
    brstack("trace", "-o", "trace", "--", "./program", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    @cache
    def known(version, *flags):
        return built_and_traced(tmp_path_factory.mktemp("known"), version, KNOWN, flags=flags)

    return known


def export(folder, *options, form="gcc", **more):
    arguments = "-i", "trace", "--binary", "program", "-o", "out", *options
    return brstack("export", form, *arguments, cwd=folder, **more)


def dump(folder, version, source):
    """What GCC says of each block just after it has read the profile."""
    options = "-O2", "-fauto-profile=out", "-fdump-ipa-afdo-details-blocks=stdout"
    return run(gcc(version), *options, "-S", source, "-o", "/dev/null", cwd=folder).stdout


def calls_in(text, function, entries):
    """The count of the block of each call. GCC 16 scales them, so the entries give the unit."""
    body = re.findall(rf"(?ms)^\w[\w ]* {function} \(.*?^}}", text)[-1]
    blocks = re.findall(r"(?s)basic block \d+, loop depth \d+, count (\d+)(.*?);;    succ", body)
    unit = int(blocks[0][0]) / entries
    assert unit == 1 or unit > 10**6
    calls = ((count, re.findall(r"(?m)^  (?:\S+ = )?(\w+) \(", code)) for count, code in blocks)
    return {name: round(int(count) / unit) for count, names in calls for name in names}


@pytest.mark.parametrize("version", [11, 12, 14, 16])
def test_gcc_finds_the_known_counts(known, version):
    folder = known(version)
    notes = export(folder).stderr
    assert "warning" not in notes and f"GCC {version}, adding -fauto-profile={folder}/out" in notes
    text = dump(folder, version, KNOWN)
    found = calls_in(text, "classify", 3000)
    assert {name: found[name] for name in CALLS} == CALLS
    # GCC 16 would make its own guess for a block that counts 0.
    assert found["never"] == (version >= 16)
    assert version < 16 or "chosen.0_2 => first" in text


@pytest.mark.parametrize("flags", ["-gdwarf-4", "-gsplit-dwarf", "-gz"])
def test_other_debug_info(tmp_path, flags):
    run(gcc(12), "-O2", "-g", *flags.split(), KNOWN, "-o", "program", cwd=tmp_path)
    brstack("trace", "-o", "trace", "--", "./program", cwd=tmp_path)
    export(tmp_path)
    assert calls_in(dump(tmp_path, 12, KNOWN), "classify", 3000)["inner"] == 300


def test_another_release_can_be_asked_for(known):
    export(known(12), "--gcc-version", "16")
    assert calls_in(dump(known(12), 16, KNOWN), "classify", 3000)["often"] == 2250


def read_by_autofdo(path):
    """The count and the targets of each line, by its function and the calls inlined on the way."""
    counts, callers = {}, []
    for line in run(tool("dump_gcov"), path, "--gcov_version=1").stdout.splitlines():
        depth, words = (len(line) - len(line.lstrip())) // 2, line.split()
        if "total:" in line:
            callers[depth:] = [" ".join(words[: 2 if depth else 1])]
            counts[*callers, "head"] = words[-1] if "head:" in line else None
        else:
            counts[*callers[:depth], words[0]] = int(words[1]), set(words[2:])
    return counts


def test_it_agrees_with_create_gcov(known):
    folder = known(11, "-gdwarf-4")
    command = export(folder, form="autofdo").stderr.partition("next: ")[2]
    run(tool("create_gcov"), *command.split()[1:], cwd=folder)
    export(folder)
    ours, theirs = read_by_autofdo(folder / "out"), read_by_autofdo(folder / "program.afdo")
    assert (
        ours["classify", "8:"] == theirs["classify", "8:"] == (3000, {"first:2900", "second:100"})
    )
    differences = {
        place: (count, ours[place][0])
        for place, (count, _) in ((p, v) for p, v in theirs.items() if p[-1] != "head")
        # That is in assembly language, and create_gcov gives it the last line of the C.
        if place[0] != "_start" and count != ours[place][0]
    }
    # GCC moved an instruction of these two lines above the `if`, which misleads create_gcov.
    assert differences == {("classify", "2:"): (3000, 2250), ("classify", "4:"): (3000, 750)}
    assert len(theirs) > 25
    for function in "classify", "often", "seldom", "inner", "first":
        assert ours[function, "head"] == theirs[function, "head"]


def test_gcc_16_gets_the_sum_of_static_functions_of_one_name(tmp_path):
    for name, period in ("a", 4), ("b", 10):
        (tmp_path / f"{name}.c").write_text(
            "void mark(void);\nextern volatile int sink;\n"
            "__attribute__((noipa)) static void step(unsigned x) {\n"
            f"  if (x % {period} == 0)\n    mark();\n  sink++;\n}}\n"
            f"void {name}(void) {{ for (unsigned x = 0; x < 2000; x++) step(x); }}\n"
        )
    (tmp_path / "main.c").write_text(
        "volatile int sink; void a(void), b(void); void mark(void) {} int main(void) { a(); b(); }"
    )
    export(built_and_traced(tmp_path, 16, "a.c", "b.c", "main.c"))
    found = [calls_in(dump(tmp_path, 16, name), "step", 2000)["mark"] for name in ("a.c", "b.c")]
    assert found == [350, 350]


CLASSES = """
volatile int sink;
extern "C" __attribute__((noipa)) void mark() { sink++; }
namespace {
__attribute__((noinline)) void local(int x, int unused) {
  if (x % 8 == 0)
    mark();
  sink++;
}
}
struct Thing {
  __attribute__((noinline)) Thing(int x) {
    if (x % 5 == 0)
      mark();
    sink++;
  }
};
int main() {
  for (int x = 0; x < 2000; x++) { local(x, 3); Thing thing(x); }
}
"""


def test_the_names_of_constructors_local_functions_and_clones(tmp_path):
    (tmp_path / "classes.cc").write_text(CLASSES)
    tool("g++")
    export(built_and_traced(tmp_path, 12, "classes.cc"))
    assert re.search(r"local\w+\.(isra|constprop)", (tmp_path / "classes.s").read_text())
    text = dump(tmp_path, 12, "classes.cc").replace("{anonymous}::", "").replace("Thing::", "")
    assert calls_in(text, "local", 2000)["mark"] == 250
    assert calls_in(text, "Thing", 2000)["mark"] == 400


def refusal(folder, *options):
    (folder / "out").unlink(missing_ok=True)
    done = export(folder, *options, check=False)
    assert done.returncode and not (folder / "out").exists()
    return done.stderr


def test_what_gcc_could_not_use(known, tmp_path):
    assert "GCC 11 to 16 are known, but not those of GCC 17" in refusal(
        known(12), "--gcc-version=17"
    )
    for compiler, flags, cure in (
        ("clang-19", "-g", "clang version 19.* use `export llvm`"),
        ("gcc-12", "-g0", "compile with -g"),
    ):
        run(tool(compiler), "-O2", "-w", flags, KNOWN, "-o", "program", cwd=tmp_path)
        brstack("trace", "-o", "trace", "--", "./program", cwd=tmp_path)
        assert re.search(cure, refusal(tmp_path))
        assert re.search(cure, refusal(tmp_path, "--gcc-version=12"))


def test_a_release_that_is_not_known(known, tmp_path):
    program = (known(12) / "program").read_bytes()
    (tmp_path / "program").write_bytes(program.replace(b"GNU C17 12.", b"GNU C17 17."))
    (tmp_path / "trace").symlink_to(known(12) / "trace")
    assert "not those of GCC 17: use one of those releases, or try" in refusal(tmp_path)
    files = tmp_path / "trace", tmp_path / "out"
    assert api.export("gcc", *files, binary=tmp_path / "program", gcc_version=12).is_enough


def test_autofdo_is_not_suggested_where_it_would_fail(known):
    for folder in known(12, "-gdwarf-4"), known(11):
        command = export(folder, "--autofdo-version=0.19", form="autofdo").stderr.split("next: ")[1]
        assert command.startswith("brstack export gcc ")
        brstack(*command.split()[1:], cwd=folder)
    notes = export(known(16), "--autofdo-version=0.20", form="autofdo").stderr
    assert "next: create_gcov" in notes and "--gcov_version=3" in notes
