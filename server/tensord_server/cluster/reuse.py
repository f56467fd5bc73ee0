"""Finds the holders that a new copy can share with other copies, whose bytes are equal."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tensord_server.catalog import Names, Version
from tensord_server.cluster.copies import Copies, Copy
from tensord_server.memory.holders import Holder
from tensord_server.sets.digests import Damaged, damage_in
from tensord_server.store.store import Store

Kept = Mapping[str, tuple[Holder, bytes]]  # By key, a holder and its digest.
# Given a copy, returns for keys of the new one a key of that copy and the digest that it must have.
Matcher = Callable[[Copy], Mapping[str, tuple[str, bytes]]]


@contextmanager
def unchanged(
    store: Store,
    copies: Copies,
    candidates: AbstractContextManager[list[Copy]],
    place: str,
    match: Matcher,
) -> Iterator[Kept]:
    """Gives, by key, the holders that are seen to have the right bytes, with their digests.

    They last for the block, and the copies that they come from need not. A holder serves one key
    alone: equal tensors that were not tied must not become so.
    """
    versions, found = store.catalog.versions, dict[str, tuple[Holder, bytes]]()
    with ExitStack() as stack:
        with candidates as listed:
            for copy in listed:
                try:
                    seen, taken = copy.version.members, {holder for holder, _ in found.values()}
                    wanted = {key: one for key, one in match(copy).items() if key not in found}
                    part, more = _part_with(copy.version, place, wanted, taken)
                    with store.catalog.transaction():
                        if copy.version.members is not seen:
                            continue
                        versions.hold(part)
                    stack.callback(versions.unhold, part)
                    if damaged := damage_in(store, part):
                        raise Damaged(damaged)
                    found |= more
                except Damaged as damage:
                    copies.discard(copy, damage.members)
        yield found


def _part_with(
    version: Version, place: str, wanted: Mapping[str, tuple[str, bytes]], taken: set[Holder]
) -> tuple[Version, dict[str, tuple[Holder, bytes]]]:
    """Returns a version of the members on that place that have those digests, and them by key."""
    rows, found, keys = [], {}, {own: (key, digest) for key, (own, digest) in wanted.items()}
    for name, entry, holder in version.members.rows() if wanted else ():
        key, digest = keys.get(name[len(version.prefix) + 1 :], ("", b""))
        if key and holder and holder not in taken and holder.place == place:  # noqa: SIM102
            if version.digests.get(holder) == digest:
                rows.append((name, entry, holder))
                found[key] = holder, digest
                taken.add(holder)
    return Version(version.prefix, Names.of(rows), {}, digests=dict(found.values())), found
