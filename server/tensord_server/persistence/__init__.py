"""What outlives a server: the records of a catalog, in snapshots and in a memory folder."""
