"""A session's view of the server's gpus: their pages, imported and mapped in this process.

A page that stayed mapped here could not be released by the server. So pages to read are counted,
and stay only while a tensor uses them. That also keeps them current: the server replaces no page
that lies under a pin or a reservation. Pages to write stay for the next feed, as importing one
costs more than filling it, but only until the server is about to give any page back.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tensord._common.cuda import Driver, Gpu
from tensord.errors import TensordError
from tensord.v1.local_pb2 import GpuRegion

Extent = tuple[int, int]
# Asks the server for descriptors of these pages of a GPU. The caller closes them.
Exporter = Callable[[int, Sequence[int]], list[int]]

_EXPORT_PAGES = 64  # Each is a descriptor of the server's for a moment, and many clients may ask.


class Window:
    """Addresses that mirror a part of a GPU's range."""

    def __init__(
        self, gpu: Gpu, number: int, page_bytes: int, extent: Extent, *, writable: bool
    ) -> None:
        self.gpu = gpu
        self._number = number
        self._page_bytes = page_bytes
        self._writable = writable
        pages = self._pages(extent)
        nbytes = len(pages) * page_bytes
        address = gpu.reserve(nbytes, page_bytes)
        self.origin = address - pages.start * page_bytes  # The address of the range's offset 0.
        self.close = weakref.finalize(self, _unreserve, gpu, address, nbytes, os.getpid())
        self.close.atexit = False
        self._lock = threading.Lock()
        self._users: dict[int, set[int]] = {}  # Of each mapped page.

    def hold(self, extents: Mapping[int, Extent], export: Exporter) -> None:
        """Maps the pages under each user's extent. However this ends, `let_go` undoes it."""
        self._hold(extents.items(), export)

    def keep(self, extents: Iterable[Extent], export: Exporter) -> None:
        """Maps the pages under the extents, until `unmap_all`."""
        self._hold([(0, extent) for extent in extents], export)

    def unmap_all(self, pid: int) -> None:
        """Unmaps every page, none of which may have queued work. A forked child does nothing."""
        if os.getpid() == pid:
            with suppress(TensordError):  # A context that has failed keeps nothing.
                self._unmap(self._users)
            self.close()

    def _hold(self, extents: Collection[tuple[int, Extent]], export: Exporter) -> None:
        with self._lock:
            wanted = {page for _, extent in extents for page in self._pages(extent)}
            missing = sorted(wanted - self._users.keys())
            mapped: list[int] = []
            try:
                for start in range(0, len(missing), _EXPORT_PAGES):
                    self._import(missing[start : start + _EXPORT_PAGES], export, mapped)
                for user, extent in extents:
                    for page in self._pages(extent):
                        self._users.setdefault(page, set()).add(user)
            except BaseException:
                self._unmap(page for page in mapped if page not in self._users)
                raise

    def let_go(self, extents: Mapping[int, Extent]) -> bool:
        """Waits for this process's work on the GPU, and unmaps the pages with no other user.

        It is safe to repeat. While a graph is being captured nobody may wait: it returns False.
        """
        try:
            self.gpu.synchronize()
        except TensordError as error:  # Otherwise the context has failed, and runs no more work.
            if "STREAM_CAPTURE" in str(error):
                return False
        with self._lock:
            for user, extent in extents.items():
                for page in self._pages(extent):
                    if (users := self._users.get(page)) is not None:
                        users.discard(user)
                        if not users:
                            del self._users[page]
                            with suppress(TensordError):
                                self._unmap([page])
        return True

    def _import(self, pages: Sequence[int], export: Exporter, mapped: list[int]) -> None:
        gpu, size = self.gpu, self._page_bytes
        descriptors = export(self._number, pages)
        try:
            if len(descriptors) != len(pages):
                raise TensordError("the GPU's pages did not arrive; raise `ulimit -n`")
            for page, descriptor in zip(pages, descriptors, strict=True):
                handle = gpu.adopt(descriptor)
                try:
                    gpu.map(self.origin + page * size, size, handle, writable=self._writable)
                    mapped.append(page)
                finally:
                    gpu.release(handle)  # The mapping keeps the memory.
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _unmap(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.gpu.unmap(self.origin + page * self._page_bytes, self._page_bytes)

    def _pages(self, extent: Extent) -> range:
        return range(extent[0] // self._page_bytes, -(-extent[1] // self._page_bytes))


def _unreserve(gpu: Gpu, address: int, nbytes: int, pid: int) -> None:
    if os.getpid() == pid:  # A forked child cannot use CUDA.
        with suppress(TensordError):  # A context that has failed keeps nothing.
            gpu.unreserve(address, nbytes)


class GpuMapping:
    """Pinned bytes on a GPU, for a framework to adopt. The pin ends once this has died."""

    def __init__(self, window: Window, extent: Extent) -> None:
        self.__cuda_array_interface__: dict[str, Any] = {
            "version": 2,
            "shape": (extent[1] - extent[0],),
            "typestr": "|u1",
            "strides": None,
            # Torch refuses the read-only flag. The mapping is read-only all the same.
            "data": (window.origin + extent[0], False),
        }


class Gpus:
    """The server's GPUs. CUDA starts only when a call needs one, as it rules out a later fork."""

    def __init__(self, regions: Sequence[GpuRegion], releases: memoryview) -> None:
        """`releases` is the server's counter, which changes before it gives a page back."""
        self._releases = releases
        self._imports: dict[int, _Imports] = {}
        self._regions = list(regions)
        self._lock = threading.RLock()
        self._found: dict[int, Gpu | None] = {}
        self._windows: dict[int, Window] = {}

    def for_fetch(self) -> list[int]:
        """The GPUs that this process is not yet known to lack."""
        return [n for n in range(len(self._regions)) if self._found.get(n, True)]

    def for_feed(self) -> list[int]:
        """The GPUs that this process has, if it uses CUDA already."""
        # Another thread may be midway through the import.
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if not getattr(cuda, "is_initialized", bool)():
            return []
        return [number for number in range(len(self._regions)) if self.find(number)]

    def find(self, number: int) -> Gpu | None:
        """Returns a GPU, or None if this process lacks it, a driver, or a torch with CUDA."""
        with self._lock:
            if number not in self._found:
                import torch

                self._found[number] = None
                if torch.cuda.is_available():
                    with suppress(TensordError):
                        self._found[number] = Driver().find(self._regions[number].uuid)
            return self._found[number]

    def reading(self, number: int) -> Window | None:
        """The whole range, read-only. None if this process cannot have it."""
        with self._lock:
            if number not in self._windows and (gpu := self.find(number)):
                region = self._regions[number]
                try:
                    self._windows[number] = Window(
                        gpu, number, region.page_bytes, (0, region.nbytes), writable=False
                    )
                except TensordError:  # No room for a context, or no addresses.
                    self._found[number] = None
            return self._windows.get(number)

    @contextmanager
    def writing(self, number: int, extents: Sequence[Extent], export: Exporter) -> Iterator[Window]:
        """Reserved bytes, writable. The copies to them have finished once the block ends."""
        with self._lock:
            self.drop_stale_imports()
            if (imports := self._imports.get(number)) is None:
                gpu, region = self.find(number), self._regions[number]
                assert gpu is not None
                window = Window(gpu, number, region.page_bytes, (0, region.nbytes), writable=True)
                imports = self._imports[number] = _Imports(window, self._releases[0])
        imports.window.keep(extents, export)
        with imports.window.gpu.finishing():
            yield imports.window
        self.drop_stale_imports()

    def drop_stale_imports(self) -> None:
        """Drops the writable pages if the server has released any. Feeds under way keep theirs."""
        with self._lock:
            for number, imports in list(self._imports.items()):
                if imports.releases != self._releases[0]:
                    del self._imports[number]


class _Imports:
    """Writable pages, which stay mapped for as long as this lives."""

    def __init__(self, window: Window, releases: int) -> None:
        self.window = window
        self.releases = releases
        weakref.finalize(self, window.unmap_all, os.getpid()).atexit = False
