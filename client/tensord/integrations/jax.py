"""Any pytree in and out of a set, with its arrays sharded as the reader wants them.

`Store.publish_tree` knows only Python's own containers. These calls take whatever JAX can flatten,
such as an optimizer's named tuples, and so the reader must supply the structure.
"""

import re
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from tensord import InvalidArgument, Store, Version

__all__ = ["fetch_pytree", "publish_pytree"]

_UNFIT = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # No name may have these.


def publish_pytree(store: Store, prefix: str, tree: Any, **options: Any) -> int | None:
    """Stores each leaf under its path, and returns the revision.

    The options are those of `Store.draft`. Each process puts the shards that it has.
    """
    leaves, _ = _flatten(tree)
    with store.draft(prefix, **options) as draft:
        draft.put_all([(k, jax.random.key_data(v) if _is_key(v) else v) for k, v in leaves.items()])
    return draft.revision


def fetch_pytree(store: Store, prefix: str, like: Any, *, revision: int | None = None) -> Any:
    """A tree from one version, with the structure, shapes, dtypes and shardings of `like`.

    Its leaves may be those of `jax.eval_shape`. A process reads only the shards that it gets.
    """
    leaves, structure = _flatten(like)
    with store.open(prefix, revision=revision) as version:
        return structure.unflatten([_fetch(version, key, leaf) for key, leaf in leaves.items()])


def _flatten(tree: Any) -> tuple[dict[str, Any], Any]:
    pairs, structure = jax.tree_util.tree_flatten_with_path(tree)
    leaves: dict[str, Any] = {}
    for path, leaf in pairs:
        text = jax.tree_util.keystr(path, simple=True, separator="/") or "value"
        text = _UNFIT.sub(lambda found: f"%{ord(found[0]):02X}", text)
        if (key := "/".join(segment or "%" for segment in text.split("/"))) in leaves:
            raise InvalidArgument(f"two leaves of the tree have the path {key!r:.200}")
        leaves[key] = leaf
    return leaves, structure


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _fetch(version: Version, key: str, like: Any) -> Any:
    found = version.info(key)
    if not hasattr(like, "dtype"):
        if found.shape:
            raise InvalidArgument(
                f"{key!r:.200}: the set has {found.dtype} {found.shape}, and the tree a single "
                f"{type(like).__name__}"
            )
        return version.fetch(key).tolist()
    if not (found.shape or like.shape or _is_key(like)) and found.dtype != like.dtype:
        return _fetch_scalar(version, key, like)
    _check(key, found, jax.eval_shape(jax.random.key_data, like) if _is_key(like) else like)
    if isinstance(like, np.ndarray | np.generic):
        return version.fetch(key, copy=True)[()] if np.isscalar(like) else version.fetch(key)
    sharding = _sharding(like)
    if _is_key(like):
        keys = jax.random.wrap_key_data(version.fetch(key, framework="jax"), dtype=like.dtype)
        return keys if sharding is None else jax.device_put(keys, sharding)
    if sharding is None or jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype:
        array = version.fetch(key, framework="jax")
    else:
        array = jax.make_array_from_callback(like.shape, sharding, partial(version.fetch, key))
    return jax.jit(_weaken, out_shardings=sharding)(array) if like.weak_type else array


def _fetch_scalar(version: Version, key: str, like: Any) -> Any:
    """A Python number is stored in 64 bits, and `like` may have what JAX makes of it."""
    stored = version.fetch(key)
    is_weak = getattr(like, "weak_type", False)
    kinds = {jax.dtypes.issubdtype(x.dtype, np.inexact) for x in (stored, like)}
    if len(kinds) > 1 or stored.dtype == object:
        _check(key, stored, like)
    with np.errstate(all="ignore"):
        value = stored.astype(like.dtype)
    may_round = is_weak and kinds == {True}  # As JAX itself rounds a Python float.
    if not may_round and repr(value.item()) != repr(stored.item()):
        _check(key, stored, like)
    if isinstance(like, np.ndarray | np.generic):
        return value[()] if np.isscalar(like) else value
    array = jax.device_put(value, sharding := _sharding(like))
    return jax.jit(_weaken, out_shardings=sharding)(array) if is_weak else array


def _weaken(array: Any) -> Any:
    """Gives an array a weak type, so that it widens nothing. Only an update keeps one."""
    zero = jax.numpy.asarray(np.zeros((), array.dtype).item())
    zeros = jax.lax.broadcast(zero, array.shape, out_sharding=jax.typeof(array).sharding)
    return zeros.at[...].set(array)


def _sharding(like: Any) -> Any:
    """Returns an array's sharding, or None if it is uncommitted and `jit` may move it."""
    if isinstance(like, jax.Array) and not like.committed:
        return None
    if isinstance(like.sharding, NamedSharding) and isinstance(like.sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()  # `eval_shape` under `set_mesh` leaves the devices out.
        return None if like.sharding.mesh.empty else like.sharding.update(mesh=mesh)
    return like.sharding


def _check(key: str, found: Any, like: Any) -> None:
    if (found.dtype, found.shape) != (like.dtype, tuple(like.shape)):
        raise InvalidArgument(
            f"{key!r:.200}: the set has {found.dtype} {found.shape}, and the tree {like.dtype} "
            f"{tuple(like.shape)}"
        )
