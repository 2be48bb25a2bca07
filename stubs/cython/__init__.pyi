# The part of Cython's pure-Python mode that brstack uses, as mypy should see it.
import builtins
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, Self, TypeAlias, TypeVar

_T = TypeVar("_T")

bint: TypeAlias = builtins.bool
char: TypeAlias = builtins.int
uchar: TypeAlias = builtins.int
ushort: TypeAlias = builtins.int
int: TypeAlias = builtins.int
uint: TypeAlias = builtins.int
long: TypeAlias = builtins.int
ulong: TypeAlias = builtins.int
size_t: TypeAlias = builtins.int
Py_ssize_t: TypeAlias = builtins.int
double: TypeAlias = builtins.float
void: TypeAlias = None

class pointer(Generic[_T]):
    def __getitem__(self, index: builtins.int) -> _T: ...
    def __setitem__(self, index: builtins.int, value: _T) -> None: ...
    def __add__(self, count: builtins.int) -> Self: ...

p_void: TypeAlias = pointer[Any]
p_char: TypeAlias = pointer[builtins.int]
p_uchar: TypeAlias = pointer[builtins.int]
p_const_uchar: TypeAlias = pointer[builtins.int]
p_int: TypeAlias = pointer[builtins.int]
p_uint: TypeAlias = pointer[builtins.int]
p_ulong: TypeAlias = pointer[builtins.int]

NULL: pointer[Any]

class _NoGil(AbstractContextManager[None]):
    def __call__(self, function: _T) -> _T: ...
    def __exit__(self, *exception: object) -> None: ...

nogil: _NoGil

def cclass(cls: _T) -> _T: ...
def cfunc(function: _T) -> _T: ...
def ccall(function: _T) -> _T: ...
def inline(function: _T) -> _T: ...
def final(cls: _T) -> _T: ...
def exceptval(value: object = ..., *, check: builtins.bool = ...) -> Callable[[_T], _T]: ...
def declare(kind: type[_T], value: _T = ..., *, visibility: str = ...) -> _T: ...
def cast(kind: type[_T], value: object) -> _T: ...
def address(value: _T) -> pointer[_T]: ...
def sizeof(kind: object) -> builtins.int: ...
