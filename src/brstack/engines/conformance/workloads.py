"""Builds the workloads: static programs that repeat one known round of branches."""

import re
from collections.abc import Callable
from typing import NamedTuple

from brstack.arch.processors import Processor
from brstack.engines.conformance.encodings import (
    Direct,
    MachineCode,
    PowerEncoder,
    Register,
    encoder_for,
)
from brstack.formats.elf_writer import CODE_ADDRESS, DATA_ADDRESS, elf_file
from brstack.model.branch import BranchType
from brstack.model.errors import UnsupportedError, UsageError
from brstack.model.filters import BranchFilter

WORKLOADS = {
    "branches": "every kind of branch in user code",
    "calls": "direct and indirect calls, and their returns",
    "conditions": "conditional branches, taken and not",
    "power": "POWER's conditional and indirect calls",
    "syscalls": "a call of getppid",
    "traps": "an instruction that the kernel emulates",
    "faults": "a page fault",
}
MOST_LOOPS = 2_000_000_000
# Stands for any address in the kernel.
KERNEL = -1

_T = BranchType
_DONT_NEED = 4


class Known(NamedTuple):
    """A branch of the workload. `types` has several where processors name it differently."""

    source: int
    target: int
    types: tuple[BranchType, ...]
    kinds: BranchFilter


class Workload(NamedTuple):
    """`round` is in the order of execution, and ends with the branch that begins the next."""

    program: bytes
    round: tuple[Known, ...]
    loops: int
    functions: dict[str, range]


def build(name: str, target: Processor, loops: int) -> Workload:
    if name not in WORKLOADS:
        raise UsageError(f"unknown workload {name!r}; the workloads are {', '.join(WORKLOADS)}")
    if not 0 < loops <= MOST_LOOPS:
        raise UsageError(f"the number of loops must be from 1 to {MOST_LOOPS}, not {loops}")
    builder = _Builder(target)
    builder.leaves()
    bench = builder.bench(name)
    builder.main(bench, loops)
    code = bytes(builder.code)
    program = elf_file(target, code, builder.functions, bytes(8), builder.entry)
    return Workload(program, tuple(builder.round), loops, builder.functions)


class _Builder:
    """Callees come first, so the only branches to unknown places are short hops forward."""

    def __init__(self, target: Processor) -> None:
        self.code = bytearray()
        self.round: list[Known] = []
        self.functions: dict[str, range] = {}
        self.entry = 0
        self._target, self._encoder = target, encoder_for(target)
        self._leaf_return = self._maybe_return = 0

    @property
    def _here(self) -> int:
        return CODE_ADDRESS + len(self.code)

    def leaves(self) -> None:
        self._leaf_return = self._simple("return")
        self.functions["leaf"] = range(CODE_ADDRESS, self._here)
        if isinstance(self._encoder, PowerEncoder):
            start, self._maybe_return = self._here, self._simple("bclr")
            self.functions["conditional_leaf"] = range(start, self._here)

    def bench(self, name: str) -> int:
        """Returns the address of its last instruction."""
        parts: dict[str, list[Callable[[], None]]] = {
            "branches": [self._calls, self._conditions, self._jumps],
            "calls": [self._calls],
            "conditions": [self._conditions],
            "power": [self._power],
            "syscalls": [lambda: self._system_call(self._target.system_call("getppid"))],
            "traps": [self._trap],
            "faults": [self._fault],
        }
        parts["branches"] += [self._power] if isinstance(self._encoder, PowerEncoder) else []
        start = self._here
        self._simple("save_link")
        for part in parts[name]:
            part()
        self._simple("restore_link")
        last = self._simple("return")
        self.functions[f"{re.sub('e?s$', '', name)}_bench"] = range(start, self._here)
        return last

    def main(self, bench_return: int, loops: int) -> None:
        *_, bench = self.functions.values()
        self.entry = self._here
        self._load(Register.COUNTER, loops)
        top, inside = self._here, self.round
        self.round = []
        self._know(self._direct("call", bench.start), bench.start, _T.CALL, "any_call,call")
        self.round += inside
        self._know(bench_return, self._here, _T.RET, "any_ret")
        self._know(self._direct("loop", top), top, _T.COND, "cond")
        self._load(Register.FIRST, 0)
        self._load(Register.NUMBER, self._target.system_call("exit_group"))
        self._simple("system_call")
        self.functions["_start"] = range(self.entry, self._here)

    def _calls(self) -> None:
        self._know_call(self._direct("call", CODE_ADDRESS), _T.CALL, "call")
        self._load(Register.POINTER, CODE_ADDRESS)
        self._know_call(self._simple("indirect_call"), _T.IND_CALL, "ind_call")

    def _conditions(self) -> None:
        self._hop("not_taken")
        self._know(self._hop("taken"), self._here, _T.COND, "cond")

    def _jumps(self) -> None:
        self._know(self._hop("jump"), self._here, _T.UNCOND, "any")
        parts = self._encoder.load(Register.POINTER, 0), *self._encoder.simple("indirect_jump")
        self._load(Register.POINTER, self._here + len(b"".join(parts)) + self._nop_size)
        source = self._simple("indirect_jump")
        self._simple("nop")
        self._know(source, self._here, _T.IND, "ind_jmp")

    def _power(self) -> None:
        encoder = self._encoder
        if not isinstance(encoder, PowerEncoder):
            raise UnsupportedError(f"{self._target.machine} has no conditional calls")
        distance = CODE_ADDRESS - self._here - len(encoder.bcl(0).before)
        self._know_call(self._emit(encoder.bcl(distance)), _T.COND_CALL, "call,cond")
        for instruction in "bcctrl", "bclrl":
            self._load(Register.POINTER, CODE_ADDRESS)
            self._know_call(self._simple(instruction), _T.COND_CALL, "ind_call,cond")
        callee = self.functions["conditional_leaf"].start
        self._know(self._direct("call", callee), callee, _T.CALL, "any_call,call")
        self._know(self._maybe_return, self._here, _T.COND_RET, "any_ret,cond")

    def _system_call(self, number: int) -> None:
        self._load(Register.NUMBER, number)
        self._know_visit(self._simple("system_call"), _T.SYSCALL, self._here)

    def _trap(self) -> None:
        if "trap" not in self._encoder.plain:
            raise UnsupportedError(
                f"no {self._target.machine} instruction always traps; see `faults`"
            )
        self._know_visit(self._simple("trap"), _T.IRQ, self._here)

    def _fault(self) -> None:
        arguments = Register.FIRST, Register.SECOND, Register.THIRD
        for register, value in zip(arguments, (DATA_ADDRESS, 1, _DONT_NEED), strict=True):
            self._load(register, value)
        self._system_call(self._target.system_call("madvise"))
        self._load(Register.POINTER, DATA_ADDRESS)
        store = self._simple("store")
        self._know_visit(
            store, _T.FAULT_DATA if self._target.machine == "aarch64" else _T.IRQ, store
        )

    def _know(self, source: int, target: int, found: BranchType, kinds: str) -> None:
        self.round.append(Known(source, target, (found,), BranchFilter.parse(f"any,{kinds}")))

    def _know_call(self, source: int, found: BranchType, kinds: str) -> None:
        self._know(source, CODE_ADDRESS, found, f"any_call,{kinds}")
        self._know(self._leaf_return, self._here, _T.RET, "any_ret")

    def _know_visit(self, source: int, found: BranchType, resumed: int) -> None:
        """A trip into the kernel and back. Linux may return from a system call in either way."""
        self._know(source, KERNEL, found, "any_call")
        may_sysret = found == _T.SYSCALL and self._target.machine != "aarch64"
        returns = (_T.SYSRET, _T.ERET) if may_sysret else (_T.ERET,)
        self.round.append(Known(KERNEL, resumed, returns, BranchFilter.parse("any,any_ret")))

    @property
    def _nop_size(self) -> int:
        return len(self._encoder.simple("nop").last)

    def _hop(self, kind: Direct) -> int:
        """Branches over a nop."""
        size = len(self._encoder.direct(kind, 0).last)
        source = self._emit(self._encoder.direct(kind, size + self._nop_size))
        self._simple("nop")
        return source

    def _direct(self, kind: Direct, target: int) -> int:
        source = self._here + len(self._encoder.direct(kind, 0).before)
        return self._emit(self._encoder.direct(kind, target - source))

    def _simple(self, name: str) -> int:
        return self._emit(self._encoder.simple(name))

    def _load(self, register: Register, value: int) -> None:
        self.code += self._encoder.load(register, value)

    def _emit(self, code: MachineCode) -> int:
        """Returns the address of the last instruction."""
        self.code += code.before + code.last
        return self._here - len(code.last)
