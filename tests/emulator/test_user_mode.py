"""Programs under QEMU's user mode, against QEMU's own log of single steps."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from itertools import pairwise

import pytest
from support.foreign import (
    TRIPLETS,
    branches,
    cross_compile,
    disassembly,
    named_branches,
    processes_naming,
)
from support.tools import BRSTACK, brstack, from_environment, reference_perf, run, tool

import brstack as api
from brstack.arch.processors import decoder_for

EVERY_BRANCH = "--engine", "emulator", "-c", "32"


def single_steps(qemu, program, folder, env):
    log = folder / "steps"
    option = "-singlestep" if "-singlestep" in run(qemu, "-h").stdout else "-one-insn-per-tb"
    run(qemu, option, "-d", "exec,nochain", "-D", log, program, check=False, env=env)
    return [int(pc, 16) for pc in re.findall(r"\[\w+/(\w+)/", log.read_text())]


@pytest.fixture(params=[*TRIPLETS, "a newer QEMU"])
def emulated(request):
    """A processor, its QEMU, and an environment that chooses that."""
    if request.param in TRIPLETS:
        machine, qemu = request.param, tool(f"qemu-{request.param}")
    else:
        machine, qemu = "aarch64", from_environment("BRSTACK_NEW_QEMU", "qemu-aarch64 9 or later")
    return machine, qemu, {"BRSTACK_QEMU": qemu, "PATH": os.environ["PATH"]}


def test_the_branches_are_those_of_single_stepping(emulated, tmp_path):
    machine, qemu, env = emulated
    program, data = cross_compile(tmp_path, machine, "mixed.c", "-static"), tmp_path / "data"
    code, steps = disassembly(machine, program), single_steps(qemu, program, tmp_path, env)
    # x86's `rep` instructions are logged once for each repetition.
    steps = [at for at, after in pairwise([*steps, 0]) if at != after]
    expected = [(at, to) for at, to in pairwise(steps) if to != at + code[at][0]]
    done = brstack("record", *EVERY_BRANCH, "-o", data, "--", program, check=False, env=env)
    assert (done.returncode, done.stdout.strip().isdigit()) == (3, True)
    ours = [branch[:2] for branch in branches(data)]
    # A jump to the next instruction leaves no mark in a list of addresses.
    assert [(at, to) for at, to in ours if to != at + code[at][0]] == expected
    assert len(expected) > 2000

    text = run(reference_perf(), "script", "-i", data, "-F", "brstack").stdout
    stacks = (re.findall(r"0x(\w+)/0x(\w+)", line)[::-1] for line in text.splitlines())
    assert [(int(a, 16), int(b, 16)) for stack in stacks for a, b in stack] == ours

    brstack("record", "--engine", "emulator", "-c", 211, "-o", data, program, check=False, env=env)
    windows = (ours[end - 32 : end] for end in range(211, len(ours) + 211, 211))
    assert [branch[:2] for branch in branches(data)] == [pair for w in windows for pair in w]

    trace = "trace", "--engine", "emulator", "-o", data, "--", program
    brstack(*trace, check=False, env=env)
    assert [int(at, 16) for at in brstack("insns", "--raw", "-i", data).stdout.split()] == steps


def test_riscv_kinds_and_targets_agree_with_objdump(tmp_path):
    program = cross_compile(tmp_path, "riscv64", "mixed.c", "-static")
    listing = run(tool("riscv64-linux-gnu-objdump"), "-d", program).stdout
    types = {"j": "UNCOND", "jal": "CALL", "jalr": "IND_CALL", "jr": "IND", "ret": "RET"}
    riscv, seen = decoder_for("riscv64"), Counter()
    for at, word, name, rest in re.findall(r"(?m)^ *(\w+):\t(\w+) +\t(\S+)\t?([^#<\n]*)", listing):
        code = bytes.fromhex(word)[::-1]
        found = riscv.decode(code, int(at, 16))
        expected = "COND" if name[0] == "b" else (types | {"ecall": "SYSCALL"}).get(name)
        expected = "RET" if (name, rest) == ("jr", "t0") else expected
        assert (found.size, found.type and found.type.name) == (len(code), expected)
        if expected in ("COND", "UNCOND", "CALL"):
            assert found.target == int(rest.split(",")[-1], 16)
            assert riscv.text(code, int(at, 16)).endswith(hex(found.target))
        seen[expected, len(code)] += 1
    assert {("COND", 2), ("COND", 4), ("UNCOND", 2), ("IND_CALL", 2), ("IND", 2)} <= set(seen)


@pytest.mark.parametrize("machine", TRIPLETS)
def test_threads_forks_signals_and_libraries(machine, tmp_path):
    program, data = cross_compile(tmp_path, machine, "family.c", "-lm"), tmp_path / "data"
    calls, signals, _ = map(
        int, brstack("record", *EVERY_BRANCH, "-o", data, program).stdout.split()
    )
    entries = Counter(named_branches(data))
    counted, to = Counter(), Counter()
    for (tid, name, source, target, kind), count in entries.items():
        counted[tid, name] += count * (target == "counted" and kind == "IND_CALL")
        to[target, kind] += count
        # A handler is entered across a gap, never by a branch.
        if target in ("on_tick", "on_fault"):
            assert source == target or kind.endswith("RET")
    assert sorted((name, count) for (_, name), count in (+counted).items()) == sorted(
        [("program", 500), ("program", calls), ("worker", 1000), ("worker", 2000), ("worker", 3000)]
    )
    assert to["handled", "CALL"] == signals
    assert sum(n for (_, _, source, _, _), n in entries.items() if source == "touch") == 1
    assert any("cbrt" in (target or "") for target, _ in to)


def test_a_trace_holds_generated_code(tmp_path):
    source = """#include <sys/mman.h>
        int main() {
          unsigned *code = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
          for (int nops = 1; nops < 4; nops++) {
            code[nops - 1] = 0xd503201f, code[nops] = 0xd65f03c0;
            __builtin___clear_cache(code, code + 8);
            ((void (*)())code)();
          }
          printf("%lu", code);
        }"""
    program, data = cross_compile(tmp_path, "aarch64", source), tmp_path / "data"
    start = int(brstack("trace", "-o", data, program).stdout)
    steps = (int(at, 16) - start for at in brstack("insns", "--raw", "-i", data).stdout.split())
    assert [at for at in steps if 0 <= at < 4096] == [0, 4, 0, 4, 8, 0, 4, 8, 12]


def test_a_foreign_program_needs_no_options_and_works_with_other_commands(tmp_path):
    program = cross_compile(tmp_path, "aarch64", "mixed.c")
    done = brstack("record", "-F", "400000", program, check=False, cwd=tmp_path)
    assert "using the emulator engine" in done.stderr and "every 101 branches" in done.stderr
    assert "aarch64" in brstack("info", cwd=tmp_path).stdout
    assert "compare" in brstack("report", cwd=tmp_path).stdout
    assert re.search(
        r"\bblr\b|1f d6|d63f", brstack("script", "-F", "brstackinsn", cwd=tmp_path).stdout
    )
    brstack("export", "bolt", "--binary", program, "-o", "profile", cwd=tmp_path)
    assert (tmp_path / "profile").stat().st_size


def test_a_sysroot_gives_the_libraries_and_a_missing_one_is_named(tmp_path):
    root, data = tmp_path / "root", tmp_path / "data"
    (root / "lib").mkdir(parents=True)
    library = cross_compile(
        tmp_path, "aarch64", "int far() { return 5; }", "-shared", name="libfar.so"
    )
    program = cross_compile(
        tmp_path, "aarch64", "main() { return far(); }", f"-L{tmp_path}", "-lfar"
    )

    def record():
        return brstack("record", "-c", 32, "--sysroot", root, "-o", data, program, check=False)

    assert re.search("ld-linux-aarch64.*--sysroot.*libc6-arm64-cross", record().stderr)
    assert not data.exists()
    for name in "ld-linux-aarch64.so.1", "libc.so.6":
        shutil.copy(f"/usr/aarch64-linux-gnu/lib/{name}", root / "lib")
    assert re.search("libfar.so, which .* --sysroot", record().stderr)
    library.rename(root / "lib" / "libfar.so")
    assert record().returncode == 5
    assert any(entry[2:] == ("far", "main", "RET") for entry in named_branches(data))


def test_requests_that_cannot_be_honoured_name_the_remedy(tmp_path):
    program = cross_compile(tmp_path, "riscv64", "main() {}")
    (tmp_path / "mips").write_bytes(program.read_bytes().replace(b"\xf3\0", b"\x08\0", 1))
    (tmp_path / "mips").chmod(0o755)
    for words, environment, message in (
        ([program], {"PATH": str(tmp_path)}, "qemu-riscv64 is not on PATH: install .*qemu-user"),
        ([program], {"BRSTACK_QEMU": tool("true")}, "built with plug-ins"),
        (["-j", "k", program], None, "--kernel IMAGE"),
        (["-j", "in_tx", program], None, "only branch hardware"),
        (["--engine", "software", program], None, "only the emulator engine"),
        (["--engine", "emulator", "-p", "1"], None, "drop -p"),
        (["--sysroot", "nowhere", program], None, "nowhere is not a folder"),
        (["--copy", program, program], None, "need --kernel"),
        (["./mips"], None, "does not know"),
        (["--engine", "emulator", "absent"], None, "command not found"),
    ):
        done = brstack("record", "-q", *words, check=False, cwd=tmp_path, env=environment)
        assert done.returncode and re.fullmatch(f"brstack: .*{message}.*\n", done.stderr), words
        assert not (tmp_path / "perf.data").exists()


def test_a_script_runs_under_its_interpreter_and_an_exec_of_one_is_reported(tmp_path):
    script = tmp_path / "script"
    script.write_text('#!/bin/sh\n[ $1 ] || exit 9; read line; echo "$line $1"; exec $0\n')
    script.chmod(0o755)
    done = brstack("record", *EVERY_BRANCH, script, "two", input="one\n", check=False, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (9, "one two\n")
    assert "ran unrecorded" in done.stderr


EXECS = """
    #include <pthread.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <unistd.h>
    __attribute__((noipa)) counted() {}
    void *again(void *path) { execle(path, "third", "-0", "", NULL, (char *[]){"A=b", NULL}); }
    main(int count, char **words) {
        for (int n = 0; n < 10 * count; n++) counted();
        pthread_t thread;
        if (count == 1 && execl("absent", "", NULL) && !fork())
            usleep(200000), execl("./next", "second", words[0], NULL);
        if (count == 2) pthread_create(&thread, NULL, again, "/proc/self/exe"), pause();
        if (count == 3) printf("%s %s %s %d\\n", words[0], words[1], getenv("A"), dup(0));
    }"""


@pytest.mark.parametrize("machine", ["aarch64", "ppc64", "x86_64"])
def test_an_exec_is_followed_even_from_a_thread_of_an_orphan(machine, tmp_path):
    program = cross_compile(tmp_path, machine, EXECS)
    cross_compile(tmp_path, machine, EXECS, "-static", name="next")
    done = brstack("record", "-q", *EVERY_BRANCH, program, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("third -0 b 3\n", "")
    entries = named_branches(tmp_path / "perf.data")
    calls = Counter(entry[1] for entry in entries if entry[3:] == ("counted", "CALL"))
    assert calls == {"program": 10, "next": 20, "exe": 30}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs privileges to drop")
@pytest.mark.parametrize(
    ("option", "is_followed"), [("--reuid=65534", False), ("--bounding-set=-all", True)]
)
def test_an_exec_that_drops_privileges_still_runs(option, is_followed, tmp_path):
    done = brstack(
        "record", "-q", *EVERY_BRANCH, tool("setpriv"), option, "echo", "up", cwd=tmp_path
    )
    assert (done.stdout, "unrecorded" not in done.stderr) == ("up\n", is_followed)


def test_a_trace_goes_on_through_an_exec(tmp_path):
    program = cross_compile(tmp_path, "aarch64", EXECS)
    cross_compile(tmp_path, "aarch64", EXECS, "-static", name="next")
    brstack("trace", "-q", program, cwd=tmp_path)
    done = brstack("insns", "--all", "--count", cwd=tmp_path)
    assert (len(done.stdout.splitlines()), done.stderr) == (3, "")


def test_a_crash_gives_its_status_and_every_branch_before_it(tmp_path):
    source = "__attribute__((noipa)) crash(int *p) { *p = 1; } main() { crash(0); }"
    program = cross_compile(tmp_path, "ppc64le", source)
    result = api.record(
        [program], tmp_path / "data", period=32, cwd=tmp_path, stderr=subprocess.DEVNULL
    )
    assert (result.status, result.engine) == (128 + signal.SIGSEGV, "emulator")
    assert list(named_branches(result.path))[-1][2:] == ("main", "crash", "CALL")


CRASH = """
    #include <setjmp.h>
    #include <signal.h>
    sigjmp_buf again;
    volatile int before, after;
    __attribute__((noipa)) crash(volatile int *p) { before++; *p = 1; after++; }
    on_fault() { siglongjmp(again, 1); }
    main() {
        signal(SIGSEGV, on_fault);
        if (!sigsetjmp(again, 1)) crash(0);
        signal(SIGSEGV, SIG_DFL);
        crash(0);
    }"""


def test_a_trace_goes_up_to_the_instruction_that_faults(emulated, tmp_path, monkeypatch):
    machine, qemu, env = emulated
    monkeypatch.chdir(tmp_path)
    program = cross_compile(tmp_path, machine, CRASH, "-static")
    steps = single_steps(qemu, program, tmp_path, env)
    brstack("trace", "--engine", "emulator", program, check=False, env=env)
    ours = [int(at, 16) for at in brstack("insns", "--raw").stdout.split()]
    # QEMU logs the instruction that faults too, though that does not complete.
    expected = [at for at, after in pairwise([*steps, 0]) if at not in (after, steps[-1])]
    assert steps.count(steps[-1]) == 2
    assert ours == expected


HANDLER_AS_FUNCTION = """
    #include <signal.h>
    volatile int calls;
    __attribute__((noipa)) void handler(int number) { calls++; }
    void (*volatile pointer)(int) = handler;
    main() {
        sigset_t all;
        sigfillset(&all);
        pointer(0);
        signal(SIGUSR1, handler), signal(SIGSEGV, handler);
        for (int n = 0; n < 10; n++) pointer(0), raise(SIGUSR1), handler(0);
        sigprocmask(SIG_BLOCK, &all, 0), pointer(0);
    }"""


def test_a_call_of_a_signal_handler_is_a_call_and_a_signal_is_not(emulated, tmp_path):
    machine, _, env = emulated
    program, data = cross_compile(tmp_path, machine, HANDLER_AS_FUNCTION), tmp_path / "data"
    brstack("record", *EVERY_BRANCH, "-o", data, program, env=env)
    entries = Counter(entry[2:] for entry in named_branches(data))
    into = {entry[::2]: count for entry, count in entries.items() if entry[1] == "handler"}
    assert into == {("main", "IND_CALL"): 12, ("main", "CALL"): 10}
    assert sum(count for entry, count in entries.items() if entry[0] == "handler") == 32


def test_a_program_that_is_started_natively_inherits_no_blocked_signal(tmp_path):
    source = 'main() { execl("/bin/grep", "grep", "SigBlk", "/proc/self/status", 0); }'
    program = cross_compile(tmp_path, "riscv64", source)
    assert int(brstack("record", program, cwd=tmp_path).stdout.split()[1], 16) == 0


def test_doctor_tries_whether_qemu_loads_the_plug_in(tmp_path, monkeypatch):
    # As the QEMU of Debian 13 and Ubuntu 24.04 answers.
    (tmp_path / "qemu-aarch64").write_text(
        "#!/bin/sh\necho qemu: unknown option plugin >&2; exit 1"
    )
    (tmp_path / "qemu-aarch64").chmod(0o755)
    tool("qemu-riscv64")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    found = {finding.subject: finding for finding in api.doctor() if finding.area == "emulator"}
    assert found["riscv64 programs"].works and not found["aarch64 programs"].works
    assert re.search("unknown option plugin.*conda-forge", found["aarch64 programs"].detail)


def test_a_child_that_outlasts_the_command_finishes_recorded(tmp_path):
    source = """__attribute__((noipa)) late() {}
        main() { if (!fork()) usleep(300000), late(), puts("done"); }"""
    program, data = cross_compile(tmp_path, "aarch64", source), tmp_path / "data"
    assert brstack("record", "-c", 32, "-o", data, program).stdout == "done\n"
    assert any(entry[3] == "late" for entry in named_branches(data))


@pytest.mark.parametrize("work", ["", "pause()"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_qemu_outlives_a_signalled_recorder(number, work, tmp_path):
    source = f'main() {{ if (!fork()) write(1, "up\\n", 3); for (;;) {work}; }}'
    program, data = cross_compile(tmp_path, "aarch64", source), tmp_path / "data"
    command = BRSTACK, "record", "-q", "-o", data, program
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as recorder:
        try:
            recorder.stdout.readline()
            recorder.send_signal(number)
            assert recorder.wait(20) in (128 + number, -number)
            deadline = time.monotonic() + 5 * (number == signal.SIGKILL)
            while processes_naming(program) and time.monotonic() < deadline:
                time.sleep(0.01)
            assert not processes_naming(program)
        finally:
            if processes_naming(program):
                os.killpg(recorder.pid, signal.SIGKILL)
    assert number == signal.SIGKILL or "aarch64" in brstack("info", "-i", data).stdout


def test_the_program_runs_on_after_the_duration(tmp_path):
    source = """__attribute__((noipa)) late() {}
        main() { usleep(600000); for (long i = 0; i < 3000000; i++) late(); return 4; }"""
    program = cross_compile(tmp_path, "aarch64", source)
    result = api.record([program], tmp_path / "data", period=101, duration=0.3)
    assert result.status == 4 and 0 < result.samples < 1000
