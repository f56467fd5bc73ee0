"""Expressions that can be fetched and saved, and handles: the expressions that are names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import Message
from typing_extensions import Self

from tensord._common import dtypes
from tensord._common.dtypes import Array, Shape
from tensord._common.payload import Payload
from tensord._convert import values
from tensord._convert.payloads import Upload, put_inline
from tensord._requests import Lod, add_rows, build, fill_expression, lod_levels, optional_place
from tensord._transport.link import Link
from tensord.errors import InvalidArgument
from tensord.expressions import Name, Node, Operations, integer, integers, node, operand
from tensord.limits import MAX_RANK
from tensord.results import TensorInfo, tensor_info
from tensord.v1 import local_pb2, tensor_pb2
from tensord.v1 import tensor_service_pb2 as pb

_DENSE = pb.Item()


def evaluate(link: Link, sources: Sequence[Node | Name], framework: str, copy: bool) -> list[Any]:
    request = pb.FetchRequest()
    fill_expression(request.expression, sources, put_inline)
    return values.download(link, "FetchStream", request, framework, copy)


def stat(link: Link, name: str) -> tensor_pb2.TensorInfo:
    index = link.patiently().index if type(name) is str else None
    if index and (info := index.describe(name, index.find(name))) is not None:
        return info
    infos: pb.TensorInfos = link.call("Stat", build(pb.StatRequest, names=[name]))
    return infos.tensors[0]


def _read_part(link: Link, source: Node, framework: str, copy: bool) -> Any:
    """The value of an `index` of a stored tensor, or None if the server must be asked."""
    stored, items = source.arguments
    if type(stored) is not Name or (index := link.patiently().index) is None:
        return None
    if len(items) == 1 and type(items[0]) is Payload and items[0].dtype.kind != "b":
        items = items[0].parts
    elif any(isinstance(item, Payload | Node | Name) for item in items):
        return None
    if (array := index.part_of(stored.name, items)) is None:
        return None
    values.access_for(framework, copy)
    return values.convert(_DENSE, array, framework, copy) if array.ndim <= MAX_RANK else None


class Expression(Operations["Expression"]):
    """A computation that the server carries out, in one round trip, when it is fetched or saved."""

    def __init__(self, link: Link, source: Node) -> None:
        self.link = link
        self._node = source

    @property
    def source(self) -> Node | Name:
        return self._node

    def derive(self, source: Node) -> Expression:
        return Expression(self.link, source)

    def __repr__(self) -> str:
        return f"<tensord.Expression {self._node.operation}(...)>"

    def topk(self, k: int, axis: int = -1, largest: bool = True) -> TopK:
        """The k best along an axis, best first, and their indices."""
        return TopK(*self._topk(k, axis, largest))

    def fetch(self, *, copy: bool = False, framework: str = "numpy") -> Any:
        """The value. The options are those of `Store.fetch`."""
        if self._node.operation == "index":  # noqa: SIM102
            if (value := _read_part(self.link, self._node, framework, copy)) is not None:
                return value
        return evaluate(self.link, [self.source], framework, copy)[0]

    def save(self, name: str, *, if_revision: int | None = None) -> Tensor:
        """Stores the value. A view of a stored tensor becomes its alias, with no copy."""
        request = build(pb.SaveRequest, name=name, if_revision=if_revision)
        fill_expression(request.expression, [self.source], put_inline)
        return Tensor(self.link, self.link.call("Save", request))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.fetch(copy=bool(copy)), dtype)


class TopK(NamedTuple):
    values: Expression
    indices: Expression

    def fetch(self, *, copy: bool = False, framework: str = "numpy") -> tuple[Any, Any]:
        """Fetches the values and the indices in one round trip."""
        first, second = evaluate(self.values.link, [x.source for x in self], framework, copy)
        return first, second


class Described:
    """A handle's meta, as of its last call."""

    message: tensor_pb2.TensorInfo

    @property
    def info(self) -> TensorInfo:
        return tensor_info(self.message)

    @property
    def name(self) -> str:
        return self.message.name

    @property
    def shape(self) -> Shape:
        return tuple(self.message.shape)

    @property
    def ndim(self) -> int:
        return len(self.message.shape)

    def __len__(self) -> int:
        if not self.shape or self.shape[0] < 0:
            raise TypeError(f"a tensor of shape {self.shape} has no len()")
        return self.shape[0]

    @property
    def dtype(self) -> np.dtype[Any] | str:
        """A NumPy dtype, or "string" or "bytes"."""
        return self.info.dtype

    @property
    def place(self) -> str:
        return self.message.place

    @property
    def nbytes(self) -> int:
        return self.message.nbytes

    @property
    def capacity_bytes(self) -> int:
        """The size of the holder, which aliases share."""
        return self.message.capacity_bytes

    @property
    def initialized(self) -> bool:
        """True if the tensor has memory."""
        return self.message.initialized

    @property
    def revision(self) -> int:
        return self.message.revision

    @property
    def strides(self) -> Shape:
        """The strides in bytes, as in NumPy."""
        return tuple(self.message.strides)

    @property
    def offset(self) -> int:
        """Bytes from the holder's start to the first element."""
        return self.message.offset

    @property
    def layout(self) -> str:
        return self.message.layout

    def __repr__(self) -> str:
        state = "" if self.initialized else ", no memory"
        meta = f"{dtypes.from_code(self.message.dtype)} {self.shape} on {self.place}{state}"
        return f"<tensord.{type(self).__name__} {self.name!r}: {meta}>"


class Tensor(Described, Expression):
    """A handle. It stands for its name, and so follows the name when that is fed again."""

    def __init__(self, link: Link, message: tensor_pb2.TensorInfo) -> None:
        self.link = link
        self._update(message)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.link, self.message.SerializeToString())

    @property
    def source(self) -> Name:
        return Name(self.message.name)

    def _update(self, message: tensor_pb2.TensorInfo) -> Self:
        self.message = message
        is_string = dtypes.from_code(message.dtype).is_string
        self.__class__ = StringTensor if is_string else DenseTensor  # type: ignore[assignment]
        return self

    def _change(self, method: str, request: Message) -> Self:
        return self._update(self.link.call(method, request))

    @property
    def lod(self) -> list[list[int]]:
        """Levels of offsets, outermost first. One too large to come with every reply is fetched."""
        if self.message.lod_omitted:
            request = pb.StatRequest(names=[self.name], whole_lod=True)
            self._update(self.link.call("Stat", request).tensors[0])
        return [list(level.offsets) for level in self.message.lod]

    def refresh(self) -> Self:
        """Renews the meta."""
        return self._update(stat(self.link, self.name))

    def fetch(self, *, copy: bool = False, framework: str = "numpy") -> Any:
        access, name = values.access_for(framework, copy), self.name
        if (index := self.link.patiently().index) and (found := index.find(name)):
            array = index.value(found) if found[2].is_described else None
            if array is not None and (info := index.describe(name, found)) is not None:
                self._update(info)
                return values.convert(found[2].item, array, framework, copy)
        request = pb.FetchRequest(name=name, with_info=True)
        delivery = self.link.download("FetchStream", request, access)
        # A copy, so that the handle does not keep the message that an inline value came in.
        self._update(tensor_pb2.TensorInfo.FromString(delivery.first.info.SerializeToString()))
        return values.convert_all(delivery, framework, copy)[0]

    def _write(self, operation: str, operands: list[Any], if_revision: int | None) -> Self:
        request = build(
            pb.WriteRequest, name=self.name, operation=operation, if_revision=if_revision
        )
        upload = Upload()
        fill_expression(request.operands, operands, upload.put)
        return self._update(self.link.call("Write", request, upload.streamed))

    def _written(self, value: Any) -> Any:
        """The operand of a write. As in NumPy, an array is cast but a list's integers must fit."""
        written = operand(self.link, value, snapshot=False)
        if isinstance(value, list | tuple | range) and written.dtype.kind in "iu":
            (numbers,) = written.parts

            def misfits() -> Array:
                dtype = dtypes.from_code(self.message.dtype)
                if dtype.kind not in "iu":
                    return np.empty(0)
                bounds = np.iinfo(dtype.numpy)
                wrong: Array = numbers[(numbers < bounds.min) | (numbers > bounds.max)]
                return wrong

            if misfits().size:
                self.refresh()  # The name may have another dtype by now.
                if (wrong := misfits()).size:
                    raise InvalidArgument(f"{wrong[0]} is out of range for {self.dtype}")
        return written

    def assign(self, index: Any, value: Any, *, if_revision: int | None = None) -> Self:
        """`t[index] = value`, all or nothing. Aliases see it; arrays already fetched do not."""
        operands = [self._index(index, snapshot=False), self._written(value)]
        return self._write("assign", operands, if_revision)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.assign(index, value)

    def fill(self, value: Any, *, if_revision: int | None = None) -> Self:
        return self.assign(..., value, if_revision=if_revision)

    def scatter_add(self, rows: Any, values: Any, *, if_revision: int | None = None) -> Self:
        """Adds `values[i]` to row `rows[i]`. Repeated rows add up."""
        operands = [self._rows(rows, snapshot=False), self._written(values)]
        return self._write("scatter_add", operands, if_revision)

    def append(self, rows: Any, *, lod: Lod | None = None) -> int:
        """Adds rows at the end, and returns the index of the first. `lod` is theirs alone."""
        request = pb.AppendRequest()
        streamed = add_rows(request, {self.name: rows}, {self.name: lod})
        reply = self.link.call("Append", request, streamed)
        self._update(reply.tensors[0])
        return int(reply.first_rows[0])

    def mutable_data(self) -> Array:
        """A live, writable array on the server's memory, with no isolation. Same host only."""
        request = local_pb2.MutableDataRequest(name=self.name)
        delivery = self.link.download("MutableData", request, "write")
        self._update(delivery.first.info)
        (array,) = delivery.arrays
        assert array is not None
        return array

    def resize(self, shape: int | Sequence[int]) -> Self:
        """Keeps the holder if it has room. Else takes a new one: the old elements, then zeros."""
        dims = integers(shape, "a dimension")
        return self._change("Resize", pb.ResizeRequest(name=self.name, shape=dims))

    def allocate(self, place: str | None = None) -> Self:
        """Gives zeroed memory to a tensor with none, or moves its holder to another place."""
        request = pb.AllocateRequest(name=self.name, place=optional_place(place))
        return self._change("Allocate", request)

    def share_data_with(self, other: Described | str) -> Self:
        """Becomes an alias of the other tensor, with its meta but not its LoD."""
        request = build(pb.ShareDataRequest, name=self.name, source=self._name_of(other))
        return self._change("ShareData", request)

    def is_shared_with(self, other: Described | str) -> bool:
        """Says whether two tensors have one holder now, even if their elements do not overlap."""
        request = build(pb.StatRequest, names=[self.name, self._name_of(other)])
        mine, theirs = self.link.call("Stat", request).tensors
        self._update(mine)
        return bool(mine.initialized and mine.holder_id == theirs.holder_id)

    def _name_of(self, other: Described | str) -> str:
        if isinstance(other, str):
            return other
        if isinstance(other, Described) and isinstance(source := operand(self.link, other), Name):
            return source.name
        raise InvalidArgument(f"{other!r:.80} is not a stored tensor; save() it first")

    def view(self, dtype: object, *, into: str) -> Tensor:
        """An alias that reads the same bytes as another dtype."""
        return self.derive(node("view", self.source, dtypes.parse_dtype(dtype).name)).save(into)

    def split(
        self, size_or_sizes: int | Sequence[int], axis: int = 0, *, into: str
    ) -> list[Tensor]:
        """Aliases `into`/0, `into`/1, ...: of one size, the last shorter, or of listed sizes."""
        if isinstance(size_or_sizes, Iterable) and getattr(size_or_sizes, "ndim", 1) != 0:
            return self._split(axis, into, sizes=integers(size_or_sizes, "a size"))
        return self._split(axis, into, size=integer(size_or_sizes, "a size"))

    def chunk(self, n: int, axis: int = 0, *, into: str) -> list[Tensor]:
        """Splits by ceil(length / n), which may give fewer than n parts."""
        return self._split(axis, into, chunks=integer(n, "n"))

    def _split(self, axis: int, into: str, **how: Any) -> list[Tensor]:
        request = build(
            pb.SplitRequest, name=self.name, into=into, axis=integer(axis, "axis"), **how
        )
        return [Tensor(self.link, part) for part in self.link.call("Split", request).tensors]

    def set_lod(self, offsets: Iterable[Iterable[int]] | None) -> Self:
        return self._change("SetLod", pb.SetLodRequest(name=self.name, lod=lod_levels(offsets)))

    def clear(self) -> Self:
        """Drops the holder and keeps the meta. Aliases live on."""
        return self._change("Clear", pb.ClearRequest(name=self.name))

    def rename(self, name: str, *, replace: bool = False) -> Self:
        """Moves the binding, and this handle with it."""
        request = build(pb.RenameRequest, name=self.name, new_name=name, replace=replace)
        return self._change("Rename", request)


class DenseTensor(Tensor):
    """A handle on numbers."""


class StringTensor(Tensor):
    """A handle on strings or bytes."""


def _unpickle(link: Link, info: bytes) -> Tensor:
    return Tensor(link, tensor_pb2.TensorInfo.FromString(info))
