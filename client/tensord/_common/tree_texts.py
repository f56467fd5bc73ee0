"""The JSON text of a published tree, and how the texts of a draft's writers become one.

In the text, None, booleans, integers and strings stand for themselves. All else is a list of a kind
and its content: ["dict", [[node, node], ...]], ["list", [node, ...]], ["float", "nan"], and for a
tensor ["numpy", key], ["scalar", key], ["torch", key] or ["jax", key].
"""

import json
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from tensord.errors import InvalidArgument

TREE_ATTR = "tensord.tree"
MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
TENSORS = ("numpy", "scalar", "torch", "jax")


def merge_attrs(by_rank: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """The attrs of all writers. Trees are merged, and otherwise the lowest rank's value holds."""
    attrs = {key: text for given in reversed(by_rank) for key, text in given.items()}
    texts = dict.fromkeys(given[TREE_ATTR] for given in by_rank if TREE_ATTR in given)
    if len(texts) > 1:
        try:
            tree = reduce(_merge, map(json.loads, texts))
            uses = Counter(_tensor_keys(tree))
        except InvalidArgument:
            raise
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise InvalidArgument(
                f"a writer's {TREE_ATTR!r} is malformed: {error!r:.200}"
            ) from None
        if twice := [key for key, count in uses.items() if count > 1]:
            raise InvalidArgument(f"two paths of the writers' trees have the key {twice[0]!r:.200}")
        attrs[TREE_ATTR] = json.dumps(tree, separators=(",", ":"))
    return attrs


def _merge(first: Any, second: Any) -> Any:
    """Joins the branches of two trees. None gives way, and of other plain values the first wins.

    A sequence of plain values, none of them None, counts as one value.
    """
    if first == second or second is None:
        return first
    if first is None:
        return second
    kinds = {_kind(first), _kind(second)}
    if kinds <= MAPPINGS.keys():
        items = {repr(key): [key, node] for key, node in first[1]}
        for key, node in second[1]:
            known = items.get(repr(key))
            items[repr(key)] = [key, _merge(known[1], node) if known else node]
        return [first[0], list(items.values())]
    if kinds <= SEQUENCES.keys() and not (_is_plain(first) and _is_plain(second)):
        merged = list(map(_merge, first[1], second[1]))
        return [first[0], merged + first[1][len(merged) :] + second[1][len(merged) :]]
    ours, theirs = (next(_tensor_keys(node), None) for node in (first, second))
    if theirs is None or kinds <= set(TENSORS):
        return first
    if ours is None:
        return second
    raise InvalidArgument(
        f"the writers' trees cannot be merged: one has {ours!r:.200} where another has "
        f"{theirs!r:.200}"
    )


def _kind(node: Any) -> str:
    return str(node[0]) if isinstance(node, list) else ""


def _is_plain(node: Any) -> bool:
    if (kind := _kind(node)) in SEQUENCES:
        return all(map(_is_plain, node[1]))
    return node is not None and kind not in MAPPINGS and kind not in TENSORS


def _tensor_keys(node: Any) -> Iterator[str]:
    if (kind := _kind(node)) in TENSORS:
        yield node[1]
    elif kind in MAPPINGS or kind in SEQUENCES:
        for item in node[1]:
            yield from _tensor_keys(item[1] if kind in MAPPINGS else item)
