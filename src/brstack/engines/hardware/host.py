"""What sysfs and procfs say about this machine's performance monitoring units (PMUs)."""

import os
import re
import sys
from typing import NamedTuple

from brstack.model.errors import UnsupportedError

BRS_EVENT = "branch-brs"
_RAW = 4


class Pmu(NamedTuple):
    """The performance monitoring unit of one kind of core, as its driver describes it.

    `depth` is the size of its branch buffer. That and `model` are empty if the driver does not say.
    """

    name: str
    folder: str
    type: int
    cpus: tuple[int, ...]
    depth: int | None = None
    model: str = ""


class Host(NamedTuple):
    """This machine's PMUs, and the settings that decide who may use them and how fast."""

    machine: str
    pmus: tuple[Pmu, ...]
    paranoid: int = 2
    highest_frequency: int = 100_000
    is_guest: bool = False
    has_seccomp_filter: bool = False

    @property
    def is_power(self) -> bool:
        return self.machine.startswith("ppc")

    @property
    def has_brs(self) -> bool:
        """AMD Zen 3's branch sampling works only on BRS_EVENT, and only with a fixed period."""
        return any(read_setting(f"{pmu.folder}/events/{BRS_EVENT}") for pmu in self.pmus)


def discover(root: str = "") -> Host:
    """Describes this machine, or raises UnsupportedError if it plainly has no PMU to use."""
    paranoid = read_setting(f"{root}/proc/sys/kernel/perf_event_paranoid")
    if not paranoid:
        raise UnsupportedError(
            "this kernel has no perf events: boot one with CONFIG_PERF_EVENTS, "
            "or use --engine software"
        )
    pmus = _core_pmus(root)
    is_guest = _is_guest(root)
    if not pmus and is_guest:
        raise UnsupportedError(
            "this virtual machine has no PMU: use a bare-metal instance, have the hypervisor "
            "expose the PMU with its branch buffer, or use --engine software"
        )
    if not pmus:
        raise UnsupportedError(
            "the kernel found no PMU: see `dmesg | grep -i -e pmu -e 'performance events'`, "
            "or use --engine software"
        )
    if sys.byteorder != "little":
        raise UnsupportedError("the hardware engine needs a little-endian machine: use perf record")
    return Host(
        os.uname().machine,
        pmus,
        int(paranoid),
        int(read_setting(f"{root}/proc/sys/kernel/perf_event_max_sample_rate") or 100_000),
        is_guest,
        "Seccomp:\t2" in read_setting(f"{root}/proc/self/status"),
    )


def read_setting(path: str) -> str:
    """The first page of a kernel file; empty if there is no such file."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read(4096)).strip()
    except OSError:
        return ""


def number_list(text: str) -> tuple[int, ...]:
    """Expands the kernel's notation for sets of numbers, such as `0-3,8`."""
    spans = (span.split("-") for span in text.split(",") if span)
    return tuple(number for span in spans for number in range(int(span[0]), int(span[-1]) + 1))


def _core_pmus(root: str) -> tuple[Pmu, ...]:
    devices = f"{root}/sys/bus/event_source/devices"
    online = number_list(read_setting(f"{root}/sys/devices/system/cpu/online"))
    online = online or tuple(sorted(os.sched_getaffinity(0)))
    if not os.path.isdir(devices):
        # Some sandboxes hide sysfs. The system call will tell.
        return (Pmu("cpu", f"{devices}/cpu", _RAW, online),)
    pmus = []
    for name in sorted(os.listdir(devices)):
        folder = f"{devices}/{name}"
        listed = online if name == "cpu" else number_list(read_setting(f"{folder}/cpus"))
        if cpus := tuple(sorted(set(listed) & set(online))):
            depth = int(read_setting(f"{folder}/caps/branches") or 0) or None
            model = read_setting(f"{folder}/caps/pmu_name") or _power_model(root)
            pmus.append(Pmu(name, folder, int(read_setting(f"{folder}/type")), cpus, depth, model))
    return tuple(pmus)


def _power_model(root: str) -> str:
    """For older kernels, in which POWER's driver does not name itself."""
    found = re.search(r"\bPOWER\d+", read_setting(f"{root}/proc/cpuinfo"))
    return found[0] if found else ""


def _is_guest(root: str) -> bool:
    return "hypervisor" in read_setting(f"{root}/proc/cpuinfo").split()
