"""The `gpu_pinned` backing: the `cpu` one, with each committed page registered with CUDA."""

from collections.abc import Iterator

from tensord.cuda import Card
from tensord.errors import OutOfMemory
from tensord.sizes import format_size
from tensord_server.memory.device import page_size
from tensord_server.memory.host import SharedBacking


class PinnedBacking(SharedBacking):
    def __init__(self, card: Card, capacity_bytes: int) -> None:
        card.synchronize()  # Makes the context, so that a card with no room for it fails now.
        self.page_bytes = page_size(capacity_bytes)
        self._card = card
        self._registered: set[int] = set()
        super().__init__(capacity_bytes)

    def commit(self, offset: int, nbytes: int) -> None:
        super().commit(offset, nbytes)
        try:
            for page in range(offset, offset + nbytes, self.page_bytes):
                self._card.register(self._address + page, self.page_bytes)
                self._registered.add(page)
        except BaseException as error:
            self.decommit(offset, nbytes)
            if not isinstance(error, OutOfMemory):
                raise
            raise OutOfMemory(f"CUDA could not pin {format_size(nbytes)}: {error}") from error

    def decommit(self, offset: int, nbytes: int) -> None:
        # First, or the cards would keep the old pages.
        self._unregister(self._registered.intersection(self._pages(offset, nbytes)))
        super().decommit(offset, nbytes)

    def close(self) -> None:
        self._unregister(set(self._registered))
        self._card.close()
        super().close()

    def pieces(self, offset: int, nbytes: int) -> Iterator[tuple[int, int, int]]:
        """Each one's address, distance from `offset` and length: no copy may span two pages."""
        for page in self._pages(offset, nbytes):
            start, end = max(page, offset), min(page + self.page_bytes, offset + nbytes)
            yield self._address + start, start - offset, end - start

    def _pages(self, offset: int, nbytes: int) -> range:
        return range(offset - offset % self.page_bytes, offset + nbytes, self.page_bytes)

    def _unregister(self, pages: set[int]) -> None:
        for page in pages:
            self._card.unregister(self._address + page)
            self._registered.remove(page)
