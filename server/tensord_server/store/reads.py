"""The calls that read. A value leaves as a copy if it is small, and under a pin if it is not."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from typing_extensions import Self

from tensord.dtypes import Array
from tensord.errors import NotFound
from tensord.limits import INLINE_BYTES
from tensord.places import DEFAULT_PLACE
from tensord_server.memory.backings import card_ordinal
from tensord_server.memory.holders import Holder, Owner, Pin
from tensord_server.memory.place import packs_if_need_be
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import device_of
from tensord_server.ops.program import Evaluation, Program
from tensord_server.ops.workspace import Workspace
from tensord_server.store.catalog import Entry, Status
from tensord_server.store.names import check_prefix
from tensord_server.store.store import Store
from tensord_server.tensors.crossing import payload
from tensord_server.tensors.tensor import Blank, StringTensor, Tensor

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
    tag: bytes = b""

    def arrays(self) -> Iterator[Array]:
        """Host arrays whose row-major bytes are a pinned payload, each valid until the next."""
        assert self.pin is not None
        return payload(self.tensor, self.pin.block, self.nbytes)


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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.pins:
            self.store.unpin(self.pins)
            self.pins = []

    def read(self, scope: Scope, wanted: Iterable[tuple[Reading, str]]) -> None:
        """Reads tensors, each with its name, whose holders the scope has claimed."""
        large = []
        budget = _INLINE_BUDGET_BYTES
        for reading, name in wanted:
            tensor = reading.tensor
            if isinstance(tensor, StringTensor) and not tensor.is_whole:
                place = tensor.place if card_ordinal(tensor.place) is None else DEFAULT_PLACE
                tensor = Workspace(scope, place).copy(tensor)
            reading.nbytes = nbytes = tensor.nbytes
            if nbytes < INLINE_BYTES and nbytes <= budget:
                budget -= nbytes
                if device_of(block := tensor.holder.block):
                    reading.data = b"".join(a.tobytes() for a in payload(tensor, block, nbytes))
                else:
                    reading.data = tensor.payload_on(block.view(tensor.holder.nbytes)).tobytes()
                continue
            if tensor.holder.mappings:
                tensor = Workspace(scope, tensor.place).copy(tensor)
            reading.tensor = tensor
            large.append((reading, name))
        if large:  # Last, so that no failure leaves a pin behind.
            holders = [(reading.tensor.holder, name) for reading, name in large]
            self.pins = self.store.pool.ledger.pin_all(holders, self.owner)
            for (reading, _), pin in zip(large, self.pins, strict=True):
                reading.pin = pin


def fetch(store: Store, owner: Owner, name: str, *, with_status: bool = False) -> Readings:
    readings = Readings(store, owner)
    with Scope(store.pool, overflow=True) as scope:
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
    store: Store, owner: Owner, program: Program, is_wanted: Callable[[], bool]
) -> Readings:
    readings = Readings(store, owner)
    with Scope(store.pool, is_wanted, overflow=True) as scope:
        stored = operands(store.claim_names(scope, program.names()))
        evaluation = Evaluation(program, scope, stored)
        evaluation.run()
        names = {tensor.holder: name for name, tensor in stored.items()}
        readings.items = [Reading(result) for result in evaluation.results()]
        readings.read(scope, [(r, names.get(r.tensor.holder, "")) for r in readings.items])
    return readings


def operands(entries: Mapping[str, Entry]) -> dict[str, Tensor]:
    return {name: entry.allocated(name) for name, entry in entries.items()}


def _tag(tensor: Tensor | Blank) -> bytes:
    """Stands for the value of a tensor whose bytes have a digest, and so never change."""
    if isinstance(tensor, Blank) or not (digest := tensor.holder.digest):
        return b""
    meta = f"{tensor.place} {tensor.dtype} {tensor.geometry[:]}".encode()
    return hashlib.blake2b(digest + meta, digest_size=16).digest()


def fetch_all(
    store: Store,
    owner: Owner,
    prefix: str,
    known: Mapping[str, int],
    known_tags: Mapping[str, bytes],
) -> Readings:
    """`known` has the caller's revision of each key, and `known_tags` its tag."""
    catalog, prefix = store.catalog, check_prefix(prefix)
    readings = Readings(store, owner)

    def members() -> dict[str, Entry]:
        record = catalog.sets.get(prefix)
        readings.attrs = record.attrs if record else {}
        readings.revision = catalog.set_revision(prefix)
        if not readings.revision:
            hint = (
                "fetch() reads that tensor" if prefix in catalog.entries else "check its spelling"
            )
            raise NotFound(f"nothing lies under the prefix {prefix!r}; {hint}")
        return {name: catalog.entries[name] for name in catalog.under(prefix)}

    def is_known(name: str, entry: Entry) -> bool:
        key = name[len(prefix) + 1 :]
        if (tag := known_tags.get(key)) and tag == _tag(entry.tensor):
            return True
        # In this order, because the end of a mapping raises the revision first.
        is_mapped = entry.holder is not None and entry.holder.mappings
        return not is_mapped and known.get(key) == entry.revision

    with Scope(store.pool, overflow=True) as scope:
        entries = store.claim(scope, members, unread=is_known)
        first_on: dict[Holder, int] = {}
        items, wanted, start = readings.items, [], len(prefix) + 1
        for position, (name, entry) in enumerate(entries.items()):
            tensor = entry.allocated(name)
            reading = Reading(tensor, name[start:], entry.revision, tag=_tag(tensor))
            items.append(reading)
            if (known or known_tags) and is_known(name, entry):
                continue
            earlier = first_on.setdefault(tensor.holder, position)
            twin = items[earlier].tensor
            if (
                earlier < position
                and twin.dtype is tensor.dtype
                and twin.geometry == tensor.geometry
            ):
                reading.same_as = earlier
            else:
                wanted.append((reading, name))
        readings.read(scope, wanted)
    return readings


def stat(store: Store, names: Sequence[str]) -> list[Status]:
    with store.catalog.lock:
        return [store.catalog.status(name) for name in names]


def listing(store: Store, prefix: str, after: str, count: int) -> list[Status]:
    """The first `count` names that the prefix covers and that sort after `after`."""
    catalog, prefix = store.catalog, prefix and check_prefix(prefix)
    with catalog.lock:
        itself = [prefix] if prefix in catalog.entries and prefix > after else []
        names = itertools.chain(itself, catalog.under(prefix, after))
        return [catalog.status(name) for name in itertools.islice(names, count)]
