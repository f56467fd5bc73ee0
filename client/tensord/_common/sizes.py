"""Byte counts as people write and read them."""

import re
from fractions import Fraction

from tensord.errors import InvalidArgument

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?")


def parse_size(size: int | str) -> int:
    """Bytes from a number or from text such as "8GiB" (2**30 each) or "8GB" (10**9 each)."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if match is None:
        raise InvalidArgument(f"{size!r} is not a size; write it like 512MiB, 8GiB or 1.5GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def format_size(nbytes: int) -> str:
    """Such as "512 B" or "48.0 MiB"."""
    power = min((max(nbytes, 1).bit_length() - 1) // 10, 6)
    if power == 0:
        return f"{nbytes} B"
    if power < 6 and round(nbytes / 1024**power, 1) == 1024:
        power += 1
    return f"{nbytes / 1024**power:.1f} {'KMGTPE'[power - 1]}iB"


def format_sizes(*sizes: int) -> list[str]:
    """Formats sizes that a message compares, exactly if rounding would hide a difference."""
    rounded = [format_size(nbytes) for nbytes in sizes]
    return rounded if len(set(rounded)) == len(set(sizes)) else [f"{n:,} B" for n in sizes]
