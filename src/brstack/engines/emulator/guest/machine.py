"""Runs qemu-system, keeps its console, and notices when the guest has died or hangs."""

import os
import re
import select
import subprocess
import time

from brstack.engines.common.request import Request
from brstack.engines.emulator.guest import init
from brstack.engines.emulator.guest.boards import board_for
from brstack.engines.emulator.guest.files import GuestFiles
from brstack.engines.emulator.log import PluginLog, SharedFile
from brstack.engines.emulator.program import Program

# How many seconds the guest may take to boot, and then to answer.
BOOT_PATIENCE, PATIENCE = 120, 20

_MEMORY = 2 << 30
_LAST_LINES = 30
_KERNEL_ARGUMENTS = (
    f"rdinit={init.INIT_PATH} quiet panic=-1 nokaslr mitigations=off no_timer_check "
    # Self-tests of cryptography slow the boot, and compaction would move the mailbox.
    "cryptomgr.notests sysctl.vm.compact_unevictable_allowed=0"
)


class GuestError(Exception):
    """The guest can go no further."""


class Machine:
    """A running qemu-system, with its memory and its console.

    The guest has one processor, no network and no disk.
    """

    def __init__(
        self, request: Request, program: Program, files: GuestFiles, log: PluginLog
    ) -> None:
        assert request.kernel
        board, target = board_for(request.kernel, program), program.target
        self.stamp = os.urandom(16)
        self.console = b""
        size = _MEMORY + (4 * files.size >> 28 << 28)
        self.memory = SharedFile("guest", size)
        archive, exceptions = SharedFile("initramfs"), SharedFile("exceptions")
        with open(archive.path, "wb") as file:
            own = {init.MAILBOX_PATH: init.mailbox(target, self.stamp)}
            files.write(file, own | {init.INIT_PATH: init.program(target)})
        ram, qemu = self.memory.path, board.find_qemu()
        options = {
            "-machine": f"{board.machine},memory-backend=ram",
            "-object": f"memory-backend-file,id=ram,share=on,size={size},mem-path={ram}",
            "-m": f"{size >> 20}M",
            "-cpu": board.cpu,
            "-accel": "tcg",
            "-nic": "none",
            "-display": "none",
            "-serial": "stdio",
            "-kernel": os.path.abspath(request.kernel),
            "-initrd": archive.path,
            "-append": f"console={board.console} {_KERNEL_ARGUMENTS} {request.kernel_arguments}",
            # Plug-ins are told nothing of exceptions, but this log has their causes and addresses.
            "-d": "int",
            "-D": exceptions.path,
            "-plugin": qemu.plugin_option(log=log.path, memory=ram, exceptions=exceptions.path),
        }
        self._qemu = subprocess.Popen(
            [qemu.path, "-nodefaults", "-no-user-config", "-no-reboot"]
            + [word for option in options.items() for word in option],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._silence, self._looked = -float(BOOT_PATIENCE - PATIENCE), time.monotonic()

    @property
    def pid(self) -> int:
        return self._qemu.pid

    @property
    def is_ready(self) -> bool:
        return init.READY in self.console

    def note_answer(self) -> None:
        self._silence = 0

    def watch(self, pause: float) -> None:
        """Takes the console's output for a moment. Raises GuestError."""
        assert self._qemu.stdout
        if select.select([self._qemu.stdout], [], [], pause)[0]:
            text = os.read(self._qemu.stdout.fileno(), 1 << 16)
            self.console = self.console[-1 << 16 :] + text
            if not text:
                raise GuestError(self._panic() or "stopped")
        # Time for which we were stopped or blocked is not held against the guest.
        now = time.monotonic()
        self._silence, self._looked = self._silence + min(now - self._looked, 0.1), now
        if self._silence > PATIENCE:
            raise GuestError(self._panic() or "hangs")

    def last_lines(self) -> list[str]:
        lines = self.console.replace(init.READY, b"").decode(errors="replace").splitlines()
        return [line for line in lines if line.strip()][-_LAST_LINES:]

    def end(self) -> None:
        self._qemu.kill()
        self._qemu.communicate()

    def _panic(self) -> str:
        found = re.search(rb"Kernel panic - not syncing: ([^\r\n]*)", self.console)
        return f"panicked ({found[1].decode(errors='replace')})" if found else ""
