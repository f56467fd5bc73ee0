"""The calls on spaces. The catalog stores the policies, and the accounts follow it."""

from tensord.errors import InvalidArgument, NotFound
from tensord.limits import MAX_SPACES
from tensord.results import SpaceInfo
from tensord_server.catalog import Names
from tensord_server.catalog.names import check_prefix, covers, overlap
from tensord_server.defaults import QUEUES, SHARDS
from tensord_server.memory.accounts import Account, Policy
from tensord_server.sets.drafts.draft import open_drafts
from tensord_server.spaces.eviction import Evictor
from tensord_server.store.store import Store


def set_space(store: Store, prefix: str, policy: Policy) -> SpaceInfo:
    """Makes or changes a space. A new one is charged what lies there, even past its quota."""
    catalog, accounts, prefix = store.catalog, store.pool.accounts, prefix and check_prefix(prefix)
    if policy.quota_bytes is not None and policy.quota_bytes >= 1 << 63:
        raise InvalidArgument(f"a quota of {policy.quota_bytes} bytes is out of range")
    with catalog.transaction() as transaction:
        if (is_new := prefix not in catalog.spaces) and len(catalog.spaces) >= MAX_SPACES:
            raise InvalidArgument(f"the server has its limit of {MAX_SPACES} spaces; remove some")
        transaction.set_space(prefix, policy)
        accounts.set(prefix, policy)
        account = accounts.table[prefix]
    if is_new:
        _charge_present(store, prefix)
    if (
        policy.quota_bytes is not None
        and (excess := account.charged_bytes - policy.quota_bytes) > 0
    ):
        accounts.evict(account, excess, 1)
    return describe(account)


def remove_space(store: Store, prefix: str) -> None:
    """Removes a space. Its tensors stay, and are charged to the space above it if any."""
    prefix = prefix and check_prefix(prefix)
    with store.catalog.transaction() as transaction:
        if prefix not in store.catalog.spaces:
            raise NotFound(f"there is no space {prefix!r}; see `tensord spaces`")
        transaction.set_space(prefix, None)
        store.pool.accounts.set(prefix, None)


def resume(store: Store) -> None:
    """Starts eviction, and charges each restored holder by a name that it has now."""
    Evictor(store)
    outermost: list[str] = []
    for prefix, policy in sorted(store.catalog.spaces.items()):
        store.pool.accounts.set(prefix, policy)
        if not any(covers(other, prefix) for other in outermost):
            outermost.append(prefix)
    for prefix in outermost:
        _charge_present(store, prefix)


def _charge_present(store: Store, prefix: str) -> None:
    catalog = store.catalog
    with catalog.transaction():
        older = (one.members for one in catalog.retained() if overlap(prefix, one.prefix))
        parts: list[Names] = [catalog.covered(prefix), *older]
    for leaf in (leaf for names in parts for leaf in names.leaves):
        named = zip(leaf.names(), leaf.holders, strict=True)
        store.pool.accounts.adopt(pair for pair in named if covers(prefix, pair[0]))
    for top in (SHARDS, QUEUES):
        store.pool.accounts.adopt((name, holder) for name, _, holder in catalog.under(top).rows())
    for draft in open_drafts(store):
        if overlap(prefix, draft.terms.prefix):
            store.pool.accounts.adopt(draft.named_holders())


def describe(account: Account) -> SpaceInfo:
    counts = account.charged_bytes, account.evictions, account.evicted_bytes, account.refusals
    return SpaceInfo(account.prefix, *account.policy, *counts)


def describe_all(store: Store) -> list[SpaceInfo]:
    store.pool.accounts.catch_up()
    return [describe(account) for _, account in sorted(store.pool.accounts.table.items())]
