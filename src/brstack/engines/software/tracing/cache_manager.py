"""Gives each process a view of its user's cache: maps it, follows its growth, and takes it away."""

from collections.abc import Hashable
from contextlib import suppress

from brstack.engines.common import procfs
from brstack.engines.software.backend import Registers, machine_code, state_translation
from brstack.engines.software.cache import arena as arenas
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.arena import Arena
from brstack.engines.software.cache.code_cache import CodeCache
from brstack.engines.software.cache.layout import MOST_THREADS, THREAD_SIZE, Slot
from brstack.engines.software.cache.view import CacheView
from brstack.engines.software.tracing import inject, syscall_restart, unsupported
from brstack.engines.software.tracing.boot import Boot
from brstack.engines.software.tracing.control import Control
from brstack.engines.software.tracing.file_writers import FileId
from brstack.engines.software.tracing.identity import Identity, identity_of, shares_ipc_namespace
from brstack.engines.software.tracing.inject import Injection
from brstack.engines.software.tracing.syscall_restart import Harm
from brstack.engines.software.tracing.task import Mode, Release, Task, TracedSpace
from brstack.engines.software.tracing.unsupported import Unrecordable


class CacheMaker:
    """Makes caches whose code logs its branches."""

    def thread_size(self, identity: Identity) -> int:
        return THREAD_SIZE

    def new_cache(self, thread_size: int) -> CodeCache:
        return CodeCache(thread_size)


class CacheManager:
    """Maps and unmaps the caches, and hands out thread areas."""

    def __init__(self, control: Control, mode: Mode, maker: CacheMaker) -> None:
        self._control, self._mode, self._maker = control, mode, maker
        self._caches: dict[Hashable, CodeCache] = {}

    def prepare(
        self, task: Task, space: TracedSpace, registers: Registers
    ) -> tuple[CacheView, ThreadArea] | None:
        """None means not yet: the thread has been parked or set to work, and will stop again."""
        arena = self._arena_of(task, space)
        if arena.failure:
            raise Unrecordable(f"it cannot map the code cache ({arena.failure.strerror})")
        if not arena.calls and self._is_too_large(task, space, arena):
            if not self._vacate(space):
                space.parked.append(task)
                return None
            self._drop_view(space)
            arena.unmap()
        elif not arena.calls:
            cache = self._cache_for(task, space)
            if space.view and space.view.cache is not cache and not self._move(space, cache):
                space.parked.append(task)
                return None
            space.is_moving = False
            self._map(task, arena, cache)
            if not arena.calls and (area := self._area_of(task, space, arena, cache)):
                assert space.view
                space.is_newborn = False
                return space.view, area
        self._inject(task, space, arena, registers)
        return None

    def boot(self, task: Task, space: TracedSpace) -> tuple[CacheView, ThreadArea] | None:
        """As `prepare`, if a newborn process is so plain that its calls can hardly fail."""
        if not space.is_newborn:
            return None
        arena, identity = self._arena_of(task, space), self._identity(task, space)
        if identity.must_borrow or identity.has_own_filter or identity.has_address_limit:
            return None
        if arena.calls or arena.data or len(space.padding) < machine_code.LARGEST_STUB:
            return None
        cache = self._cache_for(task, space)
        if arena.end > cache.segment.size or not shares_ipc_namespace(task.tid):
            return None
        self._map(task, arena, cache)
        task.boot, arena.calls = Boot(arena.calls, space.code.memory, space.padding), []
        area = self._area_of(task, space, arena, cache)
        assert space.view and area
        space.is_newborn = False
        return space.view, area

    def end_boot(
        self, task: Task, space: TracedSpace, registers: Registers
    ) -> tuple[Registers, bool]:
        """Returns the registers to go on with, and whether the thread has run outside the cache."""
        assert task.boot and task.area and space.arena and space.view
        boot, task.boot = task.boot, None
        entering = boot.end(registers)
        has_entered = boot.has_begun and (task.area[Slot.STAMP] or space.view.holds(registers.pc))
        if not has_entered:
            space.arena.calls = boot.calls_again
        return entering or registers, boot.has_begun and not (has_entered or entering)

    def idle_area(self, task: Task, view: CacheView) -> ThreadArea | None:
        """The thread's area. It is given one, if that takes no mapping."""
        if task.area is None and (area := view.take_area()):
            task.area = area
            self._control.listen_to(task, area.mailbox)
        return task.area

    def retire(self, file: FileId) -> None:
        for cache in self._caches.values():
            cache.retire(file)

    def end_injection(self, task: Task, space: TracedSpace, result: int | None) -> Registers:
        """`result` is None if something else stopped the thread before it made the call."""
        assert task.injection and space.arena
        injection, task.injection, space.injector = task.injection, None, None
        self._wake_parked(space)
        registers, result = injection.end(result)
        if result is not None:
            space.arena.calls.pop(0).done(result)
        if injection.is_overheard:
            space.arena.failure = OSError(0, "another process has mapped its part")
        return registers

    def take_out(
        self, task: Task, space: TracedSpace, registers: Registers | None
    ) -> state_translation.Departure | None:
        """Collects a thread's log. If it was stopped in the cache, translates its registers."""
        view, area = space.view, task.area
        if not (task.inside and view and area):
            return None
        departure = None
        if registers and view.holds(registers.pc):
            departure = state_translation.leave(view, area, registers, space.code.memory)
        if task.log and registers and departure:
            task.log.take_out(departure, registers)
        elif task.log:
            task.log.pc = area[Slot.PC] if area[Slot.LEFT] else task.log.pc
            task.log.drain()
            task.log.mark_gap()
        task.inside = False
        area[Slot.REMAP_END] = 0
        if task.is_evicted:
            task.is_evicted = False
            area.forget_targets()
            self._wake_parked(space)
        return departure

    def remove(self, task: Task, space: TracedSpace) -> None:
        """The thread has ended, run exec or been let go."""
        self.take_out(task, space, None)
        self._drop_log(task, space)
        del space.tasks[task.tid]
        task.space = None
        if task.injection:
            task.injection.abandon()
            space.injector = task.injection = None
        self._wake_parked(space)

    def close(self, space: TracedSpace) -> None:
        """The process is gone, or has been let go."""
        if space.arena and space.view:
            space.view.cache.keep_spare(space.arena.data[0])
        space.arena = space.view = None

    def unmap(self, task: Task, space: TracedSpace, registers: Registers) -> bool:
        """Has the last thread out unmap the cache. Returns whether this one is doing so."""
        if not space.arena or not space.is_mapped or space.is_occupied:
            return False
        if space.injector:
            space.parked.append(task)
            return True
        if space.has_lost_cache:
            self.abandon(space)
            return False
        if space.arena.span:
            self._drop_view(space)
            space.arena.unmap()
        elif not space.arena.is_unmapping:
            space.arena.calls.clear()
            return False
        self._inject(task, space, space.arena, registers)
        return True

    def abandon(self, space: TracedSpace) -> None:
        """Gives up on unmapping the process's side."""
        self._drop_view(space)
        space.arena = None

    def request_exit(self, space: TracedSpace) -> bool:
        """Stops the threads that a release still needs. Returns False if that would harm them."""
        for task in space.tasks.values():
            if task.inside and task.area and space.view:
                task.area[Slot.STOP] = True
                with suppress(OSError):
                    call = syscall_restart.blocked_call(task.tid)
                    if call and not space.view.holds(call[2]):
                        self.take_out(task, space, None)
        tasks = list(space.tasks.values())
        if space.is_occupied:
            tasks = [task for task in tasks if task.inside]
        elif space.is_mapped:
            tasks = [space.injector] if space.injector else sorted(tasks, key=Task.harm_of_stop)[:1]
        elif space.release is Release.ON_EXIT:
            return True
        # A late timeout is better than to leave a thread in the cache, or traced for good.
        is_needed = space.is_occupied or space.release is Release.DETACH
        is_under_way = False
        for task in tasks:
            if task.stop_wanted or task.injection:
                is_under_way = True
            elif task.harm_of_stop() <= (Harm.LATE if is_needed else Harm.WAKES):
                is_under_way = True
                task.interrupt()
        return is_under_way

    def _arena_of(self, task: Task, space: TracedSpace) -> Arena:
        if space.arena is None or (space.arena.is_unmapping and not space.arena.calls):
            areas = procfs.areas(task.tid)
            space.padding = inject.find_padding(areas, space.code.memory)
            size = self._maker.thread_size(self._identity(task, space))
            space.arena = Arena(arenas.choose_base(areas, size), self._mode.is_continuous, size)
        return space.arena

    def _identity(self, task: Task, space: TracedSpace) -> Identity:
        if space.identity is None:
            space.identity = identity_of(task.tid)
        return space.identity

    def _is_too_large(self, task: Task, space: TracedSpace, arena: Arena) -> bool:
        """The process has lowered its limit on address space since its threads got their areas."""
        return arena.thread_size > self._maker.thread_size(self._identity(task, space))

    def _cache_for(self, task: Task, space: TracedSpace) -> CodeCache:
        """A full one is left to the processes that have it, until they next need more."""
        if not self._mode.is_continuous and space.view and not space.view.is_ready:
            space.identity = None  # it may have taken a limit unseen
        size = self._arena_of(task, space).thread_size
        key = self._identity(task, space).cache_key, size
        cache = self._caches.get(key)
        if cache is None or not cache.make_room():
            cache = self._caches[key] = self._maker.new_cache(size)
        return cache

    def _move(self, space: TracedSpace, cache: CodeCache) -> bool:
        """Threads that sleep in a system call can stay, since all caches have the same routines."""
        assert space.view
        if not self._vacate(space):
            return False
        space.catch_up()
        space.view.use(cache)
        space.code.use(space.view)
        return True

    def _vacate(self, space: TracedSpace) -> bool:
        """Returns whether every thread that may have been in a block has stopped."""
        space.is_moving = True
        space.code.forget_all()
        return not any(task.is_evicted for task in space.tasks.values())

    def _map(self, task: Task, arena: Arena, cache: CodeCache) -> None:
        if arena.code_id == cache.segment.id and arena.data:
            return
        # The call that maps a larger copy replaces whatever is in its way.
        growth = range(arena.span.stop, arena.base + cache.segment.size)
        if arena.end and growth and arenas.is_taken(procfs.areas(task.tid), growth):
            raise Unrecordable(unsupported.TOOK_OUR_MEMORY)
        cache.write_exits(arena.thread_count)
        arena.map(self._control.segment, cache.segment, cache.process_segment)

    def _area_of(
        self, task: Task, space: TracedSpace, arena: Arena, cache: CodeCache
    ) -> ThreadArea | None:
        """Without one, it plans to map more."""
        if space.view is None:
            space.view = CacheView(arena, cache)
            space.code.use(space.view)
        cache.write_exits(arena.thread_count)
        if not (self.idle_area(task, space.view) or arena.add_threads()):
            raise Unrecordable(f"it has more than {MOST_THREADS} threads")
        return task.area

    def _inject(self, task: Task, space: TracedSpace, arena: Arena, registers: Registers) -> None:
        if space.injector:
            space.parked.append(task)
            return
        # Threads can differ, and a change of group is not reported.
        identity = space.identity if space.is_newborn else None
        task.injection = Injection(
            task.tid,
            registers,
            arena.calls[0],
            space.code.memory,
            space.padding.start,
            identity if identity and not identity.must_borrow else identity_of(task.tid),
        )
        space.injector = task
        task.resume()

    def _wake_parked(self, space: TracedSpace) -> None:
        while space.parked:
            space.parked.pop().stop_again()

    def _drop_log(self, task: Task, space: TracedSpace) -> None:
        if task.log:
            task.log.mark_gap()
            self._mode.end(task)
            task.log.flush()
        if task.area and space.view:
            task.area[Slot.REQUEST] = task.area[Slot.NUDGED] = task.area[Slot.REPORTED_CALL] = 0
            self._control.ignore(task.area.mailbox)
            space.view.return_area(task.area)
        task.log = task.area = None

    def _drop_view(self, space: TracedSpace) -> None:
        for task in space.tasks.values():
            self.take_out(task, space, None)
            self._drop_log(task, space)
        space.view = None
        space.code.use(None)
