"""Shortens long C++ and Rust names so that they still differ where they can be seen."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

_LONGEST_WHOLE = 60
_SEPARATOR = re.compile(r"(\boperator(?:\(\)|<=>|<<=?|>>=?|->\*?|[<>]=?)|->|[<>(),])")
_TELLING = re.compile(r"<[^<>]*(?:…\w|\w…)[^<>]*>")

# A piece of a name, and whether it lies within brackets.
_Token = tuple[str, bool]


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Leaves out a long name's arguments, but for those that tell it from the other names."""
    short = {name: name for name in names}
    alike: defaultdict[str, dict[str, list[_Token]]] = defaultdict(dict)
    for name in short:
        if len(name) > _LONGEST_WHOLE:
            tokens = _tokens(name)
            alike[_joined(tokens, {})][name] = tokens
    # Each group of names agrees before `start`, and is split at the first token where it does not.
    waiting = [(group, 0, dict[int, str]()) for group in alike.values()]
    while waiting:
        group, start, kept = waiting.pop()
        if len(group) == 1:
            ((name, tokens),) = group.items()
            short[name] = _joined(tokens, kept)
            continue
        columns = zip(*(tokens[start:] for tokens in group.values()), strict=False)
        shortest = min(map(len, group.values()))
        at = next((at for at, each in enumerate(columns, start) if len(set(each)) > 1), shortest)
        parts: defaultdict[str, dict[str, list[_Token]]] = defaultdict(dict)
        for name, tokens in group.items():
            parts[tokens[at][0] if at < len(tokens) else ""][name] = tokens
        words = [text.rpartition("::")[2] for text in parts]
        telling = words if len(set(words)) == len(words) else parts
        for text, part in zip(telling, parts.values(), strict=True):
            waiting.append((part, at + 1, kept | {at: text.strip()}))
    return short


def brief_name(short: str, word: str) -> str:
    """For where room is scarce: a short name from its `last_word` on, and what tells it apart."""
    scope, found, rest = short.rpartition(f"::{word}")
    telling = _TELLING.search(scope)
    return f"…{word}{rest}{telling[0] if telling else ''}" if found else short


def last_word(name: str) -> str:
    """A function's own name, with no class, namespace or arguments."""
    if "::" not in name and "<" not in name:
        return name
    outside = "".join(text for text, is_inside in _tokens(name) if not is_inside)
    return outside.rpartition("::")[2].removesuffix("<>")


def _tokens(name: str) -> list[_Token]:
    # Rust's `<Type as Trait>::method` has its subject within the first brackets.
    tokens, depth = [], -name.startswith("<")
    for text in filter(None, _SEPARATOR.split(name)):
        is_inside = depth - (text in (">", ")")) > 0
        tokens.append((text, is_inside))
        depth = max(depth + (text in ("<", "(")) - (text in (">", ")")), 0)
    return tokens


def _joined(tokens: list[_Token], kept: Mapping[int, str]) -> str:
    pieces = [""]
    for at, (text, is_inside) in enumerate(tokens):
        if not is_inside or at in kept:
            pieces.append(kept[at] if is_inside else text)
        elif pieces[-1] != "…":
            pieces.append("…")
    return "".join(pieces)
