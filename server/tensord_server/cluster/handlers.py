"""The handlers of a server in a cluster: ClusterService, and the calls that may meet a set."""

import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from tensord.errors import Conflict, InvalidArgument, NotFound
from tensord.v1 import cluster_service_pb2 as pb
from tensord.v1 import expression_pb2, tensor_service_pb2
from tensord_server.cluster.holdings import Holdings
from tensord_server.cluster.keeper import Keeper
from tensord_server.cluster.mirror import Mirror
from tensord_server.cluster.publisher import Publisher
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.reading import Reader
from tensord_server.memory.holders import Holder
from tensord_server.rpc import decode, encode
from tensord_server.rpc.calls import METHODS, Caller, Handler
from tensord_server.rpc.decode import optional
from tensord_server.rpc.tensor_handlers import apply_write
from tensord_server.store import reads
from tensord_server.store.names import check_name, check_prefix, span
from tensord_server.store.reads import Readings
from tensord_server.store.store import Store

MAX_PULLS_SERVED = 2  # At once. More would only share the same link, and all finish late.
_EDITS = ("Resize", "Allocate", "SetLod", "Clear", "Rename", "MutableData")
_Sets = Callable[[Any], set[str]]  # The sets that a request reads.
_Names = Callable[[Any], tuple[str, list[str]]]  # What a request changes, and what it reads.


@dataclass(slots=True)
class _Served(Readings):
    """A pull's bytes. Leaving it lets the next pull in."""

    done: Callable[[], None] = lambda: None

    def __exit__(self, *_: object) -> None:
        try:
            Readings.__exit__(self)
        finally:
            self.done()


class Handlers:
    def __init__(
        self,
        mirror: Mirror,
        holdings: Holdings,
        pulls: Pulls,
        keeper: Keeper,
        publisher: Publisher,
        reader: Reader,
    ) -> None:
        self.served_bytes = 0
        self._mirror = mirror
        self._holdings = holdings
        self._pulls = pulls
        self._keeper = keeper
        self._publisher = publisher
        self._reader = reader
        self._serving = threading.BoundedSemaphore(MAX_PULLS_SERVED)
        self._counting = threading.Lock()

    def by_method(self) -> dict[str, Handler]:
        reader = self._reader
        fetches: dict[str, _Sets] = {
            "Fetch": lambda r: reader.sets_with(_fetched(r)),
            "FetchStream": lambda r: reader.sets_with(_fetched(r)),
            "FetchAll": lambda r: reader.sets_touching(r.prefix, must_know=True),
        }
        changes: dict[str, _Names] = {
            "Save": lambda r: (r.name, _stored(r.expression)),
            "Split": lambda r: (f"{r.into.removesuffix('/')}/0", [r.name]),
            "ShareData": lambda r: (r.name, [r.source]),
            **dict.fromkeys(_EDITS, lambda r: (r.name, [])),
        }
        return {
            **{name: partial(self._read, name, sets) for name, sets in fetches.items()},
            **{name: partial(self._change, name, used) for name, used in changes.items()},
            "Stat": self._stat,
            "List": self._list,
            "Write": self._write,
            "Publish": self._publish,
            "Delete": self._delete,
            "Wait": self._wait,
            "Cluster": self._cluster,
            "Hold": self._hold,
            "Describe": lambda _, request, __: self._holdings.manifest(request.version),
            "Verify": self._verify,
            "DropReplica": self._drop_replica,
            "Pull": self._pull,
        }

    def _read(self, method: str, sets: _Sets, store: Store, request: Any, caller: Caller) -> Any:
        with self._reader.reading(sets(request), caller.is_there):
            return METHODS[method].handle(store, request, caller)

    def _stat(self, store: Store, request: Any, caller: Caller) -> Any:
        names, infos = decode.stat_names(request), {}
        with self._reader.describing(self._reader.sets_with(names)) as absent:
            for found, name in itertools.product(absent, names):
                prefix = found.record.prefix
                with store.catalog.lock:
                    is_own = name in store.catalog.entries and not store.catalog.version_at(prefix)
                if name.startswith(f"{prefix}/") and not is_own:
                    if name not in found.members:
                        raise NotFound(f"no tensor is named {name!r}; list {prefix!r} to see them")
                    infos[name] = found.info(name, whole_lod=request.whole_lod)
            for status in reads.stat(store, [name for name in names if name not in infos]):
                infos[status.name] = encode.info(status, whole_lod=request.whole_lod)
        return tensor_service_pb2.TensorInfos(tensors=[infos[name] for name in names])

    def _list(self, store: Store, request: Any, caller: Caller) -> Any:
        with self._reader.describing(self._reader.set_to_list(request.prefix)) as absent:
            if not absent:
                return METHODS["List"].handle(store, request, caller)
        (found,), prefix, after = absent, check_prefix(request.prefix), request.page_token
        if prefix == found.record.prefix:  # A tensor of that very name is this server's own.
            firsts = reads.listing(store, prefix, after, 1)
            itself = [encode.info(status) for status in firsts if status.name == prefix]
        else:
            itself = [found.info(prefix)] if prefix in found.members and prefix > after else []
        low, high = span(prefix)
        under = found.members.irange(max(low, after), high, inclusive=(False, False))
        return encode.list_page(itertools.chain(itself, map(found.info, under)))

    def _change(
        self, method: str, names: _Names, store: Store, request: Any, caller: Caller
    ) -> Any:
        target, operands = names(request)
        _check_changeable(store, target)
        with self._reader.reading(self._reader.sets_with(operands), caller.is_there):
            return METHODS[method].handle(store, request, caller)

    def _write(self, store: Store, request: Any, caller: Caller) -> Any:
        """The operands' sets are kept only once the upload is over: a client may be slow."""
        _check_changeable(store, request.name)
        sets = self._reader.sets_with(_stored(request.operands))
        with ExitStack() as held:

            def receive(holders: Sequence[Holder]) -> None:
                caller.receive(holders)
                held.enter_context(self._reader.reading(sets, caller.is_there))

            return apply_write(store, request, receive, caller.is_there)

    def _publish(self, store: Store, request: Any, caller: Caller) -> Any:
        if not request.HasField("replicas"):
            return METHODS["Publish"].handle(store, request, caller)
        revision = self._publisher.publish(request, caller.receive)
        return tensor_service_pb2.PublishResponse(revision=revision)

    def _delete(self, store: Store, request: Any, caller: Caller) -> Any:
        if not request.recursive:
            _check_changeable(store, request.name)
            return METHODS["Delete"].handle(store, request, caller)
        prefix, catalog = check_prefix(request.name), store.catalog
        for shared in self._reader.sets_touching(prefix, must_know=True):
            with catalog.lock:
                # The server's own tensors under a set's prefix go first, and the set stays.
                if catalog.own_name_under(shared):
                    continue
                if shared != prefix:
                    catalog.check_unshared(shared)
            deleted = self._publisher.delete(prefix, optional(request, "if_revision"))
            return tensor_service_pb2.DeleteResponse(deleted=deleted)
        return METHODS["Delete"].handle(store, request, caller)

    def _wait(self, store: Store, request: Any, caller: Caller) -> Any:
        timeout_s = optional(request, "timeout_seconds")
        revision = self._reader.wait(request.name, request.after, timeout_s, caller.is_there)
        return tensor_service_pb2.WaitResponse(revision=revision)

    def _cluster(self, *_: object) -> pb.ClusterResponse:
        return pb.ClusterResponse(**asdict(self._mirror.refresh().summary()))

    def _drop_replica(self, _: Store, request: Any, __: Caller) -> pb.DropReplicaResponse:
        self._keeper.drop_replica(check_prefix(request.prefix))
        return pb.DropReplicaResponse()

    def _verify(self, _: Store, request: pb.VersionRequest, __: Caller) -> pb.VerifyResponse:
        prefix = self._holdings.find(request.version).prefix
        if self._holdings.verify(request.version):
            return pb.VerifyResponse()
        self._keeper.report()
        if (record := self._mirror.view.sets.get(prefix)) is not None:
            self._pulls.start(record, "repair")
        return pb.VerifyResponse(damaged=True)

    def _hold(self, store: Store, request: pb.VersionRequest, caller: Caller) -> pb.HoldResponse:
        if (draft := self._mirror.refresh().drafts.get(request.version)) is None:
            raise NotFound(f"no server is publishing the version {request.version!r:.80}")
        self._pulls.finish(draft, "replica", caller.is_there)
        self._keeper.report()
        return pb.HoldResponse()

    def _pull(self, store: Store, request: pb.PullRequest, caller: Caller) -> Readings:
        keys = request.keys[:]
        if len(set(keys)) < len(keys):
            raise InvalidArgument("a pull may name each key once")
        if not self._serving.acquire(blocking=False):
            raise Conflict(f"this server is sending {MAX_PULLS_SERVED} pulls; ask another holder")
        try:
            readings = _Served(store, caller.owner, done=self._serving.release)
            self._holdings.pin(request.version, keys, readings)
        except BaseException:
            self._serving.release()
            raise
        with self._counting:
            self.served_bytes += sum(reading.nbytes for reading in readings.items)
        return readings


def _check_changeable(store: Store, name: str) -> None:
    """Refuses a change to a set's member early, and whether or not the set is held here."""
    catalog, parent = store.catalog, check_name(name).rpartition("/")[0]
    with catalog.lock:
        catalog.check_unshared(parent, removal=name in catalog.entries)


def _fetched(request: tensor_service_pb2.FetchRequest) -> list[str]:
    return _stored(request.expression) if request.HasField("expression") else [request.name]


def _stored(expression: expression_pb2.Expression) -> list[str]:
    return decode.program(expression, streamed=True).names()
