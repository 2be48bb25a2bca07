"""A recorded program gives the output and status that it gives alone, in every mode."""

import functools
import os
import random
import sys
from pathlib import Path

import pytest
from support.programs import HAZARDS, REPEATS, build, hazard
from support.tools import BRSTACK, brstack, missing, record, run, tool

from brstack.engines.common.launch import shell_status
from brstack.engines.software import HIGHEST_FREQUENCY

RECORD = "record", "--engine=software", "-q"
MODES = {
    "exact": (*RECORD, "-c", 100_003),
    "bursts": RECORD,
    "most bursts": (*RECORD, "-F", HIGHEST_FREQUENCY),
    "count": ("count", "--engine=software"),
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
RUNTIME_PROGRAMS = Path(__file__).parents[2] / "benchmarks" / "programs"
ENVIRONMENT = {"PATH": os.environ["PATH"]}

PYTHON = """
import concurrent.futures, hashlib, signal, subprocess
signal.signal(signal.SIGUSR1, lambda *_: print("signal"))
signal.raise_signal(signal.SIGUSR1)
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    print(sum(pool.map(lambda n: hashlib.sha1(str(n**2000).encode()).digest()[0], range(100))))
print(subprocess.check_output(["echo", "child"]))
"""
REAL = {
    "gzip": ["gzip", "-cn", "text"],
    "xz with threads": ["xz", "-1c", "-T3", "--block-size=200000", "text"],
    "sqlite3": [
        "sqlite3",
        ":memory:",
        "with recursive n(i) as (select 1 union all select i+1 from n where i<100000) "
        "select i%97, sum(i), max(hex(i)) from n group by 1",
    ],
    "python3": [sys.executable, "-c", PYTHON],
    "node": [
        "node",
        "-e",
        "let s=0;for(let i=0;i<3e6;i++)s=(s*31+`${i}`.length)%1e9;console.log(s)",
    ],
    "gcc": ["sh", "-c", "gcc -O2 -c a.c && cat a.o"],
    "make": ["sh", "-c", "make -sB -j2 a.o b.o && cat a.o b.o"],
    "pipeline": [
        "sh",
        "-c",
        "sort text | uniq -c | sort -rn | head -n 20; yes | head -n 1; exit 3",
    ],
}


def outcome(done):
    status = done.returncode
    return done.stdout, status if status >= 0 else 128 - status


def assert_harmless(command, mode, native):
    for _ in range(REPEATS):
        done = brstack(*mode, "--", *command, check=False, text=False, env=ENVIRONMENT)
        assert outcome(done) == native, done.stderr
        assert b"Traceback" not in done.stderr


@functools.cache
def alone(program):
    return outcome(run(program, check=False, text=False, env=ENVIRONMENT))


@every_mode
@pytest.mark.parametrize("source", HAZARDS, ids=lambda source: source.stem)
def test_programs_that_a_recorder_could_break(source, mode):
    program = build(source)
    assert_harmless([program], mode, alone(program))


@pytest.mark.parametrize("source", HAZARDS, ids=lambda source: source.stem)
def test_programs_that_unwind_their_own_stacks_in_the_cache(source):
    program = build(source)
    assert_harmless([program], (*MODES["exact"], "-g"), alone(program))


@every_mode
@pytest.mark.parametrize("name", REAL)
def test_real_programs(name, mode):
    tool({"gcc": "gcc", "make": "make"}.get(name, REAL[name][0]))
    words = random.Random(1).choices(dir(os), k=150_000)
    Path("text").write_text("\n".join(words))
    Path("a.c").write_text(HAZARDS[0].read_text())
    Path("b.c").write_text(HAZARDS[1].read_text())
    native = outcome(run(*REAL[name], check=False, text=False, env=ENVIRONMENT))
    assert native[0]
    assert_harmless(REAL[name], mode, native)


@every_mode
@pytest.mark.parametrize("name", ["java", "go", "escript"])
def test_language_runtimes(name, mode, tmp_path_factory):
    command = [tool(name), RUNTIME_PROGRAMS / "mix.erl", "0.02"]
    if name == "go":
        cache = {"GOCACHE": str(tmp_path_factory.getbasetemp() / "go")}
        run("go", "build", "-o", "mix", RUNTIME_PROGRAMS / "mix.go", env=ENVIRONMENT | cache)
        command = ["./mix", "0.02"]
    elif name == "java":
        run(tool("javac"), "-d", ".", RUNTIME_PROGRAMS / "Mix.java")
        command = ["java", "Mix", "0.02"]
    native = outcome(run(*command, text=False, env=ENVIRONMENT))
    assert native[0]
    assert_harmless(command, mode, native)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("debugger", "uses ptrace itself"),
        ("sanitised", "uses ptrace itself"),
        ("sandboxed", "seccomp filter"),
        ("rseq_counter", "restartable sequence"),
        ("takes_addresses", "took the addresses"),
    ],
)
def test_what_runs_unrecorded_is_said_and_marked(name, reason):
    assert reason in record("-c", 100_003, hazard(name)).stderr
    assert "PERF_RECORD_LOST" in run(BRSTACK, "script", "-F", "pid", "--show-lost-events").stdout


def bare_program(text, *flags):
    Path("bare.S").write_text(f".globl _start\n_start: {text}\n")
    run(tool("cc"), "-nostdlib", "-static", "bare.S", "-o", "bare", *flags)
    return "./bare"


@every_mode
def test_a_32_bit_program_runs_unrecorded(mode):
    program = bare_program("mov $1,%eax; mov $42,%ebx; int $0x80", "-m32")
    done = brstack(*mode, program, check=False)
    assert done.returncode == 42
    assert "32-bit" in done.stderr


def test_a_program_that_asks_for_a_shadow_stack_is_let_go_first():
    enable = "mov $158,%eax; mov $0x5001,%edi; mov $1,%esi; syscall"
    program = bare_program(f"{enable}; call 1f; mov $231,%eax; mov $42,%edi; syscall\n1: ret")
    done = record("-c", 1, program, check=False)
    assert done.returncode == 42
    assert "shadow stack" in done.stderr


@every_mode
@pytest.mark.parametrize("permissions", [0o4755, 0o4111], ids=["readable", "unreadable"])
def test_a_setuid_program_keeps_its_privileges(mode, permissions):
    if os.geteuid() != 0:
        missing("only root can make a program that is setuid to another user")
    program = bare_program("mov $107,%eax; syscall; mov %eax,%edi; mov $231,%eax; syscall")
    os.chown(program, 42, 0)
    os.chmod(program, permissions)
    dropped = "-sys_ptrace,-setuid,-dac_override,-dac_read_search"
    unprivileged = tool("setpriv"), f"--bounding-set={dropped}", "--inh-caps=-all"
    recorder = *unprivileged, BRSTACK, *mode, "--"
    path = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    child = run(*recorder, "sh", "-c", f"{program}; exit $?", check=False, env=path)
    assert child.returncode == 42
    assert "setuid" in child.stderr or "-c" not in mode  # a burst may not have seen it
    refused = run(*recorder, program, check=False)
    assert refused.returncode == 1
    assert "run brstack as root" in refused.stderr


def test_death_by_signal_is_reported_as_a_shell_reports_it():
    assert record("sh", "-c", "kill -TERM $$", check=False).returncode == shell_status(15) == 143


@pytest.mark.parametrize("most_code", [2 << 20, 128 << 20], ids=["full", "grown"])
def test_threads_run_on_while_their_cache_is_replaced(most_code):
    small_cache = (
        "import sys; from brstack.cli.main import main\n"
        "from brstack.engines.software.cache import layout, segment\n"
        f"layout.FIRST_CODE, layout.MOST_CODE = 1 << 20, {most_code}\n"
        "make = segment.SharedSegment.__init__\n"
        "def noting(self, size, **options):\n"
        "    print('code' * (size % (1 << 20) == 0), file=sys.stderr)\n"
        "    make(self, size, **options)\n"
        "segment.SharedSegment.__init__ = noting\n"
        "sys.exit(main())"
    )
    command = REAL["python3"]
    done = run(sys.executable, "-c", small_cache, "record", "--engine=software", "-c9973", *command)
    assert done.stdout == run(*command).stdout
    assert "unrecorded" not in done.stderr
    assert done.stderr.count("code") >= 3
