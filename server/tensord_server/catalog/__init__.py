"""The names and the sets, under one lock. Other code has lookups and transactions."""

from tensord_server.catalog.catalog import Catalog
from tensord_server.catalog.changes import Change, Contents
from tensord_server.catalog.entries import Attrs, Binding, Entry, Status, check_revision
from tensord_server.catalog.leaves import Leaf, Names
from tensord_server.catalog.rewrites import Merge, Renewal
from tensord_server.catalog.transactions import Transaction
from tensord_server.catalog.versions import SetRecord, Version

__all__ = [
    "Attrs",
    "Binding",
    "Catalog",
    "Change",
    "Contents",
    "Entry",
    "Leaf",
    "Merge",
    "Names",
    "Renewal",
    "SetRecord",
    "Status",
    "Transaction",
    "Version",
    "check_revision",
]
