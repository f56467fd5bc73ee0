"""A draft's tensors, as its writers' boxes arrive. It takes no lock; its draft has one.

A tensor gets its memory with its first box, and every box lands where it belongs in that.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tensord._common.chunks import pieces, spread
from tensord._common.dtypes import DType, Shape
from tensord.errors import InvalidArgument
from tensord.limits import MAX_DRAFT_BOXES, MAX_SET_MEMBERS, MAX_TENSOR_BOXES
from tensord_server.memory.holders import Holder
from tensord_server.memory.transfer import Section, are_equal
from tensord_server.store.members import Members
from tensord_server.tensors.boxes import Box, find_flaw
from tensord_server.tensors.geometry import Geometry
from tensord_server.tensors.incoming import Incoming
from tensord_server.tensors.lod import Lod


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    """All of a part that is not its own, since a model's layers repeat."""

    whole: Incoming  # With no data.
    box: Box
    view: Geometry | None  # Where the box lies, unless it is the whole tensor.
    nbytes: int  # Of the box.


@dataclass(slots=True, eq=False)
class Part:
    """One writer's box of one tensor. See DraftPart."""

    key: str
    form: Form
    rank: int
    data: bytes | memoryview | None = None
    same_as: str = ""
    like: str = ""
    lod: Lod = ()
    is_mapped: bool = False  # Its writer may go on storing into it.
    is_arriving: bool = False


@dataclass(slots=True, eq=False)
class Assembled:
    """One tensor."""

    first: Part
    value: Incoming
    parts: dict[Box, Part] = field(default_factory=dict)  # The lowest rank's of each box.
    holder: Holder | None = None
    awaits_memory: bool = False
    is_mapped: bool = False  # A writer may go on storing into the holder.
    lod: Lod = ()
    like: str = ""

    def section(self, form: Form) -> Holder | Section:
        assert self.holder is not None
        return self.holder if form.view is None else Section(self.holder, form.view, self.dtype)

    @property
    def dtype(self) -> DType:
        return self.value.dtype


class Assembly:
    def __init__(self, dtype: DType | None) -> None:
        self.tensors: dict[str, Assembled] = {}
        self._dtype = dtype
        self.boxes = 0

    def holders(self) -> Iterator[Holder]:
        return (x.holder for x in list(self.tensors.values()) if x.holder is not None)

    def is_ready_for(self, parts: Iterable[Part]) -> bool:
        """False while a tensor gets its memory, or a higher rank still writes one of the boxes."""
        for part in parts:
            if (tensor := self.tensors.get(part.key)) is not None:
                other = tensor.parts.get(part.form.box)
                if tensor.awaits_memory or (other and other.is_arriving and other.rank > part.rank):
                    return False
        return True

    def add(self, part: Part) -> Assembled | None:
        """Returns the tensor, if the part's bytes are needed. It may then await its memory."""
        form, box = part.form, part.form.box
        tensor = self._tensor_of(part)
        if part.lod and not tensor.lod:
            tensor.lod = part.lod
        elif part.lod and [*map(bytes, part.lod)] != [*map(bytes, tensor.lod)]:
            raise InvalidArgument(f"rank {part.rank} gives {part.key!r} another LoD than before")
        if form.view is not None and not form.nbytes:
            return None
        if (other := tensor.parts.get(box)) is None:
            self._count_box(part, tensor)
        elif other.rank < part.rank:
            return None
        elif other.rank == part.rank:
            what = "" if form.view is None else f"the box {box} of "
            raise InvalidArgument(f"rank {part.rank} has put {what}{part.key!r} twice")
        self._check_source(part, tensor)
        if part.is_mapped and (others := tensor.parts.keys() - {box}):  # Their memory would go.
            raise InvalidArgument(
                f"{part.key!r} has an overlap: all of it, from rank {part.rank}, meets the box "
                f"{min(others)}"
            )
        tensor.parts[box] = part
        if part.same_as:
            return None
        if part.like:
            tensor.like = part.like
        can_overwrite = not (tensor.is_mapped or tensor.dtype.is_string)
        if tensor.holder is None or part.is_mapped or (other and not can_overwrite):
            tensor.value, tensor.awaits_memory, tensor.is_mapped = form.whole, True, part.is_mapped
        part.is_arriving = True
        return tensor

    def _tensor_of(self, part: Part) -> Assembled:
        whole = part.form.whole
        if (tensor := self.tensors.get(part.key)) is None:
            if len(self.tensors) >= MAX_SET_MEMBERS:
                raise InvalidArgument(f"the set is over the limit of {MAX_SET_MEMBERS} tensors")
            if self._dtype not in (None, whole.dtype) and whole.dtype.kind == "f" and whole.shape:
                raise InvalidArgument(
                    f"rank {part.rank} puts {part.key!r} as {whole.dtype}, but the draft's "
                    f"floating values must be {self._dtype}"
                )
            tensor = self.tensors[part.key] = Assembled(part, whole)
        elif tensor.dtype is not whole.dtype or tensor.value.shape != whole.shape:
            first = tensor.first
            raise InvalidArgument(
                f"rank {part.rank} puts the box {part.form.box} of {part.key!r} as {whole.dtype} "
                f"{whole.shape}, but rank {first.rank} put {first.form.box} as {tensor.dtype} "
                f"{tensor.value.shape}"
            )
        return tensor

    def _count_box(self, part: Part, tensor: Assembled) -> None:
        self.boxes += 1
        if len(tensor.parts) >= MAX_TENSOR_BOXES or self.boxes > MAX_DRAFT_BOXES:
            raise InvalidArgument(
                f"{part.key!r} takes the draft over the limit of {MAX_TENSOR_BOXES} boxes of one "
                f"tensor, or of {MAX_DRAFT_BOXES} in all; put larger ones"
            )

    def _check_source(self, part: Part, tensor: Assembled) -> None:
        """A part may refer only to an earlier one, so following the references comes to an end."""
        if key := part.same_as:
            source = self.tensors.get(key)
            earlier = source and source.parts.get(part.form.box)
            if (
                not (source and earlier)
                or (source is tensor or earlier.rank > part.rank)
                or (source.dtype, source.value.shape) != (tensor.dtype, tensor.value.shape)
            ):
                raise InvalidArgument(
                    f"rank {part.rank} ties {part.key!r} to {key!r:.200}, but has not put the box "
                    f"{part.form.box} of such a tensor"
                )

    def check_tiling(self) -> None:
        flaws = functools.cache(_flaw)  # Many tensors are cut alike.
        for key, tensor in self.tensors.items():
            parts = tensor.parts
            if flaw := flaws(tuple(parts), tensor.value.shape):
                if len(flaw) == 1:
                    raise InvalidArgument(
                        f"{key!r} has a gap: of its shape {tensor.value.shape}, no writer put the "
                        f"box {flaw[0]}"
                    )
                first, second = (f"the box {box} of rank {parts[box].rank}" for box in flaw)
                raise InvalidArgument(f"{key!r} has an overlap: {first} meets {second}")

    def ties(self) -> dict[str, str]:
        """For each key that is all one other key's memory, that key."""
        sources = {}
        for key, tensor in self.tensors.items():
            if any(part.same_as for part in tensor.parts.values()):
                found = {self._source(part) for part in tensor.parts.values()}
                if len(found) == 1:
                    sources[key] = found.pop()
        return sources

    def _source(self, part: Part) -> str:
        while part.same_as:
            part = self.tensors[part.same_as].parts[part.form.box]
        return part.key

    def members(self, prefix: str, ties: dict[str, str]) -> Members:
        """The caller has claimed the holders, and each key that is not in `ties` has one."""
        self._copy_tied_boxes(ties)
        likes = self._equal_likes(ties)
        members = Members(prefix, holders=(holders := list[Holder]()))
        numbers: dict[str, int] = {}
        for key, tensor in self.tensors.items():
            source = ties.get(key, key)
            source = likes.get(source, source)
            if source not in numbers:
                numbers[source], stored = len(holders), self.tensors[source]
                assert stored.holder is not None
                holders.append(stored.holder)
                members.values.append(stored.value)
            if tensor.lod:
                members.lods[len(members)] = tensor.lod
            members.names.append(f"{prefix}/{key}")
            members.numbers.append(numbers[source])
        return members.check()

    def _copy_tied_boxes(self, ties: dict[str, str]) -> None:
        """For tensors that some writers tie, and others do not."""
        for key, tensor in self.tensors.items():
            for part in tensor.parts.values() if key not in ties else ():
                if part.same_as:
                    source = self.tensors[self._source(part)].section(part.form)
                    assert isinstance(source, Section)
                    arrays = (piece for array in source.elements() for piece in pieces(array))
                    spread(arrays, tensor.section(part.form).inlets())

    def _equal_likes(self, ties: dict[str, str]) -> dict[str, str]:
        """One key that differs shows its memory to be a buffer, and then none is tied."""
        groups: dict[str, list[str]] = {}
        for key, tensor in self.tensors.items():
            if tensor.like and key not in ties:
                groups.setdefault(tensor.like, []).append(key)
        found = {}
        for first, keys in groups.items():
            source = self.tensors.get(first)  # Threads put in any order, so it is checked late.
            if source and first not in ties and not source.like and self._equal(source, keys):
                found.update(dict.fromkeys(keys, first))
        return found

    def _equal(self, first: Assembled, keys: Sequence[str]) -> bool:
        return all(
            (other.dtype, other.value.shape) == (first.dtype, first.value.shape)
            and first.holder
            and other.holder
            and are_equal(first.holder, other.holder)
            for other in map(self.tensors.__getitem__, keys)
        )


def _flaw(boxes: Sequence[Box], shape: Shape) -> tuple[Box, ...]:
    """Two boxes that overlap, or a gap, or nothing."""
    return find_flaw(boxes, shape) if math.prod(shape) else ()
