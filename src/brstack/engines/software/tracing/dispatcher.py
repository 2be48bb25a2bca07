"""Decides what each stopped thread does next.

Every stop follows one path. The thread is first taken out of the cache, so that signal handlers,
the kernel and core dumps see only the program's own state. It then *settles*: it goes back in, runs
natively, makes a system call of ours, or is let go.
"""

import errno
import signal
import time
from contextlib import suppress

from brstack.engines.common import procfs
from brstack.engines.software.backend import Registers, machine_code, state_translation, syscalls
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.sampling.clock import Clock
from brstack.engines.software.tracing import ptrace, rseq, syscall_restart, transfers, unsupported
from brstack.engines.software.tracing.ptrace import WaitReport
from brstack.engines.software.tracing.task import NativeRun, Release, Task, TracedSpace, Wait
from brstack.engines.software.tracing.tracees import Tracees
from brstack.engines.software.tracing.unsupported import Unrecordable
from brstack.model.branch import Branch, BranchType
from brstack.model.events import Lost

STOP_SIGNALS = frozenset({signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
_DATA_FAULTS = {signal.SIGSEGV, signal.SIGBUS}
_FAULTS = _DATA_FAULTS | {signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS}
_TRAP_TRACE = 2
# The cache must see these begin, so it cannot leave their restart to the kernel.
_CLASSIFIED = syscalls.WATCHED | syscalls.OPENING
_NATIVE_NS = 1_000_000
_STEPPABLE = {BranchType.IND, BranchType.IND_CALL, BranchType.RET, BranchType.ERET}

Departure = state_translation.Departure


class Dispatcher:
    def __init__(self, tracees: Tracees, clock: Clock) -> None:
        self._tracees, self._clock = tracees, clock
        self._mode, self._caches, self._output = tracees.mode, tracees.caches, tracees.output
        # The threads that may have to be stopped at a set time.
        self._timed: set[Task] = set()

    def on_stop(self, task: Task, space: TracedSpace, report: WaitReport) -> None:
        registers = Registers.of(task.tid)
        if task.birth_pc:
            state_translation.leave_at_birth(registers, task.birth_pc)
            registers.give_to(task.tid)
            task.birth_pc = 0
        registers = self._tracees.end_boot(task, space, registers)
        at_call = report.signal == ptrace.SYSCALL_TRAP
        if at_call and ptrace.is_entering_syscall(task.tid):
            self._on_call_entry(task, space, registers)
            return
        if task.injection:
            registers = self._caches.end_injection(
                task, space, registers.result if at_call else None
            )
        elif at_call:
            self._on_call_exit(task, space, registers)
        if departure := self._caches.take_out(task, space, registers):
            _reopen_failed_call(task, space, registers)
            registers.give_to(task.tid)
        if task.area and task.area[Slot.REPORTED_CALL]:
            self._tracees.on_reported_call(task, space, registers.result)
        self._note_position(task, registers)
        stepping, task.stepping = task.stepping, None
        task.is_suspended = report.event == ptrace.STOP and report.signal in STOP_SIGNALS

        if at_call and (registers.restarting or syscall_restart.was_interrupted(registers)):
            task.stop_again()  # only signal delivery restarts a call and restores its mask
        elif at_call or report.event == ptrace.STOP:
            if task.is_suspended and space.release is Release.NO:
                task.passing = task.stop_wanted = False
                self._mode.cut_short(task, "it was stopped and continued")
                ptrace.listen(task.tid)
            else:
                self._settle(task, space, registers, departure)
        elif stepping and _is_single_step(task, report.signal):
            if task.log:
                task.log.add(stepping._replace(target=registers.pc))
            self._settle(task, space, registers, None)
        else:
            self._on_signal(task, space, registers, report.signal, departure)

    def on_start(self, task: Task) -> None:
        """Takes a thread that has stopped at the end of an exec, too soon for an injection."""
        space, registers = task.space, Registers.of(task.tid)
        assert space
        registers.result, registers.call = 0, -1
        with suppress(Unrecordable, OSError):  # these come up again at the next stop
            if space.release is Release.NO and (home := self._caches.boot(task, space)):
                self._enter(task, space, *home, registers, False)
                return
        task.stop_again()

    def tick(self, now: int) -> int:
        """Returns when to tick next."""
        soonest = now + 10**9
        for task in list(self._timed):
            timer = task.native_run or task.wait
            due = timer.deadline if timer else 0
            if due > now:
                soonest = min(soonest, due)
            else:
                self._timed.remove(task)
                if due and task.space:
                    task.interrupt()
        return soonest

    def _is_in_cache(self, task: Task, space: TracedSpace, registers: Registers) -> bool:
        return task.inside and space.view is not None and space.view.holds(registers.pc)

    def _on_call_entry(self, task: Task, space: TracedSpace, registers: Registers) -> None:
        if task.wait and task.wait.number != registers.call and not task.injection:
            task.wait = None
        if task.injection or self._is_in_cache(task, space, registers):
            task.resume()
            return
        task.passing = False
        number, arguments = registers.call, registers.arguments
        task.changing = unsupported.changed_by_call(task.tid, number, arguments)
        reason = unsupported.of_call(task.tid, number, arguments, space.code.memory)
        space.note_call(number, arguments)
        if number == syscalls.MLOCKALL and space.arena and space.arena.is_large:
            reason = unsupported.LOCKS_MEMORY
        for changed in task.changing:
            space.code.forget(changed.start, changed.stop)
            reason = unsupported.TOOK_OUR_MEMORY if space.touches_cache(changed) else reason
        traced = self._tracees.tasks.get(unsupported.traced_by_call(number, arguments) or 0)
        if reason and len(space.tasks) == 1 and task.pid == space.pid:
            # No other thread is there to unmap the cache, so this one makes its call afterwards.
            registers.undo_call()
            registers.give_to(task.tid)
            task.changing = None
            self._tracees.give_up(task, space, Unrecordable(reason))
            task.stop_again()
        elif reason:
            self._tracees.let_go_before_call(task, task, reason)
        elif traced and traced.space is not space:
            self._tracees.let_go_before_call(traced, task, "another process traces it")
        elif not self._mode.is_continuous and _forks_among_threads(task, space, registers):
            self._tracees.detach(task)
        else:
            task.resume()

    def _on_call_exit(self, task: Task, space: TracedSpace, registers: Registers) -> None:
        # Once more, for another thread may have translated the old code meanwhile.
        for changed in task.changing or ():
            space.code.forget(changed.start, changed.stop)
        if task.changing is not None and registers.call == syscalls.PRCTL:
            self._tracees.check_name(task)
        task.changing = None
        if registers.result != -errno.EINTR:
            task.wait = None

    def _note_position(self, task: Task, registers: Registers) -> None:
        if task.signalled_stack not in (None, registers.sp):
            task.wait = None
            if task.log:
                task.log.mark_gap()
        task.signalled_stack = None
        self._tracees.endings.write_signal(task)
        if task.log:
            task.log.pc = registers.pc

    def _on_signal(
        self,
        task: Task,
        space: TracedSpace,
        registers: Registers,
        number: int,
        departure: Departure | None,
    ) -> None:
        task.passing = False
        info = ptrace.signal_info(task.tid)
        if number in _FAULTS and info.code > 0:
            task.native_run = None
            if departure and not self._is_programs_fault(task, space, registers, departure, info):
                task.stop_wanted = False
                space.code.forget_around(registers.pc)
                self._run_natively(task, registers, "the code cache could not run part of it")
                return
        self._tracees.endings.on_signal(task, registers)
        if departure:
            task.storms.note(info.code, departure.resuming, time.monotonic_ns())
        self._restart_interrupted_call(task, space, registers)
        # Look again once the kernel has acted on the signal.
        self._mode.note_event(task)
        if not task.native_run or task.wait or self._remainder(task, space, registers):
            task.stop_wanted, task.signalled_stack = True, registers.sp
        task.resume(number)

    def _is_programs_fault(
        self,
        task: Task,
        space: TracedSpace,
        registers: Registers,
        departure: Departure,
        info: ptrace.SignalInfo,
    ) -> bool:
        if info.number in _DATA_FAULTS:
            return departure.may_fault
        is_step = (
            info.number == signal.SIGTRAP and info.code == _TRAP_TRACE and registers.steps_itself
        )
        # The program has just set the trap flag, and the first instruction since was ours.
        if is_step and space.code.memory.read(registers.pc - 1, 1) == machine_code.STARTS_STEPPING:
            return False
        if space.view and space.view.holds(info.address):
            info.address = registers.pc
            ptrace.set_signal_info(task.tid, info)
        return True

    def _restart_interrupted_call(
        self, task: Task, space: TracedSpace, registers: Registers
    ) -> None:
        """If a handler runs after all, the kernel turns this back into EINTR."""
        if not syscall_restart.was_interrupted(registers) or not registers.is_64_bit:
            return
        if task.wait is None and (
            timeout := syscall_restart.timeout_of(
                task.tid, registers.call, registers.arguments, space.code.memory
            )
        ):
            deadline = self._waiting_since(task) + timeout.nanoseconds
            task.wait = Wait(registers.call, deadline, timeout.result)
            self._timed.add(task)
        if task.wait and time.monotonic_ns() >= task.wait.deadline:
            registers.result, task.wait = task.wait.result, None
        else:
            registers.result = syscalls.RESTART_WITHOUT_HANDLER
        registers.give_to(task.tid)

    def _waiting_since(self, task: Task) -> int:
        """A time by which the thread had begun the system call that it was just stopped in."""
        stamp = task.area[Slot.STAMP] if task.area and task.log and not task.native_run else 0
        return self._clock.time_of(stamp) if stamp else task.asleep_since or time.monotonic_ns()

    def _remainder(
        self, task: Task, space: TracedSpace, registers: Registers
    ) -> transfers.Remainder | None:
        scratch = task.area.thread_base + layout.VECTORS if task.area else 0
        return transfers.remainder_of(task.tid, registers, space.code.memory, scratch)

    def _settle(
        self, task: Task, space: TracedSpace, registers: Registers, departure: Departure | None
    ) -> None:
        task.stop_wanted = False
        self._end_native_run(task, registers)
        self._restart_interrupted_call(task, space, registers)
        task.asleep_since = 0
        try:
            if not departure and self._is_in_critical_section(task, space, registers):
                self._run_natively(task, registers, unsupported.RSEQ)
            elif departure and departure.doomed:
                self._run_natively(task, registers, "it branches to something that is no address")
            elif space.release is Release.NO:
                self._go_on(task, space, registers)
            else:
                self._let_go(task, space, registers)
        except (ProcessLookupError, FileNotFoundError):
            raise
        except (Unrecordable, OSError) as error:
            self._tracees.give_up(task, space, error)
            task.stop_again()

    def _go_on(self, task: Task, space: TracedSpace, registers: Registers) -> None:
        remainder = self._remainder(task, space, registers)
        if task.passing:
            task.resume()
        elif not (self._mode.wants(task, space) or remainder):
            self._let_run_free(task)
        elif not registers.is_64_bit or registers.steps_itself:
            self._run_natively(task, registers, "it runs 32-bit code, or single-steps itself")
        elif task.storms.is_starved and self._mode.is_continuous:
            raise Unrecordable(unsupported.SIGNAL_STORM)
        elif task.storms.take_break():
            self._run_natively(task, registers, unsupported.SIGNAL_STORM, 20 * _NATIVE_NS)
        elif home := self._caches.boot(task, space):
            self._enter(task, space, *home, registers, False)
        elif home := self._caches.prepare(task, space, registers):
            self._enter(task, space, *home, registers, remainder is not None)

    def _let_go(self, task: Task, space: TracedSpace, registers: Registers) -> None:
        if task.wait and registers.restarting:
            left = max(task.wait.deadline - time.monotonic_ns(), 0)
            syscall_restart.shorten_timeout(task.tid, registers, left)
            registers.give_to(task.tid)
        is_cut_short = space.view and self._remainder(task, space, registers)
        if is_cut_short and space.view and (area := self._caches.idle_area(task, space.view)):
            self._enter(task, space, space.view, area, registers, True)
        elif self._caches.unmap(task, space, registers):
            pass
        elif space.is_mapped:
            task.resume()
        else:
            self._tracees.detach(task)

    def _enter(
        self,
        task: Task,
        space: TracedSpace,
        view: CacheView,
        area: ThreadArea,
        registers: Registers,
        is_cut_short: bool,
    ) -> None:
        if registers.restarting and (
            registers.call in _CLASSIFIED
            or space.code.memory.read(registers.next_pc, len(syscalls.INSTRUCTION))
            != syscalls.INSTRUCTION
        ):
            registers.restart_by_hand()
            registers.give_to(task.tid)
        needs_block = not (is_cut_short or registers.restarting)
        if needs_block and not space.code.translate(task.tid, registers.pc, True):
            self._run_untranslated(task, space, registers)
            return
        remainder = self._remainder(task, space, registers) if is_cut_short else None
        self._mode.begin(task, view, area, registers)
        native = registers.copy() if task.boot else None
        if remainder:
            area.write(layout.VECTORS, remainder.vectors)
            state_translation.finish_transfer(view, area, registers, remainder.arguments)
        else:
            state_translation.enter(view, area, registers)
        if task.boot and native:
            task.boot.begin(native, registers)
        area[Slot.STOP] = space.release is not Release.NO
        registers.give_to(task.tid)
        task.inside = True
        task.resume()

    def _is_in_critical_section(self, task: Task, space: TracedSpace, registers: Registers) -> bool:
        """The kernel is about to abort it, and would not if the thread were moved."""
        section = rseq.armed_section(task.tid, space.code.memory)
        if section:
            space.code.add_section(section)
        return section is not None and registers.pc in section

    def _run_untranslated(self, task: Task, space: TracedSpace, registers: Registers) -> None:
        """The rare far branch can be stepped over. Anything else leaves a gap."""
        code = space.code.memory.read(registers.pc, machine_code.LONGEST_INSTRUCTION)
        found, instruction = machine_code.identify(code, registers.pc)
        if found and found in _STEPPABLE and self._mode.is_continuous and _can_trap(task):
            task.stepping = Branch(registers.pc, 0, found.flags)
            ptrace.step(task.tid)
        elif space.code.sections.any_follows(registers.pc):
            self._run_natively(task, registers, unsupported.RSEQ)
        else:
            self._run_natively(task, registers, f"the code cache cannot run `{instruction}`")

    def _run_natively(
        self, task: Task, registers: Registers, reason: str, duration: int = _NATIVE_NS
    ) -> None:
        """Lets the thread run natively until its next system call, or for a short while."""
        if not self._mode.is_continuous:
            self._mode.cut_short(task, f"{reason}; use -c N")
            self._let_run_free(task)
            return
        if task.log:
            task.log.mark_gap()
        task.native_run = NativeRun(registers.pc, time.monotonic_ns() + duration, reason)
        self._timed.add(task)
        task.resume()

    def _let_run_free(self, task: Task) -> None:
        """Ends a burst, unless the thread is in a call whose timeout we have to keep."""
        if task.wait or task.changing is not None:
            task.resume()
        else:
            self._tracees.detach(task)

    def _end_native_run(self, task: Task, registers: Registers) -> None:
        native_run, task.native_run = task.native_run, None
        if native_run and native_run.pc != registers.pc:
            self._output.write(Lost(time.monotonic_ns(), *task.ids, 1))
            self._output.warn(f"parts of {task.name} ran unrecorded, because {native_run.reason}")


def _reopen_failed_call(task: Task, space: TracedSpace, registers: Registers) -> None:
    """A thread may be woken for a signal that another takes. Then its call was interrupted."""
    number = state_translation.failed_call(task.area, registers) if task.area else None
    if number is not None and syscall_restart.fails_when_woken(
        task.tid, number, registers.arguments, space.code.memory
    ):
        registers.call = number


def _forks_among_threads(task: Task, space: TracedSpace, registers: Registers) -> bool:
    """The child's SIGCHLD would be queued for a traced parent, and could wake another thread."""
    if registers.call not in syscalls.FORKING:
        return False
    flags = unsupported.clone_flags(registers.call, registers.arguments, space.code.memory)
    return not flags & syscalls.CLONE_THREAD and procfs.stat(task.pid, task.tid).threads > 1


def _is_single_step(task: Task, number: int) -> bool:
    return number == signal.SIGTRAP and ptrace.signal_info(task.tid).code == _TRAP_TRACE


def _can_trap(task: Task) -> bool:
    """A trap would reset SIGTRAP's handler, were the signal blocked or ignored."""
    status = procfs.status(task.tid)
    return not (int(status["SigBlk"], 16) | int(status["SigIgn"], 16)) >> signal.SIGTRAP - 1 & 1
