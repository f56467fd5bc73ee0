"""The real JAX, on four CPU devices. `make test-jax` runs it."""

import os
from typing import NamedTuple

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensord
from clusters import free_port, stepped
from harness import assert_same, finish, python, random_bytes
from tensord.integrations.jax import fetch_pytree, publish_pytree

MESH = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
WHOLE = random_bytes(1 << 19).view(jnp.bfloat16).reshape(512, 512)


class State(NamedTuple):
    count: object
    moments: object


def spread(value, *axes):
    return jax.device_put(value, NamedSharding(MESH, P(*axes)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32", "int8", "complex64"])
@pytest.mark.parametrize("size", [0, 16, 1 << 18])
def test_every_bit_goes_in_and_comes_out(store, dtype, size):
    value = random_bytes(size).view(getattr(jnp, dtype))
    store.feed("x", jax.device_put(value))
    for copy in (False, True):
        found = store.fetch("x", framework="jax", copy=copy)
        assert isinstance(found, jax.Array)
        assert_same(np.asarray(found), value)
    assert store["x"][::-2].fetch(framework="jax").shape == value[::-2].shape


def test_a_fetched_array_shares_the_servers_pages_and_survives_donation(store):
    store.feed("x", value := np.arange(1 << 18, dtype="float32"))
    found = store.fetch("x", framework="jax")
    assert store.transport != "local" or store.stats().pinned_bytes == value.nbytes
    doubled = jax.jit(lambda x: x * 2, donate_argnums=0)(found)
    assert_same(np.asarray(doubled), value * 2)
    assert_same(store.fetch("x"), value)


def test_what_jax_would_change_is_refused(store):
    store.publish("m", {"wide": [2**40], "words": ["a"]})
    for key, cause in (("wide", "jax_enable_x64"), ("words", "no string")):
        with pytest.raises(tensord.InvalidArgument, match=cause):
            store.fetch(f"m/{key}", framework="jax")
    with jax.enable_x64():
        assert store.fetch("m/wide", framework="jax").tolist() == [2**40]
    with pytest.raises(tensord.InvalidArgument, match="key_data"):
        store.feed("key", jax.random.key(0))


@pytest.mark.parametrize("axes", [(), ("x",), (None, "y"), ("x", "y"), (("y", "x"),)], ids=str)
def test_sharded_arrays_as_values(store, axes):
    value = spread(WHOLE, *axes)
    for options in ({}, {"keep": 1}):  # A plain publish, and a draft.
        store.publish("m", {"w": value, "tied": value}, **options)
        assert_same(store.fetch("m/w"), WHOLE)
        assert store["m/w"].is_shared_with(store["m/tied"])
    store.publish("m", {"w": spread(np.ones((4, 4), "float32"), *axes)}, dtype="bfloat16")
    assert_same(store.fetch("m/w"), np.ones((4, 4), jnp.bfloat16))


def test_a_plain_tree_and_an_update(store):
    store.publish_tree("m", {"layers": [{"w": spread(WHOLE, "x")}], "step": 3}, keep=2)
    found = store.fetch_tree("m")
    w = found["layers"][0]["w"]
    assert (isinstance(w, jax.Array), found["step"]) == (True, 3)
    assert_same(np.asarray(w), WHOLE)
    with tensord.follow(store, "m", framework="jax") as versions:
        next(versions)
        store.publish("m", new := stepped({"layers/0/w": WHOLE}))
        assert_same(np.asarray(next(versions)["layers/0/w"]), new["layers/0/w"])


def test_any_pytree_comes_back_sharded_as_the_reader_asks(store):
    def tree(w, seed):
        return {"state": State(seed, (w, None)), "key": jax.random.key(seed), "n": np.ones(2)}

    publish_pytree(store, "m", tree(spread(WHOLE, "x", "y"), 7))
    assert list(store.fetch_all("m")) == ["key", "n", "state/count", "state/moments/0"]
    sharding = NamedSharding(MESH, P(None, ("x", "y")))
    for like in (sharding, None):
        found = fetch_pytree(
            store, "m", tree(jax.ShapeDtypeStruct((512, 512), "bfloat16", sharding=like), 0)
        )
        assert_same(np.asarray(w := found["state"].moments[0]), WHOLE)
        assert (found["state"].count, like in (None, w.sharding)) == (7, True)
        assert found["key"] == jax.random.key(7)
    with pytest.raises(tensord.InvalidArgument, match=r"moments/0': the set has bfloat16"):
        fetch_pytree(store, "m", tree(jnp.zeros((512, 512)), 0))
    with pytest.raises(tensord.InvalidArgument, match="two leaves"):
        publish_pytree(store, "m", {"a/b": 1, "a": {"b": 2}})


def test_a_restored_state_goes_back_into_its_step(store):
    def state(seed):
        weak = {"rate": jnp.asarray(seed / 3), "rates": spread(jnp.full(4, seed / 7), "x")}
        loose = {"count": jnp.int32(seed), "key": jax.random.key(seed)}
        return {"w": spread(jnp.full(4, seed, "bfloat16"), "x"), **weak, **loose}

    @jax.jit
    def step(s):
        return s["w"] * s["rate"] * s["rates"] + s["count"], jax.random.bits(s["key"])

    publish_pytree(store, "m", saved := state(5))
    found = fetch_pytree(store, "m", state(0))
    for ours, theirs in zip(step(found), step(saved), strict=True):
        assert_same(np.asarray(ours), theirs)
    assert_same(np.asarray(found["rates"]), saved["rates"])
    for like, cause in (({"w": 0}, "a single int"), ({"w": jax.random.key(0)}, "'w': the set has")):
        with pytest.raises(tensord.InvalidArgument, match=cause):
            fetch_pytree(store, "m", like)


def test_a_weakly_typed_leaf_is_read_by_shards_too(store, monkeypatch):
    publish_pytree(store, "m", saved := np.arange(4, dtype="float32"))
    sizes, fetch = [], tensord.Version.fetch

    def counted(*arguments, **options):
        sizes.append((found := fetch(*arguments, **options)).size)
        return found

    monkeypatch.setattr(tensord.Version, "fetch", counted)
    array = spread(jnp.full(4, 0.0), "x")
    for like in (
        array,
        jax.ShapeDtypeStruct((4,), "float32", sharding=array.sharding, weak_type=True),
    ):
        found = fetch_pytree(store, "m", like)
        assert (found.weak_type, found.sharding, set(sizes)) == (True, array.sharding, {2})
        assert_same(np.asarray(found), saved)


def test_the_shapes_of_an_explicit_mesh(store):
    def make():
        return jnp.ones((4, 4), out_sharding=P("x"))

    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        publish_pytree(store, "m", saved := make())
        found = fetch_pytree(store, "m", jax.eval_shape(make))
    assert found.sharding == saved.sharding
    assert_same(np.asarray(found), saved)


@pytest.mark.parametrize("transport", ["local"])
def test_two_processes_publish_an_array_that_neither_has_whole(store):
    script = """
        import jax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from tensord.integrations.jax import fetch_pytree, publish_pytree
        address, meeting, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": meeting}
        jax.distributed.initialize(meeting, 2, rank, **options)
        mesh, whole = Mesh(jax.devices(), "x"), np.arange(64, dtype="float32").reshape(8, 8)
        rows = jax.make_array_from_callback((8, 8), NamedSharding(mesh, P("x")), whole.__getitem__)
        assert not rows.is_fully_addressable
        store = tensord.connect(address)
        publish_pytree(store, "m", {"w": rows}, tag="t", writers=2, rank=rank)
        like = jax.ShapeDtypeStruct((8, 8), "float32", sharding=NamedSharding(mesh, P(None, "x")))
        for shard in fetch_pytree(store, "m", {"w": like})["w"].addressable_shards:
            assert (shard.data == whole[shard.index]).all()
    """
    meeting, direct = f"127.0.0.1:{free_port()}", os.environ | {"no_proxy": "127.0.0.1"}
    for process in [python(script, store.address, meeting, r, env=direct) for r in range(2)]:
        finish(process)
    assert_same(store.fetch("m/w"), np.arange(64, dtype="float32").reshape(8, 8))


def test_python_numbers_come_back_into_the_shapes_that_jax_gives_them(store):
    """As the step of Flax's TrainState does."""
    tree = {"step": 257, "rate": 0.1, "on": True, "count": jnp.float32(257), "w": jnp.ones(2)}
    publish_pytree(store, "run", tree, dtype="bfloat16")
    like = jax.eval_shape(lambda: tree | {"w": tree["w"].astype(jnp.bfloat16)})
    found = fetch_pytree(store, "run", like)
    assert [found[key] for key in ("step", "rate", "on", "count")] == [257, np.float32(0.1), 1, 257]
    assert all(jax.typeof(found[k]).weak_type == like[k].weak_type for k in ("step", "rate"))
    assert {key: x.dtype for key, x in found.items()} == {key: x.dtype for key, x in like.items()}
    for stored, wanted in ((2**40, like["step"]), (0.5, like["step"]), (257.0, jnp.bfloat16(0))):
        publish_pytree(store, "run", [stored])
        with pytest.raises(tensord.InvalidArgument, match="the set has"):
            fetch_pytree(store, "run", [wanted])


def test_keys_may_be_paths_or_empty(store):
    keys = ["/encoder/kernel", "encoder/kernel", "a//b", "a/", "line\n"]
    tree = {key: jnp.full(2, n) for n, key in enumerate(keys)} | {"in": {"": jnp.ones(2)}}
    publish_pytree(store, "run", tree)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, fetch_pytree(store, "run", tree), tree))
    assert "run/encoder/kernel" in store


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn", "float8_e4m3b11fnuz"])
def test_narrow_leaves(store, dtype):
    values = (np.arange(512 * 512).reshape(512, 512) % 4).astype(getattr(jnp, dtype))
    tree = {"small": jnp.asarray(values[0, :3]), "large": spread(values, "x", "y")}
    publish_pytree(store, "run", tree, dtype="bfloat16")
    store.publish_tree("tree", tree)
    for found in (fetch_pytree(store, "run", tree), store.fetch_tree("tree")):
        for key, value in tree.items():
            assert_same(np.asarray(found[key]), np.asarray(value))


def test_a_follower_may_donate_what_it_was_given(store):
    store.publish("m", {"w": np.ones(1 << 16, "float32"), "step": np.int32(0)})
    with tensord.follow(store, "m", framework="jax", timeout=30) as versions:
        for step in range(1, 3):
            doubled = jax.jit(lambda w: w * 2, donate_argnums=0)(next(versions)["w"])
            assert doubled.max() == 2
            store.publish("m", {"step": np.int32(step)}, replace=False)
