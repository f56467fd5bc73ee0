"""The calls that read. A value leaves as a copy if it is small, and under a pin if it is not."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from tensord.dtypes import Array
from tensord.errors import InvalidArgument, NotFound
from tensord.limits import INLINE_BYTES, MAX_INFOS
from tensord_server.memory.holders import Holder, Owner, Pin
from tensord_server.memory.pool import Scope
from tensord_server.ops.program import Evaluation, Program
from tensord_server.ops.workspace import Workspace
from tensord_server.store.catalog import Entry, Status
from tensord_server.store.names import check_prefix
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import DenseTensor, Tensor

_INLINE_BUDGET_BYTES = 16 << 20  # Of one call. Past it, small values are pinned too.


@dataclass(slots=True)
class Reading:
    """One value. It has `data`, a `pin`, or `same_as`; or it is unchanged."""

    tensor: Tensor  # For its meta alone: its holder may have changed since.
    key: str = ""
    revision: int = 0
    nbytes: int = 0
    data: bytes | None = None
    pin: Pin | None = None
    same_as: int | None = None

    def array(self) -> Array:
        """A pinned value's payload, with the tensor's own strides."""
        assert self.pin is not None
        block = self.pin.block
        dense = isinstance(self.tensor, DenseTensor)
        return self.tensor.payload_on(block.view(block.size if dense else self.nbytes))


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
    inline_bytes: int = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.pins:
            self.store.unpin(self.pins)
            self.pins = []

    def add(
        self, scope: Scope, tensor: Tensor, name: str, key: str = "", revision: int = 0
    ) -> None:
        """Reads a tensor whose holder the scope has claimed."""
        try:
            self.items.append(self._read(scope, Reading(tensor, key, revision), name))
        except BaseException:
            self.__exit__()
            raise

    def _read(self, scope: Scope, reading: Reading, name: str) -> Reading:
        tensor = reading.tensor
        if not isinstance(tensor, DenseTensor) and not tensor.is_whole:
            tensor = Workspace(scope, tensor.place).copy(tensor)
        reading.nbytes = nbytes = tensor.nbytes
        if nbytes < INLINE_BYTES and self.inline_bytes + nbytes <= _INLINE_BUDGET_BYTES:
            self.inline_bytes += nbytes
            reading.data = tensor.payload_on(tensor.holder.view()).tobytes()
            return reading
        if tensor.holder.mappings:
            tensor = Workspace(scope, tensor.place).copy(tensor)
        reading.tensor = tensor
        reading.pin = self.store.pool.ledger.pin(tensor.holder, self.owner, name)
        self.pins.append(reading.pin)
        return reading


def fetch(store: Store, owner: Owner, name: str, *, with_status: bool = False) -> Readings:
    readings = Readings(store, owner)
    with Scope(store.pool) as scope:
        entry = store.claim_names(scope, (name,))[name]
        if with_status:
            readings.status = Status(name, entry, entry.revision)
        readings.add(scope, entry.allocated(name), name)
    return readings


def evaluate(store: Store, owner: Owner, program: Program) -> Readings:
    readings = Readings(store, owner)
    with Scope(store.pool) as scope:
        stored = operands(store.claim_names(scope, program.names()))
        evaluation = Evaluation(program, scope, stored)
        evaluation.run()
        names = {tensor.holder: name for name, tensor in stored.items()}
        for result in evaluation.results():
            readings.add(scope, result, names.get(result.holder, ""))
    return readings


def operands(entries: Mapping[str, Entry]) -> dict[str, Tensor]:
    return {name: entry.allocated(name) for name, entry in entries.items()}


def fetch_all(store: Store, owner: Owner, prefix: str, known: Mapping[str, int]) -> Readings:
    catalog, prefix = store.catalog, check_prefix(prefix)
    readings = Readings(store, owner)

    def members() -> dict[str, Entry]:
        record = catalog.sets.get(prefix)
        readings.attrs = record.attrs if record else {}
        readings.revision = catalog.set_revision(prefix)
        if not readings.revision:
            hint = "fetch() reads that tensor" if prefix in catalog.entries else "see list()"
            raise NotFound(f"nothing lies under the prefix {prefix!r}; {hint}")
        return {name: catalog.entries[name] for name in catalog.under(prefix)}

    with Scope(store.pool) as scope:
        entries = store.claim(scope, members)
        first_on: dict[Holder, tuple[int, Tensor]] = {}
        for position, (name, tensor) in enumerate(operands(entries).items()):
            key, revision = name[len(prefix) + 1 :], entries[name].revision
            if known and known.get(key) == revision and not tensor.holder.mappings:
                readings.items.append(Reading(tensor, key, revision))
                continue
            earlier, twin = first_on.setdefault(tensor.holder, (position, tensor))
            if earlier < position and (twin.dtype, twin.geometry) == (
                tensor.dtype,
                tensor.geometry,
            ):
                readings.items.append(Reading(tensor, key, revision, same_as=earlier))
            else:
                readings.add(scope, tensor, name, key, revision)
    return readings


def stat(store: Store, names: Sequence[str]) -> list[Status]:
    if len(names) > MAX_INFOS:
        raise InvalidArgument(f"a Stat of {len(names)} names is over the limit of {MAX_INFOS}")
    with store.catalog.lock:
        return [store.catalog.status(name) for name in names]


def listing(store: Store, prefix: str, after: str, count: int) -> list[Status]:
    """The first `count` names that the prefix covers and that sort after `after`."""
    catalog, prefix = store.catalog, prefix and check_prefix(prefix)
    with catalog.lock:
        itself = [prefix] if prefix in catalog.entries and prefix > after else []
        names = itertools.chain(itself, catalog.under(prefix, after))
        return [catalog.status(name) for name in itertools.islice(names, count)]
