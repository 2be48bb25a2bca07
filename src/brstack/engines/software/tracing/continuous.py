"""What the modes have in common whose threads stay in the cache."""

from brstack.engines.software.tracing.task import Task, TracedSpace


class Continuous:
    """The parts of a `Mode` that only bursts have a use for."""

    is_continuous = True

    def follow(self, parent: Task, child: Task) -> None:
        pass

    def note_event(self, task: Task) -> None:
        pass

    def cut_short(self, task: Task, reason: str) -> None:
        pass

    def remove(self, task: Task) -> None:
        pass

    def wants(self, task: Task, space: TracedSpace) -> bool:
        return True

    def extend(self, task: Task, space: TracedSpace) -> bool:
        return False
