"""Gathers a draft's values into requests, so that many share a call."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from tensord._common.dtypes import DType
from tensord._common.payload import Payload
from tensord._convert import ties
from tensord._convert.casts import Cast, cast_payload
from tensord._convert.payloads import Upload
from tensord._convert.shards import Shard, own_parts
from tensord._requests import Lod, build, lod_levels
from tensord.errors import InvalidArgument
from tensord.expressions import integers
from tensord.v1.version_service_pb2 import DraftPart, PutDraftRequest

_BATCH_PARTS = 4096
_BATCH_COPY_BYTES = 8 << 20  # Of casts.
_BATCH_GPU_BYTES = 256 << 20  # Of values on a GPU, which may have to be copied to the host.
_BATCH_LOD_OFFSETS = 1 << 16


class Batch:
    def __init__(self, lease: bytes) -> None:
        self.request = PutDraftRequest(lease=lease)
        self.upload = Upload()
        self.copied_bytes = 0
        self.gpu_bytes = 0
        self.lod_offsets = 0

    @property
    def is_full(self) -> bool:
        return (
            len(self.request.parts) >= _BATCH_PARTS
            or self.copied_bytes >= _BATCH_COPY_BYTES
            or self.gpu_bytes >= _BATCH_GPU_BYTES
            or self.lod_offsets >= _BATCH_LOD_OFFSETS
        )


class Batcher:
    """Batches one writer's values. They are `steady` if they all exist at once."""

    def __init__(self, lease: bytes, rank: int, dtype: DType | None, *, steady: bool) -> None:
        self._lease = lease
        self._rank = rank
        self._dtype = dtype
        self._steady = steady
        self._batch = Batch(lease)
        # The first key with each memory and box, its payload's meta, and the value to keep alive.
        self._firsts: dict[Hashable, tuple[str, DType, tuple[int, ...], Any]] = {}

    def add(self, key: str, value: Any, lod: Lod | None) -> Iterator[Batch]:
        """Yields the batches that must be sent before the value may change, or another comes."""
        value, dtype = (value.value, value.dtype) if type(value) is Cast else (value, self._dtype)
        try:
            for box in own_parts(value):
                self._add(key, box, dtype, lod)
                if self._batch.is_full or (self._batch.upload.streamed and not self._steady):
                    yield from self.rest()
        except InvalidArgument as error:
            raise InvalidArgument(f"{key!r:.200}: {error}") from None

    def rest(self) -> Iterator[Batch]:
        batch, self._batch = self._batch, Batch(self._lease)
        if batch.request.parts:
            yield batch

    def _add(self, key: str, value: Any, dtype: DType | None, lod: Lod | None) -> None:
        box: tuple[tuple[int, ...], ...] = ()
        if isinstance(value, Shard):
            box = tuple(integers(value.offset, "an offset")), tuple(integers(value.shape, "a size"))
            value = value.value
        mark = (ties.identity(value), box, dtype) if self._steady else None
        first = self._firsts.get(mark)
        # A lower rank may win the first key with other bytes, so this one needs its own. Equal
        # boxes are replicas of one shard, and a large one must not travel twice.
        if first is not None and first[0] != key and (box or not self._rank):
            part = self._part(key, box, first[2], lod_levels(lod))
            part.same_as, part.value.dtype = first[0], first[1].code
            part.value.shape.extend(first[2])
            return
        payload, is_copy = cast_payload(value, dtype)
        part = self._part(key, box, payload.shape, lod_levels(lod, payload))
        self._batch.upload.put(part.value, payload)
        if is_copy:
            self._batch.copied_bytes += payload.nbytes
        elif type(payload) is not Payload:
            self._batch.gpu_bytes += payload.nbytes
        if payload.nbytes and not payload.lod:
            if first is not None:
                part.like = first[0]
            elif self._steady:
                self._firsts[mark] = key, payload.dtype, payload.shape, value

    def _part(
        self, key: str, box: tuple[tuple[int, ...], ...], shape: tuple[int, ...], lod: list[Any]
    ) -> DraftPart:
        if box and not len(box[0]) == len(box[1]) == len(shape):
            raise InvalidArgument(
                f"a box of shape {shape} needs an offset and a shape of that rank, "
                f"not {box[0]} and {box[1]}"
            )
        add = self._batch.request.parts.add
        part = add(key=key) if key.isascii() else build(add, key=key)
        if box:
            part.offset.extend(box[0])
            part.shape.extend(box[1])
        if lod:
            part.lod.extend(lod)
            self._batch.lod_offsets += sum(len(level.offsets) for level in lod)
        return part


def least_bytes(pairs: Iterable[tuple[str, Any]], dtype: DType | None) -> int:
    """Returns a lower bound on the memory that some arrays and torch tensors take in a draft."""
    sizes = {}
    for _, value in pairs:
        if (itemsize := getattr(value, "itemsize", 0)) and not _is_text(value):
            stored = min(itemsize, dtype.itemsize) if dtype else itemsize
            sizes[ties.identity(value)] = value.nbytes // itemsize * stored
    return sum(sizes.values())


def _is_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OSTU"
