"""`--kernel`: each test boots one of Debian's kernels, under the installed QEMU and QEMU 10."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support.foreign import cross_compile, disassembly, kernel, named_branches, processes_naming
from support.tools import BRSTACK, brstack, from_environment, needs_x86_64, reference_perf, run

import brstack as api


@pytest.fixture(autouse=True, params=["installed", "qemu-10"])
def qemu_version(request, monkeypatch):
    if request.param == "qemu-10":
        folder = from_environment("BRSTACK_QEMU_10", "a folder of QEMU 10 (see .ci/guests)")
        monkeypatch.setenv("PATH", folder, prepend=os.pathsep)


# Runs four times, at random addresses, and each time maps one library twice.
SHARING = """
    #include <dlfcn.h>
    __attribute__((noipa)) near() {}
    main(int count, char **words) {
        int (*far[2])() = {dlsym(dlopen(words[1], RTLD_NOW), "far")};
        far[1] = dlsym(dlmopen(LM_ID_NEWLM, words[1], RTLD_NOW), "far");
        for (int n = 0; n < 100; n++) near(), far[n & 1]();
        if (++words[2][0] < '4' && !fork()) execv(words[0], words);
        wait(0);
    }"""


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_code_at_other_addresses_in_later_processes_keeps_its_names(machine, tmp_path):
    source = "static __attribute__((noipa)) inner() {} far() { inner(); }"
    library = cross_compile(tmp_path, machine, source, "-shared", "-fPIC", name="libfar.so")
    program, data = cross_compile(tmp_path, machine, SHARING, "-D_GNU_SOURCE"), tmp_path / "data"
    api.record([program, library, "0"], data, kernel=kernel(machine), period=32, branch_filter="u")
    calls, unplaced = Counter(), 0
    with api.open(data) as recording:
        for sample in recording:
            for branch in sample.branches:
                dso, name, offset = recording.locate(sample.pid, branch.target)
                unplaced += dso is None
                calls[name, branch.target] += name in ("near", "inner") and not offset
    found = Counter((name, count) for (name, _), count in (+calls).items())
    assert (found, unplaced) == ({("near", 100): 4, ("inner", 50): 8}, 0)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64", "ppc64le"])
def test_each_way_into_the_kernel_has_the_hardwares_type(machine, tmp_path):
    program, data = cross_compile(tmp_path, machine, "kernel_visits.c"), tmp_path / "data"
    assert (
        api.record([program], data, kernel=kernel(machine), period=32, branch_filter="u,k").status
        == 7
    )
    # The names come from the recording alone.
    elsewhere = os.environ | {"PERF_BUILDID_DIR": str(tmp_path / "empty")}
    entries = brstack("script", "-i", data, "-F", "brstacksym", env=elsewhere).stdout.split()

    def count(pattern):
        return sum(bool(re.search(pattern, entry)) for entry in entries)

    is_arm = machine == "aarch64"
    touch = _function(machine, program, "touch")
    store = next(at for at in touch if re.match(r"st\w+\s|movb\s", touch[at])) - min(touch)
    assert count(r"^\w*getppid[^ ]*/SYSCALL/") == 10
    assert count(rf"getppid\+\w+/-/-/-/0/{'ERET' if is_arm else '(SYSRET|ERET)'}/") >= 10
    assert count(r"/\w*sys_getppid\+0x\w/") >= 10
    assert count(rf"^touch\+{store:#x}/.*/{'FAULT_DATA' if is_arm else 'IRQ'}/") >= 10
    assert count(rf"^far\+0x0/.*/{'FAULT_INST' if is_arm else 'IRQ'}/") >= 10
    if is_arm:
        assert count(r"^trap_bench\+[^ ]+/[^ ]/IRQ/") >= 10
        assert count(r"^[^ ]+/trap_bench\+[^ ]+/ERET/") >= 10
    placed = brstack("script", "-i", data, "-F", "ip,dso,brstacksym", env=elsewhere).stdout
    assert "[unknown]([" not in placed

    perf = reference_perf(), "--buildid-dir", os.environ["PERF_BUILDID_DIR"]
    assert "sys_getppid" in run(*perf, "script", "-i", data, "-F", "brstacksym").stdout
    assert "[kernel.kallsyms]" in brstack("report", "-i", data, env=elsewhere).stdout
    # So does the kernel's code, which must hold no branch but those that were recorded.
    listing = brstack("script", "-i", data, "-F", "brstackinsn", env=elsewhere).stdout
    assert re.search(r"sys_getppid\+?\w*:\n(\s+[fc]\w{15}\s+insn: .*\n){2}", listing)


def _function(machine, program, name):
    start, size = re.search(rf"(\w+) (\w+) T {name}\n", run("nm", "-S", program).stdout).groups()
    span = range(int(start, 16), int(start, 16) + int(size, 16))
    return {at: text for at, (_, text) in disassembly(machine, program).items() if at in span}


def test_user_branches_alone_are_counted_exactly_through_interrupts(tmp_path):
    program, data = cross_compile(tmp_path, "aarch64", "family.c", "-lm"), tmp_path / "data"
    options = "--kernel", kernel("aarch64"), "-j", "u", "-c", 32, "-o", data
    calls, signals, _ = map(int, brstack("record", *options, program).stdout.split())
    entries = list(named_branches(data))
    counted = Counter(entry[:2] for entry in entries if entry[3:] == ("counted", "IND_CALL"))
    assert sorted(counted.values()) == sorted([500, 1000, 2000, 3000, calls])
    assert {name for _, name in counted} == {"program", "worker"}
    assert sum(entry[3:] == ("handled", "CALL") for entry in entries) == signals
    text = brstack("script", "-i", data, "-F", "ip,brstack", "--show-mmap-events").stdout
    assert not re.search(r"\b(0x)?ffff\w{12}\b", text)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_a_trace_follows_the_program_through_the_kernel(machine, tmp_path):
    program, data = cross_compile(tmp_path, machine, "kernel_visits.c"), tmp_path / "data"
    assert api.trace([program], data, kernel=kernel(machine)).status == 7
    done = brstack("insns", "-i", data)
    assert not done.stderr
    assert len(re.findall(r"\s(svc\s+#0|syscall)\n", done.stdout)) == sum(
        entry[4] == "SYSCALL" for entry in named_branches(data)
    )
    assert "sys_getppid" in brstack("calls", "-i", data).stdout


@needs_x86_64
def test_a_count_has_the_programs_calls_of_the_kernel_and_the_kernels_own_work(tmp_path):
    source = "main() { for (int n = 0; n < 123; n++) getppid(); }"
    program, path = cross_compile(tmp_path, "x86_64", source), tmp_path / "count"
    result = api.count([program], path, kernel=kernel("x86_64"))
    assert (result.status, result.is_short) == (0, False)
    view = brstack("report", "-i", path, "--view=functions", "--format=json", "--limit=0")
    calls = {row["function"]: row["calls"] for row in json.loads(view.stdout)["rows"]}
    # The first call of the C library's function is also a page fault.
    assert {n for name, n in calls.items() if name.endswith("_getppid")} == {123}
    assert "__x64_sys_getppid" in calls


@needs_x86_64
def test_the_guest_has_its_streams_and_copies_but_no_network_or_host_files(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "file").write_text("the host's\n")
    (tmp_path / "secret").touch()
    script = """cat folder/file; echo changed >folder/file; echo new >made; cat
        echo "$WORD" * /sys/class/net/* >/dev/stderr; exit 9"""
    options = "--kernel", kernel("x86_64"), "--copy", "folder", "--copy", shutil.which("cat")
    big = "".join(f"{n}\n" for n in range(200_000))
    env = os.environ | {"WORD": "a word"}
    done = brstack(
        "record",
        "-qc99",
        *options,
        "sh",
        "-c",
        script,
        input=big,
        check=False,
        cwd=tmp_path,
        env=env,
    )
    assert (done.returncode, done.stdout) == (9, f"the host's\n{big}")
    assert done.stderr == "a word folder made /sys/class/net/lo\n"
    assert (tmp_path / "folder" / "file").read_text() == "the host's\n"
    assert not (tmp_path / "made").exists()
    with api.open(tmp_path / "perf.data") as recording:
        assert recording.description.os_release.encode() in Path(kernel("x86_64")).read_bytes()
    names = brstack("script", "-F", "comm", cwd=tmp_path).stdout.split()
    assert set(names) == {"sh", "cat"}


@pytest.mark.parametrize("fate", ["panicked", "hangs"])
def test_a_dead_guest_leaves_its_last_words_and_the_recording(fate, tmp_path):
    # This `reboot` halts the processor.
    source = """#include <fcntl.h>
        main() {
          write(open("/dev/console", O_WRONLY), "last words\\n", 11), usleep(100000);
          if (HANG) reboot(0xcdef0123); else write(open("/proc/sysrq-trigger", O_WRONLY), "c", 1);
        }""".replace("HANG", str(int(fate == "hangs")))
    program, data = cross_compile(tmp_path, "aarch64", source), tmp_path / "data"
    impatient = (
        "import sys, brstack.cli.main, brstack.engines.emulator.guest.machine as machine;"
        "machine.PATIENCE = 3; sys.exit(brstack.cli.main.main())"
    )
    options = "--kernel", kernel("aarch64"), "--append", tmp_path.name, "-c", 10007, "-o", data
    done = run(sys.executable, "-c", impatient, "record", *options, program, check=False)
    assert done.returncode == 125
    assert f"the guest {fate}" in done.stderr
    assert ("console: last words" if fate == "hangs" else "write_sysrq_trigger") in done.stderr
    assert not brstack("script", "-i", data, "-F", "brstacksym").stderr
    assert sum(1 for _ in named_branches(data)) > 100
    assert not processes_naming(f" {tmp_path.name}\0")


def test_a_signal_reaches_the_command(tmp_path):
    program = cross_compile(tmp_path, "aarch64", 'main() { write(1, "up\\n", 3); for (;;); }')
    options = "--kernel", kernel("aarch64"), "--append", tmp_path.name
    command = BRSTACK, "record", "-q", *options, program
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, cwd=tmp_path
    ) as recorder:
        try:
            recorder.stdout.readline()
            assert len(processes_naming(f" {tmp_path.name}\0")) == 1
            recorder.terminate()
            assert recorder.wait(20) == 128 + signal.SIGTERM
        finally:
            recorder.kill()
    assert not processes_naming(f" {tmp_path.name}\0")


def test_a_wrong_image_or_a_missing_piece_is_refused(tmp_path):
    program, image = cross_compile(tmp_path, "aarch64", "main() {}"), kernel("aarch64")
    library = cross_compile(tmp_path, "aarch64", "far() {}", "-shared", name="libfar.so")
    needy = cross_compile(
        tmp_path, "aarch64", "main() { far(); }", f"-L{tmp_path}", "-lfar", name="needy"
    )
    library.unlink()
    for words, environment, message in (
        ([kernel("x86_64"), program], None, "is for x86_64, but .* is for aarch64"),
        ([kernel("ppc64le"), program], None, "is for ppc64le, but"),
        ([program, program], None, "not a 64-bit Linux kernel image"),
        (["absent", program], None, "cannot read the kernel absent"),
        ([image, program], {"PATH": str(tmp_path)}, "install Debian's qemu-system-arm"),
        ([image, needy], None, "libfar.so, which .* --sysroot"),
        ([image, "--copy", "absent", program], None, "cannot copy absent"),
    ):
        done = brstack(
            "record", "-qc99", "--kernel", *words, check=False, cwd=tmp_path, env=environment
        )
        assert done.returncode and re.fullmatch(f"brstack: .*{message}.*\n", done.stderr), words
    done = brstack(
        "record", "--kernel", image, "--append", "rdinit=/none", program, check=False, cwd=tmp_path
    )
    assert "console: " in done.stderr and "before it could run the command" in done.stderr
    assert done.returncode == 1 and not (tmp_path / "perf.data").exists()


@needs_x86_64
@pytest.mark.parametrize("qemu_version", ["qemu-10"], indirect=True)
def test_linuxs_own_test_passes_with_only_the_arm64_part_skipped():
    script = from_environment("BRSTACK_UPSTREAM_TEST", "a runner of Linux's test_brstack.sh")
    env = os.environ | {"BRSTACK": BRSTACK, "KERNEL_FLAGS": f"--kernel {kernel('x86_64')}"}
    verdicts = Counter(re.findall(r"\[(.*)\]", run(script, env=env, timeout=300).stdout))
    assert verdicts == {"Passed": 10, "Skipped not arm64": 1}
