"""Works out what each span does to a call stack, as flat arrays for call_stack.py."""

import struct
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from brstack.execution.span import Span
from brstack.model.branch import CALLS, INTERRUPTIONS, RETURNS, Branch, BranchType
from brstack.symbols.image import Image
from brstack.symbols.space import Space
from brstack.symbols.spellings import spellings

_PLACE = struct.Struct("=6Q16x")
_EFFECT = struct.Struct("=4Q")
# An interruption's site lies this far before the instruction that it resumes at, like a call's.
SITE_OFFSET = 4


class Action(IntEnum):
    """What the branch that ends a span means to a call stack."""

    NONE = 0
    JUMP = 1
    INDIRECT_JUMP = 2
    CALL = 3
    INTERRUPT = 4
    RETURN = 5


_T = BranchType
_ACTIONS = {
    **dict.fromkeys((_T.COND, _T.UNCOND), Action.JUMP),
    # A software interrupt has no type of its own.
    **dict.fromkeys((*CALLS, _T.SYSCALL, _T.UNKNOWN), Action.CALL),
    **dict.fromkeys(INTERRUPTIONS, Action.INTERRUPT),
    **dict.fromkeys((*RETURNS, _T.SYSRET, _T.ERET), Action.RETURN),
}


def action_of(kind: BranchType | None) -> Action:
    return Action.NONE if kind is None else _ACTIONS.get(kind, Action.INDIRECT_JUMP)


@cache
def _action_of_flags(flags: int) -> Action:
    return action_of(Branch(0, 0, flags).type)


class Label(NamedTuple):
    """What a frame is called. Code without a symbol is named by the address that entered it."""

    binary: str
    name: str


class StackEffects:
    """Each span's effect on a call stack, and the function that its branch lands in.

    It numbers functions and labels as it meets them. `wanted` picks out a function by any name.
    """

    def __init__(self, spans: list[Span], wanted: str | None = None) -> None:
        self.labels: list[Label] = []
        # Where each label was first met: an image and an offset in its file, or else an address.
        self.label_places: list[tuple[Image | None, int]] = []
        # For each label, whether its function is wanted.
        self.wanted_labels = bytearray()
        self.places, self.effects = bytearray(), bytearray()
        self.has_seen_wanted = False
        self._spans = spans
        self._wanted = (wanted or "").encode(errors="surrogateescape")
        self._places: dict[tuple[Image | None, int], int] = {}
        self._functions: dict[tuple[Image | None, int], tuple[int, bool]] = {}
        self._labels: dict[tuple[Image | None, int, bytes], int] = {}

    def catch_up(self) -> None:
        """Makes an effect for each new span."""
        for span in self._spans[len(self.effects) // _EFFECT.size :]:
            action, site, place = Action.NONE, 0, 0
            if branch := span.branch:
                action, site = _action_of_flags(branch.flags), branch.source
                place = self.place(span.space, branch.target)
                if action == Action.INTERRUPT:
                    site = (site - SITE_OFFSET) % 2**64
                elif action == Action.CALL and branch.target == span.end and not span.error:
                    action = Action.JUMP  # it only fetches its own address
            self.effects += _EFFECT.pack(len(span.sizes), action, site, place)

    def place(self, space: Space, address: int) -> int:
        region = space.find(address)
        image = region.image if region else None
        number = self._places.setdefault((image, address), len(self._places))
        if number * _PLACE.size < len(self.places):
            return number
        symbol, name, is_entry, shown = 0, b"", False, address
        if region and image:
            offset, symbols = region.file_offset(address), image.symbols
            if symbol := symbols.find(offset):
                symbol = symbols.whole(symbol)
                name, is_entry = symbols.name(symbol), symbols.start(symbol) == offset
            else:
                shown = image.address_of(offset) or offset
        if (image, symbol) not in self._functions:
            self._functions[image, symbol] = len(self._functions), self._wants(image, symbol)
        function, is_wanted = self._functions[image, symbol]
        text = name or b"%#x" % shown
        label = self._labels.setdefault((image, symbol, text), len(self.labels))
        if label == len(self.labels):
            binary = space.dso(address).rpartition(b"/")[2]
            self.labels.append(Label(binary.decode(), text.decode()))
            self.wanted_labels.append(is_wanted)
            self.label_places.append((image, region.file_offset(address) if region else address))
        self.has_seen_wanted |= is_wanted
        self.places += _PLACE.pack(address, function, label, is_entry, bool(name), is_wanted)
        return number

    def _wants(self, image: Image | None, symbol: int) -> bool:
        if not (image and symbol and self._wanted):
            return False
        return any(is_called(name, self._wanted) for name in spellings(image.symbols, symbol))


def is_called(name: bytes, wanted: bytes) -> bool:
    """The compiler's copies, such as `f.constprop.0`, count. A PLT stub does not."""
    rest = name.removeprefix(wanted)
    return rest != name and rest[:1] in b"(." and not rest.endswith(b"@plt")
