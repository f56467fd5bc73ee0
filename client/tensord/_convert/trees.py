"""Nested containers of tensors and plain values, as flat tensors and one JSON text.

In the text, None, booleans, integers and strings stand for themselves. All else is a list of a kind
and its content: ["dict", [[key, node], ...]], ["list", [node, ...]], ["float", "nan"], and for a
tensor ["numpy", key], ["scalar", key], ["torch", key] or ["jax", key].
"""

import base64
import json
import re
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensord._convert.shards import is_jax
from tensord.errors import InvalidArgument

TREE_ATTR = "tensord.tree"
MAX_DEPTH = 100

_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
_PLAIN: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
}
_KINDS = {kind: name for name, kind in (_MAPPINGS | _SEQUENCES).items()}
_KINDS.update({kind: name for name, (kind, _, _) in _PLAIN.items()})
_TENSORS = ("numpy", "scalar", "torch", "jax")
_UNFIT = re.compile(r"[/%\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def flatten(tree: Any) -> tuple[dict[str, Any], str]:
    """The tensors by key, which is the path to each, and the text."""
    tensors: dict[str, Any] = {}

    def node(value: Any, path: tuple[str | int, ...]) -> Any:
        kind = _KINDS.get(type(value), "")
        if value is None or type(value) in (bool, int, str):
            return value
        if len(path) > MAX_DEPTH:
            raise InvalidArgument(f"the tree is over {MAX_DEPTH} deep, or contains itself")
        if kind in _PLAIN:
            return [kind, _PLAIN[kind][1](value)]
        if kind in _SEQUENCES:
            return [kind, [node(item, (*path, at)) for at, item in enumerate(value)]]
        if kind in _MAPPINGS:
            if strays := [key for key in value if type(key) not in (str, int)]:
                raise InvalidArgument(f"{_at(path)} has the key {strays[0]!r:.80}; use str or int")
            return [kind, [[key, node(item, (*path, key))] for key, item in value.items()]]
        kind, key = _tensor_kind(value, path), "/".join(map(_segment, path)) or "value"
        while key in tensors:  # As for the keys 0 and "0".
            key += "%"
        tensors[key] = value
        return [kind, key]

    return tensors, json.dumps(node(tree, ()), separators=(",", ":"))


def unflatten(text: str, fetch: Callable[[Mapping[str, str]], Mapping[str, Any]]) -> Any:
    """Given each tensor's key with its kind, `fetch` returns the values."""
    kinds: dict[str, str] = {}
    try:
        root = json.loads(text)
        _build(root, lambda kind, key: kinds.setdefault(key, kind))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InvalidArgument(
            f"the set's attr {TREE_ATTR!r} is malformed: {error!r:.200}"
        ) from None
    tensors = fetch(kinds)
    return _build(root, lambda _, key: tensors[key])


def _build(node: Any, tensor: Callable[[str, str], Any]) -> Any:
    if not isinstance(node, list):
        return node
    kind, content = node
    if kind in _TENSORS:
        return tensor(kind, content)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_build(item, tensor) for item in content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({key: _build(item, tensor) for key, item in content})
    return _PLAIN[kind][2](content)


def _tensor_kind(value: Any, path: tuple[str | int, ...]) -> str:
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return "torch"
    if is_jax(value):
        return "jax"
    if isinstance(value, np.ndarray | np.generic):
        return "numpy" if isinstance(value, np.ndarray) else "scalar"
    raise InvalidArgument(
        f"{_at(path)} is a {type(value).__name__}, which could not come back without pickle; use "
        "dicts, lists, tuples, arrays, tensors, numbers, str, bytes and None"
    )


def _segment(key: str | int) -> str:
    return _UNFIT.sub(lambda found: f"%{ord(found[0]):02X}", str(key)) or "%"


def _at(path: tuple[str | int, ...]) -> str:
    return "tree" + "".join(f"[{key!r:.80}]" for key in path)
