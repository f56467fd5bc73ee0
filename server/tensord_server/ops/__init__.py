"""Transforms and in-place writes. Importing the package registers them all."""

from tensord_server.ops import elementwise, norms, reductions, shaping, text, writes

__all__ = ["elementwise", "norms", "reductions", "shaping", "text", "writes"]
