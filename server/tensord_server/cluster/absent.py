"""Reads parts of the versions that are not here whole, by pulling those parts as selections."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tensord.errors import Conflict, NotFound, TensordError, Unavailable
from tensord_server.catalog import Version
from tensord_server.catalog.names import span
from tensord_server.cluster.copies import Copies
from tensord_server.cluster.descriptions import Descriptions
from tensord_server.cluster.manifests import Description
from tensord_server.cluster.orders import Order, Selected, Selection
from tensord_server.cluster.pulls import Pulls
from tensord_server.cluster.sources import Unwanted
from tensord_server.cluster.view import Record
from tensord_server.sets.reads import member
from tensord_server.store.resolver import Absent, Parts, Wanted
from tensord_server.tensors.boxes import Box, enclosing


@dataclass(eq=False)
class PartReader:
    """Its methods raise `Unwanted` if the version goes meanwhile."""

    _copies: Copies
    _descriptions: Descriptions
    _pulls: Pulls

    def meta(
        self, record: Record, prefix: str = "", description: Description | None = None
    ) -> Version:
        """Returns a version's members with no bytes, or only those under a prefix inside it."""
        try:
            description = description or self._descriptions.of(
                record, self._pulls.sources(Order(record))
            )
        except TensordError as error:
            raise Unavailable(f"cannot describe {record.prefix!r}: {error}") from None
        version = self._descriptions.meta(record, description)
        if prefix in ("", record.prefix):
            return version
        if not (members := version.members.between(*span(prefix))):
            raise NotFound(f"nothing lies under the prefix {prefix!r}; check its spelling")
        return replace(version, prefix=prefix, members=members, attrs={})

    @contextmanager
    def reading(
        self,
        record: Record,
        meta: Version,
        parts: Parts,
        is_wanted: Wanted | None,
        *,
        follow: bool = False,
    ) -> Iterator[tuple[Version, Parts]]:
        """Gives a version that has parts of `meta`'s members, with their keys and indexes in it.

        With no `is_wanted`, it pulls nothing.
        """
        lead = f"{meta.prefix}/"[len(record.prefix) + 1 :]
        has_repeats = len({key for key, _ in parts}) < len(parts)
        boxes, rests = [], []
        for position, (key, index) in enumerate(parts):
            tensor, name = member(meta, key).tensor, str(position) if has_repeats else key
            box, rest = enclosing(tensor.shape, index)
            if tensor.dtype.is_string:
                box, rest = Box.whole(tensor.shape), list(index)
            boxes.append(Selected(lead + name, lead + key, box))
            rests.append((name, rest))
        order = Order(record, selection=Selection(sorted(boxes)))
        while True:
            with self._copies.selections.using(order.id, is_read=True, follow=follow) as held:
                if held is not None:
                    terms = {
                        "prefix": meta.prefix,
                        "attrs": meta.attrs,
                        "revision": record.revision,
                    }
                    yield replace(held.version, **terms), rests  # type: ignore[arg-type]
                    return
            if is_wanted is None or not self._pulls.finish(order, "read", is_wanted):
                raise Unwanted


class OpenVersion(Absent):
    def __init__(
        self, reader: PartReader, record: Record, prefix: str, on_close: Callable[[], None]
    ) -> None:
        self.description = reader.meta(record, prefix)
        self._reader = reader
        self._record = record
        self._on_close = on_close

    @contextmanager
    def reading(self, parts: Parts, is_wanted: Wanted) -> Iterator[tuple[Version, Parts]]:
        for _ in range(2):  # A pull of the newest gives up if that is replaced and sources fail.
            try:
                with self._reader.reading(
                    self._record, self.description, parts, is_wanted
                ) as found:
                    yield found
                    return
            except Unwanted:
                continue
        raise Conflict(
            f"{self.description.label} is gone: its time to live has ended, or this server lost "
            "its lease while it was open; open the set again"
        )

    def close(self) -> None:
        self._on_close()
