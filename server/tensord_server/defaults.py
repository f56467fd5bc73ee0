"""Constants that the server and its command line share. The latter must load without the former."""

DEFAULT_CLUSTER_NAME = "tensord"
DEFAULT_LEASE_S = 10
PACKED = 0.97  # The fill that Compact promises. A map shows a cell this full as live.
NO_CLUSTER = "this server is in no cluster"
# A server keeps a shard of the cluster set PREFIX as the set SHARDS/ID/PREFIX.
SHARDS = "shards+"
# It keeps the queue NAME under QUEUES/NAME/+.
QUEUES = "queues+"
