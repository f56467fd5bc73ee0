"""Sends pieces of this server's copies to the servers that pull them."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from tensord.errors import NotFound, Unavailable
from tensord.v1.cluster_service_pb2 import PullRequest, VersionRequest
from tensord_server.cluster.copies import Copies, Copy
from tensord_server.cluster.delta_log import along
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.orders import Spot, pieces_in
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.view import Record
from tensord_server.rpc.calls import Caller
from tensord_server.sets.claims import claimed
from tensord_server.sets.digests import Damaged, digests_of_boxes, view_of
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.store import Store

_BATCH_BYTES = 32 << 20  # Of deltas in one reply. It waits for those that stand for as many.

_Located = list[tuple[Copy, Spot]]


class Serving:
    def __init__(
        self, store: Store, mirror: Mirror, copies: Copies, descriptions: Descriptions, pulls: Pulls
    ) -> None:
        self.sent_bytes = self.sent_for_bytes = 0
        self._store = store
        self._mirror = mirror
        self._copies = copies
        self._descriptions = descriptions
        self._pulls = pulls
        self._lock = threading.Lock()

    def record_of(self, request: VersionRequest, selection: str = "") -> Record:
        """Finds a version. One that has been replaced may still be here, and is still sent."""
        if found := self._mirror.view.find(request.prefix, request.version):
            return found
        if found := self._descriptions.record_of(request.version):
            return found
        with self._copies.selections.using(selection) as held:
            if held is not None:
                return held.order.record
        if found := self._mirror.catch_up(request.known_since).find(
            request.prefix, request.version
        ):
            return found
        raise NotFound(f"this server does not know the version {request.version!r:.80}")

    def digests(self, request: PullRequest, caller: Caller) -> bytes:
        with self._locating(request, caller) as located:
            found = [b""] * len(located)
            for copy, positions in _by_copy(located).items():
                try:
                    some = digests_of_boxes(
                        self._store, copy.version, [located[at][1] for at in positions]
                    )
                except Damaged as damage:
                    self._copies.discard(copy, damage.members)
                    raise Unavailable("its copy was damaged, and has been dropped") from None
                for at, digest in zip(positions, some, strict=True):
                    found[at] = digest
        return b"".join(found)

    def tensors(self, request: PullRequest, caller: Caller) -> Readings:
        with (
            self._locating(request, caller) as located,
            Readings(self._store, caller.owner).filling() as readings,
        ):
            found: dict[int, Reading] = {}
            for copy, positions in _by_copy(located).items():
                version, spots = copy.version, [located[at][1] for at in positions]
                with claimed(self._store, version, keys={x.key for x in spots}, is_use=True) as (
                    tensors,
                ):
                    labelled = [(tensors[x.key].holder, f"{version.prefix}/{x.key}") for x in spots]
                    pins = self._store.pool.ledger.pin_all(labelled, readings.owner)
                    readings.pins += pins
                for at, spot, pin in zip(positions, spots, pins, strict=True):
                    view = view_of(tensors[spot.key], spot.box)
                    found[at] = Reading(view, nbytes=view.nbytes, pin=pin)
            readings.items += (found[at] for at in range(len(found)))
        return self._counted(readings)

    def deltas(self, request: PullRequest, caller: Caller) -> Readings:
        readings, sent, sent_for = Readings(self._store, caller.owner), 0, 0
        with self._locating(request, caller) as located:
            log = self._copies.deltas
            ways = {x: log.way(x.series, request.base, x.content) for x in _by_copy(located)}
            if not any(ways.values()):
                raise NotFound("this server has no deltas from that version")
            members = {
                x: x.version.tensors({located[at][1].key for at in some})
                for x, some in _by_copy(located).items()
            }
            for position, (copy, (key, box)) in enumerate(located):
                way, member = ways[copy], members[copy][key]
                is_pending = way and way[-1].is_pending(key)
                if sent >= _BATCH_BYTES or (sent_for >= _BATCH_BYTES and is_pending):
                    break
                if frames := along(way, key, member, box):
                    readings.items.append(reading := Reading(view_of(member, box), str(position)))
                    reading.send_as(frames, b"")
                    sent, sent_for = sent + reading.nbytes, sent_for + reading.tensor.nbytes
        return self._counted(readings)

    @contextmanager
    def _locating(self, request: PullRequest, caller: Caller) -> Iterator[_Located]:
        """Gives, for each piece, a copy that has it and where."""
        self._pulls.await_own(request.copy, request.position, caller.is_there)
        record = self.record_of(request.version, request.copy)
        with self._copies.of(record.prefix, record.version, record.content, request.copy) as copies:
            manifest, located = self._descriptions.here(record, request.copy).manifest, []
            for piece in pieces_in(request, manifest):
                for copy in copies:
                    if spot := copy.locate(manifest, piece):
                        located.append((copy, spot))
                        break
                else:
                    raise NotFound(
                        f"this server lacks {manifest.tiles[piece.tile].key!r:.200} of that version"
                    )
            yield located

    def _counted(self, readings: Readings) -> Readings:
        with self._lock:
            self.sent_bytes += sum(reading.nbytes for reading in readings.items)
            self.sent_for_bytes += sum(reading.tensor.nbytes for reading in readings.items)
        return readings


def _by_copy(located: _Located) -> dict[Copy, list[int]]:
    positions = defaultdict[Copy, list[int]](list)
    for at, (copy, _) in enumerate(located):
        positions[copy].append(at)
    return positions
