"""PyTorch's own files, read by its restricted unpickler, which builds tensors and runs no code."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

from tensord import InvalidArgument
from tensord_server.cli.files.common import Contents

EXTENSIONS = (".bin", ".ckpt", ".pt", ".pth")
_FIRST_SAFE_RELEASE = "2.6"  # Before it, a file could get around `weights_only`.


def read(path: Path) -> Contents:
    """The values are torch's tensors, so those that the file ties stay tied."""
    path.stat()  # A missing file is named before a missing package.
    try:
        import torch
    except ImportError:
        torch = None
    if torch is None or torch.__version__ < _FIRST_SAFE_RELEASE:
        raise InvalidArgument(
            f"it is a pickle, which only PyTorch {_FIRST_SAFE_RELEASE} or later reads safely; "
            "install tensord's extra `torch`, or convert it to .safetensors"
        )
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise anything.
        raise InvalidArgument(
            "it is damaged, or a pickle of more than tensors, which could run code; "
            f"convert it to .safetensors ({type(error).__name__})"
        ) from error
    if not isinstance(state, Mapping):
        raise InvalidArgument(f"it holds a {type(state).__name__}, and no state dict")
    for key, value in state.items():
        if not (isinstance(key, str) and isinstance(value, torch.Tensor)):
            raise InvalidArgument(
                f"it is no flat state dict, since {key!r:.80} is a {type(value).__name__}; "
                "store nested state with publish_tree"
            )
    return Contents({key: value.to_dense() for key, value in state.items()})
