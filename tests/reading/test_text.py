"""The text of `perf script` as an input."""

import bz2
import gzip
import lzma

import pytest
import zstandard
from support.tools import brstack as command
from support.tools import corpus, reference_perf, run

import brstack
from brstack import Branch, BranchType, BrstackWarning

pytestmark = pytest.mark.filterwarnings("error")
TEXT = b"sh 12 [001] 3.000004: 5 cycles:u:            401000 0x3/0x4/P/-/-/7  0x1/0x2/M/X/A/0 \n"


@pytest.mark.parametrize("stack", ["brstack", "brstacksym"])
@pytest.mark.parametrize(
    ("printed", "kept"),
    [
        ("pid,ip", "pid,ip"),
        ("comm", "comm"),
        ("comm,pid,tid,time,period,event,ip,sym,symoff,dso", "comm,pid,tid,time,period,event,ip"),
    ],
)
def test_perfs_text_holds_what_its_file_does(recorded, stack, printed, kept):
    script = reference_perf(), "script", "-i", recorded[1], "-F"
    text = run(*script, f"{printed},{stack}").stdout
    ours = command("script", "-F", f"{kept},{stack}", input=text)
    assert (ours.stdout == run(*script, f"{kept},{stack}").stdout, ours.stderr) == (True, "")


def test_mappings_in_the_text_give_names(recorded):
    script = reference_perf(), "script", "-i", recorded[1], "-F"
    text = run(*script, "pid,brstack", "--show-mmap-events", "--show-task-events").stdout
    ours = command("script", "-F", "brstacksym", input=text).stdout
    assert (ours == run(*script, "brstacksym").stdout, "order+0x" in ours) == (True, True)


@pytest.mark.parametrize(
    ("entry", "flags"),
    [
        ("0x1/0x2", 0),
        ("0x1/0x2/P/-/-", 2),
        ("0x1/0x2/M/-/A/12", 1 | 8 | 12 << 4),
        ("0x1/0x2/P/-/-/0/", 2),
        ("0x1/0x2/PN/-/-/0/COND/-", 2 | 1 << 33 | BranchType.COND.flags),
        ("0x1/0x2/-/X/-/0//SPEC_WRONG_PATH", 4 | 1 << 24),
        ("0x1/0x2/-/-/-/0/ARM64_FIQ/-", BranchType.ARCH_1.flags),
        ("0x1/0x2/-/-/-/0/(null)/-", 0),
        ("0x1(/a b/c (deleted))/0x2([vdso])/P/-/-/0", 2),
        ("0x1 (/a+0x1)/0x2 (/a+0x2)/P/-/-/0/RET/-", 2 | BranchType.RET.flags),
    ],
)
def test_spellings(saved, entry, flags):
    (only,) = brstack.open(saved(f" {entry}  {entry} \n".encode()))
    assert only.branches == (Branch(1, 2, flags),) * 2


@pytest.mark.parametrize(
    "save",
    [
        bytes,
        bytes.strip,
        gzip.compress,
        bz2.compress,
        lzma.compress,
        zstandard.compress,
        lambda text: b"P*M\x18\4\0\0\0size" + zstandard.compress(text),
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b"\n", b" \t\n\n"),
        lambda text: text.replace(b" \n", b"\n"),
        lambda text: gzip.compress(text.replace(b"\n", b"\r\n").decode().encode("utf-16")),
        lambda text: TEXT.decode().encode("utf-8-sig") * 2,
        lambda text: text.decode().encode("utf-8-sig"),
        lambda text: text.decode().encode("utf-16"),
    ],
)
def test_as_people_save_it(saved, save):
    first, second = brstack.open(saved(save(TEXT * 2)))
    assert first == second
    assert (first.tid, first.cpu, first.time, first.period) == (12, 1, 3_000_004_000, 5)
    assert (first.ip, [branch.source for branch in first.branches]) == (0x401000, [1, 3])


@pytest.mark.parametrize(
    ("first", "count"), [("3", 3), ("3 ", 3), ("10000\r", 10000), ("10000  ", 10000), ("10000 ", 1)]
)
def test_a_lone_number_is_a_count_unless_perf_printed_it_as_a_task(saved, first, count):
    text = f"{first}\n\t          4005dc\n 0x1/0x2/P/-/-/1\n"
    assert sum(map(len, brstack.open(saved(text.encode())).batches())) == count


def test_zeros_left_by_a_crash_do_not_pass_for_the_end_of_a_line(saved):
    with pytest.warns(BrstackWarning, match="line 2"):
        assert (
            len(list(brstack.open(saved(TEXT + b" 0x1/0x2/P/-/-/1\0\0\0 0x3/0x4/P/-/-/1\n")))) == 1
        )


def test_a_cut_line_is_reported(saved):
    with pytest.warns(BrstackWarning, match=f"line 2, at offset {len(TEXT)}"):
        assert len(list(brstack.open(saved(TEXT + TEXT[:-6])))) == 1


def test_a_wrapped_offset_after_a_plt_stub():
    text = "f<int, 2>+0x4/tan@plt+0xffffffffffff1234/P/-/-/1/CALL/- \n"
    done = command("script", "-F", "brstacksym", input=text)
    assert done.stdout == "f<int, 2>+0x4/tan@plt+0x0/P/-/-/1/CALL/- \n"


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("cmov_3.perfscript", 1248),
        ("coff-profile.perfscript", 384),
        ("multi-load-segs.perfscript", 32),
        ("noinline-cs-noprobe.aggperfscript", 64),
        ("noinline-cs-noprobe.perfscript", 32),
        ("noprobe.mmap.perfscript", 96),
    ],
)
def test_corpus(name, entries):
    recording = brstack.open(corpus() / "perf-script" / name)
    assert sum(batch.entry_count for batch in recording.batches()) == entries
