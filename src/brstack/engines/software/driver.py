"""Decides what each stopped thread does next.

Every stop but a diversion follows one path. The thread is first taken out of the cache, so that
signal handlers, the kernel and core dumps see only the program's own state. It then *settles*: it
goes back in, runs natively, makes a system call of ours, or is let go.
"""

import errno
import signal
import time

from brstack.arch.x86_64 import branch_type
from brstack.engines import procfs
from brstack.engines.software import obstacles, ptrace, repair, requests, rseq, syscalls
from brstack.engines.software.cache import layout, operands, routines
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.cache import Cache, Departure
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.family import Family
from brstack.engines.software.obstacles import Unrecordable
from brstack.engines.software.ptrace import Registers, Report
from brstack.engines.software.task import Detour, Release, Space, Task, Wait
from brstack.model.branch import Branch, BranchType
from brstack.model.events import Lost

STOP_SIGNALS = frozenset({signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
_DATA_FAULTS = {signal.SIGSEGV, signal.SIGBUS}
_FAULTS = _DATA_FAULTS | {signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS}
_TRAP_TRACE = 2
_POPF = b"\x9d"
_DETOUR_NS = 1_000_000
# After so many signals with no progress between them, a thread runs natively for a while.
_SIGNAL_STORM = 32
_STEPPABLE = {BranchType.IND, BranchType.IND_CALL, BranchType.RET, BranchType.ERET}


class Driver:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._mode, self._housing, self._output = family.mode, family.housing, family.output
        # The threads that may have to be stopped at a set time.
        self._timed: set[Task] = set()

    def on_stop(self, task: Task, space: Space, report: Report) -> None:
        registers = ptrace.registers(task.tid)
        at_call = report.signal == ptrace.SYSCALL_TRAP
        if at_call and ptrace.is_entering_syscall(task.tid):
            self._on_call_entry(task, space, registers)
            return
        if at_call and space.calls_to_watch and self._is_in_cache(task, space, registers):
            task.resume()  # the burst goes on
            return
        if task.injection:
            registers = self._housing.end_injection(task, space, registers.rax if at_call else None)
        elif at_call:
            self._on_call_exit(task, space, registers)
        if departure := self._housing.take_out(task, space, registers):
            ptrace.set_registers(task.tid, registers)
        self._note_position(task, registers)
        stepping, task.stepping = task.stepping, None
        task.is_suspended = report.event == ptrace.STOP and report.signal in STOP_SIGNALS

        if at_call and (registers.restarting or repair.was_interrupted(registers)):
            task.stop_again()  # only signal delivery restarts a call and restores its mask
        elif at_call or report.event == ptrace.STOP:
            if task.is_suspended and space.release is Release.NO:
                task.passing = task.stop_wanted = False
                self._mode.end(task)
                ptrace.listen(task.tid)
            else:
                self._settle(task, space, registers, departure)
        elif stepping and _is_single_step(task, report.signal):
            if task.log:
                task.log.add(stepping._replace(target=registers.rip))
            self._settle(task, space, registers, None)
        else:
            self._on_signal(task, space, registers, report.signal, departure)

    def tick(self, now: int) -> int:
        """Returns when to tick next."""
        soonest = now + 10**9
        for task in list(self._timed):
            timer = task.detour or task.wait
            due = timer.deadline if timer else 0
            if due > now:
                soonest = min(soonest, due)
            else:
                self._timed.remove(task)
                if due and task.space:
                    task.interrupt()
        return soonest

    def _is_in_cache(self, task: Task, space: Space, registers: Registers) -> bool:
        return task.inside and space.cache is not None and space.cache.holds(registers.rip)

    def _on_call_entry(self, task: Task, space: Space, registers: Registers) -> None:
        if task.wait and task.wait.number != registers.orig_rax and not task.injection:
            task.wait = None
        if task.injection or self._is_in_cache(task, space, registers):
            task.resume()
            return
        task.passing = False
        space.calls_to_watch = max(space.calls_to_watch - 1, 0)
        number, arguments = registers.orig_rax, registers.arguments
        task.changing = obstacles.changed_by_call(task.tid, number, arguments)
        reason = obstacles.of_call(number, arguments, space.code.memory)
        if space.may_trace and not space.calls_to_watch:
            reason = reason or obstacles.MAY_USE_PTRACE
        for changed in task.changing:
            space.code.forget(changed.start, changed.stop)
            reason = obstacles.TOOK_OUR_MEMORY if space.touches_cache(changed) else reason
        traced = self._family.tasks.get(obstacles.traced_by_call(number, arguments) or 0)
        if reason:
            self._family.let_go_before_call(task, task, reason)
        elif traced and traced.space is not space:
            self._family.let_go_before_call(traced, task, "another process traces it")
        else:
            task.resume()

    def _on_call_exit(self, task: Task, space: Space, registers: Registers) -> None:
        # Once more, for another thread may have translated the old code meanwhile.
        for changed in task.changing or ():
            space.code.forget(changed.start, changed.stop)
        if task.changing is not None and registers.orig_rax == syscalls.PRCTL:
            self._family.check_name(task)
        task.changing = None
        if registers.rax != -errno.EINTR:
            task.wait = None

    def _note_position(self, task: Task, registers: Registers) -> None:
        if task.signalled_stack not in (None, registers.rsp):
            task.wait = None
            if task.log:
                task.log.mark_gap()
        task.signalled_stack = None
        if task.log:
            task.log.pc = registers.rip

    def _on_signal(
        self,
        task: Task,
        space: Space,
        registers: Registers,
        number: int,
        departure: Departure | None,
    ) -> None:
        task.passing = False
        if number in _FAULTS and (info := ptrace.signal_info(task.tid)).code > 0:
            task.detour = None
            if departure and not self._is_programs_fault(task, space, registers, departure, info):
                task.stop_wanted = False
                space.code.forget_around(registers.rip)
                self._detour(task, registers, "the code cache could not run part of it")
                return
        if departure:
            task.signals_in_a_row = task.signals_in_a_row + 1 if departure.resuming else 0
        self._restart_interrupted_call(task, space, registers)
        # Look again once the kernel has acted on the signal.
        wants_to_return = self._mode.is_continuous and not task.detour
        if wants_to_return or task.wait or self._remainder(task, space, registers):
            task.stop_wanted, task.signalled_stack = True, registers.rsp
        task.resume(number)

    def _is_programs_fault(
        self,
        task: Task,
        space: Space,
        registers: Registers,
        departure: Departure,
        info: ptrace.SignalInfo,
    ) -> bool:
        if info.number in _DATA_FAULTS:
            return departure.may_fault
        is_step = info.number == signal.SIGTRAP and info.code == _TRAP_TRACE
        # The program has just set the trap flag, and the first instruction since was ours.
        if is_step and space.code.memory.read(registers.rip - 1, 1) == _POPF:
            return False
        if space.cache and space.cache.holds(info.address):
            info.address = registers.rip
            ptrace.set_signal_info(task.tid, info)
        return True

    def _restart_interrupted_call(self, task: Task, space: Space, registers: Registers) -> None:
        """If a handler runs after all, the kernel turns this back into EINTR."""
        if not repair.was_interrupted(registers) or registers.cs != ptrace.USER_64_BIT:
            return
        if task.wait is None and (
            timeout := repair.timeout_of(task.pid, registers, space.code.memory)
        ):
            deadline = self._mode.waiting_since(task) + timeout.nanoseconds
            task.wait = Wait(registers.orig_rax, deadline, timeout.result)
            self._timed.add(task)
        if task.wait and time.monotonic_ns() >= task.wait.deadline:
            registers.rax, task.wait = task.wait.result, None
        else:
            registers.rax = ptrace.RESTART_WITHOUT_HANDLER
        ptrace.set_registers(task.tid, registers)

    def _remainder(self, task: Task, space: Space, registers: Registers) -> repair.Remainder | None:
        scratch = task.area.gs_base + layout.VECTORS if task.area else 0
        return repair.remainder_of(task.tid, registers, space.code.memory, scratch)

    def _settle(
        self, task: Task, space: Space, registers: Registers, departure: Departure | None
    ) -> None:
        task.stop_wanted = False
        self._end_detour(task, registers)
        self._restart_interrupted_call(task, space, registers)
        try:
            if not departure and self._is_in_critical_section(task, space, registers):
                self._detour(task, registers, obstacles.RSEQ)
            elif departure and departure.doomed:
                self._detour(task, registers, "it branches to something that is no address")
            elif space.release is Release.NO:
                self._go_on(task, space, registers)
            else:
                self._let_go(task, space, registers)
        except (ProcessLookupError, FileNotFoundError):
            raise
        except (Unrecordable, OSError) as error:
            self._family.give_up(task, space, error)
            task.stop_again()

    def _go_on(self, task: Task, space: Space, registers: Registers) -> None:
        remainder = self._remainder(task, space, registers)
        if task.passing or not (remainder or self._mode.wants(task, space, registers)):
            self._mode.end(task)
            task.resume()
        elif registers.cs != ptrace.USER_64_BIT or registers.eflags & ptrace.TRAP_FLAG:
            self._detour(task, registers, "it runs 32-bit code, or single-steps itself")
        elif task.signals_in_a_row > _SIGNAL_STORM:
            task.signals_in_a_row = 0
            self._detour(
                task, registers, "signals come faster than they can be followed", 20 * _DETOUR_NS
            )
        elif home := self._housing.prepare(task, space, registers):
            self._enter(task, space, *home, registers, remainder is not None)

    def _let_go(self, task: Task, space: Space, registers: Registers) -> None:
        if space.cache and task.area and self._remainder(task, space, registers):
            self._enter(task, space, space.cache, task.area, registers, True)
        elif self._housing.vacate(task, space, registers):
            pass
        elif space.is_mapped:
            task.resume()
        else:
            self._family.detach(task)

    def _enter(
        self,
        task: Task,
        space: Space,
        cache: Cache,
        area: ThreadArea,
        registers: Registers,
        is_cut_short: bool,
    ) -> None:
        if registers.restarting and (
            registers.orig_rax in syscalls.WATCHED
            or space.code.memory.read(registers.rip - 2, 2) != syscalls.INSTRUCTION
        ):
            registers.restart_by_hand()
            ptrace.set_registers(task.tid, registers)
        needs_block = not (is_cut_short or registers.restarting)
        if needs_block and not requests.translate(task, space, cache, registers.rip, True):
            self._run_untranslated(task, space, registers)
            return
        remainder = self._remainder(task, space, registers) if is_cut_short else None
        self._mode.begin(task, cache, area, registers)
        if remainder:
            _finish_transfer(cache, area, registers, remainder)
        else:
            cache.enter(area, registers)
        area[Slot.STOP] = space.release is not Release.NO
        ptrace.set_registers(task.tid, registers)
        task.inside = True
        task.resume()

    def _is_in_critical_section(self, task: Task, space: Space, registers: Registers) -> bool:
        """The kernel is about to abort it, and would not if the thread were moved."""
        section = rseq.armed_section(task.tid, space.code.memory)
        if section:
            space.code.add_section(section)
        return section is not None and registers.rip in section

    def _run_untranslated(self, task: Task, space: Space, registers: Registers) -> None:
        """The rare far branch can be stepped over. Anything else leaves a gap."""
        instruction = operands.decode(space.code.memory.read(registers.rip, 15), registers.rip)
        found = branch_type(instruction)
        if found in _STEPPABLE and self._mode.is_continuous and _can_trap(task):
            task.stepping = Branch(registers.rip, 0, found.flags)
            ptrace.step(task.tid)
        elif space.code.leads_to_critical_section(registers.rip):
            self._detour(task, registers, obstacles.RSEQ)
        else:
            self._detour(task, registers, f"the code cache cannot run `{instruction}`")

    def _detour(
        self, task: Task, registers: Registers, reason: str, duration: int = _DETOUR_NS
    ) -> None:
        """Lets the thread run natively until its next system call, or for a short while."""
        self._mode.end(task)
        if self._mode.is_continuous:
            if task.log:
                task.log.mark_gap()
            task.detour = Detour(registers.rip, time.monotonic_ns() + duration, reason)
            self._timed.add(task)
        task.resume()

    def _end_detour(self, task: Task, registers: Registers) -> None:
        detour, task.detour = task.detour, None
        if detour and detour.pc != registers.rip:
            self._output.write(Lost(time.monotonic_ns(), *task.ids, 1))
            self._output.warn(f"parts of {task.name} ran unrecorded, because {detour.reason}")


def _is_single_step(task: Task, number: int) -> bool:
    return number == signal.SIGTRAP and ptrace.signal_info(task.tid).code == _TRAP_TRACE


def _can_trap(task: Task) -> bool:
    """A trap would reset SIGTRAP's handler, were the signal blocked or ignored."""
    status = procfs.status(task.tid)
    return not (int(status["SigBlk"], 16) | int(status["SigIgn"], 16)) >> signal.SIGTRAP - 1 & 1


def _finish_transfer(
    cache: Cache, area: ThreadArea, registers: Registers, remainder: repair.Remainder
) -> None:
    area[Slot.TRANSFERRED], area[Slot.TRANSFER_CALL] = registers.rax, registers.orig_rax
    area.write(layout.VECTORS, remainder.vectors)
    for name in "rax", "rcx", *routines.TRANSFER_SAVED:
        area.save(name, getattr(registers, name))
    for name, value in zip(routines.TRANSFER_SAVED, remainder.arguments, strict=True):
        setattr(registers, name, value)
    registers.rax = registers.orig_rax
    cache.enter(area, registers, "transfer")
