"""The calls that read. A value leaves as a copy if it is small, and under a pin if it is not."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from typing_extensions import Self

from tensord._common.dtypes import Array
from tensord.errors import NotFound
from tensord.limits import INLINE_BYTES
from tensord_server.catalog import Entry, Status
from tensord_server.catalog.names import check_prefix, span
from tensord_server.memory.holders import Owner, Pin
from tensord_server.memory.place import packs_if_need_be
from tensord_server.memory.pool import UNCHARGED_SCRATCH_BYTES, Scope
from tensord_server.ops.program import Evaluation, Program
from tensord_server.ops.workspace import Workspace
from tensord_server.store.resolver import Wanted
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import StringTensor, Tensor

_INLINE_BUDGET_BYTES = 16 << 20  # Of one call. Past it, small values are pinned too.
_SLICE_READINGS = 1024


@dataclass(slots=True)
class Reading:
    """One value. It has `data`, a `pin`, `buffers` or `same_as`; or it is unchanged."""

    tensor: Tensor  # For its meta alone: its holder may have changed since.
    key: str = ""
    revision: int = 0
    nbytes: int = 0
    data: bytes | None = None
    pin: Pin | None = None
    same_as: int | None = None
    tag: bytes = b""
    buffers: Sequence[Any] = ()  # They are streamed: a copy of the payload, or a delta.
    digest: bytes = b""  # Of a delta's result.
    positions: Sequence[int] = ()  # Among the names of a batch.
    is_stack: bool = False  # It has a row for each of those.

    @property
    def is_streamed(self) -> bool:
        return bool(self.pin or self.buffers)

    def send_as(self, delta: Sequence[Any], digest: bytes) -> None:
        self.buffers, self.digest, self.nbytes = delta, digest, sum(map(len, delta))

    def arrays(self) -> Iterator[Array]:
        """Host arrays whose row-major bytes are what is streamed, each valid until the next."""
        if self.buffers:
            return (np.frombuffer(part, np.uint8) for part in self.buffers)
        assert self.pin is not None
        return self.tensor.payload(self.pin.block, self.nbytes)


@dataclass(slots=True)
class Readings:
    """What a read returns. Leaving it ends the pins that are still in `pins`."""

    store: Store
    owner: Owner
    items: list[Reading] = field(default_factory=list)
    pins: list[Pin] = field(default_factory=list)
    status: Status | None = None
    revision: int = 0
    attrs: Mapping[str, str] = field(default_factory=dict)
    inline_budget: int = _INLINE_BUDGET_BYTES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        self.inline_budget = _INLINE_BUDGET_BYTES
        if self.pins:
            self.store.unpin(self.pins)
            self.pins = []
        while self.items:  # Python frees a list's items in one go, and holds up every thread.
            del self.items[-_SLICE_READINGS:]

    def read(self, scope: Scope, wanted: Iterable[tuple[Reading, str]]) -> None:
        """Reads tensors, each with its name, whose holders the scope has claimed."""
        large = []
        for reading, name in wanted:
            tensor = reading.tensor
            if isinstance(tensor, StringTensor) and not tensor.is_whole:
                tensor = Workspace(scope, scope.pool.place(tensor.place).host).copy(tensor)
            reading.nbytes = nbytes = tensor.nbytes
            if nbytes < INLINE_BYTES and nbytes <= self.inline_budget:
                self.inline_budget -= nbytes
                reading.data = tensor.payload_bytes()
                continue
            if tensor.holder.mappings:
                tensor = Workspace(scope, tensor.place).copy(tensor)
            reading.tensor = tensor
            large.append((reading, name))
        if large:  # Last, so that no failure leaves a pin behind.
            holders = [(reading.tensor.holder, name) for reading, name in large]
            pins = self.store.pool.ledger.pin_all(holders, self.owner)
            self.pins += pins
            for (reading, _), pin in zip(large, pins, strict=True):
                reading.pin = pin


def fetch(
    store: Store, owner: Owner, name: str, is_wanted: Wanted, *, with_status: bool = False
) -> Readings:
    readings = Readings(store, owner)
    with Scope(store.pool, is_wanted, overflow=True) as scope:
        entry = store.claim_names(scope, (name,))[name]
        if with_status:
            readings.status = Status(name, entry, entry.revision)
        reading = Reading(entry.allocated(name))
        holder = reading.tensor.holder
        reading.revision = 0 if holder.mappings or holder.digest else entry.revision
        readings.items.append(reading)
        readings.read(scope, ((reading, name),))
    return readings


@packs_if_need_be
def evaluate(
    store: Store,
    owner: Owner,
    program: Program,
    is_wanted: Callable[[], bool],
    may_write: Callable[[str], bool],
) -> Readings:
    """It is charged by its first operand's name, and evicts there if the caller could delete."""
    readings = Readings(store, owner)
    used = program.names()
    with Scope(store.pool, is_wanted, overflow=True, name=next(iter(used), "")) as scope:
        store.evictor.spare(scope, used)
        scope.uncharged_bytes = UNCHARGED_SCRATCH_BYTES
        scope.may_evict = scope.account is None or may_write(scope.name or "")
        stored = operands(store.claim_names(scope, used))
        evaluation = Evaluation(program, scope, stored)
        evaluation.run()
        names = {tensor.holder: name for name, tensor in stored.items()}
        readings.items = [Reading(result) for result in evaluation.results()]
        readings.read(scope, [(r, names.get(r.tensor.holder, "")) for r in readings.items])
    return readings


def operands(entries: Mapping[str, Entry]) -> dict[str, Tensor]:
    return {name: entry.allocated(name) for name, entry in entries.items()}


def stat(store: Store, names: Sequence[str]) -> list[Status]:
    """All of one moment."""
    catalog = store.catalog

    def status(name: str) -> Status:
        for version in absent:
            is_own = name in catalog and not catalog.version_at(version.prefix)
            if name.startswith(f"{version.prefix}/") and not is_own:
                if (entry := version.members.get(name)) is None:
                    raise NotFound(
                        f"no tensor is named {name!r}; list {version.prefix!r} to see them"
                    )
                return Status(name, entry, entry.revision)
        return catalog.status(name)

    with store.resolver.describing(names) as absent, catalog.transaction():
        return [status(name) for name in names]


def listing(store: Store, prefix: str, after: str, count: int) -> list[Status]:
    """The first `count` names that the prefix covers and that sort after `after`."""
    catalog, prefix = store.catalog, prefix and check_prefix(prefix)
    low, high = span(prefix)
    low = max(low, after + "\0")
    with store.resolver.describing_under(prefix) as absent, catalog.transaction():
        itself, names = catalog.find(prefix), catalog.between(low, high, count)
        for version in absent:
            names = version.members.between(low, high)
            if prefix != version.prefix:  # A tensor of the set's very name is this server's own.
                itself = version.members.get(prefix)
        first = [(prefix, itself)] if itself and prefix > after else []
        items = itertools.islice(itertools.chain(first, names.items()), count)
        return [Status(name, entry, entry.revision) for name, entry in items]
