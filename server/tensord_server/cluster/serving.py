"""Sends this server's replicas to the servers that pull them, but to only a few at a time."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensord.errors import Conflict, InvalidArgument, NotFound
from tensord.v1.cluster_service_pb2 import PullRequest
from tensord_server.cluster.replicas import Replicas
from tensord_server.memory.holders import Owner
from tensord_server.sets.claims import claimed
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.store import Store

MAX_PULLS_SERVED = 2  # At once. More would only share the same link, and all finish late.
# A delta has left long before its puller can pass it on. Unless that puller kept its turn for a
# while, the publisher would serve the whole cluster.
TURN_S = 1.0
_BATCH_BYTES = 32 << 20  # Of deltas in one reply. It waits for those that stand for as many.


@dataclass(slots=True)
class _Served(Readings):
    """A pull's bytes. Leaving it lets the next pull in."""

    done: Callable[[], None] = lambda: None

    def __exit__(self, *_: object) -> None:
        try:
            Readings.__exit__(self)
        finally:
            self.done()


class Serving:
    def __init__(self, store: Store, replicas: Replicas) -> None:
        self.sent_bytes = self.sent_for_bytes = 0
        self._store = store
        self._replicas = replicas
        self._sending = threading.BoundedSemaphore(MAX_PULLS_SERVED)
        self._lock = threading.Lock()
        self._turns: dict[tuple[str, str], float] = {}  # Their ends, by version and puller.

    def tensors(self, request: PullRequest, owner: Owner) -> Readings:
        keys = _keys(request)
        if not self._sending.acquire(blocking=False):
            raise Conflict(f"this server is sending {MAX_PULLS_SERVED} pulls; ask another replica")
        try:
            readings = _Served(self._store, owner, done=self._sending.release)
            self._pin(request.version, keys, readings)
        except BaseException:
            self._sending.release()
            raise
        return self._counted(readings)

    def _pin(self, id: str, keys: Sequence[str], readings: Readings) -> None:
        with (
            self._replicas.using(id) as version,
            claimed(self._store, version, keys=keys, is_use=True) as (tensors,),
        ):
            if strays := [key for key in keys if key not in tensors]:
                raise NotFound(f"the version has no member {strays[0]!r:.200}")
            labelled = [(x.holder, f"{version.prefix}/{key}") for key, x in tensors.items()]
            readings.pins = self._store.pool.ledger.pin_all(labelled, readings.owner)
        for tensor, pin in zip(tensors.values(), readings.pins, strict=True):
            readings.items.append(Reading(tensor, nbytes=tensor.nbytes, pin=pin))

    def deltas(self, request: PullRequest, owner: Owner) -> Readings:
        with self._replicas.using(request.version) as version:
            tensors, deltas = version.tensors(_keys(request)), version.deltas_from
            digests = {key: version.digests[tensor.holder] for key, tensor in tensors.items()}
        if not deltas:
            raise NotFound(f"this server has no deltas of the version {request.version!r:.80}")
        self._take_turn(request)
        readings = _Served(self._store, owner, done=lambda: self._take_turn(request, force=True))
        sent = sent_for = 0
        for key, tensor in tensors.items():
            if sent >= _BATCH_BYTES or (sent_for >= _BATCH_BYTES and deltas.is_pending(key)):
                break
            if frames := deltas.get(key):
                readings.items.append(reading := Reading(tensor, key))
                reading.send_as(frames, digests[key])
                sent, sent_for = sent + reading.nbytes, sent_for + tensor.nbytes
        return self._counted(readings)

    def _take_turn(self, request: PullRequest, *, force: bool = False) -> None:
        now, own = time.monotonic(), (request.version, request.puller)
        with self._lock:
            turns = self._turns = {key: end for key, end in self._turns.items() if end > now}
            others = sum(version == request.version for version, _ in turns.keys() - {own})
            if not force and own not in turns and others >= MAX_PULLS_SERVED:
                raise Conflict(f"this server is sending {others} pulls; ask another replica")
            turns[own] = now + TURN_S

    def _counted(self, readings: Readings) -> Readings:
        with self._lock:
            self.sent_bytes += sum(reading.nbytes for reading in readings.items)
            self.sent_for_bytes += sum(reading.tensor.nbytes for reading in readings.items)
        return readings


def _keys(request: PullRequest) -> Sequence[str]:
    keys = request.keys[:]
    if len(set(keys)) < len(keys):
        raise InvalidArgument("a pull may name each key once")
    return keys
