"""What is asked of the kernel, and what is said when it refuses."""

import errno
import re
import struct

import pytest
from support import pmu
from support.pmu import F
from support.tools import reference_perf, run

from brstack.engines.hardware import host, kernel
from brstack.engines.hardware.event import parse_event
from brstack.model.errors import UnsupportedError, UsageError

# perf_event_attr's one-bit fields and sample bits in order, as `perf record -vv` names them.
FLAGS = """disabled inherit pinned exclusive exclude_user exclude_kernel exclude_hv exclude_idle
    mmap comm freq inherit_stat enable_on_exec task watermark - - mmap_data sample_id_all
    exclude_host exclude_guest - - mmap2 comm_exec use_clockid - - - - - - - - build_id"""
SAMPLES = "IP TID TIME ADDR READ CALLCHAIN ID CPU PERIOD STREAM_ID RAW BRANCH_STACK"
BRANCHES = """USER KERNEL HV ANY ANY_CALL ANY_RETURN IND_CALL ABORT_TX IN_TX NO_TX COND CALL_STACK
    IND_JUMP CALL NO_FLAGS NO_CYCLES TYPE_SAVE HW_INDEX PRIV_SAVE"""


def named_bits(names, word):
    return [name for bit, name in enumerate(names.split()) if word >> bit & 1 and name != "-"]


def as_perf_prints(packed):
    kind, _, config, rate, samples, _, flags, *_, branches = struct.unpack_from("=2I9Q", packed)
    numbers = {"type": kind, "config": config and hex(config), "precise_ip": flags >> 15 & 3}
    return {
        **{name: str(number) for name, number in numbers.items() if number},
        **dict.fromkeys(named_bits(FLAGS, flags), "1"),
        "{ sample_period, sample_freq }": str(rate),
        "sample_type": set(named_bits(SAMPLES, samples)),
        "branch_sample_type": set(named_bits(BRANCHES, branches)),
    }


def perf_attr(tmp_path, *options):
    command = "record", "-vv", "--buildid-mmap", "-k1", "-o", tmp_path / "perf.data", *options
    log = run(reference_perf(), *command, "--", "true", check=False).stderr
    blocks = re.findall(r"perf_event_attr:\n(.*?)\n-----", log, re.DOTALL)
    block = next(block for block in blocks if "BRANCH_STACK" in block)
    fields = dict(re.findall(r"^  (\{.*\}|\w+) +(\S+)$", block, re.MULTILINE))
    # perf also follows BPF programs, and may read its events' ids.
    for name in ("size", "ksymbol", "bpf_event", "read_format"):
        del fields[name]
    assert fields.pop("clockid") == "1"
    # perf sets this for most events, and we do for all.
    fields["exclude_guest"] = "1"
    return fields | {n: set(fields[n].split("|")) for n in ("sample_type", "branch_sample_type")}


@pytest.mark.parametrize(
    ("event", "words", "rate"),
    [
        ("cycles", "any", {}),
        ("cycles:u", "any_call,cond,u,save_type", {"frequency": 999}),
        ("branches", "any,k", {"period": 10007}),
        ("instructions:uk", "ind_call,ind_jmp,call,any_ret,u,k,priv", {"period": 1000}),
        ("r20c4:upp", "stack,u,no_flags,no_cycles,hw_index", {}),
        ("branch-misses:kh", "abort_tx,in_tx,no_tx,hv,k", {}),
    ],
)
def test_the_attr_is_the_one_that_perf_opens(tmp_path, event, words, rate):
    options = [f"--{'count' if name == 'period' else 'freq'}={n}" for name, n in rate.items()]
    (ours,) = pmu.plan(words, event=event, **rate).events
    assert struct.unpack_from("=i", ours.pack(), 92) == (1,)
    assert as_perf_prints(ours.pack()) == perf_attr(tmp_path, "-e", event, "-j", words, *options)


def test_call_chains_are_asked_for_as_perf_does(tmp_path):
    (ours,) = pmu.plan(event="cycles", call_graph=True).events
    assert as_perf_prints(ours.pack()) == perf_attr(tmp_path, "-e", "cycles", "-b", "-g")


def test_u_alone_keeps_the_event_out_of_the_kernel_too():
    fields = as_perf_prints(pmu.plan("any,u").events[0].pack())
    assert fields["exclude_kernel"] == fields["exclude_hv"] == "1"
    assert pmu.plan("any", event="cycles:u").description.branch_filter == F.ANY | F.U
    with pytest.raises(UsageError, match="samples the kernel"):
        pmu.plan("any,u", event="cycles:k")


def test_attaching_and_recording_every_cpu():
    attached = as_perf_prints(pmu.plan(pids=(1,)).events[0].pack())
    assert "inherit" in attached and "enable_on_exec" not in attached
    probed = []
    plan = pmu.plan(all_cpus=True, probe=lambda event, tid: probed.append(tid))
    everywhere = as_perf_prints(plan.events[0].pack())
    assert probed == [-1]
    assert "CPU" in everywhere["sample_type"] and "cpu" in plan.description.fields
    assert not {"inherit", "enable_on_exec"} & set(everywhere)


def test_what_the_hardware_takes_is_not_filtered_again():
    plan = pmu.plan("any_call,cond,u")
    assert plan.events[0].attr.branch_sample_type == F.ANY_CALL | F.COND | F.U
    assert plan.software_filter == F.ANY | F.U
    assert plan.fallbacks == ()


def test_refused_extras_are_done_in_software():
    plan = pmu.plan("call,no_cycles,save_type", probe=pmu.amd)
    assert plan.events[0].attr.branch_sample_type == F.CALL | F.SAVE_TYPE
    assert plan.software_filter == F.ANY | F.NO_CYCLES | F.SAVE_TYPE


def test_a_refused_kind_records_any_and_says_so():
    plan = pmu.plan("ind_jmp,u", probe=pmu.refusing(F.IND_JMP))
    assert plan.events[0].attr.branch_sample_type == F.ANY | F.U | F.SAVE_TYPE
    assert plan.software_filter == plan.description.branch_filter == F.IND_JMP | F.U
    assert "ind_jmp in software" in plan.fallbacks[0]


@pytest.mark.parametrize("words", ["ind_call", "call", "call,ind_call"])
def test_power_picks_calls_out_of_any_call_and_never_trusts_ind_call(words):
    plan = pmu.plan(f"{words},u", POWER10, pmu.power(10))
    assert plan.events[0].attr.branch_sample_type & ~F.SAVE_TYPE == F.ANY_CALL | F.U
    assert plan.software_filter == F.parse(f"{words},u")


def test_zen_3_samples_on_its_own_event_with_a_fixed_period(tmp_path):
    def brs(event, tid):
        attr = event.attr
        is_plain = attr.branch_sample_type & ~(F.U | F.K | F.HV) == F.ANY
        is_fixed = "freq" not in as_perf_prints(event.pack())
        return (
            0 if (attr.type, attr.config) == (4, 0xC4) and is_plain and is_fixed else errno.EINVAL
        )

    files = {"type": 4, "caps/branches": 16, "format/event": "config:0-7,32-35"}
    lay_out(tmp_path, BARE)
    lay_out(tmp_path / DEVICES / "cpu", files | {"events/branch-brs": "event=0xc4"})
    zen_3 = host.discover(str(tmp_path))
    plan = pmu.plan("any_call,u", zen_3, brs)
    sampled = plan.description
    assert (sampled.name, sampled.period, sampled.frequency) == ("branch-brs", 100_003, None)
    assert plan.software_filter == F.ANY_CALL | F.U
    assert pmu.plan("any", zen_3, brs, period=5003).description.period == 5003
    with pytest.raises(UnsupportedError, match="give -c, not -F"):
        pmu.plan("any", zen_3, brs, frequency=999)
    with pytest.raises(UnsupportedError, match=r"refuses cycles.*try -e branch-brs"):
        pmu.plan("any", zen_3, brs, event="cycles")


def test_an_older_kernel_and_a_lower_precision():
    def probe(event, tid):
        attr = event.attr
        return errno.EINVAL if attr.read_format or attr.flags >> 15 & 3 > 1 else 0

    fields = as_perf_prints(pmu.plan(event="cycles:P", probe=probe).events[0].pack())
    assert fields["precise_ip"] == "1" and "build_id" not in fields


def test_nothing_is_narrowed_in_silence():
    plan = pmu.plan("any", pmu.host(highest_frequency=1000), pmu.unprivileged(2))
    assert plan.description.frequency == 1000
    assert not plan.sees_kernel
    assert "1000 Hz" in plan.fallbacks[0] and "user code only" in plan.fallbacks[1]


def failing(error):
    return lambda event, tid: error


POWER10 = pmu.host("ppc64le", None, "POWER10")


@pytest.mark.parametrize(
    ("words", "on", "probe", "fields", "message"),
    [
        ("any,k", None, pmu.unprivileged(2), {}, "is 2.*paranoid=1.*CAP_PERFMON$"),
        ("any", None, pmu.unprivileged(2), {"all_cpus": True}, "paranoid=0"),
        ("any", pmu.host(paranoid=3), pmu.unprivileged(3), {}, "=2.*CAP_SYS_ADMIN$"),
        ("any", pmu.host(has_seccomp_filter=True), failing(errno.EPERM), {}, "seccomp.*PERFMON"),
        ("any", pmu.host(paranoid=-1), failing(errno.EACCES), {}, "security module"),
        ("any", pmu.host(is_guest=True), failing(errno.EOPNOTSUPP), {}, "virtual machine's PMU"),
        ("any", None, failing(errno.EOPNOTSUPP), {}, "no branch stacks.*--engine software"),
        ("stack", None, pmu.amd, {}, "no stack branch filter"),
        ("cond,in_tx", None, pmu.amd, {}, "no in_tx branch filter"),
        ("any", None, lambda e, _: e.attr.type and errno.ENOENT, {"event": "r1"}, "refuses r1"),
        ("any", pmu.host(depth=16), pmu.amd, {"depth": 32}, "only 16 branches"),
        ("any,no_tx", POWER10, pmu.power(10), {}, "no no_tx branch filter"),
        ("any,k", POWER10, pmu.power(10), {}, "only user branches"),
        ("any", POWER10, pmu.power(10), {"event": "cycles:k"}, "only user branches"),
        ("any", None, pmu.amd, {"event": "cpu-clock"}, "no branch stack"),
    ],
)
def test_refusals_name_the_cause(words, on, probe, fields, message):
    with pytest.raises(UnsupportedError, match=message):
        pmu.plan(words, on, probe, **fields)


def test_the_real_kernel_reads_our_attr():
    (event,) = pmu.plan("any,u").events
    clock = event.attr._replace(type=1, config=0)
    plain = clock._replace(sample_type=7, branch_sample_type=0)
    assert kernel.probe(event._replace(attr=plain), 0) == 0
    assert kernel.probe(event._replace(attr=clock), 0) == errno.EOPNOTSUPP


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


DEVICES = "sys/bus/event_source/devices"
BARE = {
    "proc/sys/kernel/perf_event_paranoid": 2,
    "sys/devices/system/cpu/online": "0-2,4",
    f"{DEVICES}/software/type": 1,
    f"{DEVICES}/uncore_imc/cpumask": 0,
}


@pytest.fixture
def hybrid(tmp_path):
    lay_out(tmp_path, BARE)
    for name, kind, cpus in (("cpu_core", 4, "0-1"), ("cpu_atom", 10, "2-4")):
        files = {"type": kind, "cpus": cpus, "caps/branches": 32, "format/edge": "config:18"}
        files |= {"format/event": "config:0-7,32-35", "format/umask": "config:8-15"}
        files |= {"format/ldlat": "config1:0-15", "events/taken": f"event=0xc4,umask={kind}"}
        lay_out(tmp_path / DEVICES / name, files)
    return host.discover(str(tmp_path))


def test_power10_is_known_though_its_driver_has_no_name(tmp_path):
    cpuinfo = "processor\t: 0\ncpu\t\t: POWER10 (architected), altivec supported"
    lay_out(tmp_path, BARE | {f"{DEVICES}/cpu/type": 4, "proc/cpuinfo": cpuinfo})
    with pytest.raises(UnsupportedError, match="POWER10 records only user branches"):
        pmu.plan("any,k", host.discover(str(tmp_path))._replace(machine="ppc64le"))


def test_each_kind_of_core_gets_its_own_event(hybrid):
    def opened(event):
        events = pmu.plan(on=hybrid, event=event).events
        return [(e.cpus, e.attr.type, e.attr.config, e.config1) for e in events]

    assert opened("branches") == [((2, 4), 0, 10 << 32 | 4, 0), ((0, 1), 0, 4 << 32 | 4, 0)]
    assert opened("taken:u") == [((2, 4), 10, 0x0AC4, 0), ((0, 1), 4, 0x04C4, 0)]
    assert opened("cpu_core/event=0x1c4,edge,ldlat=3/u") == [((0, 1), 4, 0x1000400C4, 3)]


@pytest.mark.parametrize(
    "text",
    [
        "cycles,branches",
        "cycles:x",
        "cycles:pppp",
        "nonesuch",
        "..",
        "cpu_core/colour=1/",
        "cpu_core/umask=256/",
        "cpu_core/umask=-1/",
        "cpu_core/umask=x/",
    ],
)
def test_bad_events(hybrid, text):
    with pytest.raises(UsageError):
        parse_event(text, hybrid.pmus)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "CONFIG_PERF_EVENTS"),
        (BARE, "found no PMU"),
        (BARE | {"proc/cpuinfo": "flags: fpu hypervisor sse"}, "virtual machine has no PMU"),
    ],
)
def test_machines_without_a_pmu(tmp_path, files, message):
    lay_out(tmp_path, files)
    with pytest.raises(UnsupportedError, match=message):
        host.discover(str(tmp_path))
