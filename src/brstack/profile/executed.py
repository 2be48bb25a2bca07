"""How many instructions ran where: what a count holds, and what other profiles' ranges imply."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from brstack.arch.instruction import InstructionDecoder
from brstack.model.branch import INTERRUPTIONS, TYPE_BITS, BranchType, type_number
from brstack.model.counts import BRANCHES, RANGE_WORDS
from brstack.profile.counts import EXECUTED, SOURCE, Profile
from brstack.profile.symbolizer import Symbolizer
from brstack.util.rows import Rows

_T = BranchType
_ALWAYS_TAKEN = frozenset({_T.UNCOND, _T.IND, _T.CALL, _T.IND_CALL, _T.RET})
_WINDOW = 256


def executed_of(profile: Profile, symbolizer: Symbolizer) -> tuple[Rows, Counter[int]]:
    """The table of EXECUTED; and by binary, the runs of ranges left out for lack of their code."""
    missing: Counter[int] = Counter()
    if profile.executed is not None:
        return profile.executed, missing
    ranges, interrupted = profile.ranges()["binary", "start", "end", "count"], _interrupted(profile)
    decoders = {binary: symbolizer.decoder(binary) for (binary,) in ranges["binary"].summing()}
    readers = {binary: symbolizer.image(binary).code for binary in decoders}
    words: list[int] = []
    for binary, start, end, count in ranges:
        decoder, size = decoders[binary], end + 1 - start
        code = readers[binary](start, size + decoder.longest_instruction) if decoder else b""
        if not decoder or not (found := measure(decoder, code, size)):
            missing[binary] += count
            continue
        words += binary, start, count, *found
        # An interrupted instruction runs only after the return from the interrupt.
        if interrupted and (put_off := min(count, interrupted[binary, end])):
            interrupted[binary, end] -= put_off
            words[-3] -= put_off
            words += binary, start, put_off, *(measure(decoder, code, size - 1) or found)
    rows = Rows.of(words, ("binary", "start", *RANGE_WORDS[2:]))
    totals = Rows.join(rows["binary", "start"], rows[EXECUTED[2:]].scaled(rows["count"]))
    return totals.summing(*EXECUTED[2:]), missing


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


def _interrupted(profile: Profile) -> Counter[tuple[int, int]]:
    edges = profile.with_sources()
    flags = edges["detail"].bits(0, TYPE_BITS).map(lambda bits: type_number(bits) in INTERRUPTIONS)
    counts = edges.where(flags)[*SOURCE, "count"].summing("count")
    return Counter({(binary, source): count for binary, source, count in counts})
