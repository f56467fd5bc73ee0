"""A queue's own record: its state, and the ids that have lately been finished.

It lies in *pages*, which are sets with attrs and no members. One commit to the last page finishes a
batch, counts it and remembers its ids, so no restart can find one of those without the others.
"""

import json
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import xxhash

from tensord.errors import OutOfMemory
from tensord_server.catalog import Attrs, Names, Version
from tensord_server.store.store import Store

WINDOW = 65_536  # So many ids are remembered, of items and of their batches together.
_PAGE_IDS, _DIGEST_CHARS = 128, 32
_IDS, _STATE = "tensord.ids", "tensord.queue"


@dataclass(slots=True)
class State:
    capacity: int
    acknowledged: int = 0
    stale: int = 0
    # By segment, the marks that have been committed here and may not be in the segment yet.
    marks: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class _Page:
    number: int
    digests: str  # End to end.

    def each(self) -> Iterable[str]:
        text = self.digests
        return (text[at : at + _DIGEST_CHARS] for at in range(0, len(text), _DIGEST_CHARS))


def digest_of(id: str) -> str:
    return xxhash.xxh3_128_hexdigest(id.encode())


class Log:
    """Its queue's lock guards it."""

    def __init__(self, store: Store, prefix: str) -> None:
        self.digests: set[str] = set()
        self._store = store
        self._prefix = prefix
        self._pages = deque[_Page]()

    def restore(self, pages: Mapping[int, Mapping[str, str]]) -> State:
        """Takes up the pages that are stored, given their attrs by number."""
        self._pages.extend(_Page(number, pages[number][_IDS]) for number in sorted(pages))
        self.digests.update(digest for page in self._pages for digest in page.each())
        return State(**json.loads(pages[max(pages)][_STATE]))

    def commit(self, state: State, digests: list[str]) -> None:
        """Stores the state and adds the digests, or raises and does neither."""
        fields: dict[str, Any] = {name: getattr(state, name) for name in State.__slots__}
        text, added, last = json.dumps(fields), "".join(digests), None
        if self._pages:
            last = self._pages[-1]
        try:
            if last is None or len(last.digests) >= _PAGE_IDS * _DIGEST_CHARS:
                self._begin_page(text, added)
                last = None
        except OutOfMemory:  # With no name to spare, items must still be able to leave.
            if last is None:
                raise
        if last is not None:
            self._set(last, {_IDS: last.digests + added, _STATE: text})
            last.digests += added
        self.digests.update(digests)
        with suppress(OutOfMemory):  # The next commit tries again.
            while len(self.digests) - len(self._pages[0].digests) // _DIGEST_CHARS >= WINDOW:
                with self._store.catalog.transaction() as transaction:
                    transaction.replace_shared(self._name(self._pages[0]), None)
                self.digests.difference_update(self._pages.popleft().each())

    def _begin_page(self, state: str, digests: str) -> None:
        page = _Page(self._pages[-1].number + 1 if self._pages else 0, digests)
        version = Version(self._name(page), Names(), self._charged({_IDS: digests, _STATE: state}))
        with self._store.catalog.transaction() as transaction:
            transaction.replace_shared(version.prefix, version)
        self._pages.append(page)

    def _set(self, page: _Page, attrs: Mapping[str, str]) -> None:
        charged = self._charged(attrs)
        with self._store.catalog.transaction() as transaction:
            transaction.set_attrs(self._name(page), charged)

    def _charged(self, attrs: Mapping[str, str]) -> Attrs:
        """No quota or capacity may keep a consumer from making room."""
        return Attrs(attrs).charge(self._store.pool, force=True)

    def _name(self, page: _Page) -> str:
        return f"{self._prefix}/{page.number:012}"
