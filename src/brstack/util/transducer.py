# cython: boundscheck=False
"""Runs a state machine, written in Python, over millions of symbols at the speed of a copy."""

import mmap
from collections.abc import Callable

import cython
from cython.cimports.brstack.model.layout import WritableBytes
from cython.cimports.brstack.util.bits import bytearray_start, bytes_start, new_bytes, text_length
from cython.cimports.brstack.util.digits import put_signed
from cython.cimports.brstack.util.memo import Memo, claim, clear, find, release
from cython.cimports.brstack.util.transition import Transition
from cython.cimports.cpython.bytearray import PyByteArray_Resize
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy

# Takes a state and a symbol, and gives the next state and some output.
Step = Callable[[int, int], tuple[int, bytes]]
_LARGE_OUTPUT = cython.declare(uint64_t, 1 << 18)
_MOST_KEPT = cython.declare(uint64_t, 1 << 27)
_RECENT_SYMBOLS = cython.declare(uint64_t, 1 << 18)
# Short outputs are all copied at this size.
_SLACK = cython.declare(cython.Py_ssize_t, 16)


def counter_mark(step: int) -> bytes:
    """Stands in text for a count, which then rises by `step`. No other text may hold a NUL."""
    return b"\0" + step.to_bytes(8, "little")


@cython.final
@cython.cclass
class Transducer:
    """A state machine that remembers each step, so that Python runs only for new ones.

    `step` must always give the same answer, since it is seldom asked twice.
    """

    state = cython.declare(uint64_t, visibility="public")
    counter = cython.declare(int64_t, visibility="public")
    _step: Step
    _emit: Callable[[bytes], object]
    _counts: cython.bint
    _memo: Memo
    # Each symbol's two latest moves. Unlike the memo's, their place does not wait for the state,
    # and symbols that come together lie together.
    _recent: cython.pointer[Transition]
    _recent_storage: WritableBytes
    _outputs: bytearray
    _buffer: bytearray

    def __init__(self, step: Step, emit: Callable[[bytes], object], counts: bool = False) -> None:
        """With `counts`, the marks of `counter_mark` in the output become decimal numbers."""
        self._step, self._emit, self._counts = step, emit, counts
        self._buffer = bytearray(2 * _LARGE_OUTPUT)
        self._forget()

    def _forget(self) -> None:
        clear(cython.address(self._memo))
        self._outputs = bytearray(_SLACK)
        size = 2 * _RECENT_SYMBOLS * cython.sizeof(Transition)
        self._recent_storage = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        self._recent = cython.cast(
            cython.pointer[Transition], cython.address(self._recent_storage[0])
        )

    def __dealloc__(self) -> None:
        release(cython.address(self._memo))

    def feed(self, symbols: bytes) -> None:
        """Takes native 32-bit words, and has emitted all their output when it returns."""
        symbol = cython.cast(cython.pointer[uint32_t], bytes_start(symbols))
        outputs: cython.p_char = bytearray_start(self._outputs)
        out: cython.p_char = bytearray_start(self._buffer)
        move: cython.pointer[Transition]
        state: uint64_t = self.state
        size: uint64_t = 0
        index: uint64_t
        for index in range(len(symbols) // cython.sizeof(uint32_t)):
            move = self._recent + 2 * (symbol[index] & _RECENT_SYMBOLS - 1)
            move += move[0].state != state
            if move[0].state != state or move[0].symbol != symbol[index] + 1:
                move = self._recall(state, symbol[index])
                outputs, out = bytearray_start(self._outputs), bytearray_start(self._buffer)
            state = move[0].following
            if self._counts:
                size += self._fill(out + size, outputs + move[0].start, move[0].size)
            else:
                memcpy(out + size, outputs + move[0].start, 16)
                if move[0].size > 16:
                    memcpy(out + size + 16, outputs + move[0].start + 16, move[0].size - 16)
                size += move[0].size
            if size >= _LARGE_OUTPUT:
                self._emit(new_bytes(out, size))
                size = 0
        self.state = state
        if size:
            self._emit(new_bytes(out, size))

    @cython.cfunc
    def _recall(self, state: uint64_t, symbol: uint64_t) -> cython.pointer[Transition]:
        cell = find(cython.address(self._memo), state, symbol, 0, 1)
        if not cell[0].owner:
            self._learn(state, symbol)
            cell = find(cython.address(self._memo), state, symbol, 0, 1)
        move = self._recent + 2 * (symbol & _RECENT_SYMBOLS - 1)
        move[1] = move[0]
        move[0].state, move[0].symbol, move[0].following = state, symbol + 1, cell[0].values[0]
        move[0].start, move[0].size = cell[0].values[1], cell[0].values[2]
        return move

    @cython.cfunc
    def _learn(self, state: uint64_t, symbol: uint64_t) -> cython.void:
        following, output = self._step(state, symbol)
        if cython.cast(uint64_t, len(self._outputs)) > _MOST_KEPT:
            self._forget()
        cell = claim(cython.address(self._memo), state, symbol, 0, 1)
        cell[0].values[0] = following
        cell[0].values[1] = len(self._outputs) - _SLACK
        cell[0].values[2] = len(output)
        self._outputs[len(self._outputs) - _SLACK :] = output + bytes(_SLACK)
        # A mark of 9 bytes can become 20 digits.
        room: cython.Py_ssize_t = _LARGE_OUTPUT + 3 * len(output) + _SLACK
        if room > len(self._buffer):
            PyByteArray_Resize(self._buffer, room)

    @cython.cfunc
    @cython.exceptval(check=False)
    def _fill(self, out: cython.p_char, text: cython.p_char, size: uint64_t) -> uint64_t:
        read: uint64_t = 0
        written: uint64_t = 0
        while read < size:
            plain: uint64_t = text_length(text + read, size - read)
            memcpy(out + written, text + read, plain)
            read, written = read + plain, written + plain
            if read + 9 > size:
                break
            written += put_signed(out + written, self.counter)
            place: uint64_t
            for place in range(8):
                byte: uint64_t = cython.cast(cython.uchar, text[read + 1 + place])
                self.counter += byte << 8 * place
            read += 9
        return written
