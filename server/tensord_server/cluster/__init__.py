"""Shares published sets between servers. etcd alone says who is alive and which version is newest.

It needs the extra `cluster`, and only a server with `--etcd` imports it.
"""

from tensord_server.cluster.node import Node

__all__ = ["Node"]
