"""Gives each process its cache: maps it, grows it, empties it when full, and takes it away."""

from contextlib import suppress

from brstack.engines.software import inject, repair, syscalls
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.arena import Arena
from brstack.engines.software.cache.cache import Cache, Departure
from brstack.engines.software.cache.layout import MOST_THREADS, Slot
from brstack.engines.software.control import Control
from brstack.engines.software.inject import Injection
from brstack.engines.software.obstacles import Unrecordable
from brstack.engines.software.ptrace import Registers
from brstack.engines.software.task import Mode, Release, Space, Task

# Once all the caches together hold this much code, a large one is emptied instead of growing.
_CODE_FOR_ALL = 80 << 20
_CODE_FOR_EACH = 16 << 20


class Housing:
    def __init__(self, control: Control, mode: Mode) -> None:
        self._control, self._mode = control, mode
        self._arenas: set[Arena] = set()

    def prepare(
        self, task: Task, space: Space, registers: Registers
    ) -> tuple[Cache, ThreadArea] | None:
        """None means not yet: the thread has been parked or set to work, and will stop again."""
        if space.flushing:
            if space.is_occupied:
                space.parked.append(task)
                return None
            assert space.cache
            space.cache.flush()
            space.flushing = False
        if space.arena is None:
            space.padding = inject.find_padding(task.tid, space.code.memory)
            space.arena = Arena(task.tid, self._control.segment)
            self._arenas.add(space.arena)
            space.arena.add_code()
            space.arena.add_threads()
        arena = space.arena
        if not arena.calls:
            if not arena.code_ends or not self._has_area(task, space, arena):
                self._add_threads(arena)
            elif space.cache and task.area and space.cache.find_room():
                return space.cache, task.area
            elif self._is_over_budget(arena) or not arena.add_code():
                self._begin_flush(space)
                return self.prepare(task, space, registers)
        self._inject(task, space, arena, registers)
        return None

    def end_injection(self, task: Task, space: Space, result: int | None) -> Registers:
        """`result` is None if something else stopped the thread before it made the call."""
        assert task.injection and space.arena
        injection, task.injection, space.injector = task.injection, None, None
        self._wake_parked(space)
        if result is not None:
            space.arena.calls.pop(0).done(result)
        return injection.end()

    def take_out(self, task: Task, space: Space, registers: Registers | None) -> Departure | None:
        """Collects a thread's log. If it was stopped in the cache, mends its registers."""
        if not (task.inside and space.cache and task.area):
            return None
        departure = None
        if registers and space.cache.holds(registers.rip):
            departure = space.cache.leave(task.area, registers)
        if task.log and registers and departure:
            task.log.collect(departure.log_end)
            task.log.pc = registers.rip
        elif task.log:
            task.log.pc = task.area[Slot.PC] if task.area[Slot.LEFT] else task.log.pc
            task.log.drain()
            task.log.mark_gap()
        task.inside = False
        self._mode.end(task)
        if space.flushing and not space.is_occupied:
            self._wake_parked(space)
        return departure

    def remove(self, task: Task, space: Space) -> None:
        """The thread has ended, run exec or been let go."""
        self.take_out(task, space, None)
        self._drop_log(task, space)
        del space.tasks[task.tid]
        task.space = None
        if space.injector is task:
            space.injector = task.injection = None
        self._wake_parked(space)
        if not space.tasks:
            self._forget_arena(space)

    def vacate(self, task: Task, space: Space, registers: Registers) -> bool:
        """Has the last thread out unmap the cache. Returns whether this one is doing so."""
        if not space.arena or not space.is_mapped or space.is_occupied:
            return False
        if space.arena.spans:
            self._drop_cache(space)
            space.arena.unmap()
        self._inject(task, space, space.arena, registers)
        return True

    def abandon(self, space: Space) -> None:
        """Gives up on unmapping the process's side."""
        self._drop_cache(space)
        self._forget_arena(space)

    def urge_out(self, space: Space) -> None:
        """Stops the threads that a release still needs, except those that a stop could harm."""
        for task in space.tasks.values():
            if task.inside and task.area and space.cache:
                task.area[Slot.STOP] = True
                with suppress(OSError):
                    call = repair.blocked_call(task.tid)
                    if call and not space.cache.holds(call[2]):
                        self.take_out(task, space, None)
        tasks = list(space.tasks.values())
        if space.is_occupied:
            tasks = [task for task in tasks if task.inside]
        elif space.is_mapped:
            tasks = [] if space.injector else sorted(tasks, key=_harm_of_stop)[:1]
        elif space.release is Release.ON_EXIT:
            return
        for task in tasks:
            if not task.stop_wanted and _harm_of_stop(task) < 3:
                task.interrupt()

    def _is_over_budget(self, arena: Arena) -> bool:
        total = sum(each.code_size for each in self._arenas)
        return arena.code_size >= _CODE_FOR_EACH and total >= _CODE_FOR_ALL

    def _has_area(self, task: Task, space: Space, arena: Arena) -> bool:
        space.cache = space.cache or Cache(arena, space.code, space.code.memory)
        if task.area is None and (area := space.cache.take_area()):
            task.area = area
            self._control.listen_to(task, area.mailbox)
        return task.area is not None

    def _add_threads(self, arena: Arena) -> None:
        if arena.failure:
            raise Unrecordable(f"it cannot map the code cache ({arena.failure.strerror})")
        if not arena.add_threads():
            raise Unrecordable(f"it has more than {MOST_THREADS} threads")

    def _begin_flush(self, space: Space) -> None:
        space.flushing = True
        for task in space.tasks.values():
            if task.inside:
                task.interrupt()

    def _inject(self, task: Task, space: Space, arena: Arena, registers: Registers) -> None:
        if space.injector:
            space.parked.append(task)
            return
        memory = space.code.memory
        task.injection = Injection(task.tid, registers, arena.calls[0], memory, space.padding)
        space.injector = task
        task.resume()

    def _wake_parked(self, space: Space) -> None:
        while space.parked:
            space.parked.pop().stop_again()

    def _drop_log(self, task: Task, space: Space) -> None:
        if task.log:
            task.log.mark_gap()
            task.log.flush()
        if task.area and space.cache:
            task.area[Slot.REQUEST] = task.area[Slot.NUDGED] = 0
            self._control.ignore(task.area.mailbox)
            space.cache.return_area(task.area)
        task.log = task.area = None

    def _drop_cache(self, space: Space) -> None:
        for task in space.tasks.values():
            self.take_out(task, space, None)
            self._drop_log(task, space)
        space.cache, space.flushing = None, False

    def _forget_arena(self, space: Space) -> None:
        if space.arena:
            space.arena.close()
            self._arenas.remove(space.arena)
        space.arena = space.cache = None


def _harm_of_stop(task: Task) -> int:
    """0: none. 2: a timeout may start again. 3: a read or a write may be cut short."""
    with suppress(OSError):
        call = repair.blocked_call(task.tid)
        if call and call[0] not in syscalls.RESTARTED_EXACTLY:
            return 3 if repair.is_transferring(task.tid) else 2
        return 1 if call else 0
    return 0
