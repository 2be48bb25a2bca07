"""Numbers the functions that the page mentions, so that it holds each name once and can link it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from brstack.outputs.html.short_names import brief_name, last_word, short_names
from brstack.profile.functions import Function, FunctionProfile
from brstack.util.numbering import Numbering
from brstack.util.text import printable

# A function's number, and an address in hexadecimal, since JavaScript's numbers are too small.
Place = tuple[int, str]


class Entry(NamedTuple):
    """One function, as the page's scripts know it.

    Its links are made of `binary`, `word` and `start`, which no recording changes. `brief` and
    `whole` are empty if the same as `name`. `obstacle` numbers the reason why it has no listing.
    """

    name: str
    brief: str
    binary: int
    word: str
    start: str
    size: int
    whole: str
    calls: int
    obstacle: int


class Directory:
    """Hands out numbers while the page's parts are made, and then names them all together."""

    def __init__(self, functions: FunctionProfile) -> None:
        self.functions = functions
        self.number: Numbering[Function] = Numbering()
        self._places: dict[tuple[int, int], Place] = {}

    def place(self, binary: int, offset: int) -> Place:
        if (binary, offset) not in self._places:
            number = self.number(self.functions.at(binary, offset))
            self._places[binary, offset] = number, f"{self.functions.address(binary, offset):x}"
        return self._places[binary, offset]

    def binaries(self) -> list[str]:
        """Their names. Different builds that share one get their build ids."""
        symbolizer = self.functions.symbolizer
        builds = [
            (symbolizer.dso(number), binary.build_id[:4].hex() or printable(binary.path))
            for number, binary in enumerate(symbolizer.binaries)
        ]
        namesakes = Counter(name for name, _ in set(builds))
        return [f"{name} ({build})" if namesakes[name] > 1 else name for name, build in builds]

    def entries(self, obstacle: Callable[[Function], int]) -> list[Entry]:
        wholes = self._whole_names()
        short = short_names(wholes.values())
        namesakes = Counter((each.binary, short[whole]) for each, whole in wholes.items())
        calls = {stats.function: stats.calls for stats in self.functions.hottest}
        entries = []
        for function in self.number.values:
            binary, _, start, end = function
            whole, address = wholes[function], f"{self.functions.address(binary, start):x}"
            name = short[whole] + f" @{address}" * (namesakes[binary, short[whole]] > 1)
            word = last_word(self.functions.name(function))
            whole = "" if short[whole] == whole else whole
            facts = calls.get(function, 0), obstacle(function)
            brief = brief_name(name, word)
            names = name, "" if brief == name else brief
            entries.append(Entry(*names, binary, word, address, end - start, whole, *facts))
        return entries

    def _whole_names(self) -> dict[Function, str]:
        """Overloads get their parameters."""
        names = {function: self.functions.name(function) for function in self.number.values}
        namesakes: defaultdict[tuple[int, str], list[Function]] = defaultdict(list)
        for function, name in names.items():
            namesakes[function.binary, name].append(function)
        for group in namesakes.values():
            if len(group) > 1 and all(function.symbol for function in group):
                names |= {each: self.functions.symbolizer.signature(*each[:2]) for each in group}
        return names
