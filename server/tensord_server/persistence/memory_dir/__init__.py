"""Keeps a store in a folder on a tmpfs, where the next server finds it. See docs/restarts.md."""

from tensord_server.persistence.memory_dir.freeing import free
from tensord_server.persistence.memory_dir.memory_dir import MemoryDir

__all__ = ["MemoryDir", "free"]
