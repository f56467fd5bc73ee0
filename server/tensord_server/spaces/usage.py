"""Who holds the memory, by prefix and by place. Present names are added up from their leaves."""

import bisect
import heapq
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from tensord._common.sizes import format_size
from tensord.results import PinInfo, PlaceStats, Usage
from tensord_server.catalog import Leaf, Names, Version
from tensord_server.catalog.names import covers, overlap, span
from tensord_server.memory.blocks import Block
from tensord_server.memory.holders import Holder, Owner
from tensord_server.memory.place import Place
from tensord_server.sets.drafts.draft import open_drafts
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import DenseTensor

_NAMED, _NAME_CHARS = 3, 100  # In advice, which must fit an error's text.
_ADVISED_CHILDREN = 1000
_LARGE_BYTES, _SMALL_SHARE = 1 << 20, 4
_SEARCHED_LEAVES = 64
_HISTORY = Owner(0, "history")

_count, _nbytes, _aliased, _last = map(attrgetter, ("count", "nbytes", "aliased", "last"))


@dataclass(slots=True)
class _Sum:
    tensors: int = 0
    nbytes: int = 0
    aliased: frozenset[Holder] = frozenset()

    def add_leaves(self, leaves: Sequence[Leaf]) -> "_Sum":
        aliased: list[frozenset[Holder]] = []
        for start in range(0, len(leaves), 256):  # So that each is in the cache for all three.
            some = leaves[start : start + 256]
            self.tensors += sum(map(_count, some))
            self.nbytes += sum(map(_nbytes, some))
            aliased += filter(None, map(_aliased, some))
        self.aliased = self.aliased.union(*aliased)
        return self

    def add_rows(self, leaf: Leaf, start: int, end: int) -> None:
        self.tensors += end - start
        holders = filter(None, leaf.holders[start:end])
        if leaf.aliased:
            self.aliased |= leaf.aliased.intersection(leaf.holders[start:end])
            holders = filter(lambda holder: holder not in leaf.aliased, holders)
        self.nbytes += sum(map(_nbytes, holders))

    @property
    def held_bytes(self) -> int:
        return self.nbytes + sum(map(_nbytes, self.aliased)) if self.aliased else self.nbytes


def usage(store: Store, prefix: str, roots: Sequence[str], most_children: int) -> Usage:
    """Counts what `roots` cover, which are the prefix itself or some that lie under it."""
    leaves = _leaves(store, roots)
    children, is_cut = _children(leaves, prefix, most_children)
    total = _Sum().add_leaves(leaves) if is_cut else _joined(children.values())
    children.pop(prefix, None)
    apart: list[Counter[str]] = []
    for named in _apart(store, roots):
        apart.append(counts := Counter[str]())
        seen: set[tuple[str, Block]] = set()
        for name, block, nbytes in named:
            for where in {prefix, _child(prefix, name)}:
                if (where, block) not in seen:
                    seen.add((where, block))
                    counts[where] += nbytes
    for child in sorted({name for counts in apart for name in counts} - {prefix, *children}):
        if not (is_cut := is_cut or len(children) >= most_children):
            children[child] = _Sum()

    history, drafts, deleted = (counts.get for counts in apart)
    whole, *parts = [
        Usage(x, found.tensors, found.held_bytes, history(x, 0), drafts(x, 0), deleted(x, 0))
        for x, found in [(prefix, total), *sorted(children.items())]
    ]
    return whole._replace(children={part.prefix: part for part in parts}, has_more=is_cut)


def _leaves(store: Store, roots: Sequence[str]) -> Sequence[Leaf]:
    with store.catalog.transaction():
        parts = [store.catalog.covered(root).leaves for root in roots]
    if len(parts) == 1:
        return parts[0]
    return list(heapq.merge(*parts, key=_last))


def _child(prefix: str, name: str) -> str:
    """Returns the name up to the end of its first segment below the prefix."""
    end = name.find("/", len(prefix) + 1)
    return name if end < 0 else name[:end]


def _children(leaves: Sequence[Leaf], prefix: str, most: int) -> tuple[dict[str, _Sum], bool]:
    """Returns the first children and the prefix's own tensor, and whether there are more."""
    children: dict[str, _Sum] = {}
    at = 0
    while at < len(leaves):
        names, start, leaf = leaves[at].names(), 0, leaves[at]
        at += 1
        while start < len(names):
            child = _child(prefix, name := names[start])
            if (found := children.get(child)) is None:
                if len(children) - (prefix in children) >= most and child != prefix:
                    # "a.b" sorts between "a" and "a/b", so some may lack what lies under them.
                    for other in (name[:end] for end in range(len(prefix) + 1, len(name))):
                        if other in children and name < f"{other}/":
                            children[other].add_leaves(Names(leaves).between(*span(other)).leaves)
                    return children, True
                found = children[child] = _Sum()
            end = start + 1 if child == name else bisect.bisect_left(names, f"{child}0", start)
            found.add_rows(leaf, start, end)
            start = end
        if child != name:  # The leaves that follow may be all its own.
            end = bisect.bisect_left(leaves, f"{child}0", at, key=_last)
            children[child].add_leaves(leaves[at:end])
            at = end
    return children, False


def _joined(parts: Collection[_Sum]) -> _Sum:
    aliased = frozenset[Holder]().union(*map(_aliased, parts))
    return _Sum(sum(part.tensors for part in parts), sum(map(_nbytes, parts)), aliased)


_Named = list[tuple[str, Block, int]]  # A name, its block, and its holder's bytes.


def _apart(store: Store, roots: Sequence[str]) -> tuple[_Named, _Named, _Named]:
    """Returns what no present name has: in older versions, in drafts, and for readers alone."""

    def is_wanted(name: str) -> bool:
        return any(covers(root, name) for root in roots)

    def only_in(versions: Iterable[Version]) -> _Named:
        near = (one for one in versions if any(overlap(root, one.prefix) for root in roots))
        rows = (row for version in near for row in version.members.rows())
        return [(n, h.block, h.nbytes) for n, _, h in rows if h and h.is_read_only and is_wanted(n)]

    history = only_in(store.catalog.retained())
    retained = {block for _, block, _ in history}
    opened = only_in({version for _, version in store.leases.with_subjects(Version)})
    deleted = [row for row in opened if row[1] not in retained]
    orphans = (pin for pin in store.pool.ledger.pins() if pin.block.holder is None)
    deleted += ((pin.label, pin.block, pin.nbytes) for pin in orphans if is_wanted(pin.label))
    drafted = (pair for one in open_drafts(store) if one.is_open for pair in one.named_holders())
    return history, [(n, h.block, h.nbytes) for n, h in drafted if is_wanted(n)], deleted


def place_stats(store: Store, place: Place) -> PlaceStats:
    history, drafts, _ = (_bytes_in(place, {row[1] for row in x}) for x in _apart(store, [""]))
    index = store.index.nbytes if store.index and place.name == "cpu" else 0
    return replace(place.stats(), history_bytes=history, draft_bytes=drafts, index_bytes=index)


def version_pins(store: Store, place: Place) -> list[PinInfo]:
    """Returns a pin for each older version, and for each reader that has a version open."""
    users = [(_HISTORY, version) for version in store.catalog.versions if version.is_retained]
    users += ((lease.owner, version) for lease, version in store.leases.with_subjects(Version))
    sizes = {v: _bytes_in(place, {h.block for h in v.members.holders()}) for _, v in users}
    return [
        PinInfo(
            pid=owner.pid,
            process=owner.process,
            name=version.label,
            nbytes=sizes[version],
            age_seconds=time.monotonic() - version.since,
            mutable=False,
            deleted=not version.is_retained
            and all(h.is_read_only for h in version.members.holders()),
        )
        for owner, version in users
        if sizes[version]
    ]


def _bytes_in(place: Place, blocks: Iterable[Block]) -> int:
    return sum([block.size for block in blocks if block.allocator is place.allocator])


def advice(store: Store, prefix: str, roots: Sequence[str]) -> str:
    """Returns sentences for an OutOfMemory: who holds most, and which small views keep much."""
    found = usage(store, prefix, roots, _ADVISED_CHILDREN)
    sizes = {
        name: one.held_bytes + one.history_bytes + one.draft_bytes + one.deleted_bytes
        for name, one in found.children.items()
    }
    text = ""
    if largest := [
        name for name in heapq.nlargest(_NAMED, sizes, sizes.__getitem__) if sizes[name]
    ]:
        listed = ", ".join(f"{_shown(name)} ({format_size(sizes[name])})" for name in largest)
        among = f"Of the first {_ADVISED_CHILDREN:,} prefixes, most" if found.has_more else "Most"
        text += f". {among} is held by {listed}"
    for held, name, shown in heapq.nlargest(_NAMED, _small_views(_leaves(store, roots))):
        text += (
            f". {_shown(name)} is a view of {format_size(shown)} that keeps {format_size(held)}, "
            "so save a copy() of it instead"
        )
    return text


def _small_views(leaves: Sequence[Leaf]) -> Iterator[tuple[int, str, int]]:
    """Finds views that show little of a large holder, in the leaves that hold most."""
    shown: Counter[Holder] = Counter()
    names: dict[Holder, str] = {}
    large = [leaf for leaf in leaves if leaf.nbytes >= _LARGE_BYTES or leaf.aliased]
    for leaf in heapq.nlargest(
        _SEARCHED_LEAVES, large, lambda leaf: leaf.nbytes + sum(map(_nbytes, leaf.aliased))
    ):
        for name, entry, holder in leaf.rows():
            if holder and holder.nbytes >= _LARGE_BYTES and isinstance(entry.tensor, DenseTensor):
                shown[holder] += entry.tensor.nbytes
                names.setdefault(holder, name)
    for holder, nbytes in shown.items():
        if _SMALL_SHARE * nbytes <= holder.nbytes:
            yield holder.nbytes, names[holder], nbytes


def _shown(name: str) -> str:
    return repr(name if len(name) <= _NAME_CHARS else f"{name[:_NAME_CHARS]}...")
