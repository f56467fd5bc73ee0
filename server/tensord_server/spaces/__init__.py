"""Spaces and their eviction, and the reports of who holds the memory."""
