"""What cannot be read or matched gets a message with the cause, and nothing is made up."""

import struct

import pytest
from support.perf_data import IP, TID, TIME, Builder
from support.synthetic import BASE, addresses, compile_program, mapping, stack, write_recording
from support.tools import brstack as command
from support.tools import corpus, reference_perf, run

import brstack
from brstack.model.events import KERNEL_PID, Mapping

KERNEL = 0xFFFFFFFF81000000
SOURCE = """
int leaf(void) { return 1; }
int add(void) { return 2; }
int main(void) { return leaf() + add(); }
"""


@pytest.mark.parametrize(("kind", "name"), [(3, "CoreSight ETM"), (4, "Arm SPE")])
@pytest.mark.parametrize("form", ["file", "pipe"])
def test_a_trace_that_is_not_decoded_is_named(saved, kind, name, form):
    builder = Builder(fields=IP | TID | TIME)
    info = builder.record(70, builder.words(kind, 8, 0))
    trace = builder.record(71, builder.words(64, 0, 0, 0, 0)) + bytes(64)
    path = saved(getattr(builder, form)(info, trace))
    for verb in "script", "report", "insns":
        assert name in command(verb, "-i", path, check=False).stderr


@pytest.mark.parametrize("is_inside", [True, False], ids=["simpleperf", "perf"])
def test_samples_after_tracing_data(saved, is_inside):
    builder, data = Builder(), b"\x17\x08Dtracing".ljust(200, b"\0")
    size = struct.pack("<I", len(data))
    if is_inside:
        tracing = builder.record(66, size + data + bytes(4))
    else:
        tracing = builder.record(66, size + bytes(4)) + data
    path = saved(builder.file(tracing, *map(builder.sample, range(20))))
    assert len(list(brstack.open(path))) == 20


@pytest.mark.parametrize("size", [0, 36, 60000])
def test_a_damaged_table_of_build_ids(tmp_path, size):
    program = Mapping(1, 1, 1, 0x1000, 0x1000, 0, "/program", build_id=b"\1" * 20)
    path = write_recording(tmp_path / "perf.data", program, stack((0x1000, 0x1010)))
    assert command("script", "-F", "brstack", "-i", path).stderr == ""
    data = bytearray(path.read_bytes())
    struct.pack_into("<H", data, data.rindex(b"\1" * 20) - 6, size)
    path.write_bytes(data)
    done = command("script", "-F", "brstack", "-i", path)
    assert ("0x1000/0x1010" in done.stdout, "table of build ids" in done.stderr) == (True, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0000000000000000 T _text\n0000000000000000 T f\n", "all 0"),
        (f"{KERNEL:x} T f\n", "lacks _text"),
        ("hello\n", "no lines"),
    ],
)
def test_a_useless_kallsyms(tmp_path, saved, text, cause):
    kernel = Mapping(0, KERNEL_PID, 0, KERNEL, 0x1000, KERNEL, "[kernel.kallsyms]_text")
    path = write_recording(tmp_path / "perf.data", kernel, stack((KERNEL, KERNEL + 8)))
    assert cause in command("report", "-i", path, "--kallsyms", saved(text.encode())).stderr


@pytest.mark.parametrize("view", ["branches", "blocks"])
def test_a_choice_that_matches_nothing(recorded, view):
    def complaint(*options):
        return command("report", "-i", recorded[1], "--view", view, *options).stderr

    assert complaint("--dsos", "program", "--comms", "program") == ""
    assert "named 'progam'; there are" in complaint("--dsos", "program,progam")
    assert "no sample has the command other" in complaint("--comms", "other")


def ranges(tmp_path, *branches, cycles=1):
    entries = [(source, target, 2 | cycles << 4) for source, target in branches]
    profile = brstack.load_profile(write_recording(tmp_path / "perf.data", stack(*entries)))
    counts = {(start, end): count for _, start, end, count, _ in profile.ranges()}
    return counts, profile.branch_counts().total("count")


def test_a_repeated_newest_entry_counts_once(tmp_path):
    call, back, loop = (0x10, 0x40), (0x48, 0x15), (0x30, 0x20)
    assert ranges(tmp_path, call, back, back) == ({(0x40, 0x48): 1}, 2)
    assert ranges(tmp_path, (8, 0x10), call, call) == ({(0x10, 0x10): 1}, 2)
    assert ranges(tmp_path, loop, loop, loop) == ({(0x20, 0x30): 2}, 3)
    # An exact recording has no cycles, and may well end with two turns of a loop.
    assert ranges(tmp_path, (8, 0x20), loop, loop, cycles=0) == ({(0x20, 0x30): 2}, 3)


def test_skylakes_own_recording_of_a_program_with_no_one_branch_loop():
    profile = brstack.load_profile(corpus() / "perf-data" / "propeller_sample.perfdata")
    rows = profile.with_ranges()["source", "end", "count"]
    repeats = sum(count for source, end, count in rows if source == end)
    assert repeats == 0


@pytest.mark.parametrize("fields", ["", "ip,", "ip,sym,", "ip,sym,symoff,", "ip,sym,symoff,dso,"])
@pytest.mark.parametrize(
    ("comm", "folder", "name"),
    [
        ("pool 3", "build (2)", "net/http.(*Server).Serve"),
        ("a  0x1 (b)", "a)/(b", "f(int, char (*)[2]) 3 x"),
        ("PERF_RECORD_X", "x+0x1 y", "JS:*f /a (b)/c.js:1:2"),
    ],
)
def test_any_names_in_perfs_text(tmp_path, fields, comm, folder, name):
    (tmp_path / folder).mkdir(parents=True)
    program = compile_program(tmp_path / folder, SOURCE)
    at = {symbol: BASE + address for symbol, address in addresses(program).items()}
    run("objcopy", f"--redefine-sym=leaf={name}", program)
    turn = (at["main"] + 4, at["leaf"]), (at["leaf"] + 6, at["add"]), (at["add"] + 6, at["leaf"])
    path = write_recording(tmp_path / "perf.data", mapping(program), stack(*turn), comm=comm)
    for kind in "brstacksym", "brstack":
        script = reference_perf(), "script", "-i", path, "-F"
        kept = f"comm,{'ip,dso,' * ('dso' in fields and kind == 'brstacksym')}{kind}"
        done = command("script", "-F", kept, input=run(*script, f"comm,{fields}{kind}").stdout)
        expected = run(*script, kept).stdout
        # The sample's own address is made up along with its function's.
        assert done.stdout.split("add+0x6", 1)[-1] == expected.split("add+0x6", 1)[-1]
        assert (done.stdout[:17], done.stderr) == (expected[:17], "")
        assert kind == "brstack" or done.stdout.partition("add+0x6")[0].endswith((" ", ")"))
