"""The names of the functions that ran, which a count keeps for when its binaries are gone."""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from brstack.model.binary import Binary
from brstack.profile.counts import FunctionNames, Profile
from brstack.symbols.image import Image
from brstack.symbols.images import Images
from brstack.symbols.options import SymbolOptions
from brstack.symbols.table import GLOBAL, SYMBOL_COLUMNS, SymbolTable
from brstack.util.rows import VALUE, Rows


def names_in(profile: Profile, images: Images) -> FunctionNames:
    """Looks up the function in which each of a new count's ranges starts. Those are in order."""
    assert profile.executed is not None
    numbers, starts = profile.executed["binary"].words, profile.executed["start"].data
    names: FunctionNames = {}
    for number, binary in enumerate(profile.binaries):
        own = starts[8 * bisect_left(numbers, number) : 8 * bisect_right(numbers, number)]
        if not own:
            continue
        table = images[binary].symbols
        found = table.find_all(Rows(VALUE, own))
        symbols = {table.outermost(symbol) for (symbol,) in found.summing() if symbol}
        if symbols:
            names[binary.identity] = {
                table.start(each): (table.end(each) - table.start(each), table.mangled(each))
                for each in symbols
            }
    return names


class ProfileImages(Images):
    """A profile's images. One whose files lack a function that the count named gets those names."""

    def __init__(self, profile: Profile, options: SymbolOptions) -> None:
        super().__init__(options, embedded=profile.embedded)
        self._unchecked = dict(profile.names or {})

    def __getitem__(self, binary: Binary) -> Image:
        image = super().__getitem__(binary)
        functions = self._unchecked.pop(binary.identity, None)
        if functions and 0 in image.symbols.find_all(Rows.of(functions)).words:
            image.symbols = _table(functions, image)
        return image


def _table(functions: dict[int, tuple[int, bytes]], image: Image) -> SymbolTable:
    names = [name + b"\0" for _, name in functions.values()]
    places = accumulate(map(len, names), initial=0)
    rows = zip(functions.items(), places, strict=False)
    words = (word for (start, (size, _)), at in rows for word in (start, size, at, GLOBAL))
    return SymbolTable(Rows.of(words, SYMBOL_COLUMNS), bytes, [b"".join(names)], image.format_name)
