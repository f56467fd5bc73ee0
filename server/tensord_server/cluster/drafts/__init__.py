"""Drafts whose writers may be on several servers.

The first server that a writer comes to is the draft's *chair*, and has its meeting. Any other is a
*guest*: it keeps its writers' boxes, and tells the chair of them. The chair checks that all boxes
tile, has each server seal its shard, and commits. So every rule of a draft on one server holds.
"""

from tensord_server.cluster.drafts.table import ClusterDrafts

__all__ = ["ClusterDrafts"]
