"""The code that a trace passes through, arranged so that its branches alone give every count.

Code falls through from block to block until a jump, call or return. A block's `rest` is the
number of instructions from its start to that end. So a branch skips the rest after its source,
and adds the rest at its target, whatever came before it. In the same way, a block ran as often as
branches entered it or the blocks before it, less those that left on the way.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from brstack.execution.costs.functions import Functions
from brstack.execution.span import ALWAYS_TAKEN
from brstack.execution.stack_effects import Action, action_of
from brstack.model.binary import UNKNOWN
from brstack.model.branch import Branch, BranchType
from brstack.model.events import Code, Event
from brstack.symbols.blocks import ProcessImage, ProcessImages, pages_in, pages_of
from brstack.symbols.image import Image

# In place of a branch's type: a run begins at the target, or ends before the source.
BEGINS, ENDS = 1, 2
# Beside a type: the branch has no one target.
ANYWHERE = 4
# stack.pxd's Sums, up to its `cost`.
SUMS = struct.Struct("=QQQq16x")
# A source, a target, the flags, and the number of the address space that they are in.
Key = tuple[int, int, int, int]


class Move(IntEnum):
    """What a branch means to the open calls."""

    NONE = 0
    CALL = 1
    RETURN = 2
    # To another function: a tail call, or the way back from one.
    JUMP = 3
    # An indirect jump into the middle of another function, as longjmp and exceptions make.
    UNWIND = 4
    # From a stub to the function that it stands for.
    FORWARD = 5
    INTERRUPT = 6
    # The two ends of a gap.
    STOP = 7
    START = 8
    # No branch: a partial stack's pending cost.
    CHARGE = 9


class Landing(IntEnum):
    """Where in its function a branch's target lies."""

    MIDDLE = 0
    ENTRY = 1
    UNKNOWN = 2


_MOVES = {Action.CALL: Move.CALL, Action.RETURN: Move.RETURN, Action.INTERRUPT: Move.INTERRUPT}


class Block:
    """Some instructions of an image, and the block that they fall through to.

    One with no instructions ends the line. A flow that is left there means the `flaw`.
    """

    __slots__ = (
        "flaw",
        "flow",
        "following",
        "function",
        "image",
        "offset",
        "rest",
        "size",
        "sizes",
    )

    def __init__(self, image: Image, offset: int, sizes: bytes, following: "Block | None") -> None:
        self.image, self.offset, self.sizes, self.following = image, offset, sizes, following
        self.rest: int = len(sizes) + (following.rest if following else 0)
        # In bytes, to the end of the line.
        self.size: int = sum(sizes) + (following.size if following else 0)
        self.flow = 0
        self.flaw = ""
        self.function: _Function | None = None


class _Function(NamedTuple):
    number: int
    landing: Landing
    forwards: bool


class Edge(NamedTuple):
    """A branch between two blocks. Had it not been taken, `skipped` would have run."""

    source: Block | None
    skipped: Block | None
    target: Block | None
    flags: int
    # Where a call returns to.
    back: Block | None = None


class Resolved(NamedTuple):
    """The fields of stack.pxd's Known."""

    edge: int
    skipped: int
    added: int
    move: Move
    function: int = 0
    landing: Landing = Landing.MIDDLE
    size: int = 0
    back: int = 0


class Flow:
    """Numbers the edges of a trace, so that processes which run the same files share them.

    `sums` holds stack.pxd's Sums for each of the `edges`.
    """

    def __init__(self, images: ProcessImages) -> None:
        self.images = images
        self.edges: list[Edge] = []
        self.sums = bytearray()
        # Rises when nothing that `resolve` has said can be trusted any more.
        self.generation = 0
        self.functions = cache(Functions)
        self._unknown = images.spaces.images[UNKNOWN]
        self._numbers: dict[Edge, int] = {}
        self.function_numbers: dict[tuple[Image, int | None], int] = {}
        self._blocks: dict[tuple[Image, int, bytes, Block | None], Block] = {}
        # Code that is as its file has it, by offset; and the rest, by process and address.
        self._filed: dict[Image, dict[int, Block] | None] = {}
        self._own: defaultdict[int, dict[int, Block]] = defaultdict(dict)
        self._by_page: defaultdict[int, dict[int, list[tuple[int, int, Key]]]] = defaultdict(dict)
        self._changes_seen: dict[int, int] = {}

    def apply(self, event: Event) -> None:
        self.images.apply(event)
        if isinstance(event, Code):
            space, at = self.images.spaces.of(event.pid), event.address
            while at < min(event.address + len(event.data), 2**64):
                _, last, region = space.extent(at)
                if region:
                    self.generation += bool(self._filed.get(region.image))
                    self._filed[region.image] = None
                at = last + 1

    def outdated(self, table: ProcessImage) -> list[Key]:
        """The branches whose code has changed in this process since the last call."""
        seen = self._changes_seen.get(table.key, 0)
        if seen == len(table.changes):
            return []
        self._changes_seen[table.key] = len(table.changes)
        self._own.pop(table.key, None)
        by_page, keys = self._by_page[table.key], []
        for low, high in table.changes[seen:]:
            for page in pages_in(by_page, pages_of(low, high)):
                keys += [key for start, end, key in by_page[page] if start < high and low < end]
                by_page[page] = [
                    each for each in by_page[page] if each[0] >= high or low >= each[1]
                ]
        return keys

    def resolve(self, table: ProcessImage, key: Key) -> Resolved:
        source, target, flags, _ = key
        left = skipped = self._block(table, source, key)
        origin = self._function(left)
        if flags == BEGINS:
            edge = self._number(Edge(None, None, left, flags))
            return Resolved(edge, 0, left.rest, Move.START, origin.number, origin.landing)
        if flags == ENDS:
            return Resolved(self._number(Edge(None, left, None, flags)), left.rest, 0, Move.STOP)
        action, back, size = action_of(type_of(flags)), None, 0
        if action != Action.INTERRUPT and left.following:
            after = (source + left.sizes[0]) % 2**64
            skipped = left.following if len(left.sizes) == 1 else self._block(table, after, key)
            if action == Action.CALL and target == after:
                action = Action.JUMP  # it only fetches its own address
            elif action == Action.CALL:
                back, size = self._block(table, after, key), left.sizes[0]
        if flags & ANYWHERE:
            edge = self._number(Edge(left, skipped, None, flags))
            return Resolved(edge, skipped.rest, 0, _MOVES.get(action, Move.NONE))
        block = self._block(table, target, key)
        number, landing, _ = self._function(block)
        if action in _MOVES:
            move = _MOVES[action]
        elif origin.number == number:
            move = Move.NONE
        elif origin.forwards:
            move = Move.FORWARD
        else:
            unwinds = action == Action.INDIRECT_JUMP and landing != Landing.ENTRY
            move = Move.UNWIND if unwinds else Move.JUMP
        edge = self._number(Edge(left, skipped, block, flags, back))
        rest = back.rest if back else 0
        return Resolved(edge, skipped.rest, block.rest, move, number, landing, size, rest)

    def joined(self, call: int, forward: int) -> int:
        """The edge from a call's site to where its stub went."""
        return self._number(self.edges[call]._replace(target=self.edges[forward].target))

    def counted_blocks(self) -> Iterator[Block]:
        """Once all is counted: the blocks that ran, with their `flow`. They may overlap."""
        sums = SUMS.iter_unpack(self.sums)
        for edge, (count, _, returns, _) in zip(self.edges, sums, strict=True):
            if edge.back:
                edge.back.flow += returns
            if edge.skipped:
                edge.skipped.flow -= count
            if edge.target:
                edge.target.flow += count
        for block in sorted(self._blocks.values(), key=attrgetter("rest"), reverse=True):
            if block.flow:
                if block.following:
                    block.following.flow += block.flow
                yield block

    def _number(self, edge: Edge) -> int:
        number = self._numbers.setdefault(edge, len(self.edges))
        if number == len(self.edges):
            self.edges.append(edge)
            self.sums += bytes(SUMS.size)
        return number

    def _function(self, block: Block) -> _Function:
        if block.function is None:
            functions, numbers = self.functions(block.image), self.function_numbers
            found = functions.at(block.offset)
            if found.start is None:
                landing = Landing.UNKNOWN
            else:
                is_entry = found.is_stub or found.start == block.offset
                landing = Landing.ENTRY if is_entry else Landing.MIDDLE
            number = numbers.setdefault((block.image, found.start), len(numbers) + 1)
            block.function = _Function(number, landing, functions.forwards(found))
        return block.function

    def _block(self, table: ProcessImage, address: int, key: Key) -> Block:
        """The block at an address. The key is kept for when that code changes."""
        region = table.space.find(address)
        image, base = (region.image, region.base) if region else (self._unknown, 0)
        if image not in self._filed:
            self._filed[image] = {} if image.elf else None
        if (filed := self._filed[image]) is not None:
            return filed.get((address - base) % 2**64) or self._walk(
                table, address, image, base, filed, base
            )
        own, by_page = self._own[table.key], self._by_page[table.key]
        block = own.get(address) or self._walk(table, address, image, base, own, 0)
        end = address + block.size + table.decoder.longest_instruction
        for page in pages_of(address, end):
            by_page.setdefault(page, []).append((address, end, key))
        return block

    def _walk(
        self,
        table: ProcessImage,
        address: int,
        image: Image,
        base: int,
        known: dict[int, Block],
        known_base: int,
    ) -> Block:
        """Decodes to the end of the line, or to a block that is `known`, and adds to those."""
        path = []
        while not (block := known.get((address - known_base) % 2**64)):
            decoded = table.block(address)
            if decoded is None:
                block = self._interned(image, (address - base) % 2**64, b"", None)
                block.flaw = block.flaw or table.explain(address)
                break
            path.append((address, decoded.sizes))
            address = decoded.end
            if decoded.type in ALWAYS_TAKEN and decoded.target != address:
                block = self._interned(image, (address - base) % 2**64, b"", None)
                break
        for address, sizes in reversed(path):
            block = self._interned(image, (address - base) % 2**64, sizes, block)
            known[(address - known_base) % 2**64] = block
        return block

    def _interned(self, image: Image, offset: int, sizes: bytes, following: Block | None) -> Block:
        key = image, offset, sizes, following
        block = self._blocks.get(key)
        if block is None:
            block = self._blocks[key] = Block(*key)
        return block


@cache
def type_of(flags: int) -> BranchType:
    return Branch(0, 0, flags).type
