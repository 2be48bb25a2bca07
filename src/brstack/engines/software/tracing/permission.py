"""Why this machine refuses ptrace, and what would allow it."""

import os
from contextlib import suppress

from brstack.engines.common import procfs

_YAMA = "kernel.yama.ptrace_scope"
YAMA_FILE = "/proc/sys/kernel/yama/ptrace_scope"
_CAP_SYS_PTRACE = 1 << 19
_CAP_SYS_ADMIN = 1 << 21


def may_trace_anything() -> bool:
    return bool(int(procfs.status(os.getpid())["CapEff"], 16) & _CAP_SYS_PTRACE)


def withholds_privileges() -> bool:
    """Whether a setuid program would lose its privileges by being traced."""
    return procfs.status(os.getpid())["NoNewPrivs"] == "0" and not may_trace_anything()


def may_suspend_seccomp() -> bool:
    status = procfs.status(os.getpid())
    return bool(int(status["CapEff"], 16) & _CAP_SYS_ADMIN) and status.get("Seccomp", "0") == "0"


def yama_refusal(is_child: bool) -> str | None:
    scope = 0
    with suppress(OSError), open(YAMA_FILE) as file:
        scope = int(file.read())
    if scope >= 3:
        return f"{_YAMA} is 3, which forbids ptrace; set it lower in /etc/sysctl.d and reboot"
    most = 1 if is_child else 0
    if scope > most and not may_trace_anything():
        return f"{_YAMA} is {scope}; run as root, or `sudo sysctl {_YAMA}={most}`"
    return None


def attach_obstacle() -> str | None:
    """What keeps this user from attaching to their own processes."""
    return yama_refusal(is_child=False)


def explain_refusal(tid: int, is_child: bool) -> str:
    """The cause and the remedy, after ptrace has failed with EPERM."""
    status = procfs.status(tid)
    if status["TracerPid"] != "0":
        tracer = int(status["TracerPid"])
        return f"it is already traced by {procfs.name(tracer)} (pid {tracer}); end that first"
    if status["State"].startswith("Z"):
        return "it has exited"
    if status.get("Kthread") == "1":
        return "it is a kernel thread"
    owners = {os.stat(f"/proc/{tid}/mem").st_uid, *map(int, status["Uid"].split())}
    if (others := owners - {os.geteuid()}) and not may_trace_anything():
        return f"it belongs to user {max(others)}, or is not dumpable; run as root"
    if refusal := yama_refusal(is_child):
        return refusal
    if procfs.status(os.getpid()).get("Seccomp", "0") != "0":
        return (
            "a seccomp filter forbids ptrace; in a container, allow it with "
            "--cap-add=SYS_PTRACE or --security-opt seccomp=unconfined"
        )
    return "a security module forbids ptrace; check SELinux's deny_ptrace, or the AppArmor profile"
