"""Digests of a version's tensors, and of the whole version.

They are XXH3-128. Servers of the first release send SHA-256, which is told apart by its length.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import partial

import xxhash

from tensord._common.digests import digest
from tensord._common.parallel import run_all, threads_for
from tensord_server.catalog import Version
from tensord_server.memory.transfer import outlets
from tensord_server.tensors.tensor import Tensor

DIGEST_BYTES = 16


def digests_of(tensors: Sequence[Tensor], size: int = DIGEST_BYTES) -> list[bytes]:
    """Of each tensor's dtype, shape and holder. The caller has claimed the holders."""
    found = [b""] * len(tensors)

    kind = xxhash.xxh3_128 if size == DIGEST_BYTES else hashlib.sha256

    def find(position: int, tensor: Tensor) -> None:
        arrays = outlets(tensor.holder.block, tensor.holder.nbytes)
        found[position] = digest(tensor.dtype, tensor.shape, arrays, kind)

    threads = threads_for(sum(tensor.holder.nbytes for tensor in tensors))
    run_all([partial(find, *numbered) for numbered in enumerate(tensors)], threads)
    return found


def seal(tensors: Mapping[str, Tensor]) -> None:
    """Gives each tensor's holder its digest. The caller has claimed them all."""
    distinct = {tensor.holder: tensor for tensor in tensors.values()}
    for holder, found in zip(distinct, digests_of(list(distinct.values())), strict=True):
        holder.digest = found


def mismatches(tensors: Mapping[str, Tensor], expected: Mapping[str, bytes]) -> list[str]:
    """The keys of those sealed tensors whose bytes are not the expected ones."""
    older = [key for key in tensors if len(expected[key]) != DIGEST_BYTES]
    found = {key: tensor.holder.digest for key, tensor in tensors.items()}
    found.update(zip(older, digests_of([tensors[key] for key in older], 32), strict=True))
    return [key for key in tensors if found[key] != expected[key]]


def version_digest(version: Version) -> str:
    """Of sealed members with their keys and LoDs, and of the attrs."""
    state = xxhash.xxh3_128(json.dumps(sorted(version.attrs.items())).encode())
    for key, tensor in version.tensors():
        state.update(f"\n{key}\n{[len(level) for level in tensor.lod]}".encode())
        state.update(tensor.holder.digest)
        for level in tensor.lod:
            state.update(level.data)
    return state.hexdigest()
