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

TRAIN = "./work 6000 >/dev/null"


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
    source = """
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
          for (int i = 0; i < 90000; i++) interpret(i & 15);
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


def test_training_is_exact_unless_a_frequency_is_given(build, tmp_path):
    binary = copy(build("pie"), tmp_path)
    command = ["sh", "-c", f"for i in 1 2 3 4 5 6 7 8; do {binary} 700; done >/dev/null"]
    api.count(command, tmp_path / "count")
    exact = api.export("bolt", tmp_path / "count", tmp_path / "text", binary=binary)
    result = api.optimize(binary, command)
    assert (result.profile.branches, result.engine) == (exact.branches, "software")
    # Bursts come by processor time, so this takes a second of that on any machine.
    long = "(ulimit -t 1; ./work 2000000000; true) 2>/dev/null; exit 3"
    brstack("optimize", "-F", "100", "work", "--", "sh", "-c", long, cwd=tmp_path, check=False)
    assert (tmp_path / "work.bolt.data").read_bytes().startswith(b"PERFILE2")


def test_one_run_trains_a_program_and_its_library(tmp_path):
    library = "int work(int n) { int s = 0; while (n--) s += n % 7 ? n : s / 3; return s; }"
    main = """#include <stdio.h>
        int work(int);
        int main(void) {
          int s = 0; for (int i = 0; i < 90000; i++) s ^= work(9); printf("%d", s);
        }"""
    (tmp_path / "work.c").write_text(library)
    (tmp_path / "main.c").write_text(main)
    cc = tool("cc"), "-O1", "-Wl,--emit-relocs"
    run(*cc, "-shared", "-fPIC", "work.c", "-o", "libwork.so", cwd=tmp_path)
    run(*cc, "main.c", "-L.", "-lwork", "-Wl,-rpath,$ORIGIN", "-o", "app", cwd=tmp_path)
    words = "app", "-o", "fast", "libwork.so", "--strip", "--", "./app"
    done = brstack("optimize", *words, cwd=tmp_path)
    (tmp_path / "libwork.so").unlink()
    assert run(tmp_path / "fast/app").stdout == done.stdout != ""
    for name in "app", "libwork.so":
        assert ".bolt.org.text" in run(tool("readelf"), "-SW", tmp_path / "fast" / name).stdout


def test_nothing_is_written_unless_every_binary_ran(build, tmp_path):
    copy(build("pie"), tmp_path)
    shutil.copy(build("library").binary, tmp_path)
    done = brstack(
        "optimize", "work", "libwork.so", "--", "./work", "99", cwd=tmp_path, check=False
    )
    assert done.returncode and "libwork.so is not in the recording" in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["libwork.so", "work", "work.bolt.data"]


def program_headers(binary):
    text = run(tool("readelf"), "-lW", binary).stdout
    return text[text.index("Program Headers") : text.index("Section to Segment")]


def test_it_strips_what_strip_would_break(build, tmp_path):
    subject = build("pie")
    output, whole = tmp_path / "fast", tmp_path / "fast.debug"
    done = brstack("optimize", subject.binary, "-i", subject.recording, "-o", output)
    assert "GNU strip makes BOLT's output crash: use --strip" in done.stderr
    brstack("optimize", subject.binary, "-i", subject.recording, "-o", output, "--strip")
    assert run(output, "99").stdout == run(subject.binary, "99").stdout
    sections = run(tool("readelf"), "-SW", output)
    assert not re.search(r"\.symtab|\.debug_|bolt_bat", sections.stdout) and not sections.stderr
    assert program_headers(output) == program_headers(whole)
    assert re.search(r"GNU_STACK.* RW +0x", program_headers(output))
    address = re.search(r"(\w+) T main\n", run(tool("nm"), whole).stdout)[1]
    assert "workload.c" in run(tool("addr2line"), "-e", output, address).stdout


def test_losing_the_non_executable_stack_is_reported(build, tmp_path):
    subject = build("pie")
    options = "-o", tmp_path / "fast", "--bolt-option=-use-gnu-stack"
    done = brstack("optimize", subject.binary, "-i", subject.recording, *options)
    assert "has an executable stack" in done.stderr


def taken_branches(binary):
    return api.count([binary, "6000"], stdout=subprocess.DEVNULL).taken_branches


@pytest.mark.parametrize(
    ("version", "flags", "strip"),
    [(19, (), False), (22, (), True), (22, ("-Wl,--build-id=none",), True)],
)
def test_a_run_of_the_output_optimises_the_original_again(build, tmp_path, version, flags, strip):
    binary = copy(build("fixed", *flags), tmp_path)
    options = {"bolt": tool(f"llvm-bolt-{version}"), "strip": strip}
    first = api.optimize(binary, inputs=[build("fixed", *flags).recording], **options).path
    before = taken_branches(first)
    deployed = shutil.copy(first, tmp_path / "deployed")
    brstack("record", "-N", "-c", "101", "-o", "live", "./deployed", "6000", cwd=tmp_path)
    os.unlink(deployed)
    second = api.optimize(
        binary,
        inputs=[tmp_path / "live"],
        output=tmp_path / "again",
        optimized=[first + ".debug" * strip],
        **options,
    )
    assert "main" in cold_functions(second.path + ".debug" * strip)
    assert run(second.path, "99").stdout == run(binary, "99").stdout
    assert taken_branches(second.path) < min(before * 1.001, taken_branches(binary))


def test_outputs_of_one_original_are_told_apart(build, tmp_path):
    binary = copy(build("pie"), tmp_path)
    brstack("optimize", "work", "--", "./work", "6000", cwd=tmp_path)
    brstack("count", "-N", "-o", "live", "./work.bolt", "6000", cwd=tmp_path)
    again = "optimize", "work", "-i", "live", "--bolt-option=-reorder-blocks=reverse"
    brstack(*again, cwd=tmp_path)
    # That replaced the file that ran, and the new one's map would give wrong counts.
    done = brstack(*again, cwd=tmp_path, check=False)
    assert done.returncode == 2 and "name it with --optimized" in done.stderr
    assert run(f"{binary}.bolt", "99").stdout == run(binary, "99").stdout
