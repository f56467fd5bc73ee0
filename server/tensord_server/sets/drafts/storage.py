"""The memory of a draft. A tensor gets its holder with its first box, and each box lands in place.

So the commit copies nothing. Between two puts the holders are ordinary ones, which may be moved.
Where other servers may have the other boxes, a tensor is kept *apart*, with a holder for each box.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from tensord_server.memory.holders import Holder
from tensord_server.memory.transfer import Section, are_equal, copy_section
from tensord_server.sets.drafts.layout import Layout, Part
from tensord_server.sets.members import Members
from tensord_server.tensors.geometry import row_major
from tensord_server.tensors.incoming import Incoming


def key_of(slot: str) -> str:
    return slot.partition("\n")[0]


class Storage:
    """A draft's holders by *slot*, which is a key, or for a box that is kept apart a key and a box.

    The draft has the lock, and a reference on each holder.
    """

    def __init__(self, layout: Layout, keeps_apart: Callable[[Part], bool] | None = None) -> None:
        self.holders: dict[str, Holder] = {}
        self.values: dict[str, Incoming] = {}
        self.awaited: set[str] = set()  # The slots that a put is finding memory for.
        self.is_apart: dict[str, bool] = {}  # By key, as `keeps_apart` has said of its first box.
        self.keeps_apart = keeps_apart
        self._layout = layout
        self._mapped: set[str] = set()  # A writer may go on storing into their holders.

    def slot(self, part: Part) -> str:
        if part.form.view is not None and self.is_apart.get(part.key):
            return f"{part.key}\n{part.form.box}"
        return part.key

    def reserve(self, parts: Iterable[Part]) -> dict[str, Incoming]:
        """Returns the slots for which the arriving parts need new holders, and awaits those."""
        new = {}
        for part in parts:
            key, form, value = part.key, part.form, part.form.whole
            if self.keeps_apart and key not in self.is_apart:
                self.is_apart[key] = self.keeps_apart(part)
            if (slot := self.slot(part)) != key:
                value = Incoming(value.dtype, form.box.shape, form.nbytes, None)
            is_fixed = slot in self._mapped or value.dtype.is_string
            if slot not in self.holders or part.is_mapped or (part.is_replacement and is_fixed):
                self.values[slot] = new[slot] = value
                (self._mapped.add if part.is_mapped else self._mapped.discard)(slot)
        self.awaited.update(new)
        return new

    def provide(self, new: Mapping[str, Holder]) -> list[Holder]:
        """Takes the holders that were awaited. Returns those that they replace."""
        replaced = [self.holders[slot] for slot in new.keys() & self.holders.keys()]
        self.holders.update(new)
        self.awaited.difference_update(new)
        return replaced

    def target(self, part: Part) -> Holder | Section:
        """Returns where a part's box lies."""
        slot = self.slot(part)
        is_all = part.form.view is None or slot != part.key
        return self.holders[slot] if is_all else self.section(part, slot)

    def section(self, part: Part, slot: str) -> Section:
        """Returns a part's box in the holder of a slot, which is a whole tensor or that box."""
        form, dtype = part.form, part.form.whole.dtype
        is_all = form.view is None or slot != key_of(slot)
        view = row_major(form.box.shape, dtype.itemsize) if is_all else form.view
        assert view is not None
        return Section(self.holders[slot], view, dtype)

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
                members.values.append(self.values[source])
            if tensor.lod:
                members.lods[len(members)] = tensor.lod
            members.names.append(f"{prefix}/{key}")
            members.numbers.append(numbers[source])
        return members.check()

    def _copy_tied_boxes(self, ties: dict[str, str]) -> None:
        """Fills the boxes that some writers tie, of tensors that others do not."""
        untied = (tensor for key, tensor in self._layout.tensors.items() if key not in ties)
        for part in (part for tensor in untied for part in tensor.parts.values() if part.same_as):
            copy_section(self.target(part), self.section(part, self._layout.source_of(part)))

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
