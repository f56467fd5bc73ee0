"""The GPUs as the local lane offers them: where values lie, and descriptors of their pages."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from tensord._common.frames import MAX_DESCRIPTORS
from tensord._common.rpcs import Role
from tensord.errors import InvalidArgument, PermissionDenied
from tensord.v1 import local_pb2 as pb
from tensord_server.memory.blocks import Block
from tensord_server.memory.device import DeviceBacking
from tensord_server.memory.pool import Pool
from tensord_server.rpc.local.sealed import SealedMemory
from tensord_server.store.readings import Reading


class LocalGpus:
    def __init__(self, pool: Pool, releases: SealedMemory) -> None:
        """The uint64 in `releases` changes before any page of a GPU is given back."""
        self._releases, self._numbers = releases.bytes.data.cast("Q"), itertools.count(1)
        self._releases[0] = 0  # In a memory folder, the last server has left its own count.
        backings = ((name, place.allocator.backing) for name, place in pool.places.items())
        self._gpus = [(name, b) for name, b in backings if isinstance(b, DeviceBacking)]
        for _, backing in self._gpus:
            backing.before_decommit = self._note_release

    def _note_release(self) -> None:
        self._releases[0] = next(self._numbers)

    def _offered(self, role: Role) -> list[tuple[str, DeviceBacking]]:
        """The importer of a page chooses its own access, so the read role is offered no GPU."""
        return self._gpus if role >= Role.write else []

    def describe(self, role: Role) -> list[pb.GpuRegion]:
        return [
            pb.GpuRegion(place=name, uuid=b.gpu.uuid, nbytes=b.span_bytes, page_bytes=b.page_bytes)
            for name, b in self._offered(role)
        ]

    def chosen(self, role: Role, numbers: Collection[int]) -> dict[str, int]:
        """The numbers of the GPUs that a request names, by place."""
        offered = self._offered(role)
        return {name: number for number, (name, _) in enumerate(offered) if number in numbers}

    def settle(self, numbers: Iterable[int]) -> None:
        """Waits for the server's own queued work, which another process's is not ordered with."""
        for number in numbers:
            self._gpus[number][1].gpu.synchronize()

    @contextmanager
    def export(
        self, role: Role, request: pb.ExportPagesRequest, held: Iterable[Block]
    ) -> Iterator[list[int]]:
        """Descriptors of pages under the held blocks, open until the block ends."""
        if role < Role.write:
            raise PermissionDenied("a GPU's pages cannot be shared read-only; use a write token")
        if request.gpu >= len(self._gpus):
            raise InvalidArgument(f"there is no GPU {request.gpu}; see Joined.gpus")
        if len(request.pages) > MAX_DESCRIPTORS:
            raise InvalidArgument(
                f"{len(request.pages)} pages are over the limit of {MAX_DESCRIPTORS} a request"
            )
        backing = self._gpus[request.gpu][1]
        size, strays = backing.page_bytes, set(request.pages)
        for block in held:
            if block.size and block.allocator.backing is backing:
                end = block.offset + block.size
                strays.difference_update(range(block.offset // size, -(-end // size)))
        if strays:
            raise InvalidArgument(f"page {min(strays)} is under no pin or reservation of yours")
        with ExitStack() as opened:
            descriptors = []
            for page in request.pages:
                descriptors.append(backing.export(page * size))
                opened.callback(os.close, descriptors[-1])
            yield descriptors


def gpu_of(reading: Reading, chosen: Mapping[str, int]) -> int | None:
    """The GPU on which the client wants this value to end up, however it travels."""
    tensor = reading.tensor
    return None if tensor.dtype.is_string else chosen.get(tensor.place)


def is_mappable(reading: Reading, chosen: Mapping[str, int]) -> bool:
    """Says whether a client can map a pinned value on a GPU. Torch has no negative strides."""
    assert reading.pin is not None
    tensor = reading.tensor
    return (
        gpu_of(reading, chosen) is not None
        and reading.pin.block.allocator.place == tensor.place
        and min(tensor.geometry.strides, default=0) >= 0
        and tensor.size > 0
    )
