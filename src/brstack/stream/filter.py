# cython: boundscheck=False
"""Applies a branch filter to runs, reading the code where the recording saved no type."""

import cython
from cython.cimports.brstack.model.layout import Bytes, Entry, Header
from cython.cimports.brstack.stream.call_matching import depth_after
from cython.cimports.brstack.util.memo import Memo, claim, clear, find, release
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memmove

from brstack.arch.processors import kernel_start, processor_named
from brstack.model import branch, runs
from brstack.model.branch import BranchType, Privilege
from brstack.model.errors import warn
from brstack.model.filters import KINDS, LEVELS, BranchFilter, keeps_every_branch
from brstack.model.runs import ENTRY, HEADER, RunBatch
from brstack.stream.classify import KINDS_MASK, kinds_from_code, saved_kinds
from brstack.symbols.spaces import AddressSpaces

_U = cython.declare(uint64_t, BranchFilter.U)
_K = cython.declare(uint64_t, BranchFilter.K)
_ANY = cython.declare(uint64_t, BranchFilter.ANY)
_ANY_CALL = cython.declare(uint64_t, BranchFilter.ANY_CALL)
_ANY_RET = cython.declare(uint64_t, BranchFilter.ANY_RET)
_ABORT_TX = cython.declare(uint64_t, BranchFilter.ABORT_TX)
_IN_TX = cython.declare(uint64_t, BranchFilter.IN_TX)
_NO_TX = cython.declare(uint64_t, BranchFilter.NO_TX)
_STACK = cython.declare(uint64_t, BranchFilter.STACK)
_SAVE_TYPE = cython.declare(uint64_t, BranchFilter.SAVE_TYPE)
_PRIV = cython.declare(uint64_t, BranchFilter.PRIV)
_KINDS_MASK = cython.declare(uint64_t, KINDS_MASK)

_IN_TRANSACTION = cython.declare(uint64_t, branch.IN_TRANSACTION)
_ABORT = cython.declare(uint64_t, branch.ABORT)
_TYPE_SHIFT = cython.declare(uint64_t, branch.TYPE_SHIFT)
_NEW_TYPE_SHIFT = cython.declare(uint64_t, branch.NEW_TYPE_SHIFT)
_PRIVILEGE_SHIFT = cython.declare(uint64_t, branch.PRIVILEGE_SHIFT)
_USER = cython.declare(uint64_t, Privilege.USER)
_KERNEL = cython.declare(uint64_t, Privilege.KERNEL)
_HYPERVISOR = cython.declare(uint64_t, Privilege.HYPERVISOR)
_IRQ_FLAGS = cython.declare(uint64_t, BranchType.IRQ.flags)
_SYSCALL_FLAGS = cython.declare(uint64_t, BranchType.SYSCALL.flags)
_CALLS = cython.declare(uint64_t, branch.CALL_MASK)
_RETURNS = cython.declare(uint64_t, branch.RETURN_MASK)
_CONTIGUOUS = cython.declare(uint64_t, runs.CONTIGUOUS)

_MOST_CACHED = cython.declare(uint64_t, 1 << 16)


@cython.final
@cython.cclass
class RunFilter:
    """Applies `-j` in software, to branches that have been recorded already.

    Keeps the union of the wanted kinds, intersected with the wanted levels.

    `spaces` must have seen every event before the batch. A run that loses all its entries stays.
    With `user_runs_only`, one that was sampled at a kernel address does not.
    """

    _spaces: AddressSpaces
    _machine: str
    _wanted: uint64_t
    _kinds: uint64_t
    _levels: uint64_t
    _transactions: uint64_t
    _erased_flags: uint64_t
    _depth: uint64_t
    _kernel_start: uint64_t
    _user_runs_only: cython.bint
    _types_suffice: cython.bint
    _unclassified: uint64_t
    _pid: uint64_t
    _space_key: uint64_t
    _saved_kinds_bytes: Bytes
    _cache: Memo

    def __init__(
        self,
        wanted: BranchFilter,
        spaces: AddressSpaces,
        machine: str,
        depth: int | None = None,
        *,
        user_runs_only: bool = False,
    ) -> None:
        self._spaces = spaces
        self._machine = machine
        self._wanted = wanted
        kinds = wanted & (KINDS | BranchFilter.ABORT_TX)
        self._kinds = kinds or _ANY
        self._levels = wanted & LEVELS
        self._transactions = wanted & (BranchFilter.IN_TX | BranchFilter.NO_TX)
        self._erased_flags = _erased_flags(wanted)
        self._depth = depth or 2**64 - 1
        self._kernel_start = kernel_start(machine)
        self._user_runs_only = user_runs_only
        processor = processor_named(machine)
        self._types_suffice = processor is None or processor.type_gives_kinds
        self._saved_kinds_bytes = saved_kinds()
        clear(cython.address(self._cache))

    def __dealloc__(self) -> None:
        release(cython.address(self._cache))

    def apply(self, batch: RunBatch) -> RunBatch:
        if not batch:
            return batch
        header_bytes: Bytes = batch.headers
        entry_bytes: Bytes = batch.entries
        counter_bytes: Bytes = batch.counters
        headers = cython.cast(cython.pointer[Header], cython.address(header_bytes[0]))
        entries = cython.cast(cython.pointer[Entry], cython.address(entry_bytes[0]))
        counters = cython.cast(cython.pointer[uint64_t], cython.address(counter_bytes[0]))
        counted: cython.bint = len(batch.counters) > 0
        run_count: cython.Py_ssize_t = len(batch)
        index: cython.Py_ssize_t
        room: uint64_t = 0
        for index in range(run_count):
            room += headers[index].count

        header_array = bytearray(run_count * HEADER.size)
        entry_array = bytearray(room * ENTRY.size)
        counter_array = bytearray(room * 8 if counted else 0)
        new_headers = cython.cast(cython.pointer[Header], cython.cast(cython.p_char, header_array))
        kept = cython.cast(cython.pointer[Entry], cython.cast(cython.p_char, entry_array))
        kept_counters = cython.cast(
            cython.pointer[uint64_t], cython.cast(cython.p_char, counter_array)
        )
        skips_code: cython.bint = not keeps_every_branch(BranchFilter(self._wanted))
        kept_runs: cython.Py_ssize_t = 0
        end: uint64_t = 0
        self._space_key = 0
        for index in range(run_count):
            header: Header = headers[index]
            if self._user_runs_only and header.ip >= self._kernel_start:
                continue
            if header.pid != self._pid:
                self._pid, self._space_key = header.pid, 0
            header.count = self._select(
                entries + header.first,
                counters + header.first if counted else cython.NULL,
                header.count,
                kept + end,
                kept_counters + end,
            )
            header.first = end
            if skips_code:
                header.flags &= ~_CONTIGUOUS
            end += header.count
            new_headers[kept_runs] = header
            kept_runs += 1
        del header_array[kept_runs * HEADER.size :]
        del entry_array[end * ENTRY.size :]
        del counter_array[end * 8 :]
        accesses = batch.accesses if kept_runs == run_count else b""
        return RunBatch(header_array, entry_array, batch.chains, counter_array, accesses)

    def warn(self) -> None:
        """Warns of the entries that were dropped because their kind could not be told."""
        reason = "their code could not be read (is the same build of each binary here?)"
        if processor_named(self._machine) is None:
            reason = f"brstack cannot decode {self._machine or 'this processor'}'s instructions"
        if self._unclassified:
            warn(
                f"left out {self._unclassified:,} branches of unknown kind: they have no saved "
                f"type, and {reason}"
            )

    @cython.cfunc
    def _select(
        self,
        entries: cython.pointer[Entry],
        counters: cython.pointer[uint64_t],
        count: uint64_t,
        kept: cython.pointer[Entry],
        kept_counters: cython.pointer[uint64_t],
    ) -> uint64_t:
        """Copies the entries of one run that pass, and returns their number."""
        needs_kinds: cython.bint = (
            not self._kinds & _ANY or self._wanted & (_STACK | _SAVE_TYPE) != 0
        )
        end: uint64_t = 0
        index: uint64_t
        for index in range(count):
            entry: Entry = entries[index]
            if not self._is_at_wanted_level(entry):
                continue
            if index == 0 and not entry.source and 0 < entry.target < self._kernel_start:
                continue  # POWER's buffer ended between a branch's target and its source
            state: uint64_t = _IN_TX if entry.flags & _IN_TRANSACTION else _NO_TX
            if self._transactions and not self._transactions & state:
                continue
            found: uint64_t = self._classify(entry) if needs_kinds else _ANY
            if self._wanted & _STACK:
                kind: uint64_t = entry.flags >> _TYPE_SHIFT & 15 or found >> _TYPE_SHIFT & 15
                depth: uint64_t = depth_after(
                    kept, end, entries + index, _CALLS >> kind & 1, _RETURNS >> kind & 1
                )
                if depth <= end:
                    self._unclassified += not found
                    end = depth
                    continue
            elif not (found | _ANY | (_ABORT_TX if entry.flags & _ABORT else 0)) & self._kinds:
                self._unclassified += not found
                continue
            if self._wanted & _SAVE_TYPE and not entry.flags >> _TYPE_SHIFT & 15:
                entry.flags |= found & ~_KINDS_MASK
            if self._wanted & _PRIV and not entry.flags >> _PRIVILEGE_SHIFT & 7:
                entry.flags |= self._privilege(entry) << _PRIVILEGE_SHIFT
            entry.flags &= ~self._erased_flags
            kept[end] = entry
            if counters != cython.NULL:
                kept_counters[end] = counters[index]
            end += 1
        if end <= self._depth:
            return end
        memmove(kept, kept + (end - self._depth), self._depth * cython.sizeof(Entry))
        if counters != cython.NULL:
            memmove(kept_counters, kept_counters + (end - self._depth), self._depth * 8)
        return self._depth

    @cython.cfunc
    @cython.exceptval(check=False)
    def _privilege(self, entry: Entry) -> uint64_t:
        saved: uint64_t = entry.flags >> _PRIVILEGE_SHIFT & 7
        if _USER <= saved <= _HYPERVISOR:
            return saved
        # The level is the target's, unless the hardware hid the target.
        address: uint64_t = entry.target or entry.source
        return _KERNEL if address >= self._kernel_start else _USER

    @cython.cfunc
    @cython.exceptval(check=False)
    def _is_at_wanted_level(self, entry: Entry) -> cython.bint:
        if not self._levels:
            return True
        # The filter's bits for the levels are in the order of their numbers.
        level: uint64_t = _U << self._privilege(entry) - _USER
        if level == _U and entry.source >= self._kernel_start and not self._levels & _K:
            return False
        return self._levels & level != 0

    @cython.cfunc
    def _classify(self, entry: Entry) -> uint64_t:
        """The entry's kinds, with its type's flag bits if it came from the code. 0 if unknown."""
        table = cython.cast(cython.pointer[uint64_t], cython.address(self._saved_kinds_bytes[0]))
        plain: uint64_t = entry.flags >> _TYPE_SHIFT & 15
        saved: uint64_t = table[plain | (entry.flags >> _NEW_TYPE_SHIFT & 15) << 4]
        if saved and self._types_suffice:
            return saved
        found: uint64_t = self._instruction_at(entry.source)
        if 0 < entry.source < self._kernel_start <= entry.target:
            # Unless the instruction itself enters the kernel, it was interrupted.
            type_flags: uint64_t = found & ~_KINDS_MASK
            if not found or (found & _ANY_CALL and type_flags in (0, _SYSCALL_FLAGS)):
                return saved or found | _ANY | _ANY_CALL
            return _ANY | _ANY_CALL | _IRQ_FLAGS
        if found & _ANY:
            return found
        if not saved and 0 < entry.target < self._kernel_start <= entry.source:
            return _ANY | _ANY_RET
        return saved

    @cython.cfunc
    def _instruction_at(self, address: uint64_t) -> uint64_t:
        """What `kinds_from_code` says, asked once for each address in each address space."""
        if not self._space_key:
            self._space_key = self._spaces.of(self._pid).key
        cache = cython.address(self._cache)
        cell = find(cache, address, 0, 0, self._space_key)
        if not cell[0].owner:
            if self._cache.used >= _MOST_CACHED:
                clear(cache)
            kinds: uint64_t = kinds_from_code(self._spaces.of(self._pid), address, self._machine)
            cell = claim(cache, address, 0, 0, self._space_key)
            cell[0].values[0] = kinds
        return cell[0].values[0]


def _erased_flags(wanted: BranchFilter) -> int:
    flags = branch.MISPREDICTED | branch.PREDICTED | branch.IN_TRANSACTION | branch.ABORT
    cycles = 0xFFFF << branch.CYCLES_SHIFT
    return (flags if wanted & BranchFilter.NO_FLAGS else 0) | (
        cycles if wanted & BranchFilter.NO_CYCLES else 0
    )
