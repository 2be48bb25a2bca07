"""Why did it crash? gdb runs the same program, and is the reference."""

import functools
import json
import resource
import signal
import subprocess
import zlib
from pathlib import Path

import pytest
from support.programs import build
from support.tools import brstack as command
from support.tools import run, tool

import brstack
from brstack.model.events import Signal
from brstack.model.signals import code_name

SOURCE = Path(__file__).with_name("programs") / "crashes.c"
FAULTS = ["store", "null", "wild", "divide", "trap", "libc", "bus", "thread", "child"]
WAYS = [*FAULTS, "abort", "handled"]

ASK_GDB = """
import json
gdb.execute("set backtrace past-main")
gdb.execute("set follow-fork-mode child")
answers = {}
for way in %r:
    gdb.execute(f"run {way}")
    if way == "handled":
        gdb.execute("continue")
    frame, frames = gdb.newest_frame(), []
    while frame:
        frames.append([frame.pc(), frame.name(), frame.find_sal().line])
        frame = frame.older()
    fields = "si_signo", "si_code", "_sifields._sigfault.si_addr"
    answers[way] = [int(gdb.parse_and_eval(f"$_siginfo.{field}")) for field in fields], frames
    gdb.execute("kill")
print("ANSWERS", json.dumps(answers))
"""


pytestmark = pytest.mark.filterwarnings("ignore:this is thread")


def no_cores():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@pytest.fixture(scope="module")
def program():
    return build(SOURCE, "-no-pie")


@pytest.fixture(scope="module")
def gdb(program):
    """For each way: the signal's number, code and address, and each frame's pc, name and line."""
    script = program.with_suffix(".py")
    script.write_text(ASK_GDB % WAYS)
    # With libc's debug information, gdb would add frames for its tail calls.
    options = "-nx", "-batch", "-iex", "set debug-file-directory /none", "-x", script
    return json.loads(run(tool("gdb"), *options, program).stdout.partition("ANSWERS")[2])


@pytest.fixture(scope="module")
def traced(program):
    @functools.cache
    def traced(way, *options, steps=100):
        path = program.with_name(f"{way}-{steps}-{zlib.crc32(repr(options).encode())}.trace")
        words = "trace", "-o", path, *options, "--", program, way, steps
        return path, command(*words, check=False, preexec_fn=no_cores).stderr

    return traced


def in_page(address):
    """Libraries are loaded at other addresses under gdb."""
    return address if address < 1 << 32 else address % 4096


def own_frames(frames):
    return [
        (f.address, f.function.removesuffix(".cold"), f.line)
        for f in frames
        if 0 < f.address < 1 << 32
    ]


def gdbs_own(frames):
    return [tuple(frame) for frame in frames if 0 < frame[0] < 1 << 32]


@pytest.mark.parametrize("way", WAYS)
def test_signal_instruction_address_and_backtrace_are_gdbs(traced, gdb, way):
    (number, code, address), frames = gdb[way]
    with brstack.open_trace(traced(way)[0]) as trace:
        (end,) = trace.crashes()
        backtrace = [frame for frame in trace.backtrace() if not frame.is_inlined]
    cause = end.cause
    assert (end.signal, end.status, cause.number) == (number, None, number)
    assert cause.code == code_name(Signal(0, 0, 0, number, 0, code))
    assert cause.is_fault == (way in FAULTS)
    assert in_page(cause.place.address) == in_page(frames[0][0])
    if way in FAULTS and way != "wild":
        assert in_page(cause.address) == in_page(address)
    else:
        assert cause.address is None
    assert (end.tid != end.pid) == (way == "thread")
    assert [in_page(frame.address) for frame in backtrace] == [in_page(pc) for pc, *_ in frames]
    assert own_frames(backtrace) == gdbs_own(frames)


@pytest.mark.parametrize("way", ["store", "null", "wild", "handled", "thread"])
def test_the_stack_that_branches_give_is_gdbs_too(traced, gdb, way):
    with brstack.open_trace(traced(way)[0]) as trace:
        tid = trace.crashes()[0].tid
        frames = trace.backtrace(tid, before=trace.count(tid))
    assert own_frames(frames) == gdbs_own(gdb[way][1])


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("store", ["SIGSEGV (SEGV_MAPERR, address 0x18)", "`movl $1,(%rax)` in crashes`store+"]),
        ("null", ["SIGSEGV (SEGV_MAPERR, address 0x0)", "`call *%rax` in crashes`inner+"]),
    ],
)
def test_every_command_names_the_crash(traced, way, words):
    path, said = traced(way)
    views = ["info"], ["calls"], ["calls", "--backtrace"], ["insns", "--range", "-20:"]
    for text in said, *(command(*view, "-i", path).stdout for view in views):
        assert all(word in text for word in words), text


@pytest.mark.parametrize("way", ["store", "divide", "thread", "child", "abort", "handled"])
def test_the_emulator_finds_the_same(traced, gdb, way):
    tool("qemu-x86_64")
    (number, _, address), frames = gdb[way]
    with brstack.open_trace(traced(way, "--engine", "emulator")[0]) as trace:
        (end,) = trace.crashes()
        own = own_frames(trace.backtrace())
    assert end.signal == number and in_page(end.cause.place.address) == in_page(frames[0][0])
    assert end.cause.address == (address if number == signal.SIGSEGV else None)
    # A child's branches say nothing of the calls before its fork, `_start` among them.
    assert own == gdbs_own(frames)[: -1 if way == "child" else None]


def test_a_parents_listing_names_its_childs_crash(traced):
    text = command("calls", "--depth", 1, "-i", traced("child")[0]).stdout
    assert "was killed by SIGSEGV (SEGV_MAPERR, address 0x18)" in text


def test_the_listing_ends_at_the_faulting_instruction(traced, gdb):
    lines = command("insns", "-i", traced("store")[0]).stdout.splitlines()
    last = [line for line in lines if ": 0x" in line][-1]
    assert last == f"    fault: {gdb['store'][1][0][0]:#018x}    movl $1,(%rax)"


def test_other_endings_and_signals_are_kept(traced):
    emulated = brstack.info(traced("survives", "--engine", "emulator")[0], instructions=False)
    assert emulated.signals == {"SIGUSR1": 1} and emulated.endings[0].status == 3
    summary = json.loads(command("info", "--format", "json", traced("survives")[0]).stdout)
    assert summary["signals"] == {"SIGUSR1": 1, "SIGWINCH": 1}
    assert [(end["status"], end["signal"]) for end in summary["endings"]] == [(3, None)]
    assert "killed" not in traced("survives")[1]
    path, said = traced("kill")
    assert "was killed by SIGKILL" in said
    with brstack.open_trace(path) as trace:
        assert [frame[1] for frame in own_frames(trace.backtrace())][:2] == ["inner", "outer"]
    with brstack.open_trace(traced("child")[0]) as trace:
        ends = [(end.status, end.signal) for end in trace.endings()]
    assert ends == [(None, signal.SIGSEGV), (0, None)]


def test_a_process_that_is_killed_in_its_sleep_after_an_attach(program, tmp_path):
    path = tmp_path / "attached.trace"
    with subprocess.Popen(
        [program, "asleep"], stdout=subprocess.PIPE, preexec_fn=no_cores
    ) as sleeper:
        try:
            sleeper.stdout.readline()
            # It is killed once it sleeps in the code cache.
            killer = f"""cd /proc/{sleeper.pid}
                until grep -q r-xs maps && grep -q ') S' stat; do sleep 0.05; done
                kill -ABRT {sleeper.pid}
                until grep -q ') Z' stat; do sleep 0.05; done"""
            command("trace", "-o", path, "-p", sleeper.pid, "--", "timeout", 50, "sh", "-c", killer)
        finally:
            sleeper.kill()
    with brstack.open_trace(path) as trace:
        assert [end.signal for end in trace.endings()] == [signal.SIGABRT]
        names = [name for _, name, _ in own_frames(trace.backtrace())]
    assert names == ["inner", "outer", "main", "_start"]


def test_a_stack_overflow_shows_both_ends(traced):
    lines = command("calls", "--backtrace", "-i", traced("overflow")[0]).stdout.splitlines()
    assert len(lines) == 103 and "bottomless" in lines[2] and "`_start" in lines[-1]
    assert "more frames" in lines[52] and any("`main+" in line for line in lines[-5:])


@pytest.mark.parametrize("within", [(-20, 0), (-700, -3), (5, -5), (-(10**6), 0), (-(10**7), 0)])
def test_ranges_from_the_end_are_slices(traced, within):
    with brstack.open_trace(traced("thread")[0]) as trace:
        tid = max(trace.threads(), key=trace.count)
        whole = [address for part in trace.addresses(tid) for address in part]
        chosen = [address for part in trace.addresses(tid, range(*within)) for address in part]
    assert chosen == whole[within[0] : within[1] or None]


def test_numbers_from_the_end_and_their_thread(traced):
    path = traced("thread")[0]
    lines = command("insns", "--range=-3:", "-i", path).stdout.splitlines()
    assert [line.split(":")[0].strip() for line in lines if ": 0x" in line] == [
        "-3",
        "-2",
        "-1",
        "fault",
    ]
    assert "crashes`store  [-4, -1]" in command("calls", "--range=-4:", "-i", path).stdout
    piped = command(
        "insns", "--range=-3:", "-i", "-", input=traced("store")[0].read_bytes(), text=False
    )
    assert b"fault: " in piped.stdout
    assert "give --tid" in command("insns", "--all", "--range=-3:", "-i", path, check=False).stderr


def test_the_crash_is_read_without_the_chunks_before_it(traced, gdb, tmp_path):
    """That is why it takes no longer on a longer trace."""
    path = traced("store", steps=9_000_000)[0]
    with brstack.open_trace(path) as trace:
        _, second, *_, last = trace.reader.index.chunks
    contents = bytearray(path.read_bytes())
    contents[second:last] = bytes(last - second)
    (tmp_path / "hollow").write_bytes(contents)
    with brstack.open_trace(tmp_path / "hollow") as trace:
        assert own_frames(trace.backtrace()) == gdbs_own(gdb["store"][1])
        assert sum(map(len, trace.addresses(within=range(-20, 0)))) == 20
        assert not trace.damage


def test_a_trace_without_its_index_or_its_start_gives_the_same(traced, gdb, tmp_path):
    (tmp_path / "cut").write_bytes(traced("store")[0].read_bytes()[:-1])
    for path in tmp_path / "cut", traced("store", "--last", "2K", steps=3_000_000)[0]:
        with brstack.open_trace(path) as trace:
            assert trace.crashes()[0].cause.address == 0x18
            assert own_frames(trace.backtrace()) == gdbs_own(gdb["store"][1])


def test_every_thread_is_counted_unless_one_is_chosen(traced):
    path = traced("child")[0]
    table = command("insns", "--count", "--all", "-i", path).stdout.splitlines()
    counts = dict(map(int, line.split()) for line in table)
    assert len(counts) == 2
    assert int(command("insns", "--count", "-i", path).stdout) == sum(counts.values())
    assert brstack.info(path).instructions == sum(counts.values())
    assert (
        int(command("insns", "--count", "--tid", max(counts), "-i", path).stdout)
        == counts[max(counts)]
    )
