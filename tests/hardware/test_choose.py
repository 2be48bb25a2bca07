"""`--engine` and `doctor`, on this machine and on stand-ins for others."""

import re
import sys
from types import SimpleNamespace

import pytest
from support import pmu
from support.synthetic import compile_program, stack, write_recording
from support.tools import BRSTACK, brstack, needs_x86_64, run, tool

import brstack as api
from brstack.cli import doctor as doctor_command
from brstack.engines import hardware
from brstack.engines.choose import choose
from brstack.engines.common.request import Request
from brstack.engines.hardware import host, kernel
from brstack.model.errors import UnsupportedError, UsageError

pytestmark = needs_x86_64

TRUE = Request(command=("true",))


@pytest.fixture
def pretend(monkeypatch):
    def pretend(machine, probe):
        monkeypatch.setattr(host, "discover", lambda: machine)
        monkeypatch.setattr(kernel, "probe", probe)

    hardware.plan_for.cache_clear()
    yield pretend
    hardware.plan_for.cache_clear()


@pytest.fixture
def trials(monkeypatch):
    """Doctor's recordings give the stack that is set for (engine, period), or else a right one."""
    stacks = {}

    def record(command, output, *, engine, period, **options):
        write_recording(output, stack(*stacks.get((engine, period), [api.Branch(16, 32, 0)])))
        return SimpleNamespace(status=0, path=output)

    monkeypatch.setattr(sys.modules[api.doctor.__module__], "record", record)
    return stacks


def test_auto_takes_the_first_engine_that_can_serve_and_says_which(pretend):
    pretend(pmu.host(depth=16), pmu.amd)
    notes = []
    assert choose(TRUE, "auto", notes.append).NAME == "hardware"
    assert choose(TRUE._replace(depth=64), "auto", notes.append).NAME == "software"
    assert ["hardware" in notes[0], "software" in notes[1], len(notes)] == [True, True, 2]
    with pytest.raises(UnsupportedError, match=r"hardware: .*in_tx.*; software: .*in_tx"):
        choose(TRUE._replace(branch_filter=pmu.F.parse("in_tx")), "auto", notes.append)


def test_a_period_alone_stays_exact_on_a_machine_with_lbr(pretend):
    pretend(pmu.host(), pmu.accepts_all)
    notes, request = [], TRUE._replace(period=101)
    assert choose(request, "auto", notes.append).NAME == "software"
    assert "counts taken branches exactly" in notes[0]
    assert choose(request._replace(event="cycles"), "auto", print).NAME == "hardware"
    assert choose(request, "hardware", print).describe(request).name == "cycles"
    with pytest.raises(UnsupportedError, match="give -c an event"):
        choose(request._replace(all_cpus=True), "auto", print)


def test_a_named_engine_is_never_replaced(pretend):
    pretend(pmu.host(depth=16), pmu.amd)
    with pytest.raises(UnsupportedError, match="only 16 branches"):
        choose(TRUE._replace(depth=64), "hardware", print)
    with pytest.raises(UsageError, match="unknown engine"):
        choose(TRUE, "magic", print)


def test_doctor_tells_what_power9_does_in_software_and_what_needs_permission(pretend, trials):
    filters, permission = pmu.power(9), pmu.unprivileged(2)
    pretend(pmu.host("ppc64le", None), lambda *asked: permission(*asked) or filters(*asked))
    found = {f.subject: f[2:] for f in api.doctor() if f.area == "hardware"}
    assert found["-j any_call"] == (True, "")
    assert found["-j cond"] == (True, "filtered in software")
    assert not found["-j stack"][0]
    assert "perf_event_paranoid=1" in found["kernel code (-j k)"][1]
    assert "perf_event_paranoid=0" in found["every CPU (-a)"][1]


def test_doctor_says_no_to_an_engine_that_starts_but_gives_no_branches(pretend, trials, capsys):
    pretend(pmu.host(), pmu.accepts_all)
    trials["hardware", None] = trials["software", None] = []
    assert doctor_command.run(None) == 0
    report = capsys.readouterr().out
    assert len(re.findall("user code +no +a trial recording has no branches", report)) == 2
    assert re.search(r"exact mode \(-c\) +yes", report)
    assert report.endswith("give `brstack record --engine software -c N`.\n")


def test_doctor_agrees_with_perf_and_with_record(tmp_path):
    report = brstack("doctor").stdout
    command = "record", "-j", "any,u", "-o", tmp_path / "perf.data", "--", "true"
    perf_can = run(tool("perf"), *command, check=False).returncode == 0
    assert re.search(r"hardware engine\n +user code +(\w+)", report)[1] == ["no", "yes"][perf_can]
    engine = re.search(r"will use the (\w+) engine", report)[1]
    assert f"using the {engine} engine" in brstack(*command).stderr


def test_doctor_in_a_sandbox_that_forbids_ptrace(tmp_path):
    source = """#include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int main(int argc, char **argv) {
          struct sock_filter rules[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
            BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_ptrace, 1, 0),
            BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_perf_event_open, 0, 1),
            BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | 1),
            BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
          prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
          prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){5, rules});
          return execv(argv[1], argv + 1);
        }"""
    done = run(compile_program(tmp_path, source), BRSTACK, "doctor", check=False)
    assert "will use" not in done.stdout
    assert done.returncode == ("Nothing can record" in done.stdout)
    assert "seccomp" in done.stdout.partition("software engine")[2]
