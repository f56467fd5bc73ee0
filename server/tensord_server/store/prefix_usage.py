"""What the names under a prefix hold. It adds up the leaves' summaries, and so visits few names."""

import bisect
import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from tensord._common.sizes import format_size
from tensord.results import Usage
from tensord_server.catalog import Frozen, Leaf, Names
from tensord_server.catalog.names import covers, overlap, span
from tensord_server.memory.holders import Holder
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import DenseTensor

_NAMED, _NAME_CHARS = 3, 100  # In advice, which must fit an error's text.
_ADVISED_CHILDREN = 1000
_LARGE_BYTES, _SMALL_SHARE = 1 << 20, 4
_SEARCHED_LEAVES = 64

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
    """Of all that `roots` cover: the prefix itself, or some that lie under it."""
    leaves = _leaves(store, roots)
    children, is_cut = _children(leaves, prefix, most_children)
    total = _Sum().add_leaves(leaves) if is_cut else _joined(children.values())
    children.pop(prefix, None)
    apart: list[Counter[str]] = []
    for named in _apart(store, roots):
        apart.append(counts := Counter[str]())
        seen: set[tuple[str, object]] = set()
        for name, key, nbytes in named:
            for where in {prefix, _child(prefix, name)}:
                if (where, key) not in seen:
                    seen.add((where, key))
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
    """The name, up to the end of its first segment below the prefix."""
    end = name.find("/", len(prefix) + 1)
    return name if end < 0 else name[:end]


def _children(leaves: Sequence[Leaf], prefix: str, most: int) -> tuple[dict[str, _Sum], bool]:
    """The first of them, and whether there are more. The prefix's own tensor is among them."""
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


_Named = Iterable[tuple[str, object, int]]  # A name, what its bytes are known by, and their count.


def _apart(store: Store, roots: Sequence[str]) -> tuple[_Named, _Named, _Named]:
    """What no present name has: in older versions, in drafts, and what only readers keep."""

    def is_wanted(name: str) -> bool:
        return any(covers(root, name) for root in roots)

    def only_in(versions: Iterable[Frozen]) -> Iterator[tuple[str, object, int]]:
        for version in versions:
            if any(overlap(root, version.prefix) for root in roots):
                for name, _, holder in version.names.rows():
                    if holder and holder.is_history and is_wanted(name):
                        yield name, holder, holder.nbytes

    history = list(only_in(store.catalog.older()))
    retained = {holder for _, holder, _ in history}
    opened = only_in({version for _, version in store.leases.with_subjects(Frozen)})
    deleted = [row for row in opened if row[1] not in retained]
    deleted += (
        (pin.label, pin.block, pin.nbytes)
        for pin in store.pool.ledger.pins()
        if pin.block.holder is None and is_wanted(pin.label)
    )
    drafts = [
        (name, holder, holder.nbytes)
        for draft in store.drafts
        if draft.is_open
        for name, holder in draft.named_holders()
        if is_wanted(name)
    ]
    return history, drafts, deleted


def advice(store: Store, prefix: str, roots: Sequence[str]) -> str:
    """Sentences for an OutOfMemory: who holds most, and which small views keep much."""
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
    """It looks in the leaves that hold most."""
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
