"""Has a remote reader's `fetch_all` send deltas from a version that both sides still have.

They are made for the first reader that asks, and kept beside that older version for the others.
"""

import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tensord._common.digests import digest
from tensord.errors import NotFound
from tensord_server.catalog import Frozen
from tensord_server.memory.pool import Scope
from tensord_server.memory.transfer import outlets
from tensord_server.store.deltas import MIN_BYTES, Deltas, can_be_base, pair_of
from tensord_server.store.reads import Reading, Readings
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import Tensor

_SLICE_KEYS = 512  # Claimed at once.


@dataclass(slots=True)
class _Made:
    revision: int  # Of the version that they lead to.
    deltas: Deltas
    digests: dict[str, bytes] = field(default_factory=dict)  # Empty for a key that has no delta.
    lock: threading.Lock = field(default_factory=threading.Lock)


def use_deltas(
    store: Store, readings: Readings, prefix: str, since: int, known: Collection[str]
) -> None:
    """`known` are the keys that the reader has of the version at the revision `since`."""
    catalog = store.catalog
    # A mapped member is read as a copy with no holder. It can change at no new revision.
    wanted = {
        reading.key: reading
        for reading in readings.items
        if reading.pin and reading.pin.block.holder and reading.nbytes >= MIN_BYTES
        if reading.key in known and reading.tensor.is_row_major
        if not reading.tensor.geometry.offset
    }
    if not wanted or since == readings.revision:
        return
    try:
        base = catalog.freeze(prefix, since)
    except NotFound:
        return
    try:
        with catalog.transaction():
            if not isinstance(base.cache, _Made) or base.cache.revision != readings.revision:
                base.cache = _Made(readings.revision, Deltas(store.pool))
            made = base.cache
        with made.lock:
            keys = [key for key in wanted if key not in made.digests]
            for start in range(0, len(keys), _SLICE_KEYS):
                _make(store, base, made, {key: wanted[key] for key in keys[start:][:_SLICE_KEYS]})
    finally:
        catalog.thaw(base)
    for key, reading in wanted.items():
        if frames := made.deltas.get(key):
            reading.send_as(frames, made.digests[key])


def _make(store: Store, base: Frozen, made: _Made, wanted: Mapping[str, Reading]) -> None:
    blocks = {key: reading.pin.block for key, reading in wanted.items() if reading.pin}
    with Scope(store.pool) as scope:
        entries = store.claim(
            scope,
            lambda: {key: e for key in wanted if (e := base.names.get(f"{base.prefix}/{key}"))},
            unread=lambda *_: True,  # What is spilled is read from the disk, and stays there.
        )
        pairs = {
            key: pair_of(old, blocks[key])
            for key, entry in entries.items()
            if isinstance(old := entry.tensor, Tensor) and can_be_base(old, wanted[key].tensor)
        }
        made.deltas.plan(pairs)()
    for key, reading in wanted.items():
        tensor, arrays = reading.tensor, outlets(blocks[key], reading.nbytes)
        has_delta = made.deltas.get(key) is not None
        made.digests[key] = digest(tensor.dtype, tensor.shape, arrays) if has_delta else b""
