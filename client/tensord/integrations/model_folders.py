"""How a set holds a model's folder.

The checkpoint's tensors have their own keys, and the small JSON files are attrs. A tensor of
another file, such as an adapter's, has that file's path in front: "adapter_model.safetensors/KEY".
A tokenizer's files are too large for attrs, so each is a tensor: "tokenizer.safetensors/PATH".
"""

from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeVar

import numpy as np

from tensord._common.dtypes import Array
from tensord.errors import InvalidArgument
from tensord.modules import TOKENIZER

T = TypeVar("T")

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The dtype that transformers infers from a checkpoint's files, where its tensors have several.
DTYPE_ATTR = "tensord.dtype"

_ATTRS = {CONFIG: "tensord.config", GENERATION_CONFIG: "tensord.generation_config"}
_NAMES = {attr: name for name, attr in _ATTRS.items()}
_FILE_ATTR = "tensord.file/"


def attr_of(name: str) -> str:
    """The attr that has the text of the file at this path in the folder."""
    return _ATTRS.get(name, _FILE_ATTR + name)


def files_in(attrs: Mapping[str, str]) -> dict[str, str]:
    """The text of each small file, by its path in the folder."""
    return {
        _NAMES.get(attr, attr.removeprefix(_FILE_ATTR)): text
        for attr, text in attrs.items()
        if attr in _NAMES or attr.startswith(_FILE_ATTR)
    }


def by_file(tensors: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """The tensors of each file, under their keys in it. The checkpoint has the name ""."""
    files: dict[str, dict[str, T]] = {"": {}}
    for key, tensor in tensors.items():
        stem, ending, own = key.partition(".safetensors/")
        files.setdefault(stem + ending[:-1] if ending else "", {})[own or key] = tensor
    return files


def path_in(folder: Path, name: str) -> Path:
    """Returns the path for a file that a set names, and makes its subfolders."""
    parts = PurePosixPath(name).parts
    if not parts or name.startswith("/") or ".." in parts:
        raise InvalidArgument(f"the set has the file {name!r:.200}, which is not in its folder")
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    return path


def tokenizer_tensors(folder: Path, paths: Iterable[Path]) -> dict[str, Array]:
    """Returns the members for a tokenizer's files in a folder."""
    return {f"{TOKENIZER}/{x.relative_to(folder)}": np.fromfile(x, np.uint8) for x in sorted(paths)}


def write_tokenizer(folder: Path, files: Mapping[str, Array]) -> None:
    """Writes a tokenizer's files, given by their paths. None may be code, or replace another."""
    for name, data in files.items():
        if name.endswith(".py") or (path := path_in(folder, name)).exists():
            raise InvalidArgument(f"the set has {name!r:.200}, which is no file of a tokenizer")
        path.write_bytes(data.tobytes())
