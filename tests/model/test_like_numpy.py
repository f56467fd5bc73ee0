"""Random expressions, views and writes mean what they do in NumPy."""

import operator

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensord
from model import arrays as gen
from model.arrays import SMALL_FLOATS, agrees, assert_equal, at, draw_view, quietly

BINARY = ["add", "sub", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge"]
BINARY += ["and_", "or_", "xor"]


def random_cases(test):
    return settings(max_examples=60)(given(st.data())(test))


def wide(array):
    return array.astype(np.float32) if array.dtype in SMALL_FLOATS else array


def viewed(store, data, name, strategy):
    array = data.draw(strategy)
    return draw_view(data, store.feed(name, array), array)


def draw_operand(store, data, name, shape):
    """A scalar, an array or a tensor that broadcasts with the shape, and its local twin."""
    form = data.draw(st.sampled_from(["scalar", "array", "tensor"]))
    if form == "scalar":
        return (data.draw(gen.scalars),) * 2
    fitting = hnp.broadcastable_shapes(shape, min_side=0, max_side=4, max_dims=min(len(shape), 3))
    array = data.draw(gen.arrays(fitting, special=True))
    return array if form == "array" else store.feed(name, array), array


def draw_step(store, data, name, shape):
    """One operation, as a function of an expression and as one of an array."""
    step = data.draw(
        st.sampled_from([*BINARY, "abs", "neg", "invert", "exp", "log", "sqrt", "astype", "clip"])
    )
    if step in BINARY:
        remote, local = draw_operand(store, data, name, shape)
        function = getattr(operator, step)
        if data.draw(st.booleans()):
            return lambda x: function(remote, x), lambda a: function(local, a)
        return lambda x: function(x, remote), lambda a: function(a, local)
    if step == "clip":
        low, high = (
            draw_operand(store, data, name + end, shape) if data.draw(st.booleans()) else [None] * 2
            for end in ("low", "high")
        )
        return lambda x: x.clip(low[0], high[0]), lambda a: a.clip(low[1], high[1])
    if step == "astype":
        return (operator.methodcaller("astype", data.draw(gen.dense)),) * 2
    if step in ("abs", "neg", "invert"):
        return (getattr(operator, step),) * 2
    return operator.methodcaller(step), getattr(np, step)


@random_cases
def test_chains_of_elementwise_operations(store, data):
    x, a = viewed(store, data, "x", gen.arrays(special=True))
    for number in range(data.draw(st.integers(1, 4))):
        remote, local = draw_step(store, data, f"operand{number}", a.shape)
        a = agrees(lambda: remote(x), lambda: local(a), rtol=1e-6)  # noqa: B023
        if a is None:
            return
        x = remote(x)
        a = x.fetch()  # Rounding and the sign of a NaN may differ, and must not add up.


@pytest.mark.parametrize("dtype", gen.DENSE, ids=str)
def test_every_pair_of_dtypes(store, dtype):
    a = np.array([[0, 1], [2, 3]]).astype(dtype)
    x = store.feed("x", a)
    for other in gen.DENSE:
        b = np.array([[3, 1], [0, 2]]).astype(other)
        agrees(lambda: x.astype(other), lambda: a.astype(other))  # noqa: B023
        agrees(lambda: tensord.concat([x, b]), lambda: np.concatenate([a, b]))  # noqa: B023
        for function in (operator.sub, operator.lt, operator.matmul):
            agrees(lambda: function(x, b), lambda: function(a, b))  # noqa: B023
    for scalar in (True, -1, 1000, 2**63, 0.5, 1j):
        for function in (operator.add, operator.truediv, operator.eq, operator.gt):
            agrees(lambda: function(x, scalar), lambda: function(a, scalar))  # noqa: B023


@random_cases
def test_reductions(store, data):
    x, a = viewed(store, data, "x", gen.arrays(special=data.draw(st.booleans())))
    axis = st.none() | st.integers(-a.ndim - 1, a.ndim)
    for name in ("sum", "mean", "min", "max", "argmax", "any", "all"):
        axes = axis if name == "argmax" else axis | hnp.valid_tuple_axes(a.ndim)
        reduce = operator.methodcaller(name, data.draw(axes), keepdims=data.draw(st.booleans()))

        def local(name=name, reduce=reduce):
            dtype = getattr(np.ones(1, a.dtype), name)().dtype
            return np.asarray(reduce(wide(a))).astype(dtype)

        agrees(lambda reduce=reduce: reduce(x), local, rtol=1e-6)


@random_cases
def test_norm(store, data):
    x, a = viewed(store, data, "x", gen.arrays(special=data.draw(st.booleans())))
    cases = [(None, None), ("fro", None), ("fro", (0, -1)), (None, (1, 0))]
    cases += ((order, -1) for order in (None, 0, 1, 2, 3, -1, 0.5, np.inf, -np.inf, "fro"))
    for order, axis in data.draw(st.permutations(cases))[:5]:
        keepdims = data.draw(st.booleans())
        assume(a.size or order != np.inf)  # Older NumPy refuses that.

        def local(order=order, axis=axis, keepdims=keepdims):
            dtype = np.linalg.norm(np.ones(1, a.dtype)).dtype
            return np.asarray(np.linalg.norm(wide(a), order, axis, keepdims)).astype(dtype)

        agrees(lambda: x.norm(order, axis, keepdims=keepdims), local, rtol=1e-5)  # noqa: B023


@random_cases
def test_where_and_isin(store, data):
    x, a = viewed(store, data, "x", gen.arrays(special=True))
    (first, b), (second, c) = (draw_operand(store, data, name, a.shape) for name in "yz")
    agrees(lambda: tensord.where(x, first, second), lambda: np.where(a, b, c))
    agrees(lambda: tensord.where(True, second, x), lambda: np.where(True, c, a))
    b, invert = data.draw(gen.arrays(special=True)), data.draw(st.booleans())
    agrees(lambda: x.isin(b, invert=invert), lambda: np.isin(wide(a), wide(b), invert=invert))


@random_cases
def test_masks(store, data):
    x, a = viewed(store, data, "x", gen.either_kind)
    assume(a.ndim)
    mask = data.draw(gen.arrays((len(a) + data.draw(st.sampled_from([0, 0, 0, 1])),), bool))
    given = data.draw(st.sampled_from([mask, store.feed("mask", mask), store["mask"] == 1]))
    agrees(lambda: x[given], lambda: a[mask])
    if len(mask) == len(a) and a.dtype != object:
        (changed := a.copy())[mask] = 1
        assert_equal(x.copy().save("y").assign(given, 1).fetch(), changed)


ROW_STEPS = {
    "scale": lambda x, m: x * np.float32(2),
    "square": lambda x, m: x * x,
    "cast": lambda x, m: x.astype("float16"),
    "shift": lambda x, m: x - x.max(0),
    "centre": lambda x, m: x - x.min(-1, keepdims=True) if m.ndim > 1 else -x,
    "project": lambda x, m: x @ np.ones((m.shape[1], 2), np.float32) if m.ndim == 2 else abs(x),
    "row sums": lambda x, m: x.sum(1) if m.ndim > 1 else x[:, None],
    "columns": lambda x, m: x[:, ::-1] if m.ndim > 1 else x[::-1],
    "filter": lambda x, m: x[np.arange(len(m)) % 3 > 0],
    "own filter": lambda x, m: x[(x > -2).reshape(len(m), -1).any(1) | (np.arange(len(m)) == 0)],
    "gather": lambda x, m: x[np.arange(len(m))[::-1]],
    "compare": lambda x, m: (x > 0).astype("int8"),
}


def check_blocks(store, data):
    """For a server whose blocks are a few rows."""
    a = np.random.default_rng(data.draw(st.integers(0, 9))).integers(-3, 4, (23, 4))
    x = store.feed("x", a := a.astype(np.float32))
    for name in data.draw(st.lists(st.sampled_from(list(ROW_STEPS)), min_size=1, max_size=3)):
        x, a = ROW_STEPS[name](x, a), ROW_STEPS[name](a, a)
    assert_equal(x.fetch(), a)
    axis, keep = data.draw(st.sampled_from([None, 0, -1])), data.draw(st.booleans())
    for name in ("sum", "mean", "min", "max", "argmax", "any", "all"):
        reduce = operator.methodcaller(name, axis, keepdims=keep)
        with quietly():
            expected = np.asarray(reduce(wide(a))).astype(reduce(a).dtype)
        assert_equal(reduce(x).fetch(), expected, rtol=1e-3)
    norms = np.asarray(np.linalg.norm(a.astype(float), axis=axis, keepdims=keep))
    assert_equal(x.norm(axis=axis, keepdims=keep).astype("float64").fetch(), norms, rtol=1e-3)
    k, along = data.draw(st.integers(0, min(2, len(a)))), 0 if a.shape[-1] < 2 else axis or 0
    order = np.argsort(-wide(a), along, kind="stable").take(range(k), along)
    values, indices = x.topk(k, along).fetch()
    assert_equal(indices, order)
    assert_equal(values, np.take_along_axis(a, order, along))


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
def test_small_floats_accumulate_in_float32(store, dtype):
    a = np.full((8192, 2), 1 / 64).astype(dtype)  # In its own dtype the sum stalls on the way.
    x = store.feed("x", a)
    assert_equal(x.sum(0).fetch(), np.full(2, 128).astype(dtype))
    assert_equal(x.mean(0).fetch(), a[0])
    assert_equal((x.T @ np.ones(8192, dtype)).fetch(), np.full(2, 128).astype((a[:1] @ a[0]).dtype))


@random_cases
def test_matmul(store, data):
    shapes = data.draw(
        hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=3)
    ).input_shapes
    a, b = (data.draw(gen.arrays(shape)) for shape in shapes)
    x = store.feed("x", a.T).T if data.draw(st.booleans()) else store.feed("x", a[::-1])[::-1]
    y = store.feed("y", b) if data.draw(st.booleans()) else b
    agrees(lambda: x @ y, lambda: np.asarray(wide(a) @ wide(b)).astype((a @ b).dtype))


def test_matmul_and_topk_across_blocks(store):
    a = np.random.default_rng(0).integers(-4, 5, (70_001, 32)).astype(np.float16)
    x = store.feed("x", a)
    assert_equal((x @ a[:3].T).fetch(), (wide(a) @ wide(a[:3]).T).astype(np.float16))
    assert_equal(x.topk(2).indices.fetch(), np.argsort(-wide(a), kind="stable")[:, :2])


@pytest.mark.parametrize("k", [3, 300_000])
def test_argmax_and_topk_of_one_long_run(store, k):
    a = np.random.default_rng(0).integers(0, 999, 700_000).astype(np.float32)
    a[[400_000, 600_000]] = 1000
    x = store.feed("x", a)
    assert (x.argmax().fetch(), x[::-1].argmax().fetch()) == (400_000, 99_999)
    assert_equal(x.topk(k).indices.fetch(), np.argsort(-a, kind="stable")[:k])
    assert_equal(x.topk(k, largest=False).indices.fetch(), np.argsort(a, kind="stable")[:k])


@random_cases
def test_topk(store, data):
    real = gen.dense.filter(lambda dtype: dtype.kind != "c")
    x, a = viewed(store, data, "x", gen.arrays(dtype=real, special=True))
    assume(a.ndim)
    axis = data.draw(st.integers(-a.ndim, a.ndim - 1))
    k, largest = data.draw(st.integers(0, a.shape[axis])), data.draw(st.booleans())
    if largest:  # Equal values come in the order of their indices.
        order = a.shape[axis] - 1 - np.flip(np.flip(wide(a), axis).argsort(axis, "stable"), axis)
    else:
        order = wide(a).argsort(axis, "stable")
    best = order.take(range(k), axis)
    values, indices = x.topk(k, axis, largest).fetch()
    assert_equal(indices, best)
    assert_equal(values, np.take_along_axis(a, best, axis))


@random_cases
def test_saved_views_alias_exactly_when_numpy_makes_a_view(store, data):
    base = data.draw(gen.either_kind).copy()
    stored = store.feed("x", base)
    x, a = draw_view(data, stored, base)
    if data.draw(st.booleans()):
        shape = data.draw(gen.reshapes(a.size))
        x, a = x.reshape(shape), a.reshape(shape)
    assert_equal(x.fetch(), a)
    saved = x.save("y")
    assert saved.is_shared_with(stored) == (a is base or a.base is base)
    assert_equal(saved.fetch(), a)
    if a.size and a.base is base:
        assert saved.offset == a.ctypes.data - base.ctypes.data
        assert all(s == t or n == 1 for s, t, n in zip(saved.strides, a.strides, a.shape))  # noqa: B905


@random_cases
def test_gathers(store, data):
    x, a = viewed(store, data, "x", gen.either_kind)
    assume(a.ndim and len(a))
    rows, *rest = index = data.draw(gen.row_indices(a.shape))
    assert_equal(x[index].fetch(), at(a, index))
    assert_equal(x[(store.feed("rows", rows), *rest)].fetch(), at(a, index))
    assert not x[index].save("y").is_shared_with("x")


@random_cases
def test_joins_and_copies(store, data):
    x, a = viewed(store, data, "x", gen.either_kind)
    b = data.draw(gen.arrays(a.shape, a.dtype))
    axis = data.draw(st.integers(-a.ndim - 1, a.ndim))
    agrees(lambda: tensord.concat([x, b, x], axis), lambda: np.concatenate([a, b, a], axis))
    agrees(lambda: tensord.stack([b, x], axis), lambda: np.stack([b, a], axis))
    assert_equal(x.copy().fetch(), a)
    assert_equal(x.to("cpu").fetch(), a)
    assert_equal(
        x.empty_like().fetch(),
        np.full_like(a, "") if a.dtype == object else np.zeros(a.shape, a.dtype),
    )


@random_cases
def test_assignments_through_an_alias(store, data):
    base = data.draw(gen.either_kind).copy()
    x, a = draw_view(data, store.feed("x", base), base)
    by_rows = a.ndim and len(a) and data.draw(st.booleans())
    index = data.draw(gen.row_indices(a.shape) if by_rows else gen.indices(a.shape))
    shape = at(a, index).shape
    shape = tuple(data.draw(st.sampled_from([n, n, 1])) for n in shape)
    shape = shape[data.draw(st.integers(0, len(shape))) :]
    value = data.draw(gen.arrays(shape, object if a.dtype == object else gen.dense))
    alias = x.save("alias")
    alias[index] = store.feed("value", value) if data.draw(st.booleans()) else value
    with quietly():
        a[index] = value[()] if a.dtype == object else value.astype(a.dtype)
    assert_equal(store.fetch("x"), base)


@pytest.mark.parametrize("dtype", gen.DENSE, ids=str)
def test_fills_with_scalars(store, dtype):
    x = store.create("x", 2, dtype)
    for scalar in (True, 3, -1, 300, 2**63, 2.5, np.nan, np.inf, 1j):

        def local(scalar=scalar):
            a = np.zeros(2, dtype)
            a[0] = a[1] = scalar
            return a

        agrees(lambda scalar=scalar: x.fill(scalar), local)


@random_cases
def test_scatter_add(store, data):
    base = data.draw(gen.arrays()).copy()
    x, a = draw_view(data, store.feed("x", base), base)
    assume(a.ndim and len(a))
    rows = data.draw(st.lists(st.integers(-len(a), len(a) - 1), max_size=6))
    shape = data.draw(st.sampled_from([(len(rows), *a.shape[1:]), a.shape[1:], ()]))
    values = data.draw(gen.arrays(shape, a.dtype))
    x.save("alias").scatter_add(rows, values)
    for row, value in zip(rows, np.broadcast_to(values, (len(rows), *a.shape[1:])), strict=True):
        a[row] += value
    assert_equal(store.fetch("x"), base)


@random_cases
def test_sequences_of_any_depth(store, data):
    depth = data.draw(st.integers(1, 3))
    nested = st.integers(0, 99)
    for level in range(depth):
        nested = st.lists(nested, min_size=min(level, 1), max_size=3)
    tree = data.draw(st.lists(nested, min_size=1, max_size=4))
    ids = data.draw(st.lists(st.integers(-len(tree), len(tree) - 1), max_size=5))

    def flattened(items):
        lod = []
        for _ in range(depth):
            lod.append(np.cumsum([0, *map(len, items)]).tolist())
            items = [inner for item in items for inner in item]
        return np.array(items, np.int32).reshape(-1, 1), lod

    rows, lod = flattened(tree)
    chosen = store.feed("x", rows, lod=lod).sequences(ids).save("y")
    rows, lod = flattened([tree[i] for i in ids])
    assert_equal(chosen.fetch(), rows)
    assert chosen.lod == (lod if ids else [])
