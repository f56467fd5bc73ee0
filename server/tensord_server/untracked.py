"""Keeps the objects of which there can be millions out of the cycle collector's sight.

A full collection holds the GIL while it visits every tracked object, some 100 ms for a million. An
untracked object is still freed by its reference count, so it must be in no cycle, or in one that
its owner breaks.
"""

import ctypes
from collections.abc import Callable

untrack: Callable[[object], None] = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)
