"""Makes the profile that `count -o` writes."""

import os

from brstack.engines.common.request import Notify, Request
from brstack.formats.whole_file import write_whole
from brstack.keeping.keeper import Keeper
from brstack.model.counts import Alias, Counts
from brstack.model.errors import UsageError
from brstack.model.events import Event
from brstack.profile.from_counts import CountBuilder
from brstack.profile.function_names import names_in
from brstack.profile.merged_file import MergedProfile, check_replaceable, encode
from brstack.symbols.generated import perf_map_path
from brstack.symbols.spaces import AddressSpaces


class CountFile:
    """A count's sink. It keeps the binaries as `trace` does, and writes the file at the end."""

    def __init__(
        self, path: str, request: Request, release: str, cache: str, notify: Notify
    ) -> None:
        if path == "-":
            raise UsageError("a profile must be a regular file: give -o a name")
        check_replaceable(path)
        self._path, self._keeper = path, Keeper(request, True, cache, notify)
        self._spaces = AddressSpaces({}, release=release)
        self._builder = CountBuilder(self._spaces)

    def write(self, event: Event) -> None:
        self._spaces.apply(self._keeper.follow(event))

    def write_counts(self, counts: Counts) -> None:
        self._builder.add(counts)

    def write_alias(self, alias: Alias) -> None:
        self._builder.add_alias(alias)

    def end_round(self) -> None:
        self._keeper.sweep()

    def finish(self, is_short: bool) -> None:
        images = self._spaces.images
        for pid, jitdump in self._keeper.generated_names().items():
            images.embedded.generated[perf_map_path(pid)] = jitdump
        # The names of a binary that is gone, or is in a container, come from the cache's copy.
        self._keeper.finish()
        profile = self._builder.finish(is_short)
        profile = profile._replace(names=names_in(profile, images))
        # Two runs may well give the same numbers, and a sum of them is to have both.
        fingerprint = os.urandom(16).hex()
        data = encode(MergedProfile(profile, (fingerprint,)))
        write_whole(self._path, data, mode=0o600, sync=False)
