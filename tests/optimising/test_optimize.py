import os
import re
import shutil
import signal
import subprocess

import pytest
from support.synthetic import compile_program
from support.tools import BRSTACK, brstack, needs_x86_64, run, tool

import brstack as api

pytestmark = needs_x86_64

# Bursts come by processor time, so training takes a second of that on any machine.
TRAIN = "(ulimit -t 1; ./work 2000000000; true) 2>/dev/null"


def copy(subject, folder):
    return shutil.copy(subject.binary, folder / "work")


def cold_functions(binary):
    return re.findall(r"(\w+)\.cold", run(tool("nm"), binary).stdout)


def test_the_result_lies_beside_the_original_and_does_the_same(build, tmp_path):
    tool("llvm-bolt-19")
    binary = copy(build("pie"), tmp_path)
    original = binary.read_bytes()
    done = brstack("optimize", "work", "--", "sh", "-c", f"{TRAIN}; ./work 400000", cwd=tmp_path)
    assert "wrote work.bolt" in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["work", "work.bolt"]
    assert binary.read_bytes() == original
    assert run(tmp_path / "work.bolt", "400000").stdout == done.stdout
    # Only a profile can tell BOLT that the branch which forks is never taken.
    assert "main" in cold_functions(tmp_path / "work.bolt")
    assert ".debug_info" in run(tool("readelf"), "-S", tmp_path / "work.bolt").stdout
    again = brstack("optimize", "work.bolt", "--", "touch", "ran", cwd=tmp_path, check=False)
    assert "give the original" in again.stderr and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("version", [19, 22])
def test_a_library_from_an_earlier_recording(build, tmp_path, version):
    subject = build("library")
    result = api.optimize(
        subject.binary,
        inputs=[subject.recording],
        output=tmp_path / "new.so",
        bolt=tool(f"llvm-bolt-{version}"),
        bolt_options=["--reorder-blocks=normal"],
    )
    assert result.profile.is_enough and "main" in cold_functions(result.path)
    preloaded = run(subject.program, "99", env={"LD_PRELOAD": result.path})
    assert (preloaded.stdout, preloaded.stderr) == (run(subject.program, "99").stdout, "")


def test_a_function_that_bolt_cannot_rewrite_is_left_alone(tmp_path):
    source = """#include <time.h>
        volatile int total;
        __attribute__((noinline)) static void interpret(int n) {
          static void *const table[] = {&&add, &&flip, &&shift};
          next: if (!n--) return;
          goto *table[n % 3];
          add: total += n; goto next;
          flip: total ^= n; goto next;
          shift: total >>= 1; goto next;
        }
        int main(void) {
          while (clock() < CLOCKS_PER_SEC / 2) for (int i = 0; i < 90000; i++) interpret(i & 15);
        }"""
    flags = "-O2", "-fPIE", "-pie", "-Wl,--emit-relocs"
    program = compile_program(tmp_path, source, *flags, compiler="clang-19")
    done = brstack("optimize", "--bolt", tool("llvm-bolt-19"), program, "--", program)
    assert "cannot rewrite interpret" in done.stderr
    run(f"{program}.bolt")


@pytest.mark.parametrize(
    ("options", "relocations", "message"),
    [
        ((), False, "-Wl,--emit-relocs"),
        (("-o", "work"), True, "will not write over"),
        (("-o", "absent/work"), True, "cannot write"),
        (("--bolt", "no-such-bolt"), True, "no-such-bolt is not installed"),
        (("-i", "perf.data"), True, "either a command"),
    ],
)
def test_what_would_fail_is_refused_before_the_run(build, tmp_path, options, relocations, message):
    copy(build("pie") if relocations else build("pie", relocations=False), tmp_path)
    done = brstack("optimize", *options, "work", "--", "touch", "ran", cwd=tmp_path, check=False)
    assert done.returncode and message in done.stderr and done.stderr.count("\n") == 1
    assert os.listdir(tmp_path) == ["work"]


@pytest.mark.parametrize(
    ("options", "ending", "message"),
    [
        ((), "exit 4", "sh failed with status 4"),
        (("--bolt-option=-no-such-option",), "", "no-such-option"),
    ],
)
def test_a_failure_keeps_the_recording(build, tmp_path, options, ending, message):
    copy(build("pie"), tmp_path)
    command = "sh", "-c", f"{TRAIN}; {ending}"
    done = brstack("optimize", *options, "work", "--", *command, cwd=tmp_path, check=False)
    assert done.returncode == 1 and message in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["work", "work.bolt.data"]
    brstack("optimize", "work", "-i", "work.bolt.data", cwd=tmp_path)


@pytest.mark.parametrize("words", [["work"], ["work", "-o", "x"], ["-o", "x", "work", "-F", "9"]])
def test_options_stand_on_either_side_and_the_command_stays_whole(build, tmp_path, words):
    copy(build("pie"), tmp_path)
    done = brstack("optimize", *words, "--", "echo", "a", "--", "-o", cwd=tmp_path, check=False)
    assert done.stdout == "a -- -o\n"


def test_ctrl_c_ends_the_training_and_not_the_work(build, tmp_path):
    copy(build("pie"), tmp_path)
    server = "sh", "-c", f"{TRAIN}; echo trained; exec sleep 60"
    command = BRSTACK, "optimize", "work", "--", *server
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, process_group=0
    ) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 0
    assert "main" in cold_functions(tmp_path / "work.bolt")
