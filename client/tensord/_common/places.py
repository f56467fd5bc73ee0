"""The names of the places where memory lives."""

import re

from tensord.errors import InvalidArgument

DEFAULT_PLACE = "cpu"
_GPU = re.compile(r"(?:gpu|cuda)(?::([0-9]{1,4}))?")


def parse_place(place: str) -> str:
    """The one spelling of a place: "cpu", "gpu:N", "gpu_pinned" or "disk"."""
    text = str(place).strip().lower()
    if text in ("cpu", "gpu_pinned", "disk"):
        return text
    if match := _GPU.fullmatch(text):
        return f"gpu:{int(match[1] or 0)}"
    raise InvalidArgument(f"{place!r:.80} is not a place; use cpu, gpu:N, gpu_pinned or disk")


def gpu_ordinal(place: str) -> int | None:
    """The N of gpu:N."""
    return int(place[4:]) if place.startswith("gpu:") else None
