"""Between JAX's arrays and NumPy's. Imported only when JAX is in use."""

from typing import Any

from tensord._common.dtypes import Array
from tensord.errors import InvalidArgument

try:
    import jax
except ImportError as error:
    raise InvalidArgument(f"this needs JAX, tensord's extra `jax`: {error}") from error


def from_numpy(array: Array, *, copy: bool) -> Any:
    """Puts an array on JAX's default device. On the CPU it may share the array's memory."""
    if array.dtype.names:
        raise InvalidArgument(f'JAX has no {array.dtype.names[0]}; fetch it with "numpy"')
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise InvalidArgument(
            f'JAX would cut {array.dtype} to 32 bits; set jax_enable_x64, or fetch it with "numpy"'
        )
    return jax.device_put(array.copy() if copy and not array.flags.writeable else array)
