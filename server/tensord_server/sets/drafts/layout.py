"""The layout of a draft: its tensors, and which writer's box covers which part of each.

It knows nothing of memory, and takes no lock.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensord._common.dtypes import DType, Shape
from tensord.errors import InvalidArgument
from tensord.limits import MAX_DRAFT_BOXES, MAX_SET_MEMBERS, MAX_TENSOR_BOXES
from tensord_server.tensors.boxes import Box, find_flaw
from tensord_server.tensors.geometry import Geometry
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.lod import Lod


@dataclass(frozen=True, slots=True, eq=False)
class BoxLayout:
    """A tensor's dtype and shape, and a box of it. A model's equal layers share one."""

    whole: Incoming  # With no data.
    box: Box
    view: Geometry | None  # Where the box lies, unless it is the whole tensor.
    nbytes: int  # Of the box.


@dataclass(slots=True, eq=False)
class Part:
    """One writer's box of one tensor. See DraftPart."""

    key: str
    form: BoxLayout
    rank: int
    data: bytes | memoryview | None = None
    same_as: str = ""
    like: str = ""
    lod: Lod = ()
    is_mapped: bool = False  # Its writer may go on storing into it.
    is_arriving: bool = False
    is_replacement: bool = False  # Of a higher rank's.


@dataclass(slots=True, eq=False)
class Tiling:
    """One tensor's boxes."""

    first: Part
    parts: dict[Box, Part] = field(default_factory=dict)  # The lowest rank's of each box.
    lod: Lod = ()
    like: str = ""

    @property
    def whole(self) -> Incoming:
        return self.first.form.whole

    def is_shaped_as(self, value: Incoming) -> bool:
        return self.whole.dtype is value.dtype and self.whole.shape == value.shape


class Layout:
    def __init__(self, dtype: DType | None) -> None:
        self.tensors: dict[str, Tiling] = {}
        self.boxes = 0
        self.by_rank = defaultdict[int, list[Part]](list)  # The parts that have told anything new.
        self._dtype = dtype

    def is_overtaking(self, part: Part) -> bool:
        """Says whether a higher rank is still writing the part's box."""
        other = tensor.parts.get(part.form.box) if (tensor := self.tensors.get(part.key)) else None
        return other is not None and other.is_arriving and other.rank > part.rank

    def add(self, part: Part) -> None:
        """Notes a part, and sets its `is_arriving` if its bytes are needed."""
        form, box = part.form, part.form.box
        tensor = self._tensor_of(part)
        other = tensor.parts.get(box)
        if other is None or other.rank > part.rank or (part.lod and not tensor.lod):
            self.by_rank[part.rank].append(part)
        if part.lod and not tensor.lod:
            tensor.lod = part.lod
        elif part.lod and [*map(bytes, part.lod)] != [*map(bytes, tensor.lod)]:
            raise InvalidArgument(f"rank {part.rank} gives {part.key!r} another LoD than before")
        if form.view is not None and not form.nbytes:
            return
        if other is None:
            self._count_box(part, tensor)
        elif other.rank < part.rank:
            return
        elif other.rank == part.rank:
            what = "" if form.view is None else f"the box {box} of "
            raise InvalidArgument(f"rank {part.rank} has put {what}{part.key!r} twice")
        self._check_source(part, tensor)
        if part.is_mapped and (others := tensor.parts.keys() - {box}):  # Their memory would go.
            raise InvalidArgument(
                f"{part.key!r} has an overlap: all of it, from rank {part.rank}, meets the box "
                f"{min(others)}"
            )
        tensor.parts[box], tensor.like = part, part.like or tensor.like
        part.is_arriving, part.is_replacement = not part.same_as, other is not None

    def _tensor_of(self, part: Part) -> Tiling:
        whole = part.form.whole
        if (tensor := self.tensors.get(part.key)) is None:
            if len(self.tensors) >= MAX_SET_MEMBERS:
                raise InvalidArgument(f"the set is over the limit of {MAX_SET_MEMBERS} tensors")
            if self._dtype not in (None, whole.dtype) and whole.dtype.kind == "f" and whole.shape:
                raise InvalidArgument(
                    f"rank {part.rank} puts {part.key!r} as {whole.dtype}, but the draft's "
                    f"floating values must be {self._dtype}"
                )
            tensor = self.tensors[part.key] = Tiling(part)
        elif not tensor.is_shaped_as(whole):
            first = tensor.first
            raise InvalidArgument(
                f"rank {part.rank} puts the box {part.form.box} of {part.key!r} as {whole.dtype} "
                f"{whole.shape}, but rank {first.rank} put {first.form.box} as "
                f"{tensor.whole.dtype} {tensor.whole.shape}"
            )
        return tensor

    def _count_box(self, part: Part, tensor: Tiling) -> None:
        self.boxes += 1
        if len(tensor.parts) >= MAX_TENSOR_BOXES or self.boxes > MAX_DRAFT_BOXES:
            raise InvalidArgument(
                f"{part.key!r} takes the draft over the limit of {MAX_TENSOR_BOXES} boxes of one "
                f"tensor, or of {MAX_DRAFT_BOXES} in all; put larger ones"
            )

    def _check_source(self, part: Part, tensor: Tiling) -> None:
        """Refuses a tie to anything but an earlier part, so that ties never form a cycle."""
        if key := part.same_as:
            source = self.tensors.get(key)
            earlier = source and source.parts.get(part.form.box)
            if (
                not (source and earlier)
                or (source is tensor or earlier.rank > part.rank)
                or not source.is_shaped_as(tensor.whole)
            ):
                raise InvalidArgument(
                    f"rank {part.rank} ties {part.key!r} to {key!r:.200}, but has not put the box "
                    f"{part.form.box} of such a tensor"
                )

    def check_tiling(self) -> None:
        flaws = functools.cache(_flaw)  # Many tensors are cut alike.
        for key, tensor in self.tensors.items():
            parts = tensor.parts
            if flaw := flaws(tuple(parts), tensor.whole.shape):
                if len(flaw) == 1:
                    raise InvalidArgument(
                        f"{key!r} has a gap: of its shape {tensor.whole.shape}, no writer put the "
                        f"box {flaw[0]}"
                    )
                first, second = (f"the box {box} of rank {parts[box].rank}" for box in flaw)
                raise InvalidArgument(f"{key!r} has an overlap: {first} meets {second}")

    def trust_likes(self) -> None:
        """Ties each box that is `like` one of the same writer's, with no look at their bytes."""
        for tensor in (tensor for tensor in self.tensors.values() if tensor.like):
            for box, part in tensor.parts.items():
                source = self.tensors.get(part.like)
                first = (
                    source.parts.get(box) if source and source.is_shaped_as(tensor.whole) else None
                )
                if first and first.rank == part.rank and not (first.like or first.same_as):
                    part.same_as = part.like

    def ties(self) -> dict[str, str]:
        """Returns, for each key that is all one other key's memory, that key."""
        sources = {}
        for key, tensor in self.tensors.items():
            if any(part.same_as for part in tensor.parts.values()):
                found = {self.source_of(part) for part in tensor.parts.values()}
                if len(found) == 1:
                    sources[key] = found.pop()
        return sources

    def source_of(self, part: Part) -> str:
        """Returns the key that has a part's bytes."""
        while part.same_as:
            part = self.tensors[part.same_as].parts[part.form.box]
        return part.key


def _flaw(boxes: Sequence[Box], shape: Shape) -> tuple[Box, ...]:
    """Returns two boxes that overlap, or a gap, or nothing."""
    return find_flaw(boxes, shape) if math.prod(shape) else ()
