"""Changes to bytes, lists and JSON that favour the values on which parsers trip."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Any, Literal, TypeVar

_Item = TypeVar("_Item")

NUMBERS = [
    *range(18),
    *(2**bits + step for bits in (7, 8, 12, 15, 16, 24, 31, 32, 47, 63) for step in (-1, 0, 1)),
    *(2**64 - step for step in (1, 2, 8, 24, 4096)),
]
NAMES = (
    *(b"", b"/", b"..", b"/dev/zero", b"/proc/self/mem", b"//anon", b"/a (deleted)", b"%s%d{0}"),
    *(b"[vdso]", b"[kernel.kallsyms]_text", b"[kernel.kallsyms]", b"[module]", b"/tmp/perf-1.map"),
    *(b"\x1b[2J", b"\xc2\x9b2J", b"\x07\r\x08", b"\xff\xfe", b"\xe2\x80\xae", b"=1+1", b'"\\,\n'),
    *(b"_ZN1a1bE", b"_RNvC1a1b", b"aarch64", b"ppc64", b"riscv64", b"i686"),
)
_ODD_VALUES = None, True, -1, -(2**63), 2**64, 1.5, -1.0, "", "\ud800", "\0", "x" * 70000, [], {}


def few(random: Random) -> range:
    return range(random.choice((1, 1, 1, 2, 2, 3, 6, 12)))


def mutated(
    random: Random,
    data: bytes,
    words: Sequence[bytes] = NAMES,
    order: Literal["little", "big"] = "little",
    keeps_size: bool = False,
) -> bytes:
    result = bytearray(data)
    for _ in few(random):
        at, size = random.randrange(len(result) + 1), random.choice((1, 2, 4, 8, 8))
        match random.randrange(5 if keeps_size else 8):
            case 0 | 1:
                at -= at % size
                result[at : at + size] = (random.choice(NUMBERS) % 256**size).to_bytes(size, order)
            case 2:
                at -= at % size
                old = int.from_bytes(result[at : at + size], order)
                new = random.choice((old + random.randint(-9, 9), old ^ 1 << at % 61 % (8 * size)))
                result[at : at + size] = (new % 256**size).to_bytes(size, order)
            case 3:
                result[at : at + 1] = random.randbytes(1)
            case 4:
                word = random.choice(words)
                result[at : at + len(word)] = word
            case 5:
                result[at:at] = random.choice(words)
            case 6:
                del result[at : at + random.choice((size, 8 * size, len(result)))]
            case _:
                source = random.randrange(len(result) + 1)
                result[at:at] = result[source : source + size * random.randint(1, 8)]
    return bytes(result[: len(data)] if keeps_size else result)


def mutated_list(
    random: Random, items: Sequence[_Item], change: Callable[[_Item], _Item]
) -> list[_Item]:
    result = list(items)
    for _ in few(random):
        if not result:
            break
        at, kind = random.randrange(len(result)), random.randrange(8)
        if kind == 0:
            del result[at]
        elif kind == 1:
            result.insert(random.randrange(len(result)), result[at])
        else:
            result[at] = change(result[at])
    return result


def mutated_json(random: Random, value: Any) -> Any:
    if random.random() < 0.06:
        return random.choice(_ODD_VALUES)
    if isinstance(value, dict) and value:
        key = random.choice(list(value))
        if random.random() < 0.1:
            return {name: each for name, each in value.items() if name != key}
        return value | {key: mutated_json(random, value[key])}
    if isinstance(value, list):
        return mutated_list(random, value, lambda item: mutated_json(random, item))
    if isinstance(value, str):
        name = random.choice(NAMES).decode(errors="surrogateescape")
        return random.choice((name, value + name, value[:-2], hex(random.choice(NUMBERS))))
    if isinstance(value, int):
        return random.choice((random.choice(NUMBERS), value + random.randint(-9, 9)))
    return random.choice(NUMBERS)
