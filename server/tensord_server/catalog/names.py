"""What a name may be, and how names nest."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tensord.errors import InvalidArgument
from tensord.limits import MAX_LAYOUT_CHARS, MAX_NAME_BYTES

_SEGMENT = r"[^/\x00-\x1f\x7f-\x9f]+"
_NAME = re.compile(rf"{_SEGMENT}(?:/{_SEGMENT})*")

_SORTED_AT_ONCE = 8192  # So many names hold the GIL for a few milliseconds.
_UNCOUNTED_CHARS, _UNCOUNTED_SEGMENTS = 256, 16
_PREFIX_BYTES = 160  # What the catalog may keep for a prefix, besides its text.


def heap_bytes(*names: str) -> int:
    """Returns what long or deep names, with their prefixes, count against the capacity."""
    total = 0
    for name in names:
        if len(name) > _UNCOUNTED_CHARS or name.count("/") >= _UNCOUNTED_SEGMENTS:
            total += sum(len(prefix.encode()) + _PREFIX_BYTES for prefix in prefixes(name))
    return total


def check_name(name: str) -> str:
    if len(name.encode()) > MAX_NAME_BYTES:
        raise InvalidArgument(
            f"the name {name[:40]!r}... has {len(name.encode())} bytes, "
            f"over the limit of {MAX_NAME_BYTES}"
        )
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{name!r} is not a name: it must be segments joined by '/', "
            "none of them empty, with no control characters"
        )
    return name


def check_names(names: Sequence[str]) -> None:
    """Names that are joined by a slash make one if each of them is one."""
    for start in range(0, len(names), 512):
        some = names[start : start + 512]
        if 4 * max(map(len, some)) > MAX_NAME_BYTES or not _NAME.fullmatch("/".join(some)):
            for name in some:
                check_name(name)


def check_prefix(prefix: str) -> str:
    """Returns a valid prefix without the slash that it may have at its end."""
    return check_name(prefix.removesuffix("/"))


def check_layout(layout: str) -> str:
    if len(layout) > MAX_LAYOUT_CHARS or not layout.isprintable():
        raise InvalidArgument(
            f"{layout!r:.80} is not a layout: at most {MAX_LAYOUT_CHARS} printable characters"
        )
    return layout


def sort_order(names: Sequence[str]) -> Sequence[int]:
    """Returns the positions of the names, in their order.

    Arrow sorts many, since it drops the GIL.
    """
    if len(names) <= _SORTED_AT_ONCE:
        return sorted(range(len(names)), key=names.__getitem__)
    heap = pa.system_memory_pool()  # Arrow's own would keep megabytes for each thread.
    kind, starts = pa.large_string(), range(0, len(names), _SORTED_AT_ONCE)
    parts = [pa.array(names[at : at + _SORTED_AT_ONCE], kind, memory_pool=heap) for at in starts]
    positions = pc.sort_indices(pa.chunked_array(parts, kind), memory_pool=heap)
    order: Sequence[int] = positions.to_numpy().data
    return order


def prefixes(name: str) -> Iterator[str]:
    """Yields the prefixes that cover a name, from the name itself upwards."""
    while name:
        yield name
        name = name.rpartition("/")[0]


def covers(prefix: str, name: str) -> bool:
    """Says whether a name is the prefix or lies under it. The empty prefix covers all."""
    return not prefix or name == prefix or name.startswith(f"{prefix}/")


def overlap(first: str, second: str) -> bool:
    """Says whether one of two prefixes covers the other. The empty one covers all."""
    return covers(first, second) or covers(second, first)


def parent(name: str) -> str:
    return name.rpartition("/")[0]


def common_parent(first: str, last: str) -> str:
    """Returns the longest prefix under which both names lie, and so all that sort between them."""
    return next((above for above in prefixes(parent(first)) if last.startswith(f"{above}/")), "")


def span(prefix: str) -> tuple[str, str | None]:
    """Returns the bounds of the names under a prefix, as "0" follows "/". None is the end."""
    return (prefix + "/", prefix + "0") if prefix else ("", None)
