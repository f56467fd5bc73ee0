"""Queues of items. What they store are ordinary sets, so it is kept and charged as those are."""
