"""Builds expressions. They are lazy, hold nothing on the server, and mean what they do in NumPy."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from tensord._common import dtypes
from tensord._common.payload import Payload
from tensord._common.places import parse_place
from tensord._common.sizes import format_sizes
from tensord._convert.payloads import to_payload
from tensord._transport.link import Link
from tensord.errors import InvalidArgument
from tensord.limits import MAX_OPERAND_BYTES, MAX_OPERATIONS

E = TypeVar("E", bound="Operations[Any]")
Axes = int | Sequence[int] | None

_ROWS = np.dtype(np.int64)


class NotFetched(InvalidArgument, TypeError):
    """An expression was used as if it were its value."""


@dataclass(slots=True, unsafe_hash=True)
class Name:
    """A stored tensor, by the name that its handle had when the expression was built."""

    name: str


@dataclass(slots=True, eq=False)
class Node:
    """An argument is a Node, a Name, a Payload, a plain Python value or a list of these."""

    operation: str
    arguments: tuple[Any, ...]
    depth: int


def nodes_in(arguments: Sequence[Any]) -> list[Node]:
    leaves = (leaf for a in arguments for leaf in (a if isinstance(a, list) else (a,)))
    return [leaf for leaf in leaves if isinstance(leaf, Node)]


def node(operation: str, *arguments: Any) -> Node:
    depth = 1 + max((used.depth for used in nodes_in(arguments)), default=0)
    if depth > MAX_OPERATIONS:
        raise InvalidArgument(
            f"the expression is deeper than the limit of {MAX_OPERATIONS} operations; "
            "save() a part of it first"
        )
    return Node(operation, arguments, depth)


def integer(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{what} must be an integer, not {value!r:.80}") from None
    if not -(2**63) <= number < 2**63:
        raise InvalidArgument(f"{what} {number} is out of range")
    return number


def integers(values: Any, what: str) -> list[int]:
    """Checks one integer or several, and returns them as a list."""
    several = isinstance(values, Iterable) and getattr(values, "ndim", 1) != 0
    return [integer(value, what) for value in (values if several else (values,))]


def operand(link: Link, value: Any, *, snapshot: bool = True) -> Any:
    """Turns a value into an argument of a node for that server.

    With `snapshot`, an array counts as it is now, not as it is when the request leaves.
    """
    if isinstance(value, Operations):
        if value.link.options.address != link.options.address:
            raise InvalidArgument(
                f"the operands are on two servers, {link.options.address} and "
                f"{value.link.options.address}; fetch() one of them"
            )
        return value.source
    if type(value) in (bool, int, float, complex):
        return value
    payload = to_payload(value)
    if payload.lod:
        raise InvalidArgument("an operand cannot be ragged; feed() it and use its handle")
    if snapshot:
        _check_operand_size(payload)
        payload.parts = tuple(part.copy() for part in payload.parts)
    return payload


def _binary(operation: str) -> Callable[[Operations[E], Any], E]:
    """Makes the method of an operator."""
    return lambda x, y: x.derive(node(operation, x.source, operand(x.link, y)))


def _reflected(operation: str) -> Callable[[Operations[E], Any], E]:
    """Makes the method of an operator whose left side is no expression."""
    return lambda y, x: y.derive(node(operation, operand(y.link, x), y.source))


class Operations(ABC, Generic[E]):
    """The operations of every expression and handle, blocking or not. `E` is what they return.

    `link`, `source` and `derive` are all that the code which combines or sends expressions needs.
    """

    __array_ufunc__ = None  # So that `array + expression` is an expression too.
    link: Link

    @property
    @abstractmethod
    def source(self) -> Node | Name:
        """The node or the stored name that this stands for."""

    @abstractmethod
    def derive(self, source: Node) -> E:
        """Returns the expression for a node, of this kind and on the same server."""

    def _apply(self, operation: str, *arguments: Any) -> E:
        return self.derive(node(operation, self.source, *arguments))

    def _rows(self, value: Any, *, snapshot: bool = True) -> Any:
        """An operand that must be a mask or an array of integers, even of one or of none."""
        if isinstance(value, int) or (isinstance(value, list | tuple | range) and not value):
            value = np.array(value, None if isinstance(value, int) else np.int64)
        rows = operand(self.link, value, snapshot=snapshot)
        if not isinstance(rows, Node | Name) and not (
            isinstance(rows, Payload) and rows.dtype.kind in ("biu" if rows.shape else "iu")
        ):
            raise InvalidArgument(
                f"cannot index with {value!r:.80}; use integers, slices, None, ..., an integer "
                "array of rows or a mask of them"
            )
        return rows

    def _index(self, index: Any, *, snapshot: bool = True) -> list[Any]:
        items: list[Any] = []
        for item in index if isinstance(index, tuple) else (index,):
            if item is None or item is Ellipsis:
                items.append(item)
            elif isinstance(item, slice):
                items.append(slice(*(slice_bound(b) for b in (item.start, item.stop, item.step))))
            elif isinstance(item, int | np.integer) and not isinstance(item, bool):
                items.append(integer(item, "index"))
            else:
                items.append(self._rows(item, snapshot=snapshot))
        return items

    def __getitem__(self, index: Any) -> E:
        """Basic indexing, which gives a view, or an array or a mask of rows, which gives a copy."""
        if type(index) is np.ndarray and index.dtype == _ROWS and index.nbytes <= MAX_OPERAND_BYTES:  # noqa: SIM102
            if type(source := self.source) is Name and index.ndim == 1:  # The hot path of lookups.
                rows = Payload(dtypes.INT64, index.shape, (index.copy(),))
                return self.derive(Node("index", (source, [rows]), 1))
        return self._apply("index", self._index(index))

    def reshape(self, shape: int | Sequence[int], *more: int) -> E:
        return self._apply("reshape", integers((shape, *more) if more else shape, "a dimension"))

    def transpose(self, axes: Axes = None, *more: int) -> E:
        order = None if axes is None else integers((axes, *more) if more else axes, "an axis")
        return self._apply("transpose", order)

    @property
    def T(self) -> E:
        return self.transpose()

    def copy(self) -> E:
        return self._apply("copy")

    def to(self, place: str) -> E:
        """A copy on that place."""
        return self._apply("to", parse_place(place))

    def empty_like(self) -> E:
        """Zeros, or empty strings, of the same shape."""
        return self._apply("empty_like")

    def astype(self, dtype: object) -> E:
        return self._apply("astype", dtypes.parse_dtype(dtype).name)

    def abs(self) -> E:
        return self._apply("abs")

    __abs__ = abs

    def __neg__(self) -> E:
        return self._apply("negative")

    def exp(self) -> E:
        return self._apply("exp")

    def log(self) -> E:
        return self._apply("log")

    def sqrt(self) -> E:
        return self._apply("sqrt")

    def clip(self, min: Any = None, max: Any = None) -> E:
        return self._apply("clip", *(b if b is None else operand(self.link, b) for b in (min, max)))

    def _reduce(self, operation: str, axis: Axes, keepdims: bool) -> E:
        axes = None if axis is None else integers(axis, "an axis")
        single = not isinstance(axis, Iterable)
        return self._apply(operation, axes[0] if axes and single else axes, bool(keepdims))

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> E:
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> E:
        return self._reduce("mean", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> E:
        return self._reduce("min", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> E:
        return self._reduce("max", axis, keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> E:
        return self._reduce("any", axis, keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> E:
        return self._reduce("all", axis, keepdims)

    def norm(
        self, ord: float | str | None = None, axis: Axes = None, *, keepdims: bool = False
    ) -> E:
        """As `np.linalg.norm`: any order along one axis, and Frobenius's over two or over all."""
        if not isinstance(ord, Real | str | None):
            raise InvalidArgument(f'ord must be a number or "fro", not {ord!r:.80}')
        axes = None if axis is None else integers(axis, "an axis")
        return self._apply(
            "norm", float(ord) if isinstance(ord, Real) else ord, axes, bool(keepdims)
        )

    def isin(self, values: Any, *, invert: bool = False) -> E:
        """Tells for each element whether it is among the values, which are numbers or strings."""
        given = list(values) if isinstance(values, Set) else _array(values)
        return self._apply("isin", operand(self.link, given), bool(invert))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> E:
        along = None if axis is None else integer(axis, "axis")
        return self._apply("argmax", along, bool(keepdims))

    def _topk(self, k: int, axis: int, largest: bool) -> tuple[E, E]:
        both = node("topk", self.source, integer(k, "k"), integer(axis, "axis"), bool(largest))
        return self.derive(node("pick", both, 0)), self.derive(node("pick", both, 1))

    def sequences(self, ids: Any) -> E:
        """The rows of these sequences of the outermost LoD level, with a LoD of their own."""
        return self._apply("sequences", self._rows(ids))

    def lower(self, utf8: bool = True) -> E:
        """Maps one code point to one. Without `utf8`, only A to Z change."""
        return self._apply("lower", bool(utf8))

    def upper(self, utf8: bool = True) -> E:
        return self._apply("upper", bool(utf8))

    def strip(self) -> E:
        return self._apply("strip")

    def lengths(self) -> E:
        """Gives each element's length: in code points for strings, and in bytes for bytes."""
        return self._apply("lengths")

    __add__ = _binary("add")
    __radd__ = _reflected("add")
    __sub__ = _binary("subtract")
    __rsub__ = _reflected("subtract")
    __mul__ = _binary("multiply")
    __rmul__ = _reflected("multiply")
    __truediv__ = _binary("divide")
    __rtruediv__ = _reflected("divide")
    __pow__ = _binary("power")
    __rpow__ = _reflected("power")
    __matmul__ = _binary("matmul")
    __rmatmul__ = _reflected("matmul")
    __and__ = __rand__ = _binary("bitwise_and")
    __or__ = __ror__ = _binary("bitwise_or")
    __xor__ = __rxor__ = _binary("bitwise_xor")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")
    __hash__ = object.__hash__

    def __invert__(self) -> E:
        return self._apply("invert")

    def _not_fetched(self, *_: object) -> NoReturn:
        raise NotFetched("this is a tensor on the server, not its value; call .fetch() first")

    __bool__ = __iter__ = __contains__ = _not_fetched


def concat(tensors: Sequence[E | Any], axis: int = 0) -> E:
    """Joins expressions, and small arrays, along an axis that they have."""
    return _join("concat", tensors, axis)


def stack(tensors: Sequence[E | Any], axis: int = 0) -> E:
    """Joins expressions, and small arrays, along a new axis."""
    return _join("stack", tensors, axis)


def where(condition: E | Any, x: E | Any, y: E | Any) -> E:
    """Elements of `x` where the condition holds, and of `y` elsewhere."""
    first = next((one for one in (condition, x, y) if isinstance(one, Operations)), None)
    if first is None:
        raise InvalidArgument("where needs at least one handle or expression")
    operands = [operand(first.link, one) for one in (_array(condition), x, y)]
    chosen: E = first.derive(node("where", *operands))
    return chosen


def _join(operation: str, tensors: Sequence[E | Any], axis: int) -> E:
    if isinstance(tensors, Operations) or not isinstance(tensors, Iterable):
        raise InvalidArgument(f"{operation} takes a list of tensors, not {tensors!r:.80}")
    tensors = list(tensors)
    first = next((tensor for tensor in tensors if isinstance(tensor, Operations)), None)
    if first is None:
        raise InvalidArgument(f"{operation} needs at least one handle or expression")
    operands = [operand(first.link, _array(x)) for x in tensors]
    joined: E = first.derive(node(operation, operands, integer(axis, "axis")))
    return joined


def _array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, int | float | complex) else value


def slice_bound(bound: Any) -> int | None:
    """A slice's bounds are clamped anyway, so one too large to send loses nothing."""
    if isinstance(bound, int):
        return max(-(2**62), min(bound, 2**62))
    return None if bound is None else integer(bound, "a slice's bound")


def _check_operand_size(payload: Payload) -> None:
    if payload.nbytes > MAX_OPERAND_BYTES:
        size, limit = format_sizes(payload.nbytes, MAX_OPERAND_BYTES)
        raise InvalidArgument(
            f"an array of {size} is over the limit of {limit} for an operand; "
            "feed() it and use its handle"
        )
