"""A server's queues by name, and their return after a restart."""

import logging
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping

from tensord.errors import InvalidArgument, NotFound, OutOfMemory, Stopping, Unavailable
from tensord.limits import MAX_QUEUE_ITEMS, MAX_QUEUES
from tensord_server.catalog.names import check_name, check_prefix
from tensord_server.defaults import QUEUES
from tensord_server.queues.queue import Queue, root_of
from tensord_server.queues.segments import Form, Segment
from tensord_server.store.leases import STOPPING
from tensord_server.store.store import Store

DEFAULT_CAPACITY = 4096
_STORED = re.compile(rf"{re.escape(QUEUES)}/(.+)/\+/(log|items)/([0-9]{{12,}})")

log = logging.getLogger(__name__)


class Homes:
    """Says which server has each queue, for one that stands alone. A cluster has a subclass."""

    def claim(self, name: str) -> str:
        """Returns the address of another server that has the queue, or else makes it this one's."""
        return ""

    def forget(self, name: str) -> str | None:
        """Returns the address of another live server that has it. Else it is nobody's from now on.

        None says that it was nobody's before.
        """
        return None


class Queues:
    def __init__(self, store: Store, homes: Homes | None = None) -> None:
        self._store = store
        self._homes = homes or Homes()
        self._lock = threading.Lock()
        self._queues: dict[str, Queue] = {}
        self._is_closed = False
        self._restore()

    def all(self) -> list[Queue]:
        return [queue for _, queue in sorted(self._queues.copy().items())]

    def get(self, name: str) -> Queue:
        if (queue := self._queues.get(name)) is None:
            raise NotFound(
                f"this server has no queue {name!r:.200}. It has been deleted, or lost in a "
                "restart with no --memory-dir; store.queue() makes it anew"
            )
        return queue

    def open(self, name: str, capacity: int | None) -> Queue | str:
        """Returns the queue, which may be new, or the address of the server that has it."""
        name = _checked(name)
        if capacity is not None and not 1 <= capacity <= MAX_QUEUE_ITEMS:
            raise InvalidArgument(f"capacity must be 1 to {MAX_QUEUE_ITEMS}, not {capacity}")
        with self._lock:
            if self._is_closed:
                raise Stopping(STOPPING)
            try:
                if home := self._homes.claim(name):
                    return home
            except Unavailable:
                if name not in self._queues:
                    raise
            if (queue := self._queues.get(name)) is not None:
                queue.set_capacity(capacity or queue.capacity)
                return queue
            try:
                if len(self._queues) >= MAX_QUEUES:
                    raise OutOfMemory(f"the server has its limit of {MAX_QUEUES} queues")
                self._store.catalog.has_queues = True
                (queue := Queue(self._store, name)).set_capacity(capacity or DEFAULT_CAPACITY)
            except OutOfMemory:
                self._homes.forget(name)
                raise
            self._queues[name] = queue
            return queue

    def delete(self, name: str) -> str:
        """Deletes a queue, or returns the address of the server that has it."""
        name = _checked(name)
        with self._lock:
            home = self._homes.forget(name)
            if name not in self._queues and home is not None:
                return home
            self.get(name).delete()
            del self._queues[name]
        return home or ""  # This server had only a copy from before the name was given up.

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for queue in self.all():
            queue.close()

    def _restore(self) -> None:
        stored = defaultdict[str, list[re.Match[str]]](list)
        for found in filter(None, map(_STORED.fullmatch, self._store.catalog.sets_at(QUEUES))):
            stored[found[1]].append(found)
        for name, sets in stored.items():
            try:
                self._queues[name] = self._restored(name, sets)
                self._store.catalog.has_queues = True
            except (LookupError, TypeError, ValueError, NotFound) as error:
                # Until a server has a queue, anyone may store sets with such names.
                log.warning("%r is no queue, and is left as it is: %r", root_of(name), error)

    def _restored(self, name: str, sets: Iterable[re.Match[str]]) -> Queue:
        catalog, pages, segments = self._store.catalog, dict[int, Mapping[str, str]](), []
        for found in sets:
            (_, kind, number), record = found.groups(), catalog.record(prefix := found[0])
            assert record is not None
            if kind == "log":
                pages[int(number)] = record.attrs
            else:
                nbytes = sum(holder.nbytes for holder in catalog.under(prefix).holders())
                segments.append(Segment.restored(int(number), prefix, record.attrs, nbytes))
        queue = Queue(self._store, name)
        queue.restore(pages, segments, dict(self._forms_of(segments[-1:])))
        return queue

    def _forms_of(self, segments: Iterable[Segment]) -> Iterable[tuple[str, Form]]:
        for segment in segments:
            for key in segment.labels.keys:
                name = f"{segment.prefix}/{key}"
                x = self._store.catalog.get(name).allocated(name)
                yield key, Form(x.dtype, x.shape[1:], len(x.lod), key in segment.labels.scalars)


def _checked(name: str) -> str:
    if "+" in (name := check_prefix(name)).split("/"):
        raise InvalidArgument(f"a queue's name cannot have the segment '+', as {name!r} does")
    check_name(f"{root_of(name)}/items/{0:012}/key")
    return name
