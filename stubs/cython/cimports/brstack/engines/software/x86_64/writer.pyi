from brstack.engines.software.x86_64.writer import CodeWriter as CodeWriter
from brstack.engines.software.x86_64.writer import Stamp as Stamp

class Piece:
    pc: int
    offset: int
    stamp: int
    steps_before: int

class PieceStep:
    pc: int
    offset: int
    stamp: int
