"""The copies that keep frozen versions as they are, when a holder that they share may change."""

import logging

from tensord.errors import OutOfMemory
from tensord_server.catalog import Frozen
from tensord_server.memory.holders import Claim, Holder
from tensord_server.memory.place import packs_if_need_be
from tensord_server.memory.pool import Scope
from tensord_server.store.store import Store
from tensord_server.tensors.crossing import copy_holder

log = logging.getLogger(__name__)


def copy_if_frozen(scope: Scope, holder: Holder) -> Holder | None:
    """What to `detach` before a write to a holder that the scope has alone."""
    if not holder.frozen:
        return None
    try:
        copy = copy_holder(scope, holder, holder.place)
    except OutOfMemory as error:
        error.args = (
            "an older or an open version has this tensor too, so it must be copied first; close "
            f"that version or publish with a lower keep, or make room: {error}",
        )
        raise
    if holder.block.pins and not holder.mappings:  # So one copy serves its readers too.
        scope.pool.ledger.swap(holder, copy)
    scope.pool.place(holder.place).copied_bytes += holder.nbytes
    return copy


@packs_if_need_be
def detach(store: Store, version: Frozen, holder: Holder) -> None:
    """Gives a version that the caller uses a copy of the holder, if it still has that."""
    with Scope(store.pool, overflow=True, name=version.prefix) as scope:
        with store.catalog.transaction():
            if not version.has(holder):
                return
            scope.claim = claim = Claim((), (holder,), is_use=False)
            is_granted = store.pool.ledger.claim(claim)
        if not is_granted:
            store.pool.ledger.wait(claim)
        if (copy := copy_if_frozen(scope, holder)) is not None:
            with store.catalog.transaction() as transaction:
                transaction.detach(holder, copy)


def detach_mapped(store: Store, version: Frozen) -> None:
    """Stores through a live mapping are never seen, so such members are copied at once."""
    for holder in version.mapped:
        detach(store, version, holder)


def detach_history(store: Store, prefix: str) -> None:
    """For the version that a commit has just retained. With no room for that, it is dropped."""
    catalog = store.catalog
    with catalog.transaction():
        versions = [catalog.reuse(version) for version in catalog.older(prefix) if version.mapped]
    for version in versions:
        try:
            detach_mapped(store, version)
        except OutOfMemory as error:
            log.warning("cannot retain %r, which mutable_data() maps: %s", version.label, error)
            with catalog.transaction() as transaction:
                transaction.forget(version)
        finally:
            catalog.thaw(version)
