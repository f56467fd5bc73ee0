"""The calls on names: feeds, reads, edits, writes and appends."""
