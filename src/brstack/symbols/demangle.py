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
from brstack.symbols.name_bombs import SURELY_SAFE, is_bomb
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
_LOCAL = re.compile(rb"::(?:'lambda|\$_\d|'unnamed)")
_COROUTINE_PARTS = b".resume", b".destroy", b".cleanup", b".actor"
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
    end: cython.Py_ssize_t = text_before(bytes_start(name), bytes_start(b"@."))
    # GCC puts a coroutine's frame, whose name has a dot, among the parameters.
    if name.startswith(b".Frame", end) or name.startswith(b".frame", end):
        end += 1 + text_before(bytes_start(name) + end + 1, bytes_start(b"@."))
    mangled = name[:end]
    whole = None if end > SURELY_SAFE and is_bomb(mangled, _cpp) else _cpp(mangled)
    if not whole:
        return name
    # Virtual tables, thunks, guards and the like keep their whole description.
    if name.startswith((b"_ZT", b"_ZG")):
        return whole
    if parameters:
        return whole + name[end:] if name[end:] in _COROUTINE_PARTS else whole
    return _bare_name(whole)


@cython.ccall
def _cpp(name: bytes) -> bytes | None:
    return _itanium(name) or _newer_itanium(name)


def _newer_itanium(name: bytes) -> bytes | None:
    """LLVM's demangler, for what the runtime's is too old to know, such as C++20's concepts."""
    import pycxxfilt

    try:
        whole = (pycxxfilt.itanium_demangle(name.decode()) or "").encode()
    except ValueError:
        return None
    # LLVM runs `operator<` into its template's arguments.
    whole = re.sub(rb"operator<(?=<[^<(=[])", b"operator< ", whole)
    for clause in re.finditer(_QUALIFIERS.pattern + b"(?= requires )", whole):
        before = _OPERATOR.sub(b"", whole[: clause.end()])
        # A clause within the name belongs to a function that holds a lambda or a local class.
        is_outside = before.count(b"(") == before.count(b")") and not _open_brackets(before)
        if is_outside and not (name.startswith(b"_ZZ") and _LOCAL.search(whole, clause.end())):
            return whole[: clause.end()]
    return whole


@cython.cfunc
def _open_brackets(name: bytes) -> cython.int:
    """How many `<` are left open. Those in parentheses may be operators."""
    brackets: cython.int = 0
    parentheses: cython.int = 0
    letter: cython.char
    for letter in name:
        parentheses += (letter == ord("(")) - (letter == ord(")"))
        brackets += 0 if parentheses else (letter == ord("<")) - (letter == ord(">"))
    return brackets


@cython.cfunc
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
