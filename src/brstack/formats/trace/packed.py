"""A trace file's runs before they are decoded, for a loop that can do without their entries."""

from brstack.formats.trace.decoder import ChunkDecoder
from brstack.model.runs import RunBatch


class PackedRuns(RunBatch):
    """An empty batch that stands for the runs from `first` up to `last` of one chunk.

    Read them with `decoder.read_packed` before taking the next event. A chunk that was not wanted
    has no decoder, and after it, a run may say that it STARTS though no gap came before.
    """

    __slots__ = ("chunk", "decoder", "first", "last")

    def __init__(self, decoder: ChunkDecoder | None, chunk: int, first: int, last: int) -> None:
        super().__init__(b"", b"")
        self.decoder, self.chunk, self.first, self.last = decoder, chunk, first, last
