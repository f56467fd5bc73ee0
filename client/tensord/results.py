"""The plain records that calls return. Their fields are documented in the protos."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Shape
from tensord.v1 import tensor_pb2

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's meta at one revision. Strides and offset are in bytes, as in NumPy."""

    name: str
    dtype: np.dtype[Any] | str  # "string" or "bytes" for a StringTensor.
    shape: Shape
    place: str
    nbytes: int
    capacity_bytes: int
    initialized: bool
    revision: int
    strides: Shape
    offset: int
    layout: str
    lod: list[list[int]] | None  # None: too large to list. A handle's `lod` fetches it.
    holder_id: int
    ttl: float | None
    spilled: bool


@dataclass(frozen=True, slots=True)
class PlaceStats:
    """A place's figures: reserved = allocated + releasable + fragmented."""

    place: str
    capacity_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    pinned_bytes: int
    releasable_bytes: int
    fragmented_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    page_bytes: int
    blocks: int
    moved_bytes: int
    copied_bytes: int
    spilled_bytes: int
    heap_bytes: int = 0
    history_bytes: int = 0
    draft_bytes: int = 0
    index_bytes: int = field(default=0, compare=False)  # Clients' reads alone can raise it.


@dataclass(frozen=True, slots=True)
class PinInfo:
    """A reader's pin on one block, or on all that a version has in the place."""

    pid: int
    process: str
    name: str
    nbytes: int
    age_seconds: float
    mutable: bool
    deleted: bool


@dataclass(frozen=True, slots=True)
class PageMap:
    """The position, live bytes and pinned bytes of each committed page, in address order."""

    stats: PlaceStats
    pages: tuple[int, ...]
    live_bytes: tuple[int, ...]
    pinned_bytes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ReleaseResult:
    released_bytes: int


@dataclass(frozen=True, slots=True)
class CompactResult:
    moved_bytes: int
    released_bytes: int
    pinned_bytes: int  # Passed over.


@dataclass(frozen=True, slots=True)
class SnapshotResult:
    revision: int
    tensors: int
    written_bytes: int
    total_bytes: int


@dataclass(frozen=True, slots=True)
class ClusterSet:
    """The newest version under a prefix, and the servers that hold it or a shard of it."""

    prefix: str
    revision: int
    replicas: int
    tensors: int
    nbytes: int
    holders: tuple[str, ...]
    state: str  # "ok", "short" of holders, or "lost".
    shards: int = 0  # 0 if one server had all of its writers.
    held_bytes: tuple[int, ...] = ()  # For each holder.


@dataclass(frozen=True, slots=True)
class Traffic:
    """The bytes of one server's pulls: those on the wire, and those that they stood for."""

    sent_bytes: int = 0
    sent_for_bytes: int = 0
    received_bytes: int = 0
    received_for_bytes: int = 0


@dataclass(frozen=True, slots=True)
class PullPhase:
    name: str  # "queued", "asking", "preparing", "deltas", "whole" or "storing".
    seconds: float


@dataclass(frozen=True, slots=True)
class PullSource:
    """The deltas or the whole tensors that one server has sent for a pull so far."""

    address: str
    is_delta: bool
    nbytes: int
    seconds: float

    @property
    def rate(self) -> float:
        """In bytes a second."""
        return self.nbytes / self.seconds if self.seconds else 0.0


@dataclass(frozen=True, slots=True)
class PullInfo:
    prefix: str
    revision: int  # 0 while the version is only proposed.
    cause: str
    is_running: bool
    phases: tuple[PullPhase, ...]
    sources: tuple[PullSource, ...]  # The slowest first.
    why_whole: str  # Why some tensors have come whole, if any have.
    error: str

    @property
    def seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)


@dataclass(frozen=True, slots=True)
class DrainResult:
    handed: tuple[str, ...]  # The sets that no longer need the server.
    left: tuple[str, ...]  # Descriptions of what only it still has.


@dataclass(frozen=True, slots=True)
class ClusterInfo:
    servers: tuple[str, ...]
    sets: tuple[ClusterSet, ...]
    traffic: Traffic = field(default=Traffic(), compare=False)  # Of the server that was asked.
    pulls: tuple[PullInfo, ...] = field(default=(), compare=False)  # Those under way there.

    def sets_on(self, server: str) -> list[ClusterSet]:
        return [one for one in self.sets if server in one.holders]

    def bytes_on(self, server: str) -> int:
        return sum(one.held_bytes[one.holders.index(server)] for one in self.sets_on(server))


@dataclass(frozen=True, slots=True)
class VersionInfo:
    """One version of a set."""

    prefix: str
    revision: int
    attrs: dict[str, str]
    tensors: int
    nbytes: int  # Tied tensors count once.


@dataclass(frozen=True, slots=True)
class DraftInfo:
    """An open draft. Of its `writers`, so many have `joined`, and so many have `finished`."""

    prefix: str
    tag: str
    writers: int
    joined: int
    finished: int
    tensors: int
    nbytes: int
    age_seconds: float


@dataclass(frozen=True, slots=True)
class QueueStats:
    """A queue. Each item that was `put` is in exactly one of the five counts after that."""

    name: str
    capacity: int
    put: int
    waiting: int
    taken: int
    set_aside: int
    acknowledged: int
    stale: int
    nbytes: int
    producers: dict[str, float]  # The seconds since each of the latest has put an item.


class Usage(NamedTuple):
    """The memory that a prefix holds. A holder counts once and whole, however it is viewed."""

    prefix: str
    tensors: int
    held_bytes: int
    history_bytes: int
    draft_bytes: int
    deleted_bytes: int
    children: Mapping[str, "Usage"] = MappingProxyType({})  # By their own prefixes, in order.
    has_more: bool = False  # There are more children than were asked for.


@dataclass(frozen=True, slots=True)
class SpaceInfo:
    """A space's policy, and its figures. The counts start anew with the server."""

    prefix: str
    quota: int | None
    evict: bool
    charged_bytes: int
    evictions: int
    evicted_bytes: int
    refusals: int


@dataclass(frozen=True, slots=True)
class Provenance:
    """What a server needs, beside the revisions, to tell which of a set's values a caller has."""

    instance: str = "unknown"  # The store that issued the revisions.
    tags: Mapping[str, bytes] = field(default_factory=dict)  # Of a cluster set's members.
    select: bytes | None = None  # The request's selection, serialized.


class TensorSet(dict[str, Any]):
    """The tensors under a prefix by key, all from one revision."""

    prefix: str
    revision: int
    attrs: dict[str, str]
    lod: dict[str, list[list[int]]]  # For the keys that have one.
    revisions: dict[str, int]  # Each key's own.
    form: tuple[str, bool]  # The framework and `copy` that it was fetched with.
    provenance = Provenance()


def from_message(record: type[T], message: object, **given: object) -> T:
    """Makes a record of a message's fields of the same names, but for those that are given."""
    names = (one.name for one in fields(record))  # type: ignore[arg-type]
    return record(**{name: getattr(message, name) for name in names} | given)


def pull_info(message: Any) -> PullInfo:
    phases = tuple(from_message(PullPhase, one) for one in message.phases)
    sources = tuple(from_message(PullSource, one) for one in message.sources)
    return from_message(PullInfo, message, phases=phases, sources=sources)


def tensor_info(info: tensor_pb2.TensorInfo) -> TensorInfo:
    dtype = dtypes.from_code(info.dtype)
    return TensorInfo(
        info.name,
        dtype.name if dtype.is_string else dtype.numpy,
        tuple(info.shape),
        info.place,
        info.nbytes,
        info.capacity_bytes,
        info.initialized,
        info.revision,
        tuple(info.strides),
        info.offset,
        info.layout,
        None if info.lod_omitted else [list(level.offsets) for level in info.lod],
        info.holder_id,
        info.ttl_seconds if info.HasField("ttl_seconds") else None,
        info.spilled,
    )
