"""Keeps a holder charged to a space that has a name for it, through renames and aliases."""

from tensord_server.catalog import Catalog, Change
from tensord_server.memory.accounts import Account, Accounts
from tensord_server.memory.holders import Holder


class Charges:
    """A holder with names in several spaces stays with its payer for as long as that has one.

    After that it goes to another of them that has room, and stays where it is if none has.
    """

    def __init__(self, accounts: Accounts, catalog: Catalog) -> None:
        self._accounts = accounts
        self._catalog = catalog
        self._crossing: set[Holder] = set()  # They may have a name outside their payer.
        catalog.follow(self._on_change)

    def admit(self, name: str, holder: Holder | None, *, is_rename: bool = False) -> None:
        """Makes room for a holder that a new name is about to be charged for, or refuses it."""
        accounts = self._accounts
        if holder is None or (account := accounts.of(name)) is None:
            return
        payer = accounts.payer_of(holder.block)
        if (is_rename or _lies_within(account, payer)) and (others := _beyond(account, payer)):
            accounts.take(account, holder.nbytes, among=others)
            accounts.give_back(account, holder.nbytes)

    def _on_change(self, change: Change) -> None:
        accounts = self._accounts
        if not accounts.table:
            return
        if len(change.names) > 1 or (change.names and change.prefixes):  # A rename or an alias.
            for name, _, holder in (row for leaf in change.added for row in leaf.rows()):
                if holder and (account := accounts.of(name)) is not (
                    payer := accounts.payer_of(holder.block)
                ):
                    self._crossing.add(holder)
                    if account and _lies_within(account, payer):
                        accounts.move(holder, account)
        if self._crossing:
            for leaf in change.removed:
                for holder in self._crossing.intersection(leaf.holders):
                    self._settle(holder, change)

    def _settle(self, holder: Holder, change: Change) -> None:
        leaves = [leaf for leaf in change.added if holder in leaf.holders]
        if holder.refs > 2 or not leaves:  # Else it has just the old name and the new.
            leaves += (leaf for leaf in self._catalog.under("").leaves if holder in leaf.aliased)
        names = sorted(name for leaf in leaves for name, _, one in leaf.rows() if one is holder)
        spaces = list(dict.fromkeys(map(self._accounts.of, names)))
        if (payer := self._accounts.payer_of(holder.block)) not in spaces:
            for space in [*filter(None, spaces)] or spaces:
                if all(one.free_bytes >= holder.nbytes for one in _beyond(space, payer)):
                    self._accounts.move(holder, payer := space)
                    break
        if spaces in ([], [payer]):
            self._crossing.discard(holder)


def _lies_within(account: Account, payer: Account | None) -> bool:
    return payer is None or payer in account.chain()


def _beyond(account: Account | None, payer: Account | None) -> list[Account]:
    """Returns the spaces that a move of a charge from the payer to the account would add to."""
    paying = set(payer.chain()) if payer else ()
    return [space for space in account.chain() if space not in paying] if account else []
