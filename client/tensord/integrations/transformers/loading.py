"""Has `from_pretrained` load a set as it loads a folder, so that transformers makes every choice.

The set's small files go into a temporary folder. Beside them lie files of weights that hold only a
ticket, for which `torch.load` returns the set's own tensors, with no copy.
"""

import itertools
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import is_peft_available

from tensord import InvalidArgument, TensorSet
from tensord.integrations.model_folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    DTYPE_ATTR,
    GENERATION_CONFIG,
    by_file,
    files_in,
)

_CHOOSE_FILES = ("gguf_file", "state_dict", "subfolder", "variant")

_lent: dict[int, dict[str, Any]] = {}
_tickets = itertools.count()


def _redeem(ticket: int) -> dict[str, Any]:
    return dict(_lent[ticket])


torch.serialization.add_safe_globals([_redeem])


class _Ticket(int):
    def __reduce__(self) -> tuple[Any, ...]:
        return _redeem, (int(self),)


def files_of(weights: TensorSet) -> dict[str, str]:
    """The text of each file of the set that `from_pretrained` reads."""
    read = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG)
    files = {name: text for name, text in files_in(weights.attrs).items() if name in read}
    if dtype := weights.attrs.get(DTYPE_ATTR):
        index = {"metadata": {"dtype": dtype}, "weight_map": {"": "weights.bin"}}
        files["pytorch_model.bin.index.json"] = json.dumps(index)
    return files


def load(
    prefix: str,
    weights: Mapping[str, Any],
    files: Mapping[str, str],
    cls: Any,
    options: Mapping[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report of the load. It refuses to initialise any weight."""
    if given := [name for name in _CHOOSE_FILES if options.get(name)]:
        raise InvalidArgument(f"{given[0]}= chooses among files; give that file to `tensord load`")
    if options.get("use_safetensors") is False:
        raise InvalidArgument("use_safetensors= chooses among files; give one to `tensord load`")
    if ADAPTER_CONFIG in files and ADAPTER_WEIGHTS not in by_file(weights):
        raise InvalidArgument(f"{prefix!r} is an adapter alone; see load_adapter")
    if CONFIG not in files and options.get("config") is None:
        raise InvalidArgument(
            f"{prefix!r} has no config; pass config=, or store it with publish_model or "
            "with `tensord load` of the model's folder"
        )
    if ADAPTER_CONFIG in files:
        if not is_peft_available():
            raise InvalidArgument(f"{prefix!r} has an adapter, which needs peft")
        # With an adapter, transformers reports on that alone.
        load(prefix, weights, {k: v for k, v in files.items() if k != ADAPTER_CONFIG}, cls, options)
    options = {"trust_remote_code": False, **options, "use_safetensors": False}
    options.update(output_loading_info=True, ignore_mismatched_sizes=True)  # Refused below.
    try:
        with _folder(weights, files) as folder:
            chosen = _choose_class(prefix, folder, cls, options)
            model, report = chosen.from_pretrained(folder, **options)
    except InvalidArgument:
        raise
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"transformers cannot load {prefix!r}: {error}") from error
    model.name_or_path = model.config.name_or_path = ""  # The folder is gone.
    problems = {
        "lacks": report["missing_keys"],
        "has another shape for": [found[0] for found in report["mismatched_keys"]],
    }
    for problem, keys in problems.items():
        if keys:
            raise InvalidArgument(
                f"{prefix!r} {problem} {len(keys)} of {type(model).__name__}'s weights, "
                f"such as {min(keys)!r}"
            )
    if cls is None and chosen is AutoModelForCausalLM:
        _check_default(prefix, model, report["unexpected_keys"])
    return model, report


@contextmanager
def _folder(weights: Mapping[str, Any], files: Mapping[str, str]) -> Iterator[str]:
    tensors = by_file(weights)
    is_indexed = any(name.endswith(".index.json") for name in files)
    contents = {"weights.bin" if is_indexed else "pytorch_model.bin": tensors[""]}
    if ADAPTER_CONFIG in files:
        contents["adapter_model.bin"] = tensors.get(ADAPTER_WEIGHTS, {})
    tickets = {name: next(_tickets) for name in contents}
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in ({CONFIG: "{}"} | dict(files)).items():
                if name == CONFIG and "transformers_weights" in text:  # `tensord load` obeyed it.
                    text = json.dumps(json.loads(text) | {"transformers_weights": None})
                Path(folder, name).write_text(text, "utf-8")
            for name, ticket in tickets.items():
                _lent[ticket] = contents[name]
                torch.save(_Ticket(ticket), Path(folder, name))
            yield folder
    finally:
        for ticket in tickets.values():
            _lent.pop(ticket, None)


def _choose_class(prefix: str, folder: str, cls: Any, options: Mapping[str, Any]) -> Any:
    """The given class, or else the one that the config names, or else a causal model's."""
    if isinstance(cls, type) and issubclass(cls, PreTrainedModel):
        return cls
    trusts = options["trust_remote_code"]
    if not isinstance(config := options.get("config") or folder, PreTrainedConfig):
        config = AutoConfig.from_pretrained(config, trust_remote_code=trusts)
    has_own_code = trusts and getattr(config, "auto_map", None)
    if cls is None and config.architectures and not has_own_code:
        named = getattr(transformers, config.architectures[0], None)
        if getattr(named, "config_class", None) is type(config):
            return named
    cls = cls or AutoModelForCausalLM
    if not has_own_code and type(config) not in getattr(cls, "_model_mapping", [type(config)]):
        raise InvalidArgument(
            f"{cls.__name__} has no {config.model_type} model for {prefix!r}; pass another cls"
        )
    return cls


def _check_default(prefix: str, model: Any, unused: Any) -> None:
    """A causal model was only assumed, so all must show it to be the one that was stored."""
    found = type(model).__name__
    if (named := (model.config.architectures or [found])[0]).lower() != found.lower():
        raise InvalidArgument(f"{prefix!r} is a {named}, and not a {found}; pass its class as cls")
    if unused and not model.config.architectures:
        raise InvalidArgument(
            f"the config of {prefix!r} names no class, and a {found} has no place for "
            f"{min(unused)!r}; pass the model's class as cls"
        )
