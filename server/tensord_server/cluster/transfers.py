"""The bytes of one pull: deltas first, and then whole tensors for all that is still lacking.

A tensor counts as here once it has passed its digest. So whatever fails, the next source is asked
only for the others.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from itertools import islice

import numpy as np

from tensord._common.dtypes import Array
from tensord._transport.link import Link
from tensord.errors import TensordError, Unavailable
from tensord.v1.cluster_service_pb2 import VersionRequest
from tensord.v1.tensor_service_pb2 import Item
from tensord_server.cluster.sources import Sources
from tensord_server.cluster.view import Record
from tensord_server.sets.digests import mismatches
from tensord_server.tensors.deltas import MAX_SIZE, Deltas, can_be_base, pair_of, patch_all
from tensord_server.tensors.tensor import Tensor

_DELTA_KEYS = 4096  # In one request.

log = logging.getLogger(__name__)


class _StartsOver(Exception):
    """A link is sending its request again, which names tensors that have arrived by now."""


class _NoRoom(Exception):
    """This server has no room for the deltas."""


class Transfer:
    def __init__(
        self,
        record: Record,
        sources: Sources,
        digests: Mapping[str, bytes],
        deltas: Deltas,
        on_mismatch: Callable[[], None],
    ) -> None:
        """Prepares a pull. `deltas` gets those that turn out right, to pass on."""
        self.nbytes = 0
        self.has_bad_patch = False
        self._record = record
        self._sources = sources
        self._digests = digests
        self._deltas = deltas
        self._on_mismatch = on_mismatch
        self._lacking: dict[str, Tensor] = {}

    def want(self, tensors: Mapping[str, Tensor]) -> None:
        """Sets the tensors to fill. They lie on new holders, which the caller has alone."""
        self._lacking = dict(tensors)

    def patch(self, bases: Mapping[str, Tensor], threads: Executor) -> None:
        """Gets what it can as deltas from the base's members, which the caller has claimed."""
        left = {
            key: bases[key]
            for key, tensor in self._lacking.items()
            if key in bases and can_be_base(bases[key], tensor)
        }
        sources = self._sources.apart()  # One with no deltas may still have the tensors.

        def pull(link: Link) -> None:
            patching: Future[None] | None = None
            try:
                while left:
                    batch = self._download_deltas(link, left)
                    self._sources.preferred = link.options.address
                    if patching:
                        patching.result()
                    patching = threads.submit(self._apply, bases, batch, link.options.address)
            finally:
                if patching:
                    patching.result()

        try:
            if left:
                sources.ask(pull)
        except (Unavailable, _NoRoom) as error:
            log.debug("pulling %r with no deltas: %r", self._record.prefix, error)

    def finish(self) -> None:
        """Gets the rest whole."""
        if self._lacking:
            self._sources.ask(self._pull_whole)

    def _download_deltas(self, link: Link, left: dict[str, Tensor]) -> dict[str, Array]:
        """Takes from `left` the keys that the source has dealt with."""
        asked = {key: left[key].nbytes for key in islice(left, _DELTA_KEYS)}
        batch: dict[str, Array] = {}

        def land(items: Sequence[Item]) -> list[Array]:
            self._forget(batch)
            for item in items:
                if item.key in batch or item.streamed_bytes > MAX_SIZE * asked.get(item.key, -1):
                    raise Unavailable("it sent other deltas than were asked for")
                batch[item.key] = np.empty(item.streamed_bytes, np.uint8)
                if not self._deltas.put(item.key, [batch[item.key]]):
                    raise _NoRoom
            return list(batch.values())

        try:
            link.download_into("PullDeltas", self._sources.request(asked), land)
        except BaseException:
            self._forget(batch)
            raise
        self.nbytes += sum(map(len, batch.values()))
        keys = list(asked)
        last = max((at for at, key in enumerate(keys) if key in batch), default=len(keys))
        for key in keys[: last + 1]:
            del left[key]
        return batch

    def _forget(self, batch: dict[str, Array]) -> None:
        while batch:
            self._deltas.remove(batch.popitem()[0])

    def _apply(self, bases: Mapping[str, Tensor], batch: Mapping[str, Array], source: str) -> None:
        pairs = {key: pair_of(bases[key], self._lacking[key].holder.block) for key in batch}
        malformed = patch_all({key: (pairs[key], delta) for key, delta in batch.items()})
        if wrong := [*malformed, *self._accept([key for key in batch if key not in malformed])]:
            self.has_bad_patch = True
            self._on_mismatch()
            log.warning(
                "a delta of %r from %s has a wrong result, so %r is pulled whole",
                self._record.prefix,
                source,
                wrong[0],
            )
        for key in wrong:
            self._deltas.remove(key)

    def _pull_whole(self, link: Link) -> None:
        while self._lacking:
            arrived: list[str] = []
            try:
                with suppress(_StartsOver):
                    self._download(link, arrived)
            finally:
                wrong = self._accept(arrived)
            if wrong:
                with suppress(TensordError):
                    link.call("Verify", VersionRequest(version=self._record.version))
                raise self.mismatch(link.options.address, repr(wrong[0]))

    def _download(self, link: Link, arrived: list[str]) -> None:
        asked = self._lacking.copy()

        def fill() -> Iterator[Array]:
            for key, tensor in asked.items():
                yield from tensor.holder.inlets()
                arrived.append(key)
                self.nbytes += tensor.holder.nbytes

        def land(items: Sequence[Item]) -> Iterator[Array]:
            if arrived:
                raise _StartsOver
            if [item.streamed_bytes for item in items] != [t.holder.nbytes for t in asked.values()]:
                raise Unavailable("it sent other tensors than its manifest has")
            return fill()

        link.download_into("Pull", self._sources.request(asked), land)

    def _accept(self, keys: Sequence[str]) -> list[str]:
        """Checks tensors that have been filled. Returns the keys of those that are wrong."""
        tensors = {key: self._lacking[key] for key in keys}
        wrong = mismatches(tensors, self._digests)
        for key in tensors.keys() - wrong:
            del self._lacking[key]
        return wrong

    def mismatch(self, source: str, what: str) -> Unavailable:
        log.warning("%s sent a damaged %r: %s fails its digest", source, self._record.prefix, what)
        self._on_mismatch()
        return Unavailable(f"it sent damaged bytes: {what:.200} fails its digest")
