"""Unwinds a recorded thread's stack, and teaches the cache what threads need to do that alone."""

import struct
from contextlib import suppress
from itertools import islice, takewhile
from weakref import WeakKeyDictionary

from brstack.engines.software.backend import Registers, RuleTable, machine_code, stack_walk
from brstack.engines.software.cache import layout
from brstack.engines.software.cache.area import ThreadArea
from brstack.engines.software.cache.code_cache import CodeCache
from brstack.engines.software.cache.layout import Slot
from brstack.engines.software.sampling.log_reader import LogReader
from brstack.engines.software.sampling.thread_log import LogSource
from brstack.engines.software.tracing.codemap import CodeMap, CodeRegion
from brstack.engines.software.tracing.images import CodeFile, MappedFile, file_of
from brstack.engines.software.tracing.trust import bias_of
from brstack.model.runs import CUT, MOST_CALLERS
from brstack.stream.call_chains import WHOLE, CallChains
from brstack.unwinding.call_frames import FP, PC, SP, CallFrames, Kind
from brstack.unwinding.unwinder import Code, Frame, Stack, Unwinder

_MOST_FILES = 256
# A rule is taught for up to so many bytes on each side of the address that needed it.
_REACH = 2048
_call_frames: dict[tuple[tuple[int, int], int], CallFrames] = {}
_rule_tables: WeakKeyDictionary[CodeCache, RuleTable] = WeakKeyDictionary()


class ThreadStacks:
    """Finds one thread's stacks in the supervisor. Needs libdw."""

    def __init__(self, tid: int, code: CodeMap) -> None:
        self._tid, self._code = tid, code
        self._known: dict[int, tuple[CodeRegion, Code]] = {}
        self._cache: CodeCache | None = None

    def of_stopped(self, registers: Registers, most: int = MOST_CALLERS) -> Stack:
        """Takes the program's own registers. The stack is cut at code that is not known yet."""
        values = stack_walk.stopped_registers(registers)
        return Unwinder(values, self._code.memory.read, self._code_at).stack(most)

    def teach(self, area: ThreadArea) -> bool:
        """Gives the cache the rules that a waiting thread lacked, if it can."""
        stuck = dict(zip((PC, SP, FP), stack_walk.stuck_frame(area), strict=True))
        frames = islice(Unwinder(stuck, self._code.memory.read, self._learn), MOST_CALLERS)
        return bool(list(takewhile(self._teach, frames)))

    def of_waiting(self, area: ThreadArea) -> Stack:
        """Also lets the thread read the part of its stack that it was found in."""
        values = stack_walk.waiting_registers(area)
        stack = Unwinder(values, self._code.memory.read, self._learn).stack(MOST_CALLERS)
        if stack.frames:
            _allow_reading(area, stack)
        return stack

    def return_address(self, call: int) -> int:
        region = self._code.region_at(self._tid, call, False)
        source = region.file if region and region.file else self._code.memory
        offset = call - region.start + region.areas[0].offset if region and region.file else call
        code = source.read(offset, machine_code.LONGEST_INSTRUCTION)
        return call + stack_walk.instruction_size(code) if code else 0

    def leaves_frames(self, jump: int) -> bool:
        code = self._code_at(jump)
        with suppress(LookupError):
            return bool(code and code.frames and code.frames.loads_return_address(jump - code.bias))
        return False

    def _learn(self, address: int) -> Code | None:
        with suppress(OSError):
            return self._code_at(address, address >= layout.PAGE)
        return None

    def _code_at(self, address: int, may_learn: bool = False) -> Code | None:
        region = self._code.region_at(self._tid, address, may_learn)
        if region is None:
            return None
        area = next(each for each in region.areas if address < each.end)
        known = self._known.get(area.start)
        if known is None or known[0] is not region:
            file = region.file or file_of(self._tid, area)
            code = Code(area.start, area.end)
            if file and (bias := bias_of(area, file)) is not None:
                code = code._replace(frames=_call_frames_of(file), bias=bias)
            known = self._known[area.start] = region, code
        return known[1]

    def _teach(self, frame: Frame) -> bool:
        """Returns whether threads have a new rule."""
        _, _, _, address, code, rule = frame
        module = self._known[code.start][0].module
        # A private module's addresses may come to hold other code, for which only a cut is safe.
        if rule.kind > Kind.UNKNOWN or (module.is_private and code.frames):
            return False
        cache = self._code.view.cache
        if cache is not self._cache:
            self._cache = cache
            self._table = _rule_tables.setdefault(cache, RuleTable(cache.translator.writer))
        if not cache.has_room or self._table.has(module.place_of(address)):
            return False
        start, end = max(code.start, address - _REACH), min(code.end, address + _REACH)
        if code.frames:
            row = code.frames.reach_of(address - code.bias)
            start, end = max(start, row.start + code.bias), min(end, row.stop + code.bias)
        return self._table.add(module.place_of(start), module.place_of(end), rule)


class SampledStacks:
    """Has a thread publish its stack before and after each sample, and makes up for any it cannot.

    The reader must know its period already.
    """

    def __init__(self, source: LogSource, reader: LogReader) -> None:
        self._area = area = source.area
        self._stacks = ThreadStacks(source.ids[1], source.code)
        self.chains = CallChains(self._stacks, reader.position)
        # That is where the log fills, just before the entries that a sample needs.
        reader.skip = max(reader.skip - layout.LOG_SLACK, 0)
        self._period, self._from = area[Slot.PERIOD], max(reader.skip, 1)
        area[Slot.STACKS_FROM] = self._from
        if not area[Slot.STACK_LOW] <= source.stack_pointer < area[Slot.STACK_HIGH]:
            area[Slot.STACK_LOW] = area[Slot.STACK_HIGH] = 0  # they were another thread's

    def let_retry(self) -> bool:
        """Returns whether the waiting thread has been given what it lacked, and will try again."""
        self._area[Slot.RETRIES_STACK] = has_learned = self._stacks.teach(self._area)
        return has_learned

    def add_waiting(self) -> None:
        self._add(self._area[Slot.STACK_POSITION], self._stacks.of_waiting(self._area))

    def add_stopped(self, registers: Registers, unpublished: int) -> None:
        first = self._area[Slot.FIRST]
        if unpublished and first % self._period + unpublished >= self._from:
            self._add((first + unpublished) % 2**64, self._stacks.of_stopped(registers))

    def _add(self, position: int, stack: Stack) -> None:
        words = *stack.return_addresses, CUT if stack.is_cut else WHOLE
        self.chains.add_stacks(struct.pack(f"{len(words) + 2}Q", position, len(words), *words))


def _allow_reading(area: ThreadArea, stack: Stack) -> None:
    """The pages that have held return addresses, and those between, are the stack's own."""
    low = high = stack.frames[0].sp
    for frame in stack.frames:
        if frame.sp < high:
            break
        high = frame.sp
        if frame.rule.kind > Kind.FROM_FP:  # its caller may be on another stack
            break
    if low == high:
        return
    low, high = low & -layout.PAGE, high + -high % layout.PAGE
    if low <= area[Slot.STACK_HIGH] and area[Slot.STACK_LOW] <= high:
        low, high = min(low, area[Slot.STACK_LOW]), max(high, area[Slot.STACK_HIGH])
    area[Slot.STACK_LOW], area[Slot.STACK_HIGH] = low, high


def _call_frames_of(file: MappedFile) -> CallFrames:
    """Outlives the file's descriptor, since the next process may well map the same."""
    key = file.id, file.modified
    frames = _call_frames.pop(key, None) or _read_call_frames(file)
    _call_frames[key] = frames
    if len(_call_frames) > _MOST_FILES:
        del _call_frames[next(iter(_call_frames))]
    return frames


def _read_call_frames(file: MappedFile) -> CallFrames:
    if not isinstance(file, CodeFile):
        return CallFrames(file.read(0, layout.MOST_CODE))
    with suppress(OSError), file.reopen() as opened:
        return CallFrames(opened.fileno())
    return CallFrames(b"")
