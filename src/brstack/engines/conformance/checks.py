"""Compares a recording of a workload with the workload's known branches, both ways."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

from brstack.engines.conformance.workloads import KERNEL, Known, Workload
from brstack.model.branch import Branch, BranchType, Privilege, Speculation
from brstack.model.filters import KINDS, BranchFilter, kinds_of
from brstack.model.runs import Run

_F, _T = BranchFilter, BranchType
_Stack = tuple[Branch, ...]
_INTERRUPTIONS = {_T.IRQ, _T.SERROR, _T.FAULT_ALGN, _T.FAULT_DATA, _T.FAULT_INST}
# On POWER a conditional branch's type does not tell all of its kinds.
_MAY_ALSO_BE = {_T.COND: _F.IND_JMP, _T.COND_CALL: _F.CALL | _F.IND_CALL}


class Checker:
    """Finds the faults in one recording of a workload, each as a line of text.

    `wanted` is the recording's filter, and must name its privilege levels. Types are checked if it
    has `save_type`. `is_raw` says that the samples are as a driver gave them. One may then be taken
    in the kernel though its stack is the user's, as happens whenever an interrupt comes late.
    """

    def __init__(self, workload: Workload, wanted: BranchFilter, is_raw: bool = False) -> None:
        self._workload, self._wanted, self._is_raw = workload, wanted, is_raw
        self._known = {(each.source, each.target): each for each in workload.round}
        self._kinds = _F.ANY_CALL if _F.STACK in wanted else wanted & KINDS
        # The workloads have no transactions.
        in_none = wanted & (_F.IN_TX | _F.ABORT_TX)
        self._expected = [] if in_none else list(filter(self._selects, workload.round))
        in_user = [each for each in self._expected if KERNEL not in each[:2]]
        self._successors = dict(pairwise(in_user + in_user[:1]))

    def faults(self, runs: Iterable[Run], period: int | None) -> list[str]:
        """With a `period`, the recorder promises a sample after exactly so many branches."""
        samples = [(run.ip >> 63, _whole_entries(run.branches)) for run in runs]
        count, stacks = len(samples), [stack for _, stack in samples]
        in_user = [index for index, (in_kernel, _) in enumerate(samples) if not in_kernel]
        only_user = _F.K not in self._wanted
        # Up to the first sample in the workload, a driver's buffer may hold another program's past.
        early = in_user[0] + 1 if self._is_raw and only_user and len(in_user) > 1 else 0
        faults = self._faults_in(set(stacks[early:]))
        if stale := self._faults_in(set(stacks[:early])) - faults:
            faults.add(f"stale: only the first stacks are wrong ({min(stale)})")
        if only_user and not self._is_raw and len(in_user) < count:
            faults.add("leaks: a sample has a kernel address")
        entries = _taken_entries(set(stacks))
        seen = {found for entry in entries for found in self._matches(entry)}
        faults.update(f"drops: no {self._name(*each[:2])}" for each in set(self._expected) - seen)
        if _F.K in self._wanted and not any(e.source >> 63 and e.target >> 63 for e in entries):
            faults.add("drops: no branch within the kernel")
        if period and _F.K not in self._wanted:
            taken = sum(KERNEL not in each[:2] for each in self._workload.round)
            due = (taken * self._workload.loops - 1) // period
            if count - due not in (0, 1):
                faults.add(f"miscounts: {count} samples, where {due} were due")
        return sorted(faults)

    def _faults_in(self, stacks: set[_Stack]) -> set[str]:
        return {
            *chain.from_iterable(map(self._entry_faults, _taken_entries(stacks))),
            *chain.from_iterable(map(self._stack_faults, stacks)),
        }

    def _selects(self, known: Known) -> bool:
        levels = _F.K if known.target == KERNEL else _F.U
        if known.source == KERNEL:
            levels |= _F.K
        return bool(known.kinds & self._kinds) and levels in self._wanted

    def _matches(self, entry: Branch) -> list[Known]:
        source, target = (KERNEL if address >> 63 else address for address in entry[:2])
        if source == 0 and _F.U not in self._wanted:  # as arm64 hides a user address
            return [k for k in self._workload.round if k.target == target and entry.type in k.types]
        known = self._known.get((source, target))
        return [known] if known else []

    def _entry_faults(self, entry: Branch) -> Iterator[str]:
        wanted, name = self._wanted, self._name(entry.source, entry.target)
        from_kernel, to_kernel = entry.source >> 63, entry.target >> 63
        matches = self._matches(entry)
        if (from_kernel or to_kernel) and _F.K not in wanted:
            yield f"leaks: {name} has a kernel address"
        elif entry.target and not to_kernel and _F.U not in wanted:
            yield f"leaks: {name} lands in user code"
        elif from_kernel or to_kernel:
            # An interrupt can come at any instruction, and so can a return from one.
            is_chance = entry.type in (_INTERRUPTIONS if to_kernel else {_T.ERET})
            if matches and not is_chance and self._is_mislabelled(entry, matches[0]):
                yield f"mislabels: {name} is {entry.type.name}, not {matches[0].types[0].name}"
            elif entry.type and not self._may_pass(entry.type):
                yield f"leaks: {name} is {entry.type.name}"
        elif not matches:
            yield f"invents: {name} is no branch of the workload"
        elif matches[0] not in self._expected:
            yield f"leaks: {name} is {matches[0].types[0].name}"
        elif self._is_mislabelled(entry, matches[0]):
            yield f"mislabels: {name} is {entry.type.name}, not {matches[0].types[0].name}"
        level = Privilege.KERNEL if to_kernel else Privilege.USER
        if _F.PRIV in wanted and entry.target and entry.privilege != level:
            yield f"mislabels: {name} has privilege {entry.privilege.name}"
        if _F.NO_FLAGS in wanted and (entry.predicted or entry.mispredicted):
            yield f"leaks: {name} has a prediction"
        if _F.NO_CYCLES in wanted and entry.cycles:
            yield f"leaks: {name} has cycles"

    def _is_mislabelled(self, entry: Branch, known: Known) -> bool:
        return _F.SAVE_TYPE in self._wanted and entry.type not in known.types

    def _may_pass(self, found: BranchType) -> bool:
        return bool((kinds_of(found) | _MAY_ALSO_BE.get(found, 0)) & self._kinds)

    def _stack_faults(self, stack: _Stack) -> Iterator[str]:
        known = [self._known.get(entry[:2]) for entry in stack if _was_taken(entry)]
        if _F.STACK in self._wanted:
            # Calls are two deep, and the outer is the round's first branch.
            outer = self._workload.round[0]
            if len(known) > 2 or outer in known[1:] or (len(known) == 2 and known[0] != outer):
                yield "leaks: a call stack holds a call that has returned"
            return
        for earlier, later in pairwise(known):
            due = self._successors.get(earlier) if earlier else None
            if due and later in self._successors and later != due:
                yield f"drops: {self._name(*due[:2])} is missing from a stack"

    def _name(self, source: int, target: int) -> str:
        return f"{self._place(source)} -> {self._place(target)}"

    def _place(self, address: int) -> str:
        for name, span in self._workload.functions.items():
            if address in span:
                return f"{name}+{address - span.start:#x}"
        return "kernel" if address >> 63 else f"{address:#x}"


def _whole_entries(stack: _Stack) -> _Stack:
    """POWER keeps an indirect branch in two slots, so the oldest may have lost its source."""
    return stack[1:] if stack and not stack[0].source and not stack[0].target >> 63 else stack


def _taken_entries(stacks: set[_Stack]) -> set[Branch]:
    return set(filter(_was_taken, set().union(*stacks)))


def _was_taken(entry: Branch) -> bool:
    return entry.speculation != Speculation.SPEC_WRONG_PATH and not entry.not_taken
