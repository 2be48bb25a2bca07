"""How many instructions ran where: what a count holds, and what other profiles' ranges imply."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import accumulate, chain

from brstack.arch.instruction import InstructionDecoder
from brstack.model.branch import INTERRUPTIONS, TYPE_BITS, BranchType, type_number
from brstack.model.counts import BRANCHES
from brstack.profile.counts import EXECUTED, SOURCE, Profile
from brstack.profile.symbolizer import Symbolizer
from brstack.util.rows import Rows
from brstack.util.workers import fork_map, usable_cores

_T = BranchType
_ALWAYS_TAKEN = frozenset({_T.UNCOND, _T.IND, _T.CALL, _T.IND_CALL, _T.RET})
_WINDOW = 256
_RANGES_A_CORE = 5000


def executed_of(profile: Profile, symbolizer: Symbolizer) -> tuple[Rows, Counter[int]]:
    """The table of EXECUTED; and by binary, the runs of ranges left out for lack of their code."""
    if profile.executed is not None:
        return profile.executed, Counter()
    ranges = _ranges_that_ran(profile).sorted("binary", "start")
    decoders = {binary: symbolizer.decoder(binary) for (binary,) in ranges["binary"].summing()}
    readers = {binary: symbolizer.image(binary).code for binary in decoders}
    parts = min(usable_cores(), len(ranges) // _RANGES_A_CORE + 1)

    def measured(part: int) -> Iterator[Rows]:
        words: list[int] = []
        numbers = range(len(ranges) * part // parts, len(ranges) * (part + 1) // parts)
        for binary, start, end, _ in ranges.take(Rows.of(numbers)):
            found, size = None, end + 1 - start
            if decoder := decoders[binary]:
                code = readers[binary](start, size + decoder.longest_instruction)
                found = measure(decoder, code, size)
            words += (*found, 0) if found else (0, 0, 1)
        yield Rows.of(words, (*EXECUTED[2:], "missing"))

    with fork_map(measured, parts) as results:
        each = reduce(Rows.__add__, chain(*results))
    totals = Rows.join(ranges["binary", "start"], each.scaled(ranges["count"]))
    return totals[EXECUTED].summing(*EXECUTED[2:]), +totals.totals_by("binary", "missing")


def measure(decoder: InstructionDecoder, code: bytes, size: int) -> tuple[int, int] | None:
    """How many instructions start in the first `size` bytes, and how many of them are branches.

    None if the code cannot be decoded. Both are 0 if it cannot have run straight through, as when
    hardware has left a branch out.
    """
    leading = getattr(decoder, "leading", lambda code, at: (bytearray(), decoder.decode(code, at)))
    at = instructions = branches = 0
    while at < size:
        sizes, last = leading(code[at : at + _WINDOW], at)
        if last:
            sizes.append(last.size)
        if not sizes:
            return None
        start, at = at, at + sum(sizes)
        if at - sizes[-1] >= size:
            instructions += bisect_left(list(accumulate(sizes, initial=start)), size)
            break
        instructions += len(sizes)
        if last and last.type in BRANCHES:
            branches += 1
            if at < size and last.type in _ALWAYS_TAKEN and last.target != at:
                return 0, 0
    return instructions, branches


def _ranges_that_ran(profile: Profile) -> Rows:
    """An interrupted instruction ends a range, but runs only after the interrupt's return."""
    ranges, edges = profile.ranges()["binary", "start", "end", "count"], profile.with_sources()
    flags = edges["detail"].bits(0, TYPE_BITS).map(lambda bits: type_number(bits) in INTERRUPTIONS)
    counts = edges.where(flags)[*SOURCE, "count"].summing("count")
    if not len(counts):
        return ranges
    interrupted = Counter({(binary, source): count for binary, source, count in counts})
    words: list[int] = []
    for binary, start, end, count in ranges:
        put_off = min(count, interrupted[binary, end])
        words += binary, start, end, count - put_off
        if put_off:
            interrupted[binary, end] -= put_off
            words += (binary, start, end - 1, put_off) if end > start else ()
    return Rows.of(words, ranges.columns)
