"""Functions whose names are in unusual tables, and those with several names or several parts."""

import csv
import lzma
import os
import re

import pytest
from support.synthetic import BASE, addresses, compile_program, mapping, space_with
from support.tools import brstack, needs_x86_64, record, run, tool

from brstack.model.errors import BrstackWarning
from brstack.symbols.demangle import demangle
from brstack.symbols.elf import Elf

PARTS = """
#include <stdio.h>
#define OWN __attribute__((noipa))
volatile int sink;
__attribute__((cold)) OWN void rare(int i) { sink = i; }
OWN int step(int i) { for (int n = 0; n < 3; n++) sink = n; return i + 1; }
OWN int step(double d) { sink = 2; return step((int)d); }
OWN int body(int n) {
    int s = 0;
    for (int i = 0; i < n; i++) {
        if (i % 4 == 3) { rare(i); s ^= 5; rare(s); }
        s += step(i) + step(0.5 * i);
    }
    return s;
}
extern "C" {
OWN int implementation(int n) { for (int i = 0; i < n; i++) sink = i; return n; }
int api(int) __attribute__((alias("implementation")));
OWN int first(int n) { for (int i = 0; i < n; i++) sink = i * 3; return n; }
OWN int second(int n) { for (int i = 0; i < n; i++) sink = i * 3; return n; }
OWN int old_version(int n) { for (int i = 0; i < n; i++) sink = i * 5; return n; }
__asm__(".symver old_version, versioned@V1, remove");
__attribute__((alias("old_version"), weak)) int _hidden(int);
}
int main(int c, char **) {
    puts("x");
    return !(body(c * 2000) + api(500) + second(500) + first(500) + _hidden(500));
}
"""
GO = """package main
%s
//go:noinline
func spin(n int) int { return n ^ 5 }
func main() { println(spin(3)) }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    (folder / "versions").write_text("V1 { global: versioned; };")
    flags = "-O2", "-g", "-ffunction-sections", "-fuse-ld=gold", "-Wl,--icf=all"
    script = f"-Wl,--version-script={folder}/versions"
    binary = compile_program(folder, PARTS, *flags, script, compiler="g++", suffix=".cpp")
    known = addresses(binary)
    assert known["first"] == known["second"] and "_Z4bodyi.cold" in known
    brstack("trace", "--engine=software", "-o", "whole.trace", "--", binary, cwd=folder)
    return folder


def counts(folder, *options, source="whole.trace", key="symbol_from"):
    command = "report", "-i", source, "--sort", key, "--format=csv", "--limit=0", *options
    rows = list(csv.DictReader(brstack(*command, cwd=folder).stdout.splitlines()))
    assert len(rows) == len({row[key] for row in rows})
    return {row[key]: int(row["count"]) for row in rows}


@needs_x86_64
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("api", "implementation"),
        ("first", "second"),
        ("versioned", "versioned"),
        ("step(double)", "step"),
        ("_Z4stepd", "step"),
        ("puts", "_IO_puts"),
    ],
)
def test_any_name_of_a_function_finds_it(name, shown, folder):
    listing = brstack("annotate", "-i", "whole.trace", name, cwd=folder).stdout
    assert listing.startswith(f"# {shown} in ")
    assert any(shown in each for each in counts(folder, "--symbols", name))
    options = "--engine=software", "-o", "part.trace", "--function", name
    brstack("trace", *options, "--", "./program", cwd=folder)
    inside = counts(folder, source="part.trace")
    assert any(shown in each for each in inside) and "body" not in inside


@needs_x86_64
def test_a_cold_part_belongs_to_its_function(folder):
    places = counts(folder, "-S", "body", key="addr_from")
    parts = {place: n for place, n in places.items() if place.startswith("body")}
    assert any(".cold+" in place for place in parts)
    assert counts(folder, "-S", "body")["body"] == sum(parts.values())
    listing = brstack("annotate", "-i", "whole.trace", "body", cwd=folder).stdout
    assert listing.count("<rare>") == 2 and "<body.cold" in listing
    calls = brstack("calls", "-i", "whole.trace", cwd=folder).stdout
    assert len(set(re.findall(r"(?m)^ +program`body", calls))) == 1 and ".cold" not in calls


@needs_x86_64
def test_overloads_stay_apart(folder):
    found = counts(folder, "-S", "step")
    assert found["step(double)"] == 2000 < found["step(int)"]
    command = "diff", "whole.trace", "whole.trace", "--sort=symbol_from", "-S", "step"
    assert "step(double)" in brstack(*command, cwd=folder).stdout
    done = brstack("annotate", "-i", "whole.trace", "step", cwd=folder, check=False)
    assert "is step(int) in" in done.stderr and "is step(double) in" in done.stderr


def test_static_namesakes_keep_their_own_cold_parts(tmp_path):
    unit = """volatile int sink%d; __attribute__((cold)) void abort(void);
        __attribute__((noipa)) static void same(int n) { if (n) { sink%d = n; abort(); } }
        void (*use%d)(int) = same;"""
    (tmp_path / "other.c").write_text(unit % (1, 1, 1))
    source = unit % (2, 2, 2) + "int main() {}"
    binary = compile_program(tmp_path, source, "-O2", tmp_path / "other.c")
    listed = [line.split() for line in run(tool("nm"), "-p", binary).stdout.splitlines()]
    hot, cold = ([int(row[0], 16) for row in listed if row[-1] == n] for n in ("same", "same.cold"))
    symbols = space_with(mapping(binary)).find(BASE + hot[0]).image.symbols
    assert len(hot) == 2
    assert [symbols.start(symbols.whole(symbols.find(at))) for at in cold] == hot


@needs_x86_64
def test_stripped_code_is_grouped_by_function(folder, tmp_path):
    source = (folder / "program.cpp").read_text().replace("__asm__(", "//")
    binary = compile_program(tmp_path, source, "-O1", compiler="g++", suffix=".cpp")
    record("-c", "7", "--", binary, cwd=tmp_path)
    options = "-d", "program", "--no-demangle", "--percent-limit=2"
    named, known = counts(tmp_path, *options, source="perf.data"), addresses(binary)
    run(tool("strip"), binary)
    run("rm", "-rf", os.environ["PERF_BUILDID_DIR"])
    found = counts(tmp_path, *options, source="perf.data")
    assert len(named) > 3
    assert found == {f"{known[name]:#018x}": count for name, count in named.items()}


def test_mini_debug_info(tmp_path):
    binary = compile_program(tmp_path, "static int local(void) { return 0; } int main() {}")
    at, packed = BASE + addresses(binary)["local"], tmp_path / "mini"
    run(tool("objcopy"), "--only-keep-debug", binary, packed)
    contents = lzma.compress(packed.read_bytes())

    def name_with(section):
        packed.write_bytes(section)
        run("objcopy", "-S", f"--add-section=.gnu_debugdata={packed}", binary, tmp_path / "lean")
        return space_with(mapping(tmp_path / "lean")).symoff(at + 1)

    assert name_with(contents) == b"local+0x1"
    with pytest.warns(BrstackWarning, match="MiniDebugInfo"):
        assert name_with(contents[:-40]) == b"[unknown]"


@pytest.mark.parametrize(("mode", "imports"), [("exe", ""), ("pie", ""), ("pie", 'import "C"')])
def test_stripped_go_has_the_names_that_it_had(mode, imports, tmp_path):
    (tmp_path / "main.go").write_text(GO % imports)
    whole, lean = tmp_path / "whole", tmp_path / "lean"
    run(tool("go"), "build", f"-buildmode={mode}", "-o", whole, tmp_path / "main.go", timeout=300)
    run(tool("objcopy"), "-S", whole, lean)
    rows = [line.split(maxsplit=2) for line in run("nm", whole).stdout.splitlines()]
    wanted = {
        int(row[0], 16): row[2].removesuffix(".abi0")
        for row in rows
        if row[1] in "Tt" and re.fullmatch(r"(main|runtime)\.[a-z]\w+(\.abi0)?", row[-1])
        if not row[2].endswith(("text", "buildid"))
    }
    space = space_with(mapping(lean))
    assert len(wanted) > 500 and "main.spin" in wanted.values()
    assert {at: space.symbol(BASE + at).decode() for at in wanted} == wanted
    if mode == "exe":
        data = bytearray(lean.read_bytes())
        data[Elf(bytes(data)).section(".gopclntab").offset + 14] = 0xFF
        lean.write_bytes(data)
        with pytest.warns(BrstackWarning, match="Go's table"):
            assert space_with(mapping(lean)).symbol(BASE + min(wanted)) == b"[unknown]"


CPP20 = """
#include <concepts>
#include <coroutine>
namespace app {
template <std::integral T> T total(T n) { return n; }
template <class T> requires(sizeof(T) > 2) T wide(T n) { return [](auto x) { return x; }(n); }
template <class T> bool operator<(T *, T &) requires(sizeof(T) > 0) { return false; }
template <auto N> int fixed() { return N; }
struct Task { struct promise_type {
    Task get_return_object() { return {}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {} void unhandled_exception() {} }; };
Task waits(int) { co_await std::suspend_always(); }
}
int main() {
    app::Task task = app::waits(1);
    return app::total(1) + app::wide(2) + app::fixed<9000>() + app::operator<(&task, task);
}
"""


@pytest.mark.parametrize("compiler", ["clang++-19", "g++"])
def test_cpp20_names_and_coroutines(compiler, tmp_path):
    binary = compile_program(tmp_path, CPP20, "-std=c++20", compiler=compiler, suffix=".cpp")
    mangled = [name.encode() for name in addresses(binary) if re.match("_ZZ?N3app", name)]
    names = {demangle(name).decode() for name in mangled if b"Task12promise" not in name}
    (closure,) = [name for name in names if "lambda" in name]
    assert re.fullmatch(r"app::wide<int>\(\w+\).*::operator\(\)<int>", closure)
    assert {name.replace("< <", "<<") for name in names - {closure}} == {
        *("app::total<int>", "app::wide<int>", "app::fixed<9000>", "app::waits"),
        "app::operator<<app::Task>",
    }
    parts = [name for name in mangled if name.startswith(b"_ZN3app5waits")]
    assert len({demangle(name, True) for name in parts}) == len(parts) >= 3
