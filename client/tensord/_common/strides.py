"""What a shape and its strides, in bytes, say about where the elements lie."""

from collections.abc import Sequence


def is_packed(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Says whether the elements lie end to end, in row-major order."""
    for dim, stride in zip(reversed(shape), reversed(strides), strict=True):
        if dim != 1 and stride != itemsize:
            return 0 in shape
        itemsize *= dim
    return True
