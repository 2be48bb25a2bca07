"""Records a program under QEMU's user mode, where its threads and processes are the host's."""

import os
import select
import signal
import struct
import time
from contextlib import suppress

from brstack.engines.common import libc
from brstack.engines.common.launch import Command, HeldSignals, sent_by_terminal
from brstack.engines.common.request import Notify, Request, Sink
from brstack.engines.emulator.areas import CodeArea, code_area
from brstack.engines.emulator.endings import Endings
from brstack.engines.emulator.libraries import Libraries
from brstack.engines.emulator.log import RING_WORDS, Fault, Message, PluginLog, Ring, Role, Word
from brstack.engines.emulator.program import Program
from brstack.engines.emulator.qemu import user_qemu
from brstack.engines.emulator.threads import EmulatedThread, SharedRecorder
from brstack.model.errors import UnsupportedError
from brstack.model.events import Code, Comm, Exit, Fork

_ROLES = {
    Role.REPORTED: ("execveat", "exit_group", "prctl", "rt_sigreturn", "tgkill"),
    Role.EXECS: ("execve",),
    Role.UNMAPS: ("munmap", "mremap"),
    Role.MAPS: ("mmap",),
    Role.SETS_HANDLER: ("rt_sigaction",),
}
_PR_SET_NAME = 15
# QEMU's result for a system call that it will begin again after a signal.
_RESTARTED = -512
_LOADER_FAILED = 127
# In seconds: the pauses between looks at the rings, and how long a signalled process may linger.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _GRACE = 0.001, 0.004, 2.0


def record(request: Request, program: Program, sink: Sink, notify: Notify) -> int:
    log, qemu = PluginLog(), user_qemu(program.target.machine)
    log[Word.IS_TRACE] = request.complete
    for role, names in _ROLES.items():
        for name in names:
            log.set_role(program.target.system_call(name), role)
    options = ["-L", program.sysroot] if program.sysroot else []
    # The plug-in relies on this order, to start QEMU again at an exec.
    options += ["-plugin", qemu.plugin_option(log=log.path), "-0", program.arguments[0]]
    words = qemu.path, *options, "--", program.files[-1], *program.arguments[1:]
    command = Command(words, request.fixed_addresses)
    with HeldSignals() as signals:
        command.start()
        processes = _Processes(SharedRecorder(request, program.target.machine, log, sink), program)
        status = command.finish(_watch(command, processes, signals, notify))
    if not log[Word.RINGS_CLAIMED] and status < 128:
        raise UnsupportedError(f"{qemu.path} ran none of the program")
    if status == _LOADER_FAILED:
        libraries = Libraries(program)
        libraries.add(program.files[-1])
        if libraries.missing:
            processes.recorder.output.warn(libraries.complaint)
    return status


def _watch(command: Command, processes: "_Processes", signals: HeldSignals, notify: Notify) -> int:
    """Reads until the command and every emulated process have ended. Returns the wait status."""
    pause, was_signalled = _SHORTEST_PAUSE, False
    while not (ended := os.waitpid(command.pid, os.WNOHANG))[0]:
        if info := signals.take():
            was_signalled = True
            if not sent_by_terminal(info):
                command.send(info.si_signo)
        pause = processes.read(pause)
    processes.endings.statuses[command.pid] = ended[1]
    since, has_told = time.monotonic(), False
    while not processes.recorder.log.is_deserted:
        is_late = time.monotonic() - since > _GRACE
        if signals.take() or was_signalled:
            was_signalled = True
            processes.send(signal.SIGKILL if is_late else signal.SIGTERM)
        elif is_late and not has_told:
            has_told = True
            notify("the command has ended; waiting for the processes that it forked")
        pause = processes.read(pause)
    processes.finish()
    return ended[1]


class _Processes:
    """All the emulated processes: reads their threads' rings, and sees them fork, exec and end."""

    def __init__(self, recorder: SharedRecorder, program: Program) -> None:
        self.recorder, self.endings = recorder, Endings(recorder)
        self._program = program
        self._threads: dict[Ring, EmulatedThread] = {}
        # Each process's pidfd, by its pid.
        self._processes: dict[int, int] = {}
        self._deaths = select.epoll()
        self._gone: set[int] = set()
        self._in_exec: set[int] = set()
        # The program that each of these processes is starting QEMU again for.
        self._next_programs: dict[int, str] = {}
        self._sent: set[tuple[int, int]] = set()
        self._areas: dict[int, list[CodeArea]] = {}
        self._announced: dict[int, set[tuple[int, int]]] = {}
        reported = *_ROLES[Role.REPORTED], *_ROLES[Role.EXECS]
        self._calls = {program.target.system_call(name): name for name in reported}

    def read(self, pause: float) -> float:
        """Waits a moment, and reads every ring. Returns how long to wait next time."""
        if pause:
            select.select([self._deaths], [], [], pause)
        ready = {descriptor for descriptor, _ in self._deaths.poll(0)}
        dead = {pid for pid, descriptor in self._processes.items() if descriptor in ready}
        dead, self._gone = dead | self._gone, set()
        # A parent's ring is read before its child's, so that the child inherits its mappings.
        new = self.recorder.log.new_rings()
        most = 0
        for ring in [*self._threads, *new]:
            if ring not in self._threads:
                self._add(ring)
            has_exited, thread = ring.has_ended, self._threads[ring]
            most = max(most, self._drain(ring))
            if ring.pid in dead and not has_exited:
                self.endings.on_last_thread(thread, ring.fault)
            if has_exited or ring.pid in dead:
                self._remove(ring)
        for pid in dead:
            self.endings.on_death(pid, self._processes.get(pid))
            self._announced.pop(pid, None)
            self._next_programs.pop(pid, None)
            self._in_exec.discard(pid)
            if pid in self._processes:
                os.close(self._processes.pop(pid))
        if most:
            return 0 if most > RING_WORDS // 4 else _SHORTEST_PAUSE
        return min(2 * pause + _SHORTEST_PAUSE, _LONGEST_PAUSE)

    def send(self, number: int) -> None:
        """Signals each emulated process, once."""
        for pid, descriptor in self._processes.items():
            if pid not in self._in_exec and (pid, number) not in self._sent:
                self._sent.add((pid, number))
                with suppress(ProcessLookupError):
                    libc.pidfd_send_signal(descriptor, number)

    def finish(self) -> None:
        self.read(0)
        # A process lets go of the log a moment before it is seen to have ended.
        self._gone |= self._processes.keys()
        self.read(0)
        for ring in list(self._threads):
            self._remove(ring)
        self.recorder.finish()

    def _add(self, ring: Ring) -> None:
        recorder = self.recorder
        program = "" if ring.serial else self._program.files[0]
        if ring.tid in self._next_programs:
            program = self._next_programs.pop(ring.tid)
            for old in [old for old in self._threads if old.pid == ring.pid]:
                self._remove(old, goes_on=old.tid == ring.tid)
        thread = self._threads[ring] = EmulatedThread(
            recorder, ring.pid, ring.tid, self._on_new_block
        )
        if ring.pid not in self._processes:
            try:
                self._processes[ring.pid] = libc.pidfd_open(ring.pid)
                self._deaths.register(self._processes[ring.pid], select.EPOLLIN)
            except ProcessLookupError:
                self._gone.add(ring.pid)
        if not ring.serial:
            recorder.begin()
        elif recorder.is_over:
            return
        if program:
            name = os.fsdecode(os.fsencode(os.path.basename(program))[:15])
            thread.write(Comm(recorder.now, ring.pid, ring.tid, name, is_exec=True))
        else:
            thread.write(Fork(recorder.now, ring.pid, ring.tid, ring.parent_pid, ring.parent_tid))

    def _remove(self, ring: Ring, goes_on: bool = False) -> None:
        thread, recorder = self._threads.pop(ring), self.recorder
        if not recorder.is_over:
            self._note_progress(thread, ring.progress)
            recorder.tick()
            thread.follower.time = recorder.now
            thread.stop()
        if not recorder.is_over and not goes_on:
            thread.write(Exit(recorder.now, ring.pid, ring.tid, ring.parent_pid, ring.parent_tid))
        if ring.pid in self._in_exec:
            recorder.output.warn(
                "an exec could not be followed, such as one of a script or as another user: what "
                "it started ran unrecorded. Record that program itself, or use --kernel"
            )
        recorder.log.free(ring)

    def _drain(self, ring: Ring) -> int:
        head, thread, recorder = ring.head, self._threads[ring], self.recorder
        count = head - ring.tail
        if not count:
            return 0
        recorder.tick()
        if recorder.is_over:
            ring.advance(count)
            return count
        while thread.read(ring, head):
            self._obey(thread, *ring.take_message())
        thread.flush()
        return count

    def _obey(self, thread: EmulatedThread, kind: int, body: bytes) -> None:
        if kind == Message.NEXT_PROGRAM:
            self._next_programs[thread.pid] = os.fsdecode(body)
            return
        number, value = struct.unpack_from("2q", body)
        if kind == Message.WAIT:
            thread.follower.wait(number, value)
            return
        if kind == Message.SIGNAL:
            self._note_progress(thread, number)
            thread.follower.enter_handler(is_fault=bool(value))
            signals, fault, code, address = struct.unpack_from("4Q", body, 16)
            self.endings.on_handler(thread, signals, Fault(fault, code, address) if fault else None)
            return
        name = self._calls.get(number, "")
        if name.startswith("exec"):
            self._next_programs.pop(thread.pid, None)
            (self._in_exec.add if kind == Message.CALL else self._in_exec.discard)(thread.pid)
        elif name == "rt_sigreturn" and kind == Message.RETURN and value != _RESTARTED:
            thread.follower.return_from_signal()
        elif name == "exit_group" and kind == Message.CALL:
            self.endings.statuses[thread.pid] = value % 256 << 8
        elif name == "tgkill" and kind == Message.CALL:
            tid, sent = struct.unpack_from("2Q", body, 32)
            self.endings.on_tgkill(thread.pid, tid % 2**32, sent % 2**32)
        elif name == "prctl" and kind == Message.CALL and value == _PR_SET_NAME:
            given = os.fsdecode(body[16:31].partition(b"\0")[0])
            thread.write(Comm(self.recorder.now, thread.pid, thread.tid, given))

    def _note_progress(self, thread: EmulatedThread, offset: int) -> None:
        if self.recorder.is_trace:
            thread.follower.reached(offset)

    def _on_new_block(
        self, thread: EmulatedThread, cell: int, start: int, size: int, area: int
    ) -> None:
        recorder = self.recorder
        found = self._area(area, start, thread.pid) if area else None
        announced = self._announced.setdefault(thread.pid, set())
        if found and (area, found.mapping.start) not in announced:
            announced.add((area, found.mapping.start))
            thread.write(found.mapping._replace(time=recorder.now, pid=thread.pid, tid=thread.tid))
        if recorder.is_trace and not (found and found.is_the_file):
            thread.write(Code(recorder.now, thread.pid, start, recorder.blocks.code(cell, size)))

    def _area(self, cell: int, address: int, pid: int) -> CodeArea:
        parts = self._areas.setdefault(cell, [])
        for part in parts:
            if 0 <= address - part.mapping.start < part.mapping.size:
                return part
        shift, line = self.recorder.blocks.area(cell)
        parts.append(code_area(line, shift, address, pid))
        return parts[-1]
