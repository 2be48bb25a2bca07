from brstack.engines.software.x86_64.writer import CodeWriter as CodeWriter
from brstack.engines.software.x86_64.writer import Stamp as Stamp

class PackedHole:
    position: int
    size: int
    argument: int
    relative_to: int

class CodePiece:
    place: int
    offset: int
    stamp: int
    steps_before: int

class PieceStep:
    place: int
    offset: int
    stamp: int
