"""`annotate`, against counts worked out by hand, single-stepping and binutils."""

import json
import os
import re
import shutil
from collections import Counter

import pytest
from support.foreign import TRIPLETS, disassembly
from support.stepping import same_addresses, single_step
from support.synthetic import addresses, compile_program
from support.tools import BRSTACK, brstack, needs_x86_64, record, run, tool

import brstack as api
from brstack.model.branch import CYCLES_SHIFT, MISPREDICTED, PREDICTED, BranchType

pytestmark = [needs_x86_64, pytest.mark.filterwarnings("ignore:no source")]

# How often the line with each comment runs, in five calls of 1,200 turns.
EXPECTED = {"entry": 5, "inlined": 6000, "third": 2000, "indirect": 1500, "never": 0, "exit": 5}


def counts(listing):
    return {each.address: block.times for block in listing.blocks for each in block.instructions}


def by_comment(listing):
    found = {}
    for block in listing.blocks:
        for each in block.instructions:
            if comment := re.search(r"/\* (\w+) \*/", each.source.text):
                found.setdefault(comment[1], []).append(block.times)
    # A compiler may hoist part of a line, or leave other code under a line that never returns.
    return {name: times[0] if name == "never" else max(times) for name, times in found.items()}


def check_work(listing, machine, binary):
    assert by_comment(listing) == EXPECTED
    assert listing.calls == 5 and not listing.ignored
    exits = [block.exit for block in listing.blocks if block.exit]
    (indirect,) = [exit for exit in exits if exit.type == "IND_CALL"]
    targets = [(target.name.partition("+")[0], target.times) for target in indirect.targets]
    assert targets == [("even", 1125), ("odd", 375)]
    rates = {round(min(b.taken_rate, 1 - b.taken_rate), 2) for b in listing.blocks if b.taken_rate}
    assert {0.25, 0.33} <= rates
    reference = disassembly(machine, binary)
    for block in listing.blocks:
        for each in block.instructions if block.times else ():
            assert each.size == reference[each.address][0] and each.text != "(bad)"


def refusal(*arguments, **options):
    done = brstack("annotate", *arguments, check=False, **options)
    assert done.returncode and not done.stdout and "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def test_a_pie(trips):
    check_work(api.annotate("work", trips / "perf.data"), "x86_64", trips / "trips")


@pytest.mark.parametrize("form", ["fixed", "library"])
def test_a_fixed_address_program_and_a_library(trips, tmp_path, form):
    source, binary = trips / "trips.c", tmp_path / form
    if form == "fixed":
        run(tool("gcc"), "-O1", "-g", "-no-pie", source, "-o", program := binary)
    else:
        flags = "-shared", "-fPIC", "-DLIBRARY", "-Wl,-Bsymbolic"
        run(tool("gcc"), "-O1", "-g", *flags, source, "-o", binary)
        main = "void work(int); int main() { for (int i = 0; i < 5; i++) work(1200); }"
        program = compile_program(tmp_path, main, binary)
    api.trace([program], tmp_path / "trace", engine="software")
    check_work(api.annotate("work", tmp_path / "trace"), "x86_64", binary)


@pytest.mark.parametrize("machine", ["aarch64", "ppc64le", "riscv64"])
def test_other_processors(trips, tmp_path, machine):
    tool(f"qemu-{machine}")
    compiler = tool(f"{TRIPLETS[machine]}-gcc")
    run(compiler, "-O1", "-g", "-static", trips / "trips.c", "-o", tmp_path / "trips")
    api.trace([tmp_path / "trips"], tmp_path / "trace")
    check_work(api.annotate("work", tmp_path / "trace"), machine, tmp_path / "trips")


def test_every_instruction_count_is_that_of_single_stepping(tmp_path):
    """From the first instruction to the last, through the C library and a signal handler."""
    source = """
        #include <signal.h>
        #include <stdio.h>
        #include <stdlib.h>
        int order(const void *a, const void *b) { return *(char *)a - *(char *)b; }
        void handle(int number) { puts("caught"); }
        int main() {
            char text[] = "the quick brown fox";
            signal(SIGUSR1, handle);
            raise(SIGUSR1);
            qsort(text, sizeof text - 1, 1, order);
            printf("%s %5.2f\\n", text, 2.5);
        }"""
    program = compile_program(tmp_path, source, "-O2", "-static")
    stepped = Counter(single_step(program, tmp_path).addresses)
    trace = tmp_path / "trace"
    run(*same_addresses(), BRSTACK, "trace", "--engine", "software", "-o", trace, "--", program)
    names = "_start main order handle __pthread_kill_implementation msort_with_tmp _exit"
    for name in (*names.split(), "__vfprintf_internal", "__printf_fp_l"):
        found = counts(api.annotate(name, trace))
        assert any(found.values())
        assert found == {address: stepped[address] for address in found}, name


def test_samples_and_merged_profiles(trips, tmp_path):
    one, other = tmp_path / "one", tmp_path / "other"
    record("-c", "101", "-o", one, "--", trips / "trips", "40000")
    record("-c", "103", "-o", other, "--", trips / "trips", "40000")
    first, second = (api.annotate("work", path) for path in (one, other))
    lines = by_comment(first)
    assert lines["third"] / lines["inlined"] == pytest.approx(1 / 3, abs=0.01)
    merged = api.merge([one, other], tmp_path / "sum", jobs=1)
    for source in tmp_path / "sum", [one, other], merged.profile:
        total = Counter(counts(api.annotate("work", source)))
        assert total == Counter(counts(first)) + Counter(counts(second))


def test_a_stripped_binary_is_annotated_by_address(trips, tmp_path):
    run(tool("gcc"), "-O1", trips / "trips.c", "-o", program := tmp_path / "trips")
    start = addresses(program)["work"]
    run(tool("strip"), program)
    api.trace([program], tmp_path / "trace", engine="software")
    listing = api.annotate(hex(start + 9), tmp_path / "trace", dso="trips")
    assert (listing.name, listing.blocks[0].address) == (hex(start), start)
    named = api.annotate("work", trips / "perf.data")
    assert list(counts(listing).values()) == list(counts(named).values())


def test_the_text_has_arrows_from_each_jump_to_its_target(trips):
    lines = brstack("annotate", cwd=trips).stdout.splitlines()
    assert lines[0].startswith("# work in ")
    assert any(re.search(r"33\.3%.* j", line) for line in lines)
    assert any(re.search(r"25\.0%.*→ odd", line) for line in lines)
    assert any("[inlined bump]" in line for line in lines)
    assert any(line.endswith("(%rip)  # sink") for line in lines)
    rows = {m[1]: n for n, line in enumerate(lines) if (m := re.search(r" ([0-9a-f]{4}) ", line))}
    jumps = [(n, m[1]) for n, line in enumerate(lines) if (m := re.search(r" j\w+ 0x(\w+)", line))]
    assert len(jumps) > 5
    for row, target in jumps:
        lane = re.search("[┌└├]", lines[row]).start()
        low, high = sorted((row, rows[target]))
        assert all(line[lane] in "│┼├" for line in lines[low + 1 : high])
        assert re.match("[┌└├][─┼]*►", lines[rows[target]][lane:])


def test_mispredictions_and_cycles(loop):
    good, bad = PREDICTED | 4 << CYCLES_SHIFT, MISPREDICTED | 22 << CYCLES_SHIFT
    turns = [("back", "top", flags) for flags in (good, good, good, bad)]
    path = loop([*turns, ("leave", "_start", good)])
    text = brstack("annotate", "main", "-i", path).stdout
    # Of four passes, three went on: in 4, 4 and 22 cycles. One of four branches was mispredicted.
    assert re.search(r"75\.0% +25\.0% +10\.0 .* jne", text)
    assert "# percent: of the function's executed instructions; taken: of the times" in text
    assert "21 instructions not seen to run" in text
    assert brstack("annotate", "main", "--all", "-i", path).stdout.count(" nop") == 21
    blocks = json.loads(brstack("annotate", "main", "--format", "json", "-i", path).stdout)[
        "blocks"
    ]
    assert [block["times"] for block in blocks] == [0, 4, 1, 0]
    assert [blocks[1]["exit"][key] for key in ("taken", "mispredicts", "cycles")] == [3, 1, 30]


def test_a_range_through_a_return_is_left_out(loop):
    with pytest.warns(api.BrstackWarning) as caught:
        listing = api.annotate("main", loop([("back", "top"), ("last", "_start")]))
    assert "all counts are 0" in str(caught[0].message)
    assert listing.ignored == 1 and not listing.executed


def test_an_interrupted_branch_runs_once(loop):
    away = ("back", "_start", BranchType.IRQ.flags), ("_start", "back", BranchType.ERET.flags)
    listing = api.annotate("main", loop([("back", "top"), *away, ("back", "top")]))
    assert (listing.blocks[1].times, listing.blocks[1].taken_rate) == (1, 1)


def test_names_that_match_nothing(trips):
    assert refusal("wrok", cwd=trips).endswith("did you mean work?")
    assert refusal("bump", cwd=trips).endswith("bump was inlined: annotate work")
    assert "the hottest functions are work" in refusal("zzyzx", cwd=trips)
    assert "the busiest are trips" in refusal("work", "--dso", "libnone.so", cwd=trips)
    assert "no samples of thread 1" in refusal("work", "--tid", "1", cwd=trips)


def test_a_function_that_never_ran(tmp_path):
    source = """
        int table[9];
        namespace n { int f(int x) { return x; } int f(long x) { while (x > 8) x /= 3; return x; } }
        struct S { int operator()(int); }; int S::operator()(int x) { return table[x]; }
        int main() { return n::f(0); }"""
    program = compile_program(tmp_path, source, "-g", compiler="g++", suffix=".cpp")
    api.trace([program], trace := tmp_path / "trace", engine="software")
    start = addresses(program)["_ZN1n1fEl"]
    done = brstack("annotate", "n::f(long)", "-i", trace)
    assert "n::f was not seen to run" in done.stderr and "x /= 3" in done.stdout
    assert re.search(rf"\n +0 +{start:x} +push", done.stdout) and "..." not in done.stdout
    assert api.annotate("f", trace, dso="program").calls == 1
    for name in hex(start + 5), "_ZN1n1fEl", "S::operator()":
        with pytest.warns(api.BrstackWarning, match="not seen to run"):
            listing = api.annotate(name, trace, dso="program")
        assert not listing.executed and (listing.blocks[0].address == start) == (name[0] != "S")
    with pytest.raises(api.BrstackError, match="found no function table"):
        api.annotate("table", trace, dso="program")


def test_overloads_are_told_apart_by_address_or_mangled_name(tmp_path):
    source = """
        namespace n { int f(int x) { return x; } int f(long x) { return x; } int g() { return 0; } }
        int main() { return n::f(0) + n::f(0L) + n::f(0L) + n::g(); }"""
    program = compile_program(tmp_path, source, compiler="g++", suffix=".cpp")
    api.trace([program], trace := tmp_path / "trace", engine="software")
    at = addresses(program)
    assert f"{at['_ZN1n1fEl']:#x} is n::f(long) in program" in refusal("n::f", "-i", trace)
    assert api.annotate(hex(at["_ZN1n1fEl"]), trace, dso="program").calls == 2
    assert api.annotate("_ZN1n1fEi", trace).calls == 1
    assert api.annotate("g", trace).name == "n::g"


def test_a_binary_that_is_missing_or_another_build(trips, tmp_path):
    program = shutil.copy(trips / "trips", tmp_path)
    record("-N", "-c", "101", "--", program, cwd=tmp_path)
    os.unlink(program)
    for name in (), ("work",):
        assert "trips is missing; give it with --binary" in refusal(*name, cwd=tmp_path)
    run(tool("gcc"), "-O2", trips / "trips.c", "-o", program)
    assert "trips is another build" in refusal("work", cwd=tmp_path)
    assert "33." in brstack("annotate", "work", "--binary", trips / "trips", cwd=tmp_path).stdout


def test_another_build_is_noticed_without_a_build_id(trips, tmp_path):
    build = tool("gcc"), trips / "trips.c", "-Wl,--build-id=none", "-o", tmp_path / "trips"
    run(*build, "-O1")
    record("-B", "-c", "101", "--", "./trips", cwd=tmp_path)
    run(*build, "-O0")
    assert "trips is another build" in refusal(cwd=tmp_path)
    assert "is not the code that ran" in refusal("--binary", "trips", cwd=tmp_path)


def test_source_that_has_moved_or_changed(trips, tmp_path):
    (tmp_path / "old").mkdir()
    text = (trips / "trips.c").read_text().replace("\n", "\r\n")
    (tmp_path / "old/trips.c").write_bytes(text.encode("utf-8-sig"))
    run(tool("gcc"), "-O1", "-g", "old/trips.c", "-o", "trips", cwd=tmp_path)
    record("-c", "101", "--", "./trips", cwd=tmp_path)
    os.utime(tmp_path / "old/trips.c", (2**32, 2**32))
    assert "changed after the binary was built" in brstack("annotate", cwd=tmp_path).stderr
    os.rename(tmp_path / "old", tmp_path / "new")
    done = brstack("annotate", cwd=tmp_path)
    assert "trips.c:20\n" in done.stdout and "give its folder with --source" in done.stderr
    done = brstack("annotate", "--source", "new", cwd=tmp_path)
    assert "trips.c:20  third(i); /* third */\n" in done.stdout and not done.stderr


def test_a_filtered_recording_is_refused(trips, tmp_path):
    record("-j", "any_call,u", "-c", "101", "--", trips / "trips", cwd=tmp_path)
    assert refusal("work", cwd=tmp_path).endswith("record with -b")


def test_a_report_of_a_trace_counts_no_samples(trips):
    text = brstack("report", cwd=trips).stdout
    assert "# branches: " in text and "# samples" not in text
