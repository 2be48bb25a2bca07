"""Processes share translations, and none is the worse for it."""

import collections
import os
import resource
import shutil
import sys

import pytest
from support.programs import REPEATS, build
from support.tools import BRSTACK, complaints, hooked, missing, record, run, tool

import brstack

EXACT = "-c", 1009
ONE_ID = "-Wl,--build-id=0x0123456789abcdef"
MODES = {"exact": EXACT, "default": ()}
both_modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def library(value, name, *flags):
    shutil.copy(build("libraries.c", "-shared", "-fPIC", f"-DVALUE={value}", *flags), name)
    return f"./{name}"


def shell(script, mode=EXACT):
    done = record(*mode, "sh", "-ec", script.replace("LOAD", str(build("libraries.c"))))
    assert not (done.stderr if mode else complaints(done))
    return done.stdout.split()


def with_hook(hook, *arguments):
    return run(*hooked(hook), "record", "--engine=software", "-q", *arguments)


def functions_by_process():
    found = collections.defaultdict(set)
    for line in run(BRSTACK, "script", "-F", "pid,brstacksym").stdout.splitlines():
        pid, *entries = line.split()
        found[pid] |= {entry.partition("+")[0] for entry in entries}
    return found


def as_root():
    if os.geteuid() != 0:
        missing("only root can record processes of other users")


def test_more_processes_need_no_more_translation():
    hook = (
        "import atexit; from brstack.engines.software.cache.code_cache import CodeCache\n"
        "make = CodeCache.__init__\n"
        "def noting(self, size):\n"
        "    make(self, size); atexit.register(lambda: print(self.translator.block_count))\n"
        "CodeCache.__init__ = noting"
    )
    script = "for i in $(seq {}); do ls / | sort > /dev/null; done"
    few, many = (int(with_hook(hook, *EXACT, "sh", "-c", script.format(n)).stdout) for n in (3, 30))
    assert 1000 < few <= many * 1.02 < few * 1.1


def test_two_processes_have_one_library_at_different_addresses():
    path = library(1, "a.so")
    first, here, second, there = shell(f"LOAD call {path} at; setarch -R LOAD call {path} at")
    assert (first, second) == ("1", "1")
    assert here != there
    callers = [names for names in functions_by_process().values() if "value" in names]
    assert len(callers) == 2
    assert all("constant" in names and "[unknown]" not in names for names in callers)


@both_modes
@pytest.mark.parametrize("replace", ["mv b.so a.so", "cp b.so a.so", "rm a.so; cp b.so a.so"])
def test_a_library_is_replaced_during_a_build(replace, mode):
    library(1, "a.so", ONE_ID), library(2, "b.so", ONE_ID)
    assert shell(f"LOAD call ./a.so; {replace}; LOAD call ./a.so", mode) == ["1", "2"]


@both_modes
def test_two_files_have_one_build_id_and_different_bytes(mode):
    a, b = library(1, "a.so", ONE_ID), library(2, "b.so", ONE_ID)
    assert shell(f"LOAD call {a}; LOAD call {b}; LOAD call {a}", mode) == ["1", "2", "1"]


@both_modes
def test_a_parent_and_a_child_load_different_libraries_at_one_address(mode):
    a, b = library(1, "a.so"), library(2, "b.so")
    child, here, parent, there = shell(f"LOAD fork {a} {b}", mode)
    assert (parent, child, here) == ("1", "2", there)


@pytest.mark.parametrize(
    ("route", "others"), [("mprotect", "1"), ("mem", "1"), ("file", "7"), ("mapping", "7")]
)
def test_a_process_runs_what_it_patches_and_others_what_they_would_alone(route, others):
    for _ in range(REPEATS):
        path = library(1, "a.so")
        assert shell(f"LOAD {route} {path}; LOAD call {path}") == ["1", "7", "7", others, others]


def test_a_library_is_patched_through_a_descriptor_that_was_opened_before_it_was_loaded():
    assert shell(f"LOAD early {library(1, 'a.so')}") == ["1", "7"]


def test_a_trace_has_the_code_that_was_patched_in():
    command = build("libraries.c"), "mem", library(1, "a.so")
    run(BRSTACK, "trace", "--engine=software", "-o", "t", *command)
    with brstack.open("t") as trace:
        code = b"".join(each.data for each in trace.events() if type(each).__name__ == "Code")
    assert b"\x07\0\x5a\x5a" in code


@both_modes
def test_every_worker_that_changes_its_user_is_recorded(mode):
    as_root()
    for _ in range(2 * REPEATS):
        done = record(*(("-c", 10007) if mode else ()), build("workers.c"), 8, 1_500_000, "users")
        assert (done.stdout, complaints(done)) == ("8 good\n", [])
        with brstack.open("perf.data") as recording:
            assert len({pid for each in recording.batches() for pid in each.runs["pid"]}) == 9


def test_a_worker_that_scribbles_on_all_it_can_harms_only_itself():
    as_root()
    for _ in range(3 * REPEATS):
        done = record(*EXACT, build("workers.c"), 7, 100_000, "scribble")
        assert done.stdout == "read-only 2 of 3\n6 good\n"
        assert sum("work" in names for names in functions_by_process().values()) >= 7


def test_another_user_s_process_does_not_have_root_s_code():
    as_root()
    segment = "grep r-xs /proc/self/maps | awk '{print $5}'"
    own, again, other = shell(f"{segment}; {segment}; setpriv --reuid=60000 {segment}")
    assert own == again != other


def test_a_process_with_little_address_space_does_not_get_a_large_cache():
    size = "grep r-xs /proc/self/maps | cut -d' ' -f1"
    compile_something = "echo 'int f(int x) { return x / 7; }' | gcc -O2 -xc -S -o /dev/null -"
    spans = shell(f"{compile_something}; {size}; ulimit -v 60000; {size}")
    large, small = (int(span.split("-")[1], 16) - int(span.split("-")[0], 16) for span in spans)
    assert small == 4 << 20 < large


def test_a_process_that_locks_its_memory_does_not_lock_a_large_cache():
    compile_something = "echo 'int f(int x) { return x / 7; }' | gcc -O2 -xc -S -o /dev/null -"
    lock = "import ctypes; ctypes.CDLL(None).mlockall(2); print(open('/proc/self/maps').read())"
    done = record(*EXACT, "sh", "-c", f'{compile_something}; {sys.executable} -c "{lock}"')
    assert "locks all of its memory" in done.stderr
    assert "[stack]" in done.stdout
    assert "SYSV" not in done.stdout


def test_too_many_open_files_are_named_and_the_program_runs_on():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    done = record(*EXACT, build("workers.c"), 80, 1000, preexec_fn=limit)
    assert done.stdout == "80 good\n"
    assert "workers (pid " in done.stderr
    assert "too many open files" in done.stderr
    assert "dumpable" not in done.stderr


def test_no_room_for_shared_memory_is_named_and_the_program_runs_on():
    as_root()
    recorder = f"{BRSTACK} record --engine=software -c 1009 {build('workers.c')} 20 1000"
    script = f"echo 8 > /proc/sys/kernel/shmmni && exec {recorder}"
    done = run(tool("unshare"), "--ipc", "sh", "-c", script)
    assert done.stdout == "20 good\n"
    assert "workers (pid " in done.stderr
    assert "no room for shared memory" in done.stderr
