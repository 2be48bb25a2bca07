# cython: boundscheck=False
"""C++ and Rust names as perf shows them: without parameters, return types or hashes."""

import re

import cython
from cython.cimports.brstack.symbols.runtime import (
    RTLD_LAZY,
    Demangler,
    dlopen,
    dlsym,
    free,
    text_before,
)
from cython.cimports.brstack.util.bits import bytes_start

from brstack.model.errors import UnsupportedError
from brstack.symbols.name_bombs import is_bomb
from brstack.util.text import printable

_RUST_LEGACY = rb"_ZN([\w$.]+)17h[0-9a-f]{16}E(\..*)?"
_RUST_ESCAPE = rb"\$(\w+)\$|\.\."
_RUST_ESCAPES = {
    None: b"::",
    b"SP": b"@",
    b"BP": b"*",
    b"RF": b"&",
    b"LT": b"<",
    b"GT": b">",
    b"LP": b"(",
    b"RP": b")",
    b"C": b",",
}
_OPERATOR = re.compile(rb"operator(?:<=>|<<=?|>>=?|->\*?|[<>]=?| ) ?")
_QUALIFIERS = re.compile(rb"\)(?: const| volatile| restrict| &&?)*")
_convert = cython.declare(Demangler)


@cython.ccall
def printable_bytes(text: bytes) -> bytes:
    characters = cython.cast(cython.p_uchar, text)
    at: cython.Py_ssize_t
    for at in range(len(text)):
        if not 32 <= characters[at] < 127:
            return printable(text.decode(errors="surrogateescape")).encode()
    return text


def format_name(demangles: bool, parameters: bool, name: bytes) -> bytes:
    return printable_bytes(demangle(name, parameters) if demangles else name)


@cython.ccall
def demangle(name: bytes, parameters: cython.bint = False) -> bytes:
    """A name that is not mangled, or is mangled wrongly or wildly, comes back as it is."""
    if name.startswith(b"_R"):
        return name if is_bomb(name, _rust) else _rust(name) or name
    if not name.startswith(b"_Z"):
        return name
    if b"17h" in name and len(name) < 1 << 14 and (legacy := re.fullmatch(_RUST_LEGACY, name)):
        return _legacy_rust(legacy[1]) or name
    mangled = name[: text_before(bytes_start(name), bytes_start(b"@."))]
    whole = None if is_bomb(mangled, _itanium) else _itanium(mangled)
    if not whole:
        return name
    # Virtual tables, thunks, guards and the like keep their whole description.
    return whole if parameters or name.startswith((b"_ZT", b"_ZG")) else _bare_name(whole)


def _itanium(name: bytes) -> bytes | None:
    """The C++ runtime's demangler, which is also perf's. LLVM's spells names differently."""
    global _convert
    if not _convert:
        runtime = dlopen(bytes_start(b"libstdc++.so.6"), RTLD_LAZY)
        if not runtime:
            raise UnsupportedError("C++ names need libstdc++: install it, or give --no-demangle")
        _convert = cython.cast(Demangler, dlsym(runtime, bytes_start(b"__cxa_demangle")))
    converted = _convert(bytes_start(name), cython.NULL, cython.NULL, cython.NULL)
    if not converted:
        return None
    text = cython.cast(bytes, converted)
    free(converted)
    return text


@cython.cfunc
def _bare_name(whole: bytes) -> bytes:
    close: cython.Py_ssize_t = whole.rfind(b")")
    if close < 0 or (close + 1 < len(whole) and not _QUALIFIERS.fullmatch(whole, close)):
        return whole
    name = whole[: _opening(whole, close)]
    # Only a template's mangled name holds its return type.
    if not name.endswith(b">"):
        return name or whole
    # Brackets and spaces in an operator's name must not count as such.
    plain = name
    if b"operator" in name:
        plain = _OPERATOR.sub(_blank_out, name)
    text = cython.cast(cython.p_char, plain)
    depth: cython.int = 0
    at: cython.Py_ssize_t = len(plain) - 1
    while at >= 0:
        if text[at] == ord(")"):
            at = _opening(plain, at)
        elif text[at] in (ord(">"), ord("}"), ord("]")):
            depth += 1
        elif text[at] in (ord("<"), ord("{"), ord("[")):
            depth -= 1
        elif text[at] == ord(" ") and not depth and not _qualifies_scope(plain, at):
            break
        at -= 1
    return name[max(at + 1, 0) :]


def _blank_out(match: re.Match[bytes]) -> bytes:
    return b"_" * len(match[0])


@cython.cfunc
def _qualifies_scope(name: bytes, at: cython.Py_ssize_t) -> cython.bint:
    """Whether this space is inside the likes of `f() const::{lambda()#1}`."""
    return name.startswith((b" const::", b" const &", b" &::", b" &&::", b" volatile::"), at)


@cython.cfunc
def _opening(name: bytes, close: cython.Py_ssize_t) -> cython.Py_ssize_t:
    text = cython.cast(cython.p_char, name)
    depth: cython.int = 0
    at: cython.Py_ssize_t
    for at in range(close, -1, -1):
        depth += (text[at] == ord(")")) - (text[at] == ord("("))
        if not depth:
            return at
    return 0


def _rust(name: bytes) -> bytes | None:
    import pycxxfilt

    try:
        text = pycxxfilt.rust_demangle(name.partition(b".")[0].decode())
    except ValueError:
        return None
    return text.encode() if text else None


def _legacy_rust(path: bytes) -> bytes | None:
    parts = []
    while path:
        digits = re.match(rb"\d{1,9}", path)
        if digits is None:
            return None
        end = digits.end() + int(digits[0])
        part, path = path[digits.end() : end], path[end:]
        parts.append(re.sub(_RUST_ESCAPE, _unescape, part[1:] if part.startswith(b"_$") else part))
    return b"::".join(parts)


def _unescape(match: re.Match[bytes]) -> bytes:
    if re.fullmatch(rb"\$u[2-7][0-9a-f]\$", match[0]):
        return bytes([int(match[1][1:], 16)])
    return _RUST_ESCAPES.get(match[1], match[0])
