"""Adapters to other packages. Each imports its package, and is imported only by its own name."""
