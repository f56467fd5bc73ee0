"""The digests of a version's tensors, and of the whole version. They are XXH3-128."""

import json
from collections.abc import Iterable, Mapping
from functools import partial

import xxhash

from tensord._common.digests import digest
from tensord._common.parallel import run_all, threads_for
from tensord_server.catalog import Version
from tensord_server.memory.holders import Holder
from tensord_server.memory.transfer import outlets
from tensord_server.sets.claims import claimed
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import Tensor


def digests_of(tensors: Iterable[Tensor]) -> dict[Holder, bytes]:
    """Hashes each tensor's dtype, shape and holder, which the caller has claimed."""
    distinct, found = {tensor.holder: tensor for tensor in tensors}, dict[Holder, bytes]()

    def find(holder: Holder, tensor: Tensor) -> None:
        found[holder] = digest(tensor.dtype, tensor.shape, outlets(holder.block, holder.nbytes))

    threads = threads_for(sum(holder.nbytes for holder in distinct))
    run_all([partial(find, *pair) for pair in distinct.items()], threads)
    return found


def mismatches(tensors: Mapping[str, Tensor], expected: Mapping[str, bytes]) -> list[str]:
    """Returns the keys of those claimed tensors whose bytes are not the expected ones."""
    found = digests_of(tensors.values())
    return [key for key, tensor in tensors.items() if found[tensor.holder] != expected[key]]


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
