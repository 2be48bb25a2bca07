"""The counters of `count`, against single-stepping and traces."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from support import random_x86
from support.lifetime import started, wait_until
from support.programs import build
from support.random_x86 import LAYOUTS, assemble
from support.stepping import same_addresses, single_step
from support.synthetic import compile_program
from support.tools import BRSTACK, hooked, run

import brstack

LOAD = 0x400000
SMALL_CACHE = """
from brstack.engines.software.cache import layout
layout.FIRST_CODE, layout.MOST_CODE = 1 << 20, 1 << 20
"""
# Two counters for all of a range's pairs, so that most indirect branches evict another.
FEW_PAIRS = "from brstack.engines.software.cache import layout; layout.PAIR_BITS = 1"

# Returns 5,000 times, is stopped by a signal that it ignores, and returns 5,000 times more.
TWO_HALVES = """
    .intel_syntax noprefix
    .globl _start
leaf: ret
half: mov ebx, 5000
1:  call leaf; dec ebx; jnz 1b; ret
_start:
    call half
    mov eax, 39; syscall; mov edi, eax; mov esi, 28; mov eax, 62; syscall
    call half
    mov eax, 60; xor edi, edi; syscall
"""
# Takes 100 MB under a limit that leaves no room for 33 MB a thread, while other threads sleep.
LOWERS_LIMIT = """
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
static pthread_barrier_t barrier;
static void spin(void) { for (volatile int n = 0; n < 1000; n++); }
static void *meet(void *none) { spin(); pthread_barrier_wait(&barrier); spin(); return none; }
int main(int count, char **words) {
    int threads = atoi(words[1]);
    pthread_t ids[2];
    pthread_attr_t small;
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, 1 << 16);
    pthread_barrier_init(&barrier, 0, threads + 1);
    for (int n = 0; n < threads; n++) pthread_create(ids + n, &small, meet, 0);
    spin();
    long limit = (132 + 10 * threads) << 20;
    setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit});
    void *memory = mmap(0, 100 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    meet(0);
    for (int n = 0; n < threads; n++) pthread_join(ids[n], 0);
    return memory == MAP_FAILED;
}
"""
# Runs each argument's code at one address, where it could also write: once, twice and so on.
MAPS_FILES = """
#include <fcntl.h>
#include <sys/mman.h>
int main(int count, char **paths) {
    for (int n = 1; n < count; n++) {
        int file = open(paths[n], O_RDONLY), flags = MAP_PRIVATE | MAP_FIXED;
        void (*code)(void) = mmap((void *)0x10000000, 4096, 7, flags, file, 0);
        for (int i = 0; i < n; i++) code();
    }
}
"""


def count(*command, hook=""):
    """The totals, and the program's output. The profile is in the file `count`."""
    options = "count", "--engine=software", "--format=json", "--totals=totals", "-o", "count"
    done = run(*same_addresses(), *(hooked(hook) if hook else [BRSTACK]), *options, "--", *command)
    with open("totals") as file:
        return json.load(file), done.stdout


def trace(*command):
    run(*same_addresses(), BRSTACK, "trace", "--engine=software", "-o", "trace", "--", *command)


def tables(path):
    """A profile's edges and ranges, by their binaries' paths. Generated code's holds a pid."""
    profile = brstack.load_profile(path)
    names = [each.path.partition("/tmp/perf-")[0] for each in profile.binaries]
    edges, ranges = Counter(), Counter()
    for one, source, other, target, number in profile.branch_counts():
        edges[names[one], source, names[other], target] += number
    for binary, start, end, number, _ in profile.ranges():
        ranges[names[binary], start, end] += number
    return edges, ranges


def by_byte(ranges, names):
    """How the count changes at each offset. That does not depend on how ranges were paired up."""
    changes = Counter()
    for (name, start, end), number in ranges.items():
        changes[name, start] += number
        changes[name, end + 1] -= number
    return {place: change for place, change in changes.items() if change and place[0] in names}


@pytest.mark.parametrize("seed", range(30, 36))
def test_random_programs_count_what_stepping_finds(seed, tmp_path):
    program = assemble(random_x86.program(seed, rounds=20, writable=seed % 2), *LAYOUTS[seed % 3])
    truth = single_step(program, tmp_path)
    totals, output = count(program)
    assert (totals["instructions"], output) == (len(truth.addresses), truth.output)
    load = truth.addresses[0] & -LOAD
    edges = Counter((str(program), a - load, str(program), b - load) for a, b, _ in truth.branches)
    assert tables("count")[0] == edges


@pytest.mark.parametrize("hook", ["", SMALL_CACHE, FEW_PAIRS], ids=["plain", "full", "evicting"])
def test_every_edge_and_range_of_a_program_and_its_libraries_is_a_trace_s(hook):
    command = "/bin/sh", "-c", f"{build('library_calls.c', '-fPIE', '-pie', '-DDYNAMIC')}; exit 0"
    trace(*command)
    count(*command, hook=hook)
    assert tables("count") == tables("trace")


@pytest.mark.parametrize(("seed", "hook"), [(10, ""), (11, ""), (12, FEW_PAIRS), (13, FEW_PAIRS)])
def test_signals_at_any_instruction_change_no_state_and_no_count(seed, hook):
    def counted(rounds, interval):
        text = random_x86.program(seed, rounds, interval, writable=seed % 2)
        program = assemble(text, *LAYOUTS[seed % 3])
        totals, output = count(program, hook=hook)
        edges = tables("count")[0]
        handler = min(source for _, source, _, _ in edges)
        signals = sum(edges.pop(each) for each in list(edges) if each[1] == handler)
        return totals, output, edges, signals

    # A quicker machine needs more rounds to meet as many signals.
    for rounds in (200_000 << doublings for doublings in range(8)):
        stormy, stormy_output, stormy_edges, signals = counted(rounds, 1000)
        if signals > 20:
            break
    text = random_x86.program(seed, rounds, writable=seed % 2)
    program = assemble(text, *LAYOUTS[seed % 3])
    calm, output = count(program)
    assert stormy_output == output == run(program).stdout
    assert signals > 20
    # On a busy machine the signals can outrun the recorder. A handler runs three instructions.
    if not stormy["is_short"]:
        assert stormy_edges == tables("count")[0]
        assert stormy["instructions"] == calm["instructions"] + 3 * signals


@pytest.mark.parametrize("hook", ["", SMALL_CACHE], ids=["plain", "full"])
def test_threads_forks_signals_and_generated_code_are_counted_as_a_trace_has_them(hook):
    program = build("counted.c", "-pthread")
    trace(program)
    totals, _ = count(program, hook=hook)
    ours, theirs = tables("count"), tables("trace")

    def own(edges):
        """The C library's code varies with how the threads meet."""
        return {k: n for k, n in edges.items() if {k[0], k[2]} <= {str(program), ""}}

    assert own(ours[0]) == own(theirs[0])
    assert {name for name, *_ in own(ours[0])} == {str(program), ""}
    assert by_byte(ours[1], {str(program), ""}) == by_byte(theirs[1], {str(program), ""})
    assert not totals["is_short"]


def test_a_pair_that_is_counted_beyond_32_bits_keeps_its_count():
    nearly_full = """
from brstack.engines.software.counting.thread_counts import ThreadCounts
leave = ThreadCounts.take_out
def take_out(self, *arguments):
    for offset in self._totals.pairs[::8]:
        if self._area[offset] % 2**32 == 5000:
            self._area[offset] += 2**32 - 5001
    leave(self, *arguments)
ThreadCounts.take_out = take_out
"""
    program = assemble(TWO_HALVES, "-static")
    count(program, hook=nearly_full)
    assert max(tables("count")[0].values()) == 2**32 - 1 + 5000


def test_a_process_with_little_address_space_gets_fewer_counters():
    script = "ulimit -v 64000; exec dd if=/dev/zero of=/dev/null bs=40M count=1 status=none"
    totals, _ = count("/bin/sh", "-c", script)
    assert (totals["status"], totals["is_short"]) == (0, False)


@pytest.mark.parametrize("first_limit", ["unlimited", 4_000_000])
@pytest.mark.parametrize("threads", [0, 2])
def test_a_process_that_lowers_its_own_limit_gets_its_room_back(first_limit, threads, tmp_path):
    program = compile_program(tmp_path, LOWERS_LIMIT, "-O1", "-pthread", "-Wl,-z,now")
    command = "/bin/sh", "-c", f"ulimit -v {first_limit}; exec {program} {threads}"
    totals, _ = count(*command)
    assert (totals["status"], totals["is_short"]) == (0, False)
    trace(*command)
    ours, theirs = (by_byte(tables(path)[1], {str(program)}) for path in ("count", "trace"))
    assert ours == theirs


def test_writable_files_that_take_turns_at_one_address_keep_their_own_counts(tmp_path):
    files = tmp_path / "one", tmp_path / "two"
    for file in files:
        file.write_bytes(b"\x90\xc3")
    count(compile_program(tmp_path, MAPS_FILES), *files)
    assert [tables("count")[1][str(file), 0, 1] for file in files] == [1, 2]


@pytest.mark.parametrize(
    ("crash", "instructions"),
    [("mov eax, [0]", 1), ("xor eax, eax; call rax", 3), ("bts rax, 62; jmp rax", 2), ("ud2", 1)],
)
def test_a_program_that_crashes_is_counted_up_to_its_fault(crash, instructions):
    program = assemble(f".intel_syntax noprefix\n.globl _start\n_start: nop; {crash}", "-static")
    done = run(BRSTACK, "count", "--format=json", "--totals=-", program, check=False)
    totals = json.loads(done.stdout)
    assert (totals["instructions"], totals["is_short"]) == (instructions, False)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_attached_process_runs_on_however_the_count_ends(ending):
    with started(build("steady.c")) as program:
        program.stdout.readline()
        maps = Path(f"/proc/{program.pid}/maps")
        options = "--format=json", "--totals=totals", "-p", program.pid
        with started(BRSTACK, "count", *options) as counter:
            wait_until(lambda: "SYSV" in maps.read_text())
            ticks = processor_time(program.pid)
            wait_until(lambda: processor_time(program.pid) > ticks + 10)
            os.kill(counter.pid, ending)
            counter.wait(12)
        if ending == signal.SIGINT:
            assert "SYSV" not in maps.read_text()
            assert json.loads(Path("totals").read_text())["instructions"] > 1000
        assert program.communicate(timeout=12)[0] == "wrong 0\n"


def processor_time(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().split()[13])
