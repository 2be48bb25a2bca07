"""Lets a recorder that follows a process's code read it from that process's own files."""

from brstack.engines.common.held_files import Held
from brstack.engines.common.process_files import mapped_file
from brstack.model.binary import UNKNOWN
from brstack.model.events import Mapping


class OwnView:
    """A mapping's path may mean another file here, or none, as for a process in a container."""

    def __init__(self, may_look_here: bool) -> None:
        self._may_look_here = may_look_here
        self._files: dict[bytes, Held] = {}

    def reachable(self, mapping: Mapping) -> Mapping:
        """The mapping, with a path that leads to its binary from here, or else to nothing."""
        if mapping.is_anonymous or not mapping.path.startswith("/"):
            return mapping
        key = mapping.build_id or mapping.checksum
        try:
            if key and key not in self._files:
                with mapped_file(mapping, may_look_here=self._may_look_here) as path:
                    self._files[key] = Held.at(path)
            return mapping._replace(path=self._files[key].path)
        except (OSError, KeyError):
            return mapping._replace(path=UNKNOWN.path)
