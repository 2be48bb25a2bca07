from brstack.engines.software.cache.writer import CodeWriter as CodeWriter
from brstack.engines.software.cache.writer import Stamp as Stamp

class Piece:
    pc: int
    offset: int
    stamp: int
