"""Snapshotter: one revision of the store, in a folder. docs/snapshots.md specifies the format.

A manifest holds the meta and points into packs, which hold the bytes. A snapshot adds packs for the
holders that changed, and becomes current when its manifest is renamed over the last one.
"""

from tensord_server.persistence.snapshots.snapshotter import Snapshotter

__all__ = ["Snapshotter"]
