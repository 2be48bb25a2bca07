"""What a recorder keeps, so that names outlive rebuilds, containers and runtimes."""

import os
import re
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.synthetic import build_id, compile_program, mapping, stack, write_recording
from support.tools import BRSTACK, needs_x86_64, record, reference_perf, run, tool
from support.tools import brstack as command

import brstack
from brstack.engines.common import procfs
from brstack.engines.common.own_view import OwnSpaces
from brstack.engines.common.process_files import mapped_file
from brstack.engines.common.request import Request
from brstack.engines.emulator.areas import code_area
from brstack.keeping.keeper import Keeper
from brstack.model.events import Exit, Fork, Mapping
from brstack.symbols import build_id_cache
from brstack.symbols.elf import Elf

pytestmark = needs_x86_64

LOOP = """
#include <stdio.h>
#include <time.h>
__attribute__((noinline)) void NAME(void) { for (volatile int i = 0; i < 200000; i++); }
int main(int count, char **words) {
    puts("up"), fflush(stdout);
    time_t end = time(0) + 30;
    do NAME(); while (count > 1 && time(0) < end);
}
"""
# Its arguments are letters: m writes a map, late if with l; j writes jitdump; f uses a memfd;
# t mounts a /tmp; k makes the map a link to the second argument; w keeps running.
RUNTIME = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <time.h>
#include <unistd.h>
static const unsigned char code[] = {0xb9, 0x40, 0x0d, 3, 0, 0xff, 0xc9, 0x75, 0xfc, 0xc3};
static char *at, name[64];
static uint64_t now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000ull + t.tv_nsec;
}
static void write_map(void) { dprintf(creat(name, 0600), "%lx a jitted\n", (long)at); }
static void write_dump(void) {
    sprintf(name, "jit-%d.dump", getpid());
    int file = open(name, O_CREAT | O_RDWR, 0600);
    uint64_t pid = getpid(), header[] = {0x14A695444, 62ull << 32 | 40, pid << 32, now(), 0};
    write(file, header, sizeof header);
    mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    uint64_t load[] = {73ull << 32, now(), pid << 32 | pid, (long)at, (long)at, sizeof code, 1};
    write(file, load, sizeof load), write(file, "jitted", 7), write(file, code, sizeof code);
}
int main(int count, char **words) {
#define HAS(letter) strchr(words[1], letter)
    if (HAS('t') && mount("none", "/tmp", "tmpfs", 0, 0)) return 1;
    int file = HAS('f') ? memfd_create("code", 0) : -1;
    ftruncate(file, 4096);
    at = mmap(0, 4096, 7, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0);
    memcpy(at, code, sizeof code);
    sprintf(name, "/tmp/perf-%d.map", getpid());
    if (HAS('k')) symlink(words[2], name);
    if (HAS('m') && !HAS('l')) write_map();
    if (HAS('j')) write_dump();
    printf("%d %lx\n", getpid(), (long)at), fflush(stdout);
    time_t end = time(0) + 30;
    do ((void (*)(void))at)(); while (HAS('w') && time(0) < end);
    if (HAS('l')) write_map();
}
"""
RECORDERS = {
    "software": ("record", "--engine", "software", "-c", "101"),
    "emulator": ("record", "--engine", "emulator", "-c", "101"),
    "trace": ("trace", "--engine", "software"),
    "pipe": ("record", "--engine", "software", "-c", "101"),
}


@pytest.fixture
def cache():
    return Path(os.environ["PERF_BUILDID_DIR"])


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return compile_program(tmp_path_factory.mktemp("runtime"), RUNTIME, "-O1", "-w")


@pytest.fixture
def unshare():
    if run(tool("unshare"), "-Urm", "true", check=False).returncode:
        pytest.skip("needs user namespaces")
    return "unshare", "-Urm"


def looping(folder, name="hot", *flags):
    return compile_program(folder, LOOP, "-O1", f"-DNAME={name}", *flags)


def recorded(folder, how, *words):
    if how == "emulator":
        tool("qemu-x86_64")
    output = "-" if how == "pipe" else "out"
    done = command(*RECORDERS[how], "-q", "-o", output, *words, cwd=folder, text=False)
    if how == "pipe":
        (folder / "out").write_bytes(done.stdout)
    return done


def hottest(folder, *options):
    table = "--sort", "symbol_from", "--format", "csv", "--limit", "1"
    done = command("report", "-i", folder / "out", *table, *options)
    return done.stdout.splitlines()[1].split(",")[-1], done.stderr


@contextmanager
def running(*words, **options):
    """The process, once it has printed its first line."""
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, **options) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("style", ["sha1", "none"])
@pytest.mark.parametrize("how", RECORDERS)
def test_names_outlive_a_write_over_the_program(tmp_path, how, style):
    program = looping(tmp_path, "hot", f"-Wl,--build-id={style}")
    recorded(tmp_path, how, program)
    (tmp_path / "new").mkdir()
    program.write_bytes(looping(tmp_path / "new", "new", "-O0", "-Wl,--build-id=none").read_bytes())
    assert hottest(tmp_path) == ("hot", "")


@pytest.mark.parametrize("how", ["software", "trace"])
def test_without_a_build_id_or_a_copy_another_build_is_refused(tmp_path, cache, how):
    program = looping(tmp_path, "hot", "-Wl,--build-id=none,-q")
    recorded(tmp_path, how, "-N", program)
    assert (hottest(tmp_path), cache.exists()) == (("hot", ""), False)
    command("merge", "out", "-o", "merged", cwd=tmp_path)
    old = program.rename(tmp_path / "old")
    looping(tmp_path, "other", "-O0", "-Wl,--build-id=none,-q")
    name, complaint = hottest(tmp_path)
    assert (name[:2], "not what was recorded" in complaint) == ("0x", True)
    assert hottest(tmp_path, "--binary", old) == ("hot", "")
    export = "export", "bolt", "-i", "merged", "-o", "bolt.txt", "--binary"
    assert "another build" in command(*export, program, cwd=tmp_path, check=False).stderr
    command(*export, old, cwd=tmp_path)


def test_the_cache_is_perfs_and_private(tmp_path, cache):
    program = looping(tmp_path)
    key = build_id(program).hex()
    brstack.record([program], tmp_path / "out", period=101, env={}, stdout=subprocess.DEVNULL)
    copy = cache / str(program).lstrip("/") / key / "elf"
    assert (copy.read_bytes(), copy.stat().st_nlink) == (program.read_bytes(), 1)
    assert {p.stat().st_mode & 0o77 for p in [cache, *cache.rglob("*")]} == {0}
    perf = reference_perf(), "--buildid-dir"
    run(*perf, tmp_path / "perfs", "buildid-cache", "--add", program)
    links = [root / ".build-id" / key[:2] / key[2:] for root in (cache, tmp_path / "perfs")]
    assert links[0].readlink() == links[1].readlink()
    program.unlink()
    assert (
        "hot+0x" in run(*perf, cache, "script", "-i", tmp_path / "out", "-F", "brstacksym").stdout
    )


def test_only_binaries_with_samples_are_kept(tmp_path, cache):
    """The kernel may give a build id in place of an inode, and the process may have ended."""
    programs = [compile_program(tmp_path, f"int main(){{return {n};}}", name=n) for n in "12"]
    gone = 1 << 23
    mappings = [mapping(each, base=n << 32, pid=gone) for n, each in enumerate(programs)]
    keeper = Keeper(Request(("true",)), True, str(cache), pytest.fail)
    for event in *mappings, stack((mappings[1].start, 8), pid=gone):
        keeper.follow(event)
    keeper.finish()
    assert [path.parent.parent.name for path in cache.rglob("elf")] == ["2"]


def test_a_file_is_let_go_when_its_last_thread_ends(tmp_path, cache, monkeypatch):
    program, gone = looping(tmp_path), 1 << 23

    def is_held():
        return any(link.resolve() == program for link in Path("/proc/self/fd").iterdir())

    keeper = Keeper(Request(("true",)), True, str(cache), pytest.fail)
    keeper.follow(mapping(program, pid=gone))
    keeper.follow(Fork(1, gone, gone + 1, gone, gone))
    keeper.follow(Exit(2, gone, gone, 1, 1))
    assert is_held()
    keeper.follow(Exit(3, gone, gone + 1, 1, 1))
    assert not is_held()
    # Or, if no engine tells of that, at the second sweep.
    monkeypatch.setattr("brstack.keeping.keeper._SWEEP_SECONDS", 0)
    keeper.follow(mapping(program, pid=gone))
    keeper.sweep()
    assert is_held()
    keeper.sweep()
    assert not is_held()


def test_the_least_recently_recorded_copies_make_room(tmp_path, cache, monkeypatch):
    programs = [compile_program(tmp_path, f"int main(){{return {n};}}", name=n) for n in "0123"]
    monkeypatch.setattr(build_id_cache, "_MOST_BYTES", programs[0].stat().st_size * 5 // 2)
    run(reference_perf(), "--buildid-dir", cache, "buildid-cache", "--add", programs[0])
    for time, program in enumerate(programs[n] for n in (0, 1, 2, 1, 3)):
        for mark in cache.glob(".brstack/*"):
            os.utime(mark, (0, min(mark.lstat().st_mtime, time)), follow_symlinks=False)
        build_id_cache.keep_binary(str(cache), str(program), str(program), build_id(program))
    assert sorted(path.parent.parent.name for path in cache.rglob("elf")) == ["0", "1", "3"]
    assert all(link.exists() for link in cache.glob(".build-id/*/*"))


def test_a_cache_that_cannot_be_written_costs_only_a_note(tmp_path, cache):
    cache.write_text("")
    done = command("record", "-c", "101", "-o", "out", looping(tmp_path), cwd=tmp_path)
    assert ("did not take" in done.stderr, hottest(tmp_path)) == (True, ("hot", ""))


@pytest.mark.parametrize("options", [("record", "-c", "10007"), ("trace", "--function", "hot")])
def test_a_program_that_only_its_container_has(tmp_path, unshare, options):
    looping(tmp_path)
    (tmp_path / "app").mkdir()
    script = "mount -t tmpfs none app && mv program app && exec app/program on"
    with running(*unshare, "sh", "-c", script, cwd=tmp_path) as process:
        attach = "-p", process.pid, "--duration", "0.2", "-o", tmp_path / "out"
        command(*options, "--engine", "software", *attach)
    assert hottest(tmp_path)[0] == "hot"


@pytest.mark.parametrize("has_inode", [True, False])
def test_a_link_does_not_lead_out_of_a_root(tmp_path, unshare, has_inode):
    """The path inside is a link to a file outside, which has the wanted inode number or id."""
    (root := tmp_path / "root").mkdir()
    inside, outside = looping(root, "hot", "-static"), looping(tmp_path, "secret")
    (root / "absolute").symlink_to(tmp_path)
    (root / "relative").symlink_to("..")
    with running(*unshare, "chroot", root, "/program", "on") as process:
        area = procfs.areas(process.pid, executable_only=True)[0]

        def found(file, path):
            # No area has this address, so /proc/PID/map_files cannot answer.
            event = area.mapping(0, process.pid, build_id(file))._replace(path=path, start=0)
            event = event._replace(major=0, minor=0, inode=file.stat().st_ino * has_inode)
            with mapped_file(event, may_look_here=True) as opened:
                return Path(opened).read_bytes()

        assert found(inside, "/program") == found(inside, str(inside)) == inside.read_bytes()
        for path in "/absolute/program", "/relative/program", "/../program", str(outside):
            with pytest.raises(FileNotFoundError):
                found(outside, path)


@pytest.mark.parametrize(
    ("how", "letters"),
    [
        *(("software", letters) for letters in ("m", "ml", "j", "mf")),
        ("emulator", "m"),
        ("pipe", "m"),
        ("trace", "ml"),
        ("trace", "j"),
    ],
)
def test_generated_code_is_named_from_the_recording_alone(tmp_path, runtime, how, letters):
    done = recorded(tmp_path, how, runtime, letters)
    pid = int((done.stderr if how == "pipe" else done.stdout).split()[0])
    (tmp_path / f"jit-{pid}.dump" if "j" in letters else Path(f"/tmp/perf-{pid}.map")).unlink()
    assert hottest(tmp_path) == ("jitted", "")
    text = command("script", "-F", "brstacksym", "-i", tmp_path / "out").stdout
    assert text.count("jitted+0x7/jitted+0x5") > 1000
    if "j" in letters:
        assert "jne" in command("annotate", "jitted", "-i", tmp_path / "out").stdout


def test_a_map_in_other_namespaces(tmp_path, runtime, unshare):
    with running(*unshare, "-pf", "--kill-child", runtime, "tmw") as process:
        (pid,) = procfs.children(process.pid)
        record("-p", pid, "-c", "10007", "--duration", "0.2", "-o", tmp_path / "out")
    assert hottest(tmp_path) == ("jitted", "")


def test_a_map_that_is_written_as_its_container_ends(tmp_path, runtime, unshare):
    recorded(tmp_path, "software", *unshare, "-pf", runtime, "tml")
    assert hottest(tmp_path) == ("jitted", "")


def test_a_map_that_is_a_link_is_not_read_and_the_user_is_told_what_to_do(
    tmp_path, runtime, unshare
):
    (outside := tmp_path / "outside").write_text("0 ffffffffffffffff secret\n")
    (node := tmp_path / "node").write_bytes(runtime.read_bytes())
    node.chmod(0o700)
    recorded(tmp_path, "trace", *unshare, "-pf", node, "tk", outside)
    name, complaint = hottest(tmp_path)
    assert (name[:2], "run node with --perf-basic-prof" in complaint) == ("0x", True)


def test_perf_inject_accepts_the_recording(tmp_path, runtime, cache):
    recorded(tmp_path, "software", runtime, "j")
    perf = tool("perf"), "--buildid-dir", cache
    run(*perf, "inject", "--jit", "-i", "out", "-o", "injected", cwd=tmp_path)
    (tmp_path / "injected").rename(tmp_path / "out")
    assert hottest(tmp_path)[0] == "jitted"


def test_damage_costs_only_names(tmp_path, runtime):
    recorded(tmp_path, "software", runtime, "j")
    data, (dump,) = (tmp_path / "out").read_bytes(), tmp_path.glob("*.dump")
    (tmp_path / "out").write_bytes(data[:-24] + bytes(8) + data[-16:])
    name, complaint = hottest(tmp_path)
    assert (name, "are damaged" in complaint) == ("jitted", True)  # from the runtime's own file
    dump.write_bytes(dump.read_bytes()[:40] + bytes(80))
    name, complaint = hottest(tmp_path)
    assert (name[:2], "damaged at offset 40" in complaint) == ("0x", True)


def test_jitdump_moves_code_and_reuses_addresses(tmp_path):
    def load(start, name, index):
        return struct.pack(">IIQ8x4Q", 0, 66, 1, start, start, 8, index) + name + bytes(9)

    move = struct.pack(">IIQ8x5Q", 1, 64, 2, 0x1020, 0x1000, 0x1020, 8, 1)
    header = struct.pack(">3I28x", 0x4A695444, 1, 40)
    dump = tmp_path / "jit-1.dump"
    dump.write_bytes(header + load(0x1000, b"f", 1) + move + load(0x1000, b"g", 2) + move[:30])
    memory = Mapping(1, 1, 1, 0x1000, 0x1000, 0, "//anon")
    marker = Mapping(1, 1, 1, 0x9000, 0x1000, 0, str(dump))
    path = write_recording(tmp_path / "out", memory, marker, stack((0x1004, 0x1020)))
    done = command("script", "-i", path, "-F", "brstacksym")
    assert done.stdout.startswith("g+0x4/f+0x0/")
    assert "1 functions of /tmp/perf-1.map were replaced" in done.stderr


def test_later_lines_of_a_map_cover_earlier_ones(tmp_path):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "tmp/perf-1.map").write_text("1010 10 old\nnonsense\n1000 40 new \n1020 8 newest\n")
    memory = Mapping(1, 1, 1, 0x1000, 0x1000, 0, "//anon")
    path = write_recording(tmp_path / "out", memory, stack((0x1010, 0x1020)))
    done = command("script", "-i", path, "-F", "brstacksym", "--symfs", tmp_path)
    assert done.stdout.startswith("new+0x10/newest+0x0/")
    assert re.search("perf-1.map has 1 lines .* line 2", done.stderr)


@pytest.mark.parametrize("style", ["sha1", "none"])
def test_a_recorder_reads_a_containers_own_code(tmp_path, unshare, style):
    """Another build has the same path here."""
    (tmp_path / "app").mkdir()
    code = looping(tmp_path, "hot", f"-Wl,--build-id={style}").read_bytes()
    looping(tmp_path / "app", "other", "-O0", f"-Wl,--build-id={style}")
    script = "mount -t tmpfs none app && mv program app && exec app/program on"
    with running(*unshare, "sh", "-c", script, cwd=tmp_path) as process:
        area, pid = procfs.areas(process.pid, executable_only=True)[0], process.pid
        line = procfs.read(pid, "maps").splitlines()[1].encode()
        emulated = code_area(line, 0, area.start, pid)
        (spaces := OwnSpaces(False)).apply(area.mapping(0, pid))
    assert spaces.of(pid).code(area.start, 4096) == code[area.offset :][:4096]
    assert emulated.is_the_file and emulated.mapping.build_id == Elf(code).build_id
    held = len(os.listdir("/proc/self/fd"))
    spaces.apply(Exit(1, pid, pid, 1, 1))
    assert len(os.listdir("/proc/self/fd")) == held - 1


def test_the_vdso_and_kallsyms_are_kept_as_perf_keeps_them(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("brstack.keeping.builds.read_own", lambda path: b"1000 T _text\n")
    keeper = Keeper(Request(("true",)), True, str(cache), pytest.fail)
    keeper.follow(Mapping(0, -1, 0, 0x1000, 8, 0x1000, "[kernel.kallsyms]_text", build_id=b"ab"))
    area = next(area for area in procfs.areas(os.getpid()) if area.path == "[vdso]")
    key = keeper.follow(area.mapping(0, os.getpid())).build_id.hex()
    keeper.finish()
    assert (cache / ".build-id/61/62/kallsyms").read_text() == "1000 T _text\n"
    kept = cache / ".build-id" / key[:2] / key[2:] / "vdso"
    assert (build_id(kept).hex(), kept.resolve().parent.parent.name) == (key, "[vdso]")


@pytest.mark.parametrize(
    "options", [(), ("-g",), ("-c", 100_003)], ids=["bursts", "stacks", "exact"]
)
def test_a_file_system_can_be_unmounted_as_soon_as_its_program_ends(
    tmp_path, cache, unshare, options
):
    """Bursts hear of an exit late. The runtime's /tmp and jitdump are on that file system too."""
    (tmp_path / "disk").mkdir()
    source = RUNTIME.replace("time(0) + 30", "clock() + 500000").replace("time(0) <", "clock() <")
    program = compile_program(tmp_path, source, "-O1", "-w", "-static")
    script = "mount -t tmpfs none disk && mkdir disk/tmp && cp program disk && "
    script += "chroot disk /program wmj && umount disk"
    recorder = BRSTACK, "record", "--engine=software", *options, "-o", "out"
    run(*unshare, *recorder, "sh", "-c", script, cwd=tmp_path)
    assert program.read_bytes() in [path.read_bytes() for path in cache.rglob("elf")]
    if "-g" in options:
        assert (
            "__libc_start_main"
            in command("export", "folded", "-i", "out", "-o", "-", cwd=tmp_path).stdout
        )
