"""What a name may be, and how names nest."""

import re
from collections.abc import Iterator

from tensord.errors import InvalidArgument
from tensord.limits import MAX_LAYOUT_CHARS, MAX_NAME_BYTES

_SEGMENT = r"[^/\x00-\x1f\x7f-\x9f]+"
_NAME = re.compile(rf"{_SEGMENT}(?:/{_SEGMENT})*")

_UNCOUNTED_CHARS, _UNCOUNTED_SEGMENTS = 256, 16
_PREFIX_BYTES = 160  # What the catalog may keep for a prefix, besides its text.


def heap_bytes(name: str) -> int:
    """What a long or deep name counts against the capacity. Its prefixes may get records too."""
    if len(name) <= _UNCOUNTED_CHARS and name.count("/") < _UNCOUNTED_SEGMENTS:
        return 0
    return sum(len(prefix.encode()) + _PREFIX_BYTES for prefix in prefixes(name))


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


def check_prefix(prefix: str) -> str:
    """A name, which may be written with a slash at its end."""
    return check_name(prefix.removesuffix("/"))


def check_layout(layout: str) -> str:
    if len(layout) > MAX_LAYOUT_CHARS or not layout.isprintable():
        raise InvalidArgument(
            f"{layout!r:.80} is not a layout: at most {MAX_LAYOUT_CHARS} printable characters"
        )
    return layout


def prefixes(name: str) -> Iterator[str]:
    """The prefixes that cover a name, from the name itself upwards."""
    while name:
        yield name
        name = name.rpartition("/")[0]


def overlap(first: str, second: str) -> bool:
    """Whether one of two prefixes covers the other."""
    return f"{first}/".startswith(f"{second}/") or second.startswith(f"{first}/")


def span(prefix: str) -> tuple[str, str]:
    """The names under a prefix sort between these two, since "0" follows "/"."""
    return prefix + "/", prefix + "0"
