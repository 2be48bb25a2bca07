"""LLDB's bundles: stand-ins, the corpus, and bad ones."""

import json
import shutil

import pytest
from support import pt
from support.pt import fup, pgd, pge, psb, switch, tnt, tsc
from support.synthetic import stack, write_recording
from support.tools import brstack, corpus

# The instructions of LLDB's `intelpt-trace/a.out`, by their sizes and branches.
COUNTING_LOOP = """
main:  movl $0, -4(%rbp)
       movl $0, -8(%rbp)
       jmp test
body:  xorl $1, -4(%rbp)
       addl $1, -8(%rbp)
test:  cmpl $3, -8(%rbp)
       jle body
done:  ret
"""


@pytest.fixture
def loop(tmp_path):
    return pt.assemble(tmp_path, COUNTING_LOOP, 0x400511)


def refusal(*arguments):
    done = brstack(*arguments, check=False)
    assert done.returncode
    (line,) = done.stderr.splitlines()
    return line


def stand_in(loop, name, folder):
    """A copy of a corpus bundle, with the stand-in as its program."""
    shutil.copy(corpus() / "intel-pt/intelpt-trace/3842849.trace", folder)
    description = json.loads((corpus() / "intel-pt/intelpt-trace" / name).read_text())
    lowest = pt.load_segments(loop.path)[0][1]
    module = description["processes"][0]["modules"][0]
    module |= {"uuid": None, "loadAddress": module["loadAddress"] - 0x400000 + lowest}
    return pt.save(description, folder)


def test_lldbs_first_trace_gives_its_31_events(loop, tmp_path):
    bundle = stand_in(loop, "trace.json", tmp_path)
    events = json.loads(brstack("export", "ctf", "-i", bundle, "-o", "-").stdout)
    start, test, body = [0x400511, 0x400518, 0x40051F], [0x400529, 0x40052D], [0x400521, 0x400525]
    blocks = [start, test, *[body, test] * 4]
    instructions = [address for block in blocks for address in block]
    expected = [
        {"dur": 1, "name": hex(address), "ph": "X", "pid": 0, "ts": ts}
        for ts, address in enumerate(instructions)
    ]
    for index, block in enumerate(blocks):
        args = {"Metadata": {"Functions": [], "Number of Instructions": len(block)}}
        place = {"pid": 1, "ts": sum(map(len, blocks[:index]))}
        expected.append(
            {"args": args, "dur": len(block), "name": hex(block[0]), "ph": "X", **place}
        )
    assert (len(events), events) == (31, expected)
    assert pt.raw(bundle) == pt.by_lldb(bundle)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("intelpt-trace/trace_bad.json", "processes[0] must be an object"),
        ("intelpt-trace/trace_bad2.json", "cpuInfo.family must be an integer"),
        ("intelpt-trace/trace_bad3.json", "processes[1].pid is missing"),
        ("intelpt-trace/trace_bad4.json", "cpuInfo.family is missing"),
        ("intelpt-trace/trace_bad5.json", "processes[1].pid is missing"),
        ("intelpt-trace/trace_bad_image.json", "no code at 0x400511: nothing is mapped"),
        ("intelpt-trace/trace_wrong_cpu.json", "cpuInfo.family must be from 0 to 65535"),
        ("intelpt-trace/trace.json", "a.out is missing"),
        ("intelpt-kernel-trace/trace_kernel_with_process.json", "processes must be empty"),
        ("intelpt-kernel-trace/trace_kernel_wo_cpus.json", "cpus is missing"),
    ],
)
def test_the_corpus_bad_bundles(name, complaint):
    assert complaint in refusal("insns", "--count", "-i", corpus() / "intel-pt" / name)


def test_the_corpus_per_core_trace_finds_its_threads():
    folder = corpus() / "intel-pt/intelpt-multi-core-trace"
    done = brstack("insns", "--tid", "3497497", "-i", folder / "trace.json", check=False)
    assert "m.out is missing" in done.stderr
    idle = brstack("insns", "--count", "--tid", "3497234", "-i", folder / "trace.json")
    assert idle.stdout == "0\n"


def per_core(loop, folder):
    """Thread 8 moves from processor 0 to 1. Thread 9 is only in the switches; 99 is foreign."""
    once = pge(loop.main) + tnt("n") + fup(loop.done) + pgd()
    stretches = {
        0: psb(time=110) + pge(loop.main) + tnt("t") + fup(loop.test) + pgd()
        + tsc(210) + pge(0x999000) + tnt("tt") + pgd() + tsc(410) + once,
        1: psb(time=310) + pge(loop.test) + tnt("n") + fup(loop.done) + pgd(),
    }  # fmt: skip
    turns = {0: [(100, 7, 8), (200, 99, 99), (400, 7, 9)], 1: [(300, 7, 8)]}
    description = pt.bundle_of(loop, b"")
    description["processes"][0]["threads"] = [{"tid": 7}, {"tid": 8, "iptTrace": None}]
    # Times are 100 less than the counter doubled, by way of a sum that wraps.
    conversion = {"timeMult": 4, "timeShift": 1, "timeZero": str(2**64 - 100)}
    description |= {"tscPerfZeroConversion": conversion, "cpus": []}
    for cpu, packets in stretches.items():
        records = (
            switch(2 * (time + 50 * out) - 100, pid, tid, out)
            for time, pid, tid in turns[cpu]
            for out in (False, True)
        )
        (folder / f"{cpu}.pt").write_bytes(packets)
        (folder / f"{cpu}.switches").write_bytes(b"".join(records))
        files = {"iptTrace": f"{cpu}.pt", "contextSwitchTrace": f"{cpu}.switches"}
        description["cpus"].insert(0, {"id": cpu, **files})
    return description


def test_threads_are_followed_from_core_to_core(loop, tmp_path):
    bundle = pt.save(per_core(loop, tmp_path), tmp_path)
    counts = brstack("insns", "--count", "--all", "-i", bundle)
    assert (counts.stdout, counts.stderr) == ("8 9\n9 5\n7 0\n", "")
    assert pt.raw(bundle, "--tid", "8")[5:] == list(
        map(hex, (0x400521, 0x400525, 0x400529, 0x40052D))
    )
    assert pt.raw(bundle, "--tid", "8") == pt.by_lldb(bundle, 2)


def test_a_kernel_has_a_thread_for_each_processor(loop, tmp_path):
    description = per_core(loop, tmp_path)
    module = description.pop("processes")[0]["modules"][0]
    description["kernel"] = {"file": "a.out", "loadAddress": hex(module["loadAddress"])}
    assert pt.raw(pt.save(description, tmp_path), "--tid", "1") == ["0x400529", "0x40052d"]
    del description["kernel"]["loadAddress"]
    high = 0xFFFFFFFF81000000 + loop.test - module["loadAddress"]
    (tmp_path / "1.pt").write_bytes(psb(high, 310) + tnt("n"))
    assert pt.raw(pt.save(description, tmp_path), "--tid", "1") == [hex(high), hex(high + 4)]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode() + b"\r\n",
        lambda text: text.encode("utf-16"),
        lambda text: b"\n" * 40 + text.encode(),
    ],
)
def test_a_description_reads_the_same_however_it_was_saved(loop, saved):
    bundle = pt.write_bundle(loop, psb(loop.main) + tnt("tn"))
    bundle.write_bytes(saved(bundle.read_text()))
    assert len(pt.raw(bundle)) == 9


@pytest.mark.parametrize(("change", "flaw"), [("file", "is missing"), ("uuid", "is another build")])
def test_a_missing_or_wrong_module_is_named_and_decoding_goes_on(loop, tmp_path, change, flaw):
    packets = psb(0x700010) + tnt("t") + psb(loop.test) + tnt("n")
    description = pt.bundle_of(loop, packets)
    module = {"systemPath": "a.out", "loadAddress": "0x700000", change: "ab" * 20}
    description["processes"][0]["modules"].append(module)
    done = brstack("insns", "-i", pt.save(description, tmp_path))
    assert f"(error) no code at 0x700010: {tmp_path}/" in done.stdout
    assert flaw in done.stderr
    assert "0x000000000040052d    jle" in done.stdout


def test_a_missing_file_samples_and_an_untraced_thread_are_told_apart(loop, tmp_path):
    description = pt.bundle_of(loop, psb(loop.main) + tnt("n"))
    description["processes"][0]["threads"].append({"tid": 8})
    samples = write_recording(tmp_path / "perf.data", stack((1, 2)))
    export = "export", "ctf", "-o", tmp_path / "out.json", "-i"
    assert "there is no" in refusal(*export, tmp_path / "nothing")
    assert "has only samples, and is not a trace: record one" in refusal(*export, samples)
    untraced = refusal(*export, pt.save(description, tmp_path), "--tid", "8")
    assert "thread 8 was not traced" in untraced
    assert untraced.endswith("one of these: 7")
    assert not (tmp_path / "out.json").exists()


def test_a_buffer_that_is_not_a_file_is_refused(loop, tmp_path):
    description = pt.bundle_of(loop, b"")
    description["processes"][0]["threads"][0]["iptTrace"] = "."
    assert "threads[0].iptTrace names" in refusal("insns", "-i", pt.save(description, tmp_path))
