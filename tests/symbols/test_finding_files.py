"""Binaries and debug files are found by build id, and another build is never used."""

import os
import shutil
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from support.synthetic import BASE, addresses, build_id, compile_program, mapping, space_with
from support.tools import run, tool

from brstack.model.errors import BrstackWarning, UsageError

SOURCE = "static int hidden(int n) { return n; }\nint main(int n, char **v) { return hidden(n); }"


class Build:
    def __init__(self, folder, *flags, compiler="gcc"):
        self.folder = folder
        self.binary = compile_program(folder, SOURCE, "-g", *flags, compiler=compiler)
        self.id = build_id(self.binary).hex()
        self.event = mapping(self.binary)
        self.address = BASE + addresses(self.binary)["hidden"]

    def name(self, **options):
        return space_with(self.event, **options).symbol(self.address)

    def move(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.move(self.binary, path)

    def split(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        run(tool("objcopy"), "--only-keep-debug", self.binary, path)
        run(tool("strip"), self.binary)
        assert self.name() != b"hidden"
        return path

    def replace(self):
        compile_program(self.folder, SOURCE.replace("hidden", "impostor") + "int more = 1;")


@pytest.fixture
def build(tmp_path):
    return Build(tmp_path)


def test_another_build_at_the_path_is_refused_by_name(build):
    build.replace()
    with pytest.warns(BrstackWarning, match=f"the recording wants {build.id}"):
        space = space_with(build.event)
        assert space.symbol(build.address) == b"[unknown]"
    assert space.code(build.address, 4) == b""


def test_id_from_the_recordings_table_is_checked_too(build):
    ids = {build.event.path: build.event.build_id}
    build.event = build.event._replace(build_id=b"")
    assert build.name(build_ids=ids) == b"hidden"
    build.replace()
    with pytest.warns(BrstackWarning):
        assert build.name(build_ids=ids) == b"[unknown]"


def test_deleted_file_is_found_in_perfs_cache(build, tmp_path):
    build.move(tmp_path / f"perf-cache/.build-id/{build.id[:2]}/{build.id[2:]}/elf")
    build.replace()
    build.event = build.event._replace(path=f"{build.binary} (deleted)")
    assert build.name() == b"hidden"
    assert space_with(build.event).dso(build.address) == bytes(build.binary)


def test_deleted_file_with_no_id_is_not_taken_for_its_successor(build):
    build.event = build.event._replace(path=f"{build.binary} (deleted)", build_id=b"")
    build.replace()
    assert build.name() == b"[unknown]"


def test_symfs_and_renamed_binary(build, tmp_path):
    moved = build.move(tmp_path / "root" / build.binary.relative_to("/"))
    assert build.name() == b"[unknown]"
    assert build.name(symfs=str(tmp_path / "root")) == b"hidden"
    renamed = shutil.move(moved, tmp_path / "renamed")
    assert build.name(binaries=(str(renamed),)) == b"hidden"


@pytest.mark.parametrize("flags", [(), ("-Wl,--build-id=none",)])
def test_debug_link(tmp_path, flags):
    build = Build(tmp_path, *flags)
    debug = build.split(tmp_path / ".debug/program.debug")
    run(tool("objcopy"), f"--add-gnu-debuglink={debug}", build.binary)
    assert build.name() == b"hidden"
    assert [frame.line for frame in space_with(build.event).frames(build.address)] == [1]
    shutil.copy(compile_program(tmp_path, SOURCE + "int x;", "-g", *flags, name="other"), debug)
    assert build.name() != b"hidden"


@pytest.mark.parametrize("flags", [(), ("-fuse-ld=lld",)])
def test_debug_file_serves_without_its_binary(tmp_path, flags):
    build = Build(tmp_path, "-Wl,--build-id", *flags, compiler="clang-19")
    build.split(tmp_path / f"root/usr/lib/debug/.build-id/{build.id[:2]}/{build.id[2:]}.debug")
    space = space_with(build.event, symfs=str(tmp_path / "root"))
    assert space.symoff(build.address) == b"hidden+0x0"
    assert space.code(build.address, 4) == b""


def test_paths_that_are_not_files_are_never_opened(build, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for path in (tmp_path / "fifo", tmp_path, "/dev/null", "/with\0nul", "/" + "x" * 5000):
        event = build.event._replace(path=str(path))
        assert space_with(event).symbol(build.address) == b"[unknown]"


@pytest.mark.parametrize("option", ["symfs", "vmlinux", "kallsyms"])
def test_mistyped_option_is_an_error(option, tmp_path):
    with pytest.raises(UsageError, match="absent"):
        space_with(**{option: str(tmp_path / "absent")})


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A debuginfod that serves the files under a folder."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_debuginfod_is_asked_once_and_only_when_set(build, server, tmp_path, monkeypatch):
    served = build.split(tmp_path / f"served/buildid/{build.id}/debuginfo")
    monkeypatch.setenv("DEBUGINFOD_URLS", f"{server}/elsewhere {server}/")
    assert build.name() == b"hidden"
    served.unlink()
    assert build.name() == b"hidden"


def test_debuginfod_answer_of_another_build_is_not_kept(build, server, tmp_path, monkeypatch):
    build.replace()
    build.move(tmp_path / f"served/buildid/{build.id}/debuginfo")
    monkeypatch.setenv("DEBUGINFOD_URLS", server)
    assert build.name() == b"[unknown]"
    assert not list((tmp_path / "debuginfod-cache").rglob("debuginfo"))


def test_unreachable_debuginfod_gives_one_warning(build, monkeypatch):
    build.binary.unlink()
    with socket.socket() as deaf, pytest.warns(BrstackWarning, match="debuginfod") as caught:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("DEBUGINFOD_URLS", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert build.name() == build.name() == b"[unknown]"
    assert len(caught) == 1
