"""Keeps a tokenizer's files in a model's set, so that a worker needs no shared disk."""

import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tensord import InvalidArgument, Store
from tensord._common.dtypes import Array
from tensord.integrations.model_folders import (
    CONFIG,
    by_file,
    files_in,
    tokenizer_tensors,
    write_tokenizer,
)
from tensord.modules import TOKENIZER


def tensors_of(tokenizer: Any) -> dict[str, Array]:
    """Returns the members that stand for what a tokenizer or a processor saves."""
    if not hasattr(tokenizer, "save_pretrained"):
        raise InvalidArgument(f"a {type(tokenizer).__name__} is no tokenizer of transformers")
    with tempfile.TemporaryDirectory() as name:
        tokenizer.save_pretrained(folder := Path(name))
        paths = [x for x in folder.rglob("*") if x.is_file() and x.suffix != ".py"]
        return tokenizer_tensors(folder, paths)


def tokenizer_from_store(
    store: Store, prefix: str, cls: Any = None, *, revision: int | None = None, **options: Any
) -> Any:
    """Loads a set's tokenizer as `cls.from_pretrained` would. By default that is AutoTokenizer."""
    with store.open(prefix, revision=revision) as version:
        keys = by_file({key: key for key in version}).get(TOKENIZER)
        if not keys:
            raise InvalidArgument(
                f"{prefix!r} has no tokenizer; give publish_model one, or `tensord load` a folder "
                "that has one"
            )
        files = dict(zip(keys, version.fetch_many(list(keys.values())), strict=True))
        config = files_in(version.attrs).get(CONFIG)
    with tempfile.TemporaryDirectory() as name:
        if config:
            Path(name, CONFIG).write_text(config, "utf-8")
        write_tokenizer(Path(name), files)
        options = {"trust_remote_code": False, **options}
        try:
            return (cls or AutoTokenizer).from_pretrained(name, **options)
        except (OSError, ValueError) as error:
            raise InvalidArgument(f"cannot load the tokenizer of {prefix!r}: {error}") from error
