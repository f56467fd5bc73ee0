"""Strategies for arrays and views, and a comparison that takes every NaN for equal."""

import math
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensord
from tensord._common import dtypes

DENSE = [dtype.numpy for dtype in dtypes.DENSE]
SMALL_FLOATS = [d.numpy for d in dtypes.DENSE if d.kind == "f" and d.itemsize < 4]
WORDS = ["", "a", "a\0b", "Héllo", " two words ", "日本語", "🙂\0", "x" * 70]

shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=4) | hnp.array_shapes(
    min_dims=1, max_dims=3, min_side=0, max_side=3
)
dense = st.sampled_from(DENSE)
scalars = st.sampled_from([True, 0, 2, -3, 300, 2**63, 0.5, -1e30, math.inf, math.nan, 1 - 2j])


@st.composite
def arrays(draw, shape=shapes, dtype=dense, *, special=False):
    """Halves and small integers, whose sums are exact in any order. `object` means strings."""
    shape = shape if isinstance(shape, tuple) else draw(shape)
    dtype = draw(dtype) if isinstance(dtype, st.SearchStrategy) else np.dtype(dtype)
    random = np.random.default_rng(draw(st.integers(0, 999)))
    size = math.prod(shape)
    if dtype == np.dtype(object):
        return random.choice(np.array(WORDS, object), size).reshape(shape)
    kind = dtypes.from_numpy(dtype).kind
    numbers = random.integers(0 if kind in "ub" else -6, 2 if kind == "b" else 7, size)
    if kind in "fc":
        numbers = numbers / 2
        if special:
            numbers[random.random(size) < 0.15] = random.choice([np.nan, np.inf, -0.0])
    if kind == "c":
        numbers = numbers + 1j * random.integers(-2, 3, size)
    with quietly():
        return numbers.astype(dtype).reshape(shape)


either_kind = arrays(dtype=dense | st.just(np.dtype(object)))


def indices(shape):
    return hnp.basic_indices(shape, allow_newaxis=True, allow_ellipsis=True)


@st.composite
def row_indices(draw, shape):
    """An array of rows, and basic indices for the other axes."""
    rows = draw(
        hnp.arrays(
            st.sampled_from([np.int8, np.int64]),
            hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3),
            elements=st.integers(-shape[0], shape[0] - 1),
        )
    )
    rest = draw(indices(shape[1:]))
    return (rows, *(rest if isinstance(rest, tuple) else (rest,)))


def at(array, index):
    """`array[index]`, as an array even where NumPy would give a scalar."""
    index = index if isinstance(index, tuple) else (index,)
    return array[index if any(item is Ellipsis for item in index) else (*index, ...)]


@st.composite
def reshapes(draw, size):
    dims = []
    for _ in range(draw(st.integers(0, 3))):
        dims.append(draw(st.sampled_from([n for n in range(1, 17) if size % n == 0])))
        size //= dims[-1]
    return tuple(draw(st.permutations([*dims, draw(st.sampled_from([size, -1]))])))


def draw_view(data, expression, array):
    """Takes the same random view of both."""
    for step in data.draw(st.lists(st.sampled_from(["index", "transpose"]), max_size=2)):
        if step == "index":
            index = data.draw(indices(array.shape))
            expression, array = expression[index], at(array, index)
        else:
            order = data.draw(st.permutations(range(array.ndim)))
            expression, array = expression.transpose(order), array.transpose(order)
    return expression, array


@contextmanager
def quietly():
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def assert_equal(actual, expected, rtol=0):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype in SMALL_FLOATS:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    if rtol and expected.dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, rtol=rtol)
    else:
        np.testing.assert_array_equal(actual, expected)


def agrees(remote, local, rtol=0):
    """Both give one value, which is returned, or both refuse."""
    try:
        with quietly():
            expected = local()
    except (TypeError, ValueError, IndexError, OverflowError):
        with pytest.raises(tensord.InvalidArgument):
            remote().fetch()
        return None
    assert_equal(remote().fetch(), expected, rtol)
    return np.asarray(expected)
