"""Makes the deltas between two versions, for the servers that pull one and for remote readers."""

import logging
import math
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress

import numpy as np

from tensord.errors import NotFound
from tensord_server.catalog import Version
from tensord_server.sets.claims import claimed
from tensord_server.sets.digests import box_name, digest_of
from tensord_server.store.readings import Reading, Readings
from tensord_server.store.store import Store
from tensord_server.tensors.box_deltas import cut
from tensord_server.tensors.boxes import Box
from tensord_server.tensors.deltas import MAX_SIZE, MIN_BYTES, Deltas, Frames, can_be_base, pair_of
from tensord_server.tensors.tensor import Tensor

_SLICE_KEYS = 512  # Claimed at once for a reader.

log = logging.getLogger(__name__)


def prepare(
    store: Store,
    deltas: Deltas,
    base: Version,
    target: Version,
    keys: Collection[str] | None = None,
) -> Callable[[], None]:
    """Returns what makes the deltas that are worth it, which must be called, on any thread.

    The caller uses both versions, and need not once this returns. Each delta can be taken as soon
    as it is made.
    """
    with ExitStack() as claims:
        olds, news = claims.enter_context(claimed(store, base, target, keys=keys))
        firsts = {new.holder: (key, new) for key, new in reversed(news.items())}
        pairs = {}
        for key, new in reversed(firsts.values()):
            if (old := olds.get(key)) is None:
                continue
            if old.holder is new.holder:
                deltas.unchanged.add(key)
            elif can_be_base(old, new) and new.is_row_major:  # noqa: SIM102
                if not (new.geometry.offset or new.holder.mappings):
                    pairs[key] = pair_of(old, new.holder.block)
        make, held = deltas.plan(pairs), claims.pop_all()

    def run() -> None:
        with held:
            try:
                make()
            except Exception:
                log.exception("making deltas failed, so whole tensors are sent")

    return run


def send_deltas(
    store: Store, readings: Readings, target: Version, since: int, known: Collection[str]
) -> None:
    """Turns readings into deltas from the version at `since`, of which the reader has those keys.

    They are made for the first reader that asks, and kept with that older version for the others.
    """
    catalog = store.catalog
    large = (x for x in readings.items if x.pin and x.pin.block.holder and x.nbytes >= MIN_BYTES)
    if not (wanted := {x.key: x for x in large if x.key in known}) or since == target.revision:
        return
    with suppress(NotFound), catalog.versions.releasing(catalog.open(target.prefix, since)) as base:
        with catalog.transaction():
            if base.deltas_to is None or base.deltas_to.revision != target.revision:
                base.deltas_to = Deltas(store.pool, target.revision)
            deltas = base.deltas_to
        with deltas.making:
            keys = [key for key in wanted if key not in deltas.digests]
            for start in range(0, len(keys), _SLICE_KEYS):
                prepare(store, deltas, base, target, some := keys[start:][:_SLICE_KEYS])()
                deltas.digests.update(dict.fromkeys(some, b""))
        for key, member in target.tensors(wanted).items():
            _send_as_delta(deltas, wanted[key], member)


def _send_as_delta(deltas: Deltas, reading: Reading, member: Tensor) -> None:
    """Gives the reading of a member, or of a box of it, its delta if there is one."""
    x, whole, pin = reading.tensor, member.geometry, reading.pin
    if pin is None or not deltas.get(reading.key):
        return
    start = np.unravel_index((x.geometry.offset - whole.offset) // x.dtype.itemsize, whole.shape)
    box = Box(tuple(map(int, start)), x.shape)
    if frames := delta_of_box(deltas, reading.key, member, box):
        if not deltas.digests.get(name := box_name(reading.key, member.shape, box)):
            deltas.digests[name] = digest_of(x, pin.block)
        reading.send_as(frames, deltas.digests[name])


def delta_of_box(deltas: Deltas, key: str, member: Tensor, box: Box) -> Frames | None:
    """Returns the delta of a box. Unless it is there, it is cut from the member's, and kept."""
    name = box_name(key, member.shape, box)
    if (frames := deltas.get(name)) or name == key or not (whole := deltas.get(key)):
        return frames
    frames = cut(b"".join(whole), member.dtype, member.shape, box)
    nbytes = math.prod(box.shape) * member.dtype.itemsize
    is_small = frames and sum(map(len, frames)) <= MAX_SIZE * nbytes
    return frames if frames and is_small and deltas.put(name, frames) else None
