"""`export order`: the linkers put the hot functions together."""

import pytest
from support.tools import brstack, needs_x86_64, run, tool

import brstack as api
from brstack.model.errors import UsageError

pytestmark = needs_x86_64

# The hot functions are every fourth, and each calls the next.
HOT = ["f12", "f8", "f4", "f0"]
SOURCE = "static volatile int sink;\n" + "".join(
    f"__attribute__((noipa)) {'static' * (n == 4)} void f{n}(void) "
    f"{{ {f'f{n - 4}();' * (n >= 4)} sink += {n}; }}\n"
    for n in range(14)
)
SOURCE += "int main(void) { for (int i = 0; i < 30000; i++) f12(); }\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("order")
    options = "-O2", "-ffunction-sections", "-fno-toplevel-reorder", "-c", "-xc", "-"
    run(tool("gcc"), *options, "-o", "code.o", input=SOURCE, cwd=folder)
    run("gcc", "code.o", "-o", "program", cwd=folder)
    brstack("trace", "-o", "trace", "--", "./program", cwd=folder)
    return folder


def export(folder, **options):
    api.export("order", folder / "trace", folder / "out", binary=folder / "program", **options)
    return (folder / "out").read_text()


def hot_functions_lie_together(program):
    names = run(tool("nm"), "-n", "--format=just-symbols", program).stdout.split()
    places = [names.index(name) for name in HOT]
    return max(places) - min(places) <= len(HOT)


def test_lld(folder):
    pairs = zip(["main", *HOT], HOT, strict=False)
    assert set(export(folder).splitlines()[:4]) == {f"{a} {b} 30000" for a, b in pairs}
    linking = (
        f"--ld-path={tool('ld.lld-19')}",
        "-Wl,--call-graph-ordering-file=out,--fatal-warnings",
    )
    run(tool("clang-19"), *linking, "code.o", "-o", "ordered", cwd=folder)
    assert hot_functions_lie_together(folder / "ordered")
    assert not hot_functions_lie_together(folder / "program")


def test_mold(folder):
    export(folder, linker="mold")
    run(tool("objcopy"), "@out", "code.o", "renamed.o", cwd=folder)
    tool("mold")
    linking = "-fuse-ld=mold", "-Wl,-z,keep-text-section-prefix"
    run("gcc", *linking, "renamed.o", "-o", "grouped", cwd=folder)
    assert hot_functions_lie_together(folder / "grouped")


def test_what_is_refused(folder, tmp_path):
    with pytest.raises(UsageError, match="linker is lld or mold, not 'gold'"):
        export(folder, linker="gold")
    run(tool("strip"), folder / "program", "-o", tmp_path / "program")
    with pytest.raises(UsageError, match="stripped"):
        export(tmp_path)
