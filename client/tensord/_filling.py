"""Reads boxes of an open version into memory that the caller has. It checks all of them first."""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensord._common import dtypes
from tensord._common.dtypes import Array, Shape
from tensord._common.items import array_on
from tensord._common.parallel import copy_all
from tensord._convert import values
from tensord._convert.shards import Shard, is_dtensor, local_shards
from tensord._convert.targets import Target, to_target
from tensord._requests import Pairs, pairs_of, refuse
from tensord._transport.link import Link
from tensord.errors import InvalidArgument, NotAllocated, NotFound, OutOfMemory
from tensord.expressions import integers
from tensord.v1.tensor_pb2 import TensorInfo
from tensord.v1.tensor_service_pb2 import Item
from tensord.v1.version_service_pb2 import ReadVersionRequest

_BATCH_PARTS = 4096
_LEAST_BATCH_BYTES = 1 << 20
_BATCH_BYTES = 1 << 30  # Pinned at once.
_BATCH_COPY_BYTES = 64 << 20  # Of those that may reach this process as copies.


@dataclass(slots=True)
class Fill:
    key: str
    offset: Shape
    target: Target
    info: TensorInfo

    @property
    def nbytes(self) -> int:
        return math.prod(self.target.shape) * self.target.dtype.itemsize

    def halves(self) -> list["Fill"]:
        """Cuts it in two, along its first axis that is longer than 1."""
        axis, dim = next(pair for pair in enumerate(self.target.shape) if pair[1] > 1)
        return [
            Fill(
                self.key,
                (*self.offset[:axis], self.offset[axis] + start, *self.offset[axis + 1 :]),
                self.target.narrowed(axis, start, stop),
                self.info,
            )
            for start, stop in ((0, dim // 2), (dim // 2, dim))
        ]


def plan(
    infos: Mapping[str, TensorInfo], targets: Pairs, label: str, *, strict: bool, cast: bool
) -> list[Fill]:
    """Checks the targets and lists the fills. Of tied targets, only the last is filled."""
    fills: dict[Hashable, Fill] = {}
    absent: dict[Hashable, str] = {}
    used: set[Hashable] = set()
    for key, value in pairs_of(targets):
        info = infos.get(key)
        used.add(info and _view(info))
        try:
            for box in local_shards(value) if is_dtensor(value) else (value,):
                target = to_target(box.value if isinstance(box, Shard) else box)
                if info is None:
                    absent[target.identity] = key
                else:
                    fills[target.identity] = Fill(
                        key, _check(info, box, target, cast), target, info
                    )
        except InvalidArgument as error:
            raise InvalidArgument(f"{key!r:.200}: {error}") from None
    if strict:
        missing = [key for memory, key in absent.items() if memory not in fills]
        refuse(missing, f"cannot be found in {label}; pass strict=False to leave them", NotFound)
        unused = [key for key, info in infos.items() if _view(info) not in used]
        refuse(unused, f"of {label} would go to no target; pass strict=False to pass over them")
    return [fill for fill in fills.values() if 0 not in fill.target.shape]


def _view(info: TensorInfo) -> Hashable:
    """Returns a key that is equal for tied members."""
    return info.holder_id or info.name, info.offset, info.dtype, *info.shape, *info.strides


def _check(info: TensorInfo, box: object, target: Target, cast: bool) -> Shape:
    """Returns where the target's box begins."""
    dtype, shape = dtypes.from_code(info.dtype), tuple(info.shape)
    if not info.initialized:
        raise NotAllocated(f"{info.name!r} has no memory yet; feed it or allocate() it")
    offset, whole = (0,) * len(shape), target.shape
    if isinstance(box, Shard):
        offset, whole = tuple(integers(box.offset, "an offset")), tuple(box.shape)
    can_cast = cast and {dtype.kind, target.dtype.kind}.isdisjoint("sp")
    if whole != shape or (dtype is not target.dtype and not can_cast):
        raise InvalidArgument(f"the set has {dtype} {shape}, and the target {target.dtype} {whole}")
    if not len(offset) == len(target.shape) == len(shape) or (
        0 not in target.shape
        and not all(0 <= at <= n - m for at, m, n in zip(offset, target.shape, shape, strict=True))
    ):
        raise InvalidArgument(f"a box of shape {target.shape} at {offset} lies outside {shape}")
    return offset


def run(link: Link, lease: bytes, fills: Sequence[Fill]) -> None:
    """Reads in batches. If the server has no room to pull one, they get smaller."""
    on_host = [fill for fill in fills if fill.target.array is not None]
    others = [fill for fill in fills if fill.target.array is None]
    most_bytes = math.inf
    try:
        for left in map(deque, (on_host, others)):
            while left:
                batch = _next_batch(left, most_bytes)
                try:
                    _read(link, lease, batch)
                except OutOfMemory:
                    most_bytes = sum(fill.nbytes for fill in batch) / 2
                    if most_bytes < _LEAST_BATCH_BYTES:
                        raise
                    left.extendleft(reversed(batch))
    finally:
        for fill in on_host:
            fill.target.note_write()


def _read(link: Link, lease: bytes, batch: Sequence[Fill]) -> None:
    request = _request(lease, batch)
    if link.patiently().name != "local":
        link.download_into("ReadVersion", request, partial(_land, batch))
    elif batch[0].target.array is not None:
        _copy(batch, link.download("ReadVersion", request, "read").arrays)
    else:
        delivery = link.download("ReadVersion", request, "private")
        for fill, source in zip(batch, values.convert_all(delivery, "torch", False), strict=True):
            fill.target.fill_from_torch(source)


def _next_batch(left: deque[Fill], most_bytes: float) -> list[Fill]:
    batch: list[Fill] = []
    nbytes = cost = 0
    while left and len(batch) < _BATCH_PARTS and cost < _BATCH_BYTES:
        size = (fill := left[0]).nbytes
        if size > most_bytes:
            left.extendleft(reversed(left.popleft().halves()))
        elif (nbytes := nbytes + size) > most_bytes:
            break
        else:
            is_mapped = fill.info.place == "cpu" and not fill.info.spilled
            cost += size if is_mapped else size * (_BATCH_BYTES // _BATCH_COPY_BYTES)
            batch.append(left.popleft())
    return batch


def _request(lease: bytes, fills: Sequence[Fill]) -> ReadVersionRequest:
    request = ReadVersionRequest(lease=lease)
    for fill in fills:
        part, shape = request.parts.add(key=fill.key), fill.target.shape
        cut = [axis for axis, dim in enumerate(fill.info.shape) if dim != shape[axis]]
        for axis in range(max(cut, default=-1) + 1):
            bounds = part.index.add().slice
            bounds.start, bounds.stop = fill.offset[axis], fill.offset[axis] + shape[axis]
    return request


def _copy(fills: Sequence[Fill], sources: Sequence[Array | None]) -> None:
    copies = []
    for fill, source in zip(fills, sources, strict=True):
        assert source is not None
        if (array := fill.target.array) is not None and _is_exact(fill):
            copies.append((array, source))
        else:
            fill.target.fill(source)
    copy_all(copies)


def _land(fills: Sequence[Fill], items: Sequence[Item]) -> Iterator[Array]:
    """The bytes go straight into a target whose memory is the payload as it is."""
    for fill, item in zip(fills, items, strict=True):
        array = fill.target.array
        if item.HasField("data"):
            fill.target.fill(array_on(item, bytearray(item.data), 0, 0))
        elif (
            array is not None
            and _is_exact(fill)
            and array.flags.c_contiguous
            and array.dtype.isnative
        ):
            yield np.asarray(array).reshape(-1).view(np.uint8)
        else:
            yield (buffer := np.empty(item.streamed_bytes, np.uint8))
            fill.target.fill(array_on(item, buffer, 0, 0))


def _is_exact(fill: Fill) -> bool:
    return fill.target.dtype.code == fill.info.dtype
