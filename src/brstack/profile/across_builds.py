"""Matches the functions of two exact profiles by name, so that their builds may differ."""

import re
from collections import Counter
from collections.abc import Collection, Hashable

from brstack.profile.functions import Function, FunctionProfile
from brstack.profile.selection import Only
from brstack.symbols.generated_image import JitImage

# A compiler's copies of a function, which come and go, and are numbered anew, from build to build.
_COPY = re.compile(r"(?:\.(?:constprop|isra|part|lto_priv|llvm|__uniq|specialized)\.\d+)+$")


class ByName:
    """Names functions alike in two profiles. `dsos` gives the binary that last had each name.

    Overloads, copies and static functions of one name count as one. Code with no name is told apart
    only in the binaries that are `shared`.
    """

    def __init__(self, shared: Collection[Hashable], only: Only) -> None:
        self.dsos: dict[str, str] = {}
        self._shared, self._only = shared, only

    def __call__(self, functions: FunctionProfile, costs: Counter[Function]) -> Counter[str]:
        symbolizer, totals = functions.symbolizer, Counter[str]()
        for function, cost in costs.items():
            binary = function.binary
            if not self._only.wants(symbolizer, binary, function.symbol):
                continue
            is_generated = isinstance(symbolizer.image(binary), JitImage)
            dso = "[generated]" if is_generated else symbolizer.dso(binary)
            if function.symbol:
                name = _COPY.sub("", functions.name(function))
            elif function.end and symbolizer.binaries[binary].identity in self._shared:
                name = f"[{dso} {functions.name(function)}]"
            else:
                name = f"[{dso.strip('[]')}]"
            totals[name] += cost
            self.dsos[name] = dso
        return totals
