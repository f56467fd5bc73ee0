"""Copy on write, which keeps versions as they are when a holder that they share changes."""

import logging

from tensord.errors import OutOfMemory
from tensord_server.catalog import Version
from tensord_server.memory.holders import Claim, Holder
from tensord_server.memory.place import retry_after_compact
from tensord_server.memory.pool import Scope
from tensord_server.store.store import Store
from tensord_server.tensors.crossing import copy_holder

log = logging.getLogger(__name__)


def detach_versions(store: Store, scope: Scope, holder: Holder) -> None:
    """Gives the versions that share a holder a copy of it. The scope has the holder alone."""
    if not holder.read_only_refs:
        return
    try:
        copy = copy_holder(scope, holder, holder.place)
    except OutOfMemory as error:
        if not holder.read_only_refs:  # Its reader has finished during the wait for room.
            return
        error.args = (
            "an older or an open version has this tensor too, so it must be copied first; close "
            f"that version or publish with a lower keep, or make room: {error}",
        )
        raise
    if holder.block.pins and not holder.mappings:  # So one copy serves its readers too.
        scope.pool.ledger.swap(holder, copy)
    scope.pool.place(holder.place).copied_bytes += holder.nbytes
    with store.catalog.transaction() as transaction:
        transaction.detach(holder, copy)


@retry_after_compact
def detach(store: Store, version: Version, holder: Holder) -> None:
    """Gives a version that the caller uses a copy of the holder, if it still has that."""
    with store.request(version.prefix, overflow=True) as scope:
        with store.catalog.transaction():
            if not version.has(holder):
                return
            scope.claim = claim = Claim((), (holder,), is_use=False)
            store.pool.ledger.claim(claim)
        store.pool.ledger.wait(claim)
        detach_versions(store, scope, holder)


def detach_mapped(store: Store, version: Version) -> None:
    """Copies the members that have live mappings, since no write through those is ever seen."""
    for holder in version.mapped:
        detach(store, version, holder)


def detach_history(store: Store, prefix: str) -> None:
    """Copies the mapped members of a version that has just been retained, or drops it."""
    catalog = store.catalog
    with catalog.transaction():
        mapped = [catalog.versions.acquire(one) for one in catalog.older(prefix) if one.mapped]
    for version in mapped:
        with catalog.versions.releasing(version):
            try:
                detach_mapped(store, version)
            except OutOfMemory as error:
                log.warning("cannot retain %r, which mutable_data() maps: %s", version.label, error)
                with catalog.transaction() as transaction:
                    transaction.forget(version)
