"""The `gpu_pinned` backing: the `cpu` one, with each committed page registered with CUDA."""

from collections.abc import Iterator

from tensord._common.cuda import Gpu
from tensord._common.sizes import format_size
from tensord.errors import OutOfMemory
from tensord_server.memory.device import page_size
from tensord_server.memory.host import SharedBacking


class PinnedBacking(SharedBacking):
    def __init__(self, gpu: Gpu, capacity_bytes: int) -> None:
        gpu.synchronize()  # Makes the context, so that a GPU with no room for it fails now.
        self.page_bytes = page_size(capacity_bytes)
        self._gpu = gpu
        self._registered: set[int] = set()
        super().__init__(capacity_bytes)

    def commit(self, offset: int, nbytes: int) -> None:
        super().commit(offset, nbytes)
        try:
            for page in range(offset, offset + nbytes, self.page_bytes):
                self._gpu.register(self._address + page, self.page_bytes)
                self._registered.add(page)
        except BaseException as error:
            self.decommit(offset, nbytes)
            if not isinstance(error, OutOfMemory):
                raise
            raise OutOfMemory(f"CUDA could not pin {format_size(nbytes)}: {error}") from error

    def decommit(self, offset: int, nbytes: int) -> None:
        # First, or the GPUs would keep the old pages.
        self._unregister(self._registered.intersection(self._pages(offset, nbytes)))
        super().decommit(offset, nbytes)

    def close(self) -> None:
        self._unregister(set(self._registered))
        self._gpu.close()
        super().close()

    def pinned_pieces(self, offset: int, nbytes: int) -> Iterator[tuple[int, int, int]]:
        """Cuts the bytes at each page's end, since each page is registered by itself."""
        for page in self._pages(offset, nbytes):
            start, end = max(page, offset), min(page + self.page_bytes, offset + nbytes)
            yield self._address + start, start - offset, end - start

    def _pages(self, offset: int, nbytes: int) -> range:
        return range(offset - offset % self.page_bytes, offset + nbytes, self.page_bytes)

    def _unregister(self, pages: set[int]) -> None:
        for page in pages:
            self._gpu.unregister(self._address + page)
            self._registered.remove(page)
