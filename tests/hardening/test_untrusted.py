"""A recording's names stay text, and its paths are only ever read, and only if they are files."""

import csv
import io
import json
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from support import pt
from support.synthetic import build_id, mapping, space_with, stack, write_recording
from support.tools import brstack, needs_x86_64, run, tool

from brstack.formats.trace.writer import TraceWriter
from brstack.model.branch import Branch, BranchType
from brstack.model.description import Description, SampledEvent
from brstack.model.events import KERNEL_PID, Comm, Mapping, TraceError
from brstack.model.runs import STARTS, STOPS, TRACED, Run, RunBatch

pytestmark = needs_x86_64

NAME = '=HOSTILE()\x1b]0;title\x07\x9b2J\u202e\u2028"\r\n\udcff,+1'
SOURCE = """
.file 1 "=HOSTILE\\033[2J.c"
.type main, @function; .type called, @function
main:   .loc 1 1; call called
back:   jmp main
called: .loc 1 2; ret
"""
KERNEL = 0xFFFFFFFF81000000


def write_trace(path, program, *events, **description):
    call = Branch(program.main, program.called, BranchType.CALL.flags)
    back = Branch(program.called, program.back, BranchType.RET.flags)
    loop = Branch(program.back, program.main, BranchType.UNCOND.flags)
    flags, branches = TRACED | STARTS | STOPS, (call, back, loop) * 20
    ran = Run(2, 1, 1, ip=program.main, addr=program.main, flags=flags, branches=branches)
    writer = TraceWriter(path, Description(**description))
    for event in (*events, RunBatch.from_runs([ran])):
        writer.write(event)
    writer.close()
    return branches


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A folder of recordings in which everything that can have a name has NAME."""
    folder = tmp_path_factory.mktemp("hostile")
    program = pt.assemble(folder, SOURCE)
    code = mapping(program.path, 0)._replace(path=str(folder / NAME))
    symbol = NAME.replace("=", "@")
    run(tool("objcopy"), f"--redefine-sym=called={symbol}", program.path, code.path)
    pt.assemble(folder, SOURCE + "nop", name="unrelated")
    other_build = code._replace(start=0x900000, build_id=b"other")
    texts = dict.fromkeys(("hostname", "os_release"), NAME) | {"command_line": (NAME,)}
    events = Comm(0, 1, 1, NAME), code, TraceError(1, 1, 1, 0, NAME)
    branches = write_trace(folder / "trace", program, *events, engine=NAME, cpu=NAME, **texts)
    runs = stack(*branches), stack((0x900010, 0x900020))
    event = SampledEvent(NAME, period=1000)
    write_recording(folder / "data", code, other_build, *runs, comm=NAME, events=(event,), **texts)
    write_recording(folder / "foreign", code, *runs, arch=NAME)
    brstack("merge", "data", "-o", "profile", cwd=folder)
    raw = os.fsencode(NAME.replace("\r\n", ""))
    (folder / "text").write_bytes(b"%b 1 1.000000: %b: %b+0x1/%b+0x2(%b)/P/-/-/1 \n" % (5 * (raw,)))
    description = pt.bundle_of(program, pt.psb(0x700000) + pt.tnt("t"))
    description["processes"][0]["modules"].insert(0, {"systemPath": NAME, "loadAddress": 0x700000})
    pt.save(description, folder)
    (folder / "bad.json").write_text(json.dumps({"type": "intel-pt", "cpuInfo": NAME[:30]}))
    return folder


def assert_inert(text):
    assert "HOSTILE" in text
    assert all(line.replace("\t", "").isprintable() for line in text.split("\n"))
    assert "\n\\xff" not in text


@pytest.mark.parametrize(
    "words",
    [
        "script -i data --show-mmap-events --show-task-events",
        "script -i data -F comm,event,ip,sym,symoff,dso,srcline,brstack,brstacksym,brstackoff",
        "script -i data -F ip,brstackinsn,srcline",
        "script -i foreign -j any_call",
        "script -i text -F comm,event,brstacksym,dso",
        "report -i data -s event,comm,dso_from,symbol_to,srcline_from",
        "report -i text",
        "report -i data --event absent",
        *(f"report -i data --view {view}" for view in ("blocks", "calls", "loops", "paths")),
        "report -i profile",
        "diff profile data",
        "info data",
        "info trace",
        "info profile",
        "buildid-list -i data",
        "export bolt -i data -o - --binary unrelated",
        "insns -i trace --lines",
        "calls -i trace",
        "annotate -i data main",
        "export html -i data -o -",
        "insns -i trace.json",
        "insns -i bad.json",
    ],
)
def test_names_cannot_act_on_a_terminal(hostile, words):
    done = brstack(*words.split(), cwd=hostile, check=False, text=False)
    assert all(line.startswith(b"brstack: ") for line in done.stderr.splitlines())
    assert_inert((done.stdout + done.stderr).decode())


@pytest.mark.parametrize(
    "words",
    [
        "report -i data -s event,comm,dso_from,symbol_to,srcline_from",
        "report -i data --view calls",
        "report -i data --view paths",
        "report -i text",
        "diff profile data",
    ],
)
def test_names_are_no_formulas(hostile, words):
    text = brstack(*words.split(), "--format", "csv", cwd=hostile).stdout
    assert_inert(text)
    head, *rows = csv.reader(io.StringIO(text))
    assert {len(row) for row in rows} == {len(head)}
    names = [cell for row in rows for cell in row if "HOSTILE" in cell]
    assert names and not any(name.startswith(tuple("=+-@")) for name in names)


@pytest.mark.parametrize(
    "words",
    [
        "report -i data -s comm,dso_from,symbol_to --format json",
        "info data --format json",
        "info trace --format json",
        "export ctf -i trace -o -",
    ],
)
def test_names_stay_strings_in_json(hostile, words):
    text = brstack(*words.split(), cwd=hostile).stdout
    assert_inert(text)
    # A lone surrogate would make strict parsers refuse the whole text.
    assert b"HOSTILE" in json.dumps(json.loads(text), ensure_ascii=False).encode()


@pytest.mark.parametrize("form", ["parquet", "perfetto", "perf", "intel-pt"])
def test_other_exports_take_such_names(hostile, tmp_path, form):
    brstack("export", form, "-i", hostile / "trace", "-o", tmp_path / "out")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and all(path.stat().st_size for path in files)


@contextmanager
def never_opened(path):
    """Makes a FIFO, whose writer gets through only if someone opens the other end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    os.mkfifo(path)
    writer = threading.Thread(target=lambda: os.close(os.open(path, os.O_WRONLY)))
    writer.start()
    try:
        yield
        assert writer.is_alive()
    finally:
        reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        writer.join()
        os.close(reader)


@pytest.fixture
def trap(tmp_path, monkeypatch):
    """A stripped program with a debug link, and a recording of it, a JIT and a kernel."""
    monkeypatch.setenv("PERF_BUILDID_DIR", str(tmp_path / "cache"))
    program = pt.assemble(tmp_path, SOURCE)
    (tmp_path / "link").write_bytes(b"a.debug\0" + bytes(4))
    run(tool("objcopy"), "-S", f"--add-section=.gnu_debuglink={tmp_path}/link", program.path)
    code, name = mapping(program.path, 0, path="/a.out"), build_id(program.path).hex()
    events = [
        code,
        code._replace(start=0x500000, path="/mapped"),
        Mapping(1, 1, 1, 0x600000, 4096, 0, "//anon"),
        Mapping(1, KERNEL_PID, 0, KERNEL, 4096, KERNEL, "[kernel.kallsyms]_text", build_id=b"kk"),
        Mapping(1, KERNEL_PID, 0, KERNEL + 4096, 4096, 0, "/module.ko"),
        stack((program.main, 0x500000), (0x600000, KERNEL), (KERNEL + 4096, 1), ip=program.main),
    ]
    write_recording(tmp_path / "input", *events)
    return SimpleNamespace(program=program, name=f"{name[:2]}/{name[2:]}")


@pytest.mark.parametrize(
    "place",
    [
        "mapped",
        "module.ko",
        "a.debug",
        ".debug/a.debug",
        "tmp/perf-1.map",
        "cache/.build-id/{}/elf",
        "cache/.build-id/6b/6b/kallsyms",
        "usr/lib/debug/.build-id/{}.debug",
    ],
)
def test_a_fifo_where_symbols_are_sought(trap, tmp_path, place):
    with never_opened(tmp_path / place.format(trap.name)):
        words = "script", "-i", "input", "--symfs", tmp_path, "-F", "ip,srcline,brstacksym"
        assert "[unknown]" in brstack(*words, cwd=tmp_path).stdout


def test_a_fifo_in_a_bundle_or_among_a_folders_parts(trap, tmp_path):
    description = pt.bundle_of(trap.program, pt.psb(trap.program.main) + pt.tnt("t"))
    description["processes"][0]["modules"][0]["file"] = "module"
    with never_opened(tmp_path / "module"):
        done = brstack("insns", "-i", pt.save(description, tmp_path), check=False)
        assert "is missing" in done.stderr
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "data").write_bytes((tmp_path / "input").read_bytes()[:-1])
    with never_opened(tmp_path / "parts" / "data.0"):
        assert brstack("script", "-i", tmp_path / "parts").stdout


def test_a_debug_link_cannot_name_a_folder(tmp_path):
    program = pt.assemble(tmp_path, SOURCE)
    code, link = mapping(program.path, 0), tmp_path / "link"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "names").write_bytes(program.path.read_bytes())
    link.write_bytes(b"inner/names\0" + bytes(4))
    run(tool("objcopy"), "-S", f"--add-section=.gnu_debuglink={link}", program.path)
    assert space_with(code).symbol(program.main) == b"[unknown]"
    (tmp_path / "inner" / "names").rename(tmp_path / "names")
    assert space_with(code).symbol(program.main) == b"main"


@pytest.mark.parametrize("target", ["/dev/zero", "/proc/self/status"])
def test_a_link_to_a_device_or_to_a_file_of_the_kernels(trap, tmp_path, target):
    description = pt.bundle_of(trap.program, b"")
    (tmp_path / "7.pt").unlink()
    (tmp_path / "7.pt").symlink_to(target)
    done = brstack("insns", "-i", pt.save(description, tmp_path), check=False)
    assert "not a regular file" in done.stderr


@pytest.mark.parametrize(
    "path", ["/..", "/a/", "../../outside", "/../../../outside", "/" + "x" * 300]
)
def test_a_modules_name_cannot_lead_out_of_a_bundle(tmp_path, path):
    program = pt.assemble(tmp_path, SOURCE)
    write_trace(tmp_path / "trace", program, mapping(program.path, 0)._replace(path=path))
    before, bundle = set(tmp_path.rglob("*")), tmp_path / "bundle"
    options = "-i", tmp_path / "trace", "--binary", program.path
    brstack("export", "intel-pt", *options, "-o", bundle)
    assert all(new.is_relative_to(bundle) for new in set(tmp_path.rglob("*")) - before)
    assert not any(new.is_file() and os.access(new, os.X_OK) for new in bundle.rglob("*"))
    assert pt.raw(bundle) == brstack("insns", "--raw", *options).stdout.split()
