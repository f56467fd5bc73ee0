"""Claims the members of versions, for work on their bytes."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from tensord_server.catalog import Version
from tensord_server.memory.holders import Claim
from tensord_server.memory.pool import Scope
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import Tensor


@contextmanager
def claimed(
    store: Store, *versions: Version, keys: Collection[str] | None = None, is_use: bool = False
) -> Iterator[list[dict[str, Tensor]]]:
    """Gives, for each version that the caller uses, its tensors by key, or those among `keys`.

    A spilled one stays on the disk.
    """
    with Scope(store.pool) as scope:
        while True:
            seen = [version.members for version in versions]
            found = [version.tensors(keys) for version in versions]
            holders = {tensor.holder for tensors in found for tensor in tensors.values()}
            with store.catalog.transaction():
                if seen != [version.members for version in versions]:
                    continue
                scope.claim = claim = Claim(holders, is_use=is_use)
                store.pool.ledger.claim(claim)
            store.pool.ledger.wait(claim)
            if seen == [version.members for version in versions]:  # Else a write has come first.
                break
            scope.unclaim()
        yield found
