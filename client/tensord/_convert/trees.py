"""Nested containers of tensors and plain values, as flat tensors and a text of `tree_texts`."""

import base64
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensord._common.tree_texts import MAPPINGS, SEQUENCES, TENSORS, TREE_ATTR
from tensord._convert.loaded import is_jax, is_torch
from tensord.errors import InvalidArgument
from tensord.limits import MAX_ATTRS_BYTES, MAX_TREE_DEPTH

__all__ = ["TREE_ATTR", "flatten", "unflatten"]

_PLAIN: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
}
_KINDS = {kind: name for name, kind in (MAPPINGS | SEQUENCES).items()}
_KINDS.update({kind: name for name, (kind, _, _) in _PLAIN.items()})
_UNFIT = re.compile(r"[/%\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def flatten(tree: Any) -> tuple[dict[str, Any], str]:
    """The tensors by key, which is the path to each, and the text."""
    tensors: dict[str, Any] = {}
    room = MAX_ATTRS_BYTES

    def spend(chars: int) -> None:
        """Branches may be shared, so a tree that is small in memory can be huge as a text."""
        nonlocal room
        if (room := room - chars) < 0:
            raise InvalidArgument(
                f"the tree's nesting and plain values are over the limit of {MAX_ATTRS_BYTES} "
                "bytes; put long lists of numbers into arrays"
            )

    def node(value: Any, path: tuple[Any, ...], *, is_key: bool = False) -> Any:
        if value is None or type(value) in (bool, int, str):
            spend(len(value) + 3 if type(value) is str else 2)
            return value
        if len(path) > MAX_TREE_DEPTH:
            raise InvalidArgument(f"the tree is over {MAX_TREE_DEPTH} deep, or contains itself")
        spend(len(kind := _KINDS.get(type(value), "")) + 7)
        if kind in _PLAIN:
            spend(len(text := _PLAIN[kind][1](value)))
            return [kind, text]
        if kind in SEQUENCES:
            return [kind, [node(x, (*path, at), is_key=is_key) for at, x in enumerate(value)]]
        if is_key:
            if not isinstance(value, np.generic) or value.dtype.kind not in "biufcUS":
                raise InvalidArgument(f"{_at(path)} has the key {value!r:.80}; use a plain value")
            return ["key", [(array := np.array(value)).dtype.str, array.tobytes().hex()]]
        if kind in MAPPINGS:
            items = value.items()
            return [kind, [[node(k, path, is_key=True), node(x, (*path, k))] for k, x in items]]
        kind, key = _tensor_kind(value, path), "/".join(map(_segment, path)) or "value"
        while key in tensors:  # As for the keys 0 and "0".
            key += "%"
        spend(len(key))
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
    if kind in TENSORS:
        return tensor(kind, content)
    if kind in SEQUENCES:
        return SEQUENCES[kind](_build(item, tensor) for item in content)
    if kind in MAPPINGS:
        return MAPPINGS[kind]({_build(key, tensor): _build(x, tensor) for key, x in content})
    if kind == "key":
        return np.frombuffer(bytes.fromhex(content[1]), content[0])[0]
    return _PLAIN[kind][2](content)


def _tensor_kind(value: Any, path: tuple[Any, ...]) -> str:
    if is_torch(value):
        return "torch"
    if is_jax(value):
        return "jax"
    if isinstance(value, np.ndarray | np.generic):
        return "numpy" if isinstance(value, np.ndarray) else "scalar"
    raise InvalidArgument(
        f"{_at(path)} is a {type(value).__name__}, which could not come back without pickle; use "
        "dicts, lists, tuples, arrays, tensors, numbers, str, bytes and None"
    )


def _segment(key: object) -> str:
    return _UNFIT.sub(lambda found: f"%{ord(found[0]):02X}", str(key)) or "%"


def _at(path: tuple[Any, ...]) -> str:
    return "tree" + "".join(f"[{key!r:.80}]" for key in path)
