"""Keeps a holder charged to a space that has a name for it, through renames and aliases."""

from tensord_server.catalog import Catalog, Change
from tensord_server.memory.accounts import Accounts
from tensord_server.memory.holders import Holder


class Charges:
    """A holder that has names in several spaces stays with its payer while that has one."""

    def __init__(self, accounts: Accounts, catalog: Catalog) -> None:
        self._accounts = accounts
        self._catalog = catalog
        self._crossing: set[Holder] = set()  # They may have a name outside their payer.
        catalog.follow(self._on_change)

    def admit(self, name: str, holder: Holder | None, nbytes: int) -> None:
        """Makes room for bytes that are about to get a name in another space, or refuses them."""
        accounts = self._accounts
        if holder is None or (account := accounts.of(name)) is None:
            return
        paying = set(payer.chain()) if (payer := accounts.payer_of(holder.block)) else ()
        if others := [space for space in account.chain() if space not in paying]:
            accounts.take(account, nbytes, among=others)
            accounts.give_back(account, nbytes)

    def _on_change(self, change: Change) -> None:
        accounts = self._accounts
        if not accounts.table:
            return
        if len(change.names) > 1 or (change.names and change.prefixes):  # A rename or an alias.
            for name, _, holder in (row for leaf in change.added for row in leaf.rows()):
                if holder and accounts.of(name) is not accounts.payer_of(holder.block):
                    self._crossing.add(holder)
        for leaf in change.removed if self._crossing else ():
            for holder in self._crossing.intersection(leaf.holders):
                self._settle(holder, change)

    def _settle(self, holder: Holder, change: Change) -> None:
        leaves = [leaf for leaf in change.added if holder in leaf.holders]
        if holder.refs > 2 or not leaves:  # Else it has just the old name and the new.
            leaves += (leaf for leaf in self._catalog.under("").leaves if holder in leaf.aliased)
        names = sorted(name for leaf in leaves for name, _, one in leaf.rows() if one is holder)
        spaces = list(dict.fromkeys(map(self._accounts.of, names)))
        if spaces and self._accounts.payer_of(holder.block) not in spaces:
            self._accounts.move(holder, next(filter(None, spaces), None))
        if len(spaces) < 2:
            self._crossing.discard(holder)
