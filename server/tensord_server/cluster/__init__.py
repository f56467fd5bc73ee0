"""Shares published sets between servers. etcd alone says who is alive and which version is newest.

It needs the extra `cluster`, and only a server in a cluster imports it.
"""

from tensord_server.cluster.head import Head
from tensord_server.cluster.node import Node
from tensord_server.cluster.routes import advertised

__all__ = ["Head", "Node", "advertised"]
