"""Transforms and in-place writes. Importing the package registers them all."""

from tensord_server.ops import elementwise, reductions, shaping, text, writes

__all__ = ["elementwise", "reductions", "shaping", "text", "writes"]
