"""Adapters to other packages, one module each. A module imports its package; this one does not."""
