"""The names, and the one lock that guards them. Other code has lookups and transactions."""

from tensord_server.catalog.catalog import Catalog
from tensord_server.catalog.changes import Change, Contents
from tensord_server.catalog.entries import Attrs, Binding, Entry, SetRecord, Status, check_revision
from tensord_server.catalog.frozen import Frozen, Retained
from tensord_server.catalog.leaves import Leaf, Names
from tensord_server.catalog.recorder import Commit
from tensord_server.catalog.rewrites import Merge, Renewal
from tensord_server.catalog.transactions import Transaction
from tensord_server.catalog.versions import Version

__all__ = [
    "Attrs",
    "Binding",
    "Catalog",
    "Change",
    "Commit",
    "Contents",
    "Entry",
    "Frozen",
    "Leaf",
    "Merge",
    "Names",
    "Renewal",
    "Retained",
    "SetRecord",
    "Status",
    "Transaction",
    "Version",
    "check_revision",
]
