"""The digests of a version's tensors, and of the whole version. They are XXH3-128."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial

import xxhash

from tensord._common.chunks import pieces
from tensord._common.digests import digest
from tensord._common.dtypes import Shape
from tensord._common.parallel import run_all, threads_for
from tensord_server.catalog import Version
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder
from tensord_server.memory.transfer import outlets
from tensord_server.sets.claims import claimed
from tensord_server.store.store import Store
from tensord_server.tensors.boxes import Box
from tensord_server.tensors.tensor import Tensor

_SLIVER = 64  # A box is one if its member has so many times its elements.
_MAX_BOX_DIGESTS = 100_000


def digests_of(tensors: Iterable[Tensor]) -> dict[Holder, bytes]:
    """Hashes each tensor's dtype, shape and holder, which the caller has claimed."""
    distinct, found = {tensor.holder: tensor for tensor in tensors}, dict[Holder, bytes]()

    def find(holder: Holder, tensor: Tensor) -> None:
        found[holder] = digest(tensor.dtype, tensor.shape, outlets(holder.block, holder.nbytes))

    threads = threads_for(sum(holder.nbytes for holder in distinct))
    run_all([partial(find, *pair) for pair in distinct.items()], threads)
    return found


def digest_of(tensor: Tensor, block: Block) -> bytes:
    """Hashes a tensor or a box of one, whose block the caller has claimed or pinned."""
    arrays = tensor.payload(block, tensor.nbytes)
    flat = arrays if tensor.is_row_major else (x for array in arrays for x in pieces(array))
    return digest(tensor.dtype, tensor.shape, flat)


def digests_in_turn(tensors: Sequence[Tensor]) -> list[bytes]:
    """Hashes claimed tensors or boxes, on several threads."""
    found = [b""] * len(tensors)

    def find(at: int) -> None:
        found[at] = digest_of(tensors[at], tensors[at].holder.block)

    threads = threads_for(sum(tensor.nbytes for tensor in tensors))
    run_all([partial(find, at) for at in range(len(tensors))], threads)
    return found


def box_name(key: str, shape: Shape, box: Box) -> str:
    """Returns what the digest and the delta of a box of a member are kept under."""
    return key if box.shape == shape else f"{key}\n{box.start}{box.shape}"


def view_of(member: Tensor, box: Box) -> Tensor:
    """Returns a box of a member that is all of its holder."""
    if box.shape == member.shape:
        return member
    return member.viewed(box.within(member.shape, member.dtype.itemsize))


def damage_in(
    store: Store, version: Version, keys: Collection[str] | None = None
) -> dict[str, Holder]:
    """Returns the members that fail their digests, of a version that the caller uses.

    One that has no digest yet gets it.
    """
    with claimed(store, version, keys=keys) as (tensors,):
        found = digests_of(tensors.values())
        known = version.digests
        return {
            key: x.holder
            for key, x in tensors.items()
            if found[x.holder] != known.setdefault(x.holder, found[x.holder])
        }


class Damaged(Exception):
    """Some members of a version fail their digests."""

    def __init__(self, members: dict[str, Holder]) -> None:
        self.members = members


def digests_of_boxes(
    store: Store, version: Version, boxes: Sequence[tuple[str, Box]]
) -> list[bytes]:
    """Returns the digests of boxes of members, and keeps them with the version.

    A member is checked before a box of it is hashed, or damage would get a digest of its own. For
    a sliver of it that is done only once.
    """
    known, tensors = version.box_digests, version.tensors({key for key, _ in boxes})
    names = [box_name(key, tensors[key].shape, box) for key, box in boxes]
    found = {
        name: version.digests.get(tensors[key].holder) if name == key else known.get(name)
        for name, (key, _) in zip(names, boxes, strict=True)
    }
    if new := {name: box for name, box in zip(names, boxes, strict=True) if not found[name]}:
        unchecked = {
            key
            for key, box in new.values()
            if key not in known or _SLIVER * math.prod(box.shape) >= tensors[key].size
        }
        if damaged := damage_in(store, version, unchecked):
            raise Damaged(damaged)
        with claimed(store, version, keys={key for key, _ in new.values()}) as (tensors,):
            views = [view_of(tensors[key], box) for key, box in new.values()]
            found.update(zip(new, digests_in_turn(views), strict=True))
        if len(known) > _MAX_BOX_DIGESTS:
            known.clear()
        known.update({name: found[name] or b"" for name in new} | dict.fromkeys(unchecked, b""))
    return [found[name] or b"" for name in names]


def seal(store: Store, version: Version) -> None:
    """Forbids all writes to the holders of a version that the caller uses, and hashes them."""
    version.is_sealed = True
    with claimed(store, version) as (tensors,):
        version.digests = digests_of(tensors.values())


def version_digest(version: Version) -> str:
    """Hashes a sealed version's attrs, and its members with their keys and LoDs."""
    state = xxhash.xxh3_128(json.dumps(sorted(version.attrs.items())).encode())
    for key, tensor in version.tensors().items():
        state.update(f"\n{key}\n{[len(level) for level in tensor.lod]}".encode())
        state.update(version.digests[tensor.holder])
        for level in tensor.lod:
            state.update(level.data)
    return state.hexdigest()
