"""A set's history: listing it, and going back to an older version."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from tensord.errors import Conflict, NotFound
from tensord.results import VersionInfo
from tensord_server.catalog import Version, check_revision
from tensord_server.catalog.names import check_prefix, span
from tensord_server.memory.holders import Holder
from tensord_server.sets.reads import open_version
from tensord_server.store import copies
from tensord_server.store.resolver import PublishOptions, Wanted
from tensord_server.store.store import Store


def history(store: Store, prefix: str, is_wanted: Wanted, below: float) -> Iterator[VersionInfo]:
    """Yields a set's versions with revisions below that, newest first."""
    if (shared := store.resolver.history(prefix)) is not None:
        return (one for one in shared if one.revision < below)
    catalog = store.catalog
    with store.resolver.holding_under(prefix, is_wanted), catalog.transaction():
        versions = [replace(one) for one in (catalog.newest(prefix), *catalog.older(prefix))]
    return (version.info() for version in versions if version.revision < below)


def rollback(
    store: Store, prefix: str, revision: int, if_revision: int | None, is_wanted: Wanted
) -> int:
    """Publishes an older version again, on the same holders."""
    if (new := store.resolver.rollback(check_prefix(prefix), revision, if_revision)) is not None:
        return new
    with store.catalog.versions.releasing(open_version(store, prefix, revision, is_wanted)) as old:
        if not old.is_retained and revision != store.catalog.set_revision(old.prefix):
            raise NotFound(f"{old.label} is no longer retained; publish with keep=N to retain more")
        with store.request(uses=[old.prefix]):
            for holder in _named_elsewhere(store, old):
                copies.detach(store, old, holder)
            if (options := store.resolver.options_of(old.prefix)) is not None:
                options = replace(options, if_revision=if_revision, restores=revision)
            while (new := _publish_again(store, old, options, if_revision)) is None:
                continue
        copies.detach_history(store, old.prefix)
    return new


def _named_elsewhere(store: Store, version: Version) -> set[Holder]:
    """Returns its holders that a name outside the set can write to, as after a rename."""
    if not (live := {holder for holder in version.members.holders() if not holder.is_read_only}):
        return live
    names, (low, high) = store.catalog.under(""), span(version.prefix)
    assert high is not None
    outside = itertools.chain(names.between("", low).holders(), names.between(high, None).holders())
    return live.intersection(outside)


def _publish_again(
    store: Store, old: Version, shared: PublishOptions | None, if_revision: int | None
) -> int | None:
    """Returns None if the old version or the set has changed meanwhile, and nothing was done."""
    catalog, prefix, seen = store.catalog, old.prefix, old.members
    record, declarations = catalog.record(prefix), catalog.under(prefix).declarations()
    version = old.rebound(prefix, record.expires if record else None)
    with ExitStack() as stack:
        with catalog.transaction():
            if old.members is not seen:
                return None
            if shared is not None:
                stack.enter_context(catalog.versions.releasing(catalog.versions.acquire(version)))
            else:  # These holders must live on, even if a write gives the old version copies.
                store.pool.ledger.retain(seen.holders())
                stack.callback(store.pool.ledger.release, seen.holders())
        if shared is not None:
            return store.resolver.commit(version, shared)
        version = version.declared(seen.declarations() | declarations)
        with catalog.transaction(version) as transaction:
            if not (revision := catalog.set_revision(prefix)):
                raise NotFound(f"{prefix!r} has just been deleted")
            check_revision(prefix, revision, if_revision)
            if nested := next(filter(catalog.older, catalog.prefixes.sets_under(prefix)), None):
                raise Conflict(
                    f"a rollback of {prefix!r} would drop the history of the set {nested!r} inside "
                    "it; roll that back by its own prefix, or delete it first"
                )
            is_as_seen = old.members is seen and catalog.record(prefix) is record
            if is_as_seen and catalog.under(prefix).declarations() == declarations:
                return transaction.replace(version)
    return None
