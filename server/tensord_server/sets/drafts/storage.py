"""The memory of a draft. A tensor gets its holder with its first box, and each box lands in place.

So the commit copies nothing. Between two puts the holders are ordinary ones, which may be moved.
"""

from collections.abc import Iterable, Mapping, Sequence

from tensord._common.chunks import pieces, spread
from tensord_server.memory.holders import Holder
from tensord_server.memory.transfer import Section, are_equal
from tensord_server.sets.drafts.layout import Layout, Part
from tensord_server.sets.members import Members
from tensord_server.tensors.incoming import Incoming


class Storage:
    """A draft's holders by key. The draft has the lock, and a reference on each of them."""

    def __init__(self, layout: Layout) -> None:
        self.holders: dict[str, Holder] = {}
        self.awaited: set[str] = set()  # The keys that a put is finding memory for.
        self._layout = layout
        self._mapped: set[str] = set()  # A writer may go on storing into their holders.
        self._values: dict[str, Incoming] = {}

    def reserve(self, parts: Iterable[Part]) -> dict[str, Incoming]:
        """Returns the tensors for which the arriving parts need new holders, and awaits those."""
        new = {}
        for part in parts:
            key, whole = part.key, part.form.whole
            is_fixed = key in self._mapped or whole.dtype.is_string
            if key not in self.holders or part.is_mapped or (part.is_replacement and is_fixed):
                self._values[key] = new[key] = whole
                (self._mapped.add if part.is_mapped else self._mapped.discard)(key)
        self.awaited.update(new)
        return new

    def provide(self, new: Mapping[str, Holder]) -> list[Holder]:
        """Takes the holders that were awaited. Returns those that they replace."""
        replaced = [self.holders[key] for key in new.keys() & self.holders.keys()]
        self.holders.update(new)
        self.awaited.difference_update(new)
        return replaced

    def target(self, part: Part, key: str = "") -> Holder | Section:
        """Returns where a part's box lies in its own tensor, or in that key's."""
        holder, form = self.holders[key or part.key], part.form
        return holder if form.view is None else Section(holder, form.view, form.whole.dtype)

    def members(self, prefix: str, ties: dict[str, str]) -> Members:
        """Returns the finished members. The caller has claimed a holder for each untied key."""
        self._copy_tied_boxes(ties)
        likes = self._confirm_ties(ties)
        members = Members(prefix, holders=(holders := list[Holder]()))
        numbers: dict[str, int] = {}
        for key, tensor in self._layout.tensors.items():
            source = ties.get(key, key)
            source = likes.get(source, source)
            if source not in numbers:
                numbers[source] = len(holders)
                holders.append(self.holders[source])
                members.values.append(self._values[source])
            if tensor.lod:
                members.lods[len(members)] = tensor.lod
            members.names.append(f"{prefix}/{key}")
            members.numbers.append(numbers[source])
        return members.check()

    def _copy_tied_boxes(self, ties: dict[str, str]) -> None:
        """Fills the boxes that some writers tie, of tensors that others do not."""
        untied = (tensor for key, tensor in self._layout.tensors.items() if key not in ties)
        for part in (part for tensor in untied for part in tensor.parts.values() if part.same_as):
            source = self.target(part, self._layout.source_of(part))
            assert isinstance(source, Section)
            arrays = (piece for array in source.elements() for piece in pieces(array))
            spread(arrays, self.target(part).inlets())

    def _confirm_ties(self, ties: dict[str, str]) -> dict[str, str]:
        """Ties the keys that came from one buffer, but only if all of their bytes match."""
        tensors, groups = self._layout.tensors, dict[str, list[str]]()
        for key, tensor in tensors.items():
            if tensor.like and key not in ties:
                groups.setdefault(tensor.like, []).append(key)
        found = {}
        for first, keys in groups.items():
            source = tensors.get(first)  # Threads put in any order, so it is checked late.
            if source and first not in ties and not source.like and self._are_equal(first, keys):
                found.update(dict.fromkeys(keys, first))
        return found

    def _are_equal(self, first: str, keys: Sequence[str]) -> bool:
        tensors, holders = self._layout.tensors, self.holders
        return all(
            tensors[key].is_shaped_as(tensors[first].whole)
            and are_equal(holders[first], holders[key])
            for key in keys
        )
