"""What a trace's sums come to, by binary and offset, so that those of several workers add."""

from collections import Counter, defaultdict

from brstack.execution.costs.flow import SUMS, Flow, type_of
from brstack.model.binary import Binary
from brstack.model.branch import JUMPS, BranchType


class BinaryCosts:
    """One binary's part. Instructions, sources and targets are offsets."""

    def __init__(self) -> None:
        self.instructions: Counter[int] = Counter()
        # By source, target, and whether the jump is conditional.
        self.jumps: Counter[tuple[int, int, bool]] = Counter()
        # By site, and the callee's binary and entry: the calls, and the instructions within them.
        self.calls: Counter[tuple[int, Binary, int]] = Counter()
        self.inclusive: Counter[tuple[int, Binary, int]] = Counter()


class Costs:
    """The instructions and calls of a trace. `flaws` say where its code was not known."""

    def __init__(self) -> None:
        self.binaries: defaultdict[Binary, BinaryCosts] = defaultdict(BinaryCosts)
        self.flaws: list[str] = []

    def add(self, other: "Costs") -> None:
        for binary, part in other.binaries.items():
            for name, counts in vars(part).items():
                getattr(self.binaries[binary], name).update(counts)
        self.flaws += [flaw for flaw in other.flaws if flaw not in self.flaws[:8]]


def costs_of(flow: Flow) -> Costs:
    costs = Costs()
    for block in flow.counted_blocks():
        counts, offset = costs.binaries[block.image.binary].instructions, block.offset
        for size in block.sizes:
            counts[offset] = counts.get(offset, 0) + block.flow
            offset += size
        if not block.sizes:
            where = f"offset {offset:#x} of {block.image.path}"
            costs.flaws.append(block.flaw or f"the code before {where} is not what ran")
    for edge, (count, calls, _, cost) in zip(flow.edges, SUMS.iter_unpack(flow.sums), strict=True):
        source, _, target, flags, _ = edge
        if not source or not target:
            continue
        part = costs.binaries[source.image.binary]
        if calls or cost:
            call = source.offset, target.image.binary, target.offset
            part.calls[call] += calls
            part.inclusive[call] += cost
        if count and source.image is target.image and (kind := type_of(flags)) in JUMPS:
            part.jumps[source.offset, target.offset, kind == BranchType.COND] += count
    return costs
