"""Writes a trace's costs in Callgrind's format, for callgrind_annotate and KCachegrind."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from brstack import __version__
from brstack.execution.costs.functions import Function, Functions
from brstack.execution.costs.result import BinaryCosts, Costs
from brstack.model.binary import Binary
from brstack.model.description import Description
from brstack.symbols.images import Images
from brstack.util.text import printable

_UNKNOWN = "???"


class _Position(NamedTuple):
    """`text` is the address and the line, with which a line of costs begins."""

    file: str
    text: str


class _Names:
    """Gives each name once, and then its number. So no name is ever taken for a number."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def __call__(self, name: str) -> str:
        if name in self._numbers:
            return f"({self._numbers[name]})"
        self._numbers[name] = len(self._numbers) + 1
        return f"({len(self._numbers)}) {printable(name).strip() or _UNKNOWN}"


class CallgrindWriter:
    """As in Callgrind, a PLT stub's instructions are charged to the site that called it."""

    def __init__(self, costs: Costs, images: Images) -> None:
        self.instructions = 0
        self._costs = costs
        self._functions: Callable[[Binary], Functions] = cache(lambda key: Functions(images[key]))
        self._objects, self._files, self._names = _Names(), _Names(), _Names()
        self._file = ""
        self._identify = cache(self._file_and_name)

    def write(self, write: Callable[[bytes], object], description: Description) -> None:
        parts = dict(sorted(self._costs.binaries.items()))
        self.instructions = sum((+part.instructions).total() for part in parts.values())
        header = (
            f"# callgrind format\nversion: 1\ncreator: brstack {__version__}\n"
            f"cmd: {printable(shlex.join(description.command_line))}\n"
            f"positions: instr line\nevents: Ir\nsummary: {self.instructions}\n"
        )
        write(header.encode())
        own = self._own_costs(parts)
        for binary, part in parts.items():
            write(f"\nob={self._objects(binary.path)}\n".encode())
            for lines in self._binary(binary, part, own[binary]):
                write("".join(lines).encode())
        write(f"\ntotals: {self.instructions}\n".encode())

    def _own_costs(self, parts: dict[Binary, BinaryCosts]) -> dict[Binary, Counter[int]]:
        own: dict[Binary, Counter[int]] = {binary: Counter() for binary in parts}
        charged: Counter[Binary] = Counter()
        for binary, part in parts.items():
            for (site, callee, entry), cost in part.inclusive.items():
                if self._functions(callee).at(entry).is_stub:
                    own[binary][site] += cost
                    charged[callee] += cost
        for binary, part in parts.items():
            functions = self._functions(binary)
            for offset, count in (+part.instructions).items():
                # What remains in a stub ran with no known caller, as at the start of a trace.
                if charged[binary] and functions.at(offset).is_stub:
                    moved = min(count, charged[binary])
                    charged[binary] -= moved
                    count -= moved
                own[binary][offset] += count
        return own

    def _binary(self, binary: Binary, part: BinaryCosts, own: Counter[int]) -> Iterator[list[str]]:
        functions = self._functions(binary)
        calls, jumps = defaultdict(list), defaultdict(list)
        for call in sorted(part.calls):
            if not self._functions(call[1]).at(call[2]).is_stub:
                calls[call[0]].append(call)
        for jump in sorted(part.jumps):
            jumps[jump[0]].append(jump)
        offsets = defaultdict(list)
        for offset in sorted(+own):
            offsets[functions.at(offset)].append(offset)
        for function, inside in offsets.items():
            self._file, name = self._identify(binary, function)
            lines = [f"\nfl={self._files(self._file)}\nfn={self._names(name)}\n"]
            for offset in inside:
                file, here = self._position(binary, offset)
                if file != self._file:
                    lines.append(f"fi={self._files(file)}\n")
                    self._file = file
                lines.append(f"{here} {own[offset]}\n")
                for call in calls.get(offset, ()):
                    lines.append(self._call(binary, call[1], call[2], part.calls[call]))
                    lines.append(f"{here} {max(part.inclusive[call], 0)}\n")
                for jump in jumps.get(offset, ()):
                    if functions.at(jump[1]) == function:
                        executed = part.instructions[offset] * jump[2]
                        lines.append(self._jump(binary, jump[1], part.jumps[jump], executed))
                        lines.append(f"{here}\n")
            yield lines

    def _call(self, caller: Binary, callee: Binary, entry: int, calls: int) -> str:
        file, name = self._identify(callee, self._functions(callee).at(entry))
        text = f"cob={self._objects(callee.path)}\n" if callee != caller else ""
        if file != self._file:
            text += f"cfi={self._files(file)}\n"
        text += f"cfn={self._names(name)}\n"
        # After `calls=0`, readers would take the cost for the caller's own.
        return f"{text}calls={max(calls, 1)} {self._position(callee, entry).text}\n"

    def _jump(self, binary: Binary, target: int, taken: int, executed: int) -> str:
        file, there = self._position(binary, target)
        text = f"jfi={self._files(file)}\n" if file != self._file else ""
        return text + (f"jcnd={taken}/{executed}" if executed else f"jump={taken}") + f" {there}\n"

    def _position(self, binary: Binary, offset: int) -> _Position:
        image = self._functions(binary).image
        found, address = image.line(offset), image.address_of(offset) or offset
        if found is None:
            return _Position(_UNKNOWN, f"{address:#x} 0")
        return _Position(found.file, f"{address:#x} {found.line}")

    def _file_and_name(self, binary: Binary, function: Function) -> tuple[str, str]:
        image = self._functions(binary).image
        if function.start is None:
            return _UNKNOWN, f"[{image.short_name.strip('[]')}]"
        file, position = self._position(binary, function.start)
        if function.symbol:
            return file, image.symbols.name(function.symbol).decode()
        return file, f"{image.short_name}+{position.split()[0]}"
