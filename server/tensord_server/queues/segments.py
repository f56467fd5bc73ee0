"""A segment: the items of one put. It is a set of their joined tensors, with a table as attrs."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensord._common.dtypes import DType, Shape
from tensord_server.catalog import Attrs

RETURNS = 5  # An item that has come back so often is set aside.
FINISHED = ord("x")
_FRESH = ord("0")  # An unfinished item's mark is the digit of its returns.
_TABLE, _MARKS = "tensord.items", "tensord.marks"


class Form(NamedTuple):
    """What all items have alike under one key."""

    dtype: DType
    row_shape: Shape
    levels: int
    is_scalar: bool

    def __str__(self) -> str:
        shape = "scalar" if self.is_scalar else f"rows of shape {self.row_shape}"
        return f"{self.dtype} {shape}" + f" in a LoD of depth {self.levels}" * bool(self.levels)


class Labels(NamedTuple):
    """See ItemLabels in queue_service.proto. The keys of `lengths` are in the order of `keys`."""

    ids: Sequence[str]
    steps: Sequence[int]
    attrs: Sequence[str]
    lengths: Sequence[int]
    keys: Sequence[str]
    scalars: Sequence[str]

    def as_attrs(self) -> dict[str, str]:
        return {_TABLE: json.dumps(self, ensure_ascii=False, separators=(",", ":"))}


class _Marked(Attrs):
    """A segment's attrs with its marks. The first ones have been charged, so it keeps them."""

    def __init__(self, first: Mapping[str, str], marks: str) -> None:
        super().__init__({**first, _MARKS: marks})
        self._first = first


@dataclass(slots=True, eq=False)
class Segment:
    number: int
    prefix: str
    labels: Labels
    attrs: Mapping[str, str]
    nbytes: int
    marks: bytearray = field(init=False)
    _starts: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.marks = bytearray(self.attrs.get(_MARKS, "0" * len(self.labels.ids)), "ascii")

    @staticmethod
    def restored(number: int, prefix: str, attrs: Mapping[str, str], nbytes: int) -> "Segment":
        return Segment(number, prefix, Labels(*json.loads(attrs[_TABLE])), attrs, nbytes)

    @property
    def is_finished(self) -> bool:
        return self.marks.count(FINISHED) == len(self.marks)

    def is_aside(self, position: int) -> bool:
        return self.marks[position] == _FRESH + RETURNS

    def note_return(self, position: int) -> None:
        self.marks[position] = min(self.marks[position] + 1, _FRESH + RETURNS)

    def marked_attrs(self) -> Attrs:
        return _Marked(self.attrs, self.marks.decode())

    def span(self, column: int, low: int, high: int) -> tuple[int, int]:
        """Returns the rows, or the outermost sequences, that some items have under one key."""
        starts = self._starts = self._starts or [0, *itertools.accumulate(self.labels.lengths)]
        first = column * len(self.marks)
        return starts[first + low] - starts[first], starts[first + high] - starts[first]

    def labels_of(self, low: int, high: int) -> Labels:
        own, count = self.labels, len(self.marks)
        if high - low == count:
            return own
        firsts = range(0, len(own.lengths), count)
        lengths = [n for first in firsts for n in own.lengths[first + low : first + high]]
        ids, steps, attrs = (column[low:high] for column in (own.ids, own.steps, own.attrs))
        return Labels(ids, steps, attrs, lengths, own.keys, own.scalars)  # type: ignore[arg-type]
