"""Boots a guest, records one command in it, and ends it."""

from brstack.engines.common.launch import HeldSignals, sent_by_terminal, shell_status
from brstack.engines.common.request import Request, Sink
from brstack.engines.emulator.guest.command import GuestCommand
from brstack.engines.emulator.guest.files import GuestFiles
from brstack.engines.emulator.guest.kernel_code import KernelCode
from brstack.engines.emulator.guest.machine import GuestError, Machine
from brstack.engines.emulator.guest.probe import BUFFER_SIZE, GuestProbe
from brstack.engines.emulator.guest.remote import RemoteCalls
from brstack.engines.emulator.guest.tasks import GuestTasks
from brstack.engines.emulator.log import PluginLog, Word
from brstack.engines.emulator.program import Program
from brstack.engines.emulator.threads import SharedRecorder
from brstack.model.errors import BrstackError, CommandError, warn
from brstack.model.signals import ending_event

# The status when the command never ended, because its guest did.
GUEST_FAILED = 125
_PAUSE = 0.0005


def record(request: Request, program: Program, sink: Sink) -> int:
    files, log = GuestFiles(program, request.copies), PluginLog()
    machine = Machine(request, program, files, log)
    try:
        with HeldSignals() as signals:
            recorder = SharedRecorder(request, program.target.machine, log, sink)
            return _GuestSession(machine, recorder, signals).run(program, files)
    finally:
        machine.end()


class _GuestSession:
    """One recording in a guest, from its boot to the command's end."""

    def __init__(self, machine: Machine, recorder: SharedRecorder, signals: HeldSignals) -> None:
        self._machine, self._recorder, self._signals = machine, recorder, signals
        self._tasks: GuestTasks | None = None

    def run(self, program: Program, files: GuestFiles) -> int:
        try:
            command = self._start(program, files)
            while (status := command.look()) is None:
                self._machine.note_answer()
                if info := self._signals.take():
                    command.send(info.si_signo, sent_by_terminal(info))
        except GuestError as error:
            for line in self._machine.last_lines():
                warn(f"console: {line}")
            if not self._tasks:
                raise BrstackError(f"the guest {error} before it could run the command") from None
            warn(f"the guest {error} before the command ended; the recording goes up to there")
            status = None
        assert self._tasks
        self._tasks.finish()
        if status is None:
            return GUEST_FAILED
        if self._recorder.is_trace and not self._recorder.is_over:
            self._recorder.output.write(ending_event(self._recorder.now, command.pid, status))
        return shell_status(status)

    def _start(self, program: Program, files: GuestFiles) -> GuestCommand:
        machine, recorder = self._machine, self._recorder
        while not machine.is_ready:
            self._wait(100 * _PAUSE)
        remote = RemoteCalls(machine.memory, program.target, machine.stamp, self._wait)
        buffer = remote.reserve(BUFFER_SIZE)
        probe = GuestProbe(remote, buffer)
        kernel = probe.kernel() if recorder.sees_kernel else None
        if recorder.sees_kernel and not kernel:
            warn("the kernel's functions will have no names: it was built without CONFIG_KALLSYMS")
        vdso = probe.vdso()
        for index, word in enumerate(probe.open_ring()):
            recorder.log[Word.GUEST_RING + 8 * index] = word
        code = KernelCode(kernel, machine.memory, machine.pid) if kernel else None
        self._tasks = GuestTasks(recorder, program.target.machine, files.copied, vdso, code)
        recorder.log[Word.ARMED] = True
        machine.note_answer()
        return GuestCommand(remote, program, buffer)

    def _wait(self, pause: float = _PAUSE) -> None:
        if not self._tasks and (info := self._signals.take()):
            raise CommandError("interrupted while the guest booted", 128 + info.si_signo)
        self._machine.watch(0 if self._tasks and self._tasks.drain() else pause)
