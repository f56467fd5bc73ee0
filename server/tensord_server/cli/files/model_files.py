"""What a model's folder has beside its checkpoint: configs, a tokenizer, an adapter, modules."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

from tensord import InvalidArgument
from tensord._common.dtypes import Array
from tensord.integrations.model_folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    attr_of,
    tokenizer_tensors,
)
from tensord.limits import MAX_ATTRS_BYTES
from tensord_server.cli.output import complain

_MODULES = "modules.json"  # sentence-transformers lists its layers there, each with a subfolder.
_SENTENCE_CONFIGS = ("config_sentence_transformers.json", "sentence_bert_config.json")
# The files that transformers' tokenizers and processors read.
_TOKENIZER = re.compile(
    r"[^.].*\.(model|spm|tiktoken|tokenizer|codes)|(merges|dict)\.txt|.*vocab[\w-]*\.(json|txt)"
    r"|(tokenizer.*|tekken|added_tokens|special_tokens_map|\w*processor_config)\.json"
    r"|chat_template\.(json|jinja)",
    re.IGNORECASE,
)


def read_configs(folder: Path) -> dict[str, Any]:
    """The content of each JSON file that says what the model is, by its path in the folder."""
    # Lower case sorts last, and so wins.
    paths = {path.name.lower(): path for path in sorted(folder.iterdir())}
    configs: dict[str, Any] = {}
    for name in (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, _MODULES, *_SENTENCE_CONFIGS):
        try:
            if name in paths:
                configs[name] = _read_json(paths[name])
        except InvalidArgument as error:
            if name != GENERATION_CONFIG:  # transformers does without that.
                raise
            complain(f"warning: passing over {error}")
    for module in _module_folders(configs):
        for name in (CONFIG, GENERATION_CONFIG, *_SENTENCE_CONFIGS):
            if (folder / module / name).exists():
                configs[f"{module}/{name}"] = _read_json(folder / module / name)
    return configs


def as_attrs(configs: dict[str, Any]) -> dict[str, str]:
    attrs = {attr_of(name): json.dumps(found, indent=2) + "\n" for name, found in configs.items()}
    if len(attrs.get(attr_of(CONFIG), "")) >= MAX_ATTRS_BYTES:
        raise InvalidArgument(
            f"its {CONFIG} is over the {MAX_ATTRS_BYTES} bytes of a set's attrs; move it out of "
            "the folder to load the tensors alone"
        )
    return attrs


def tokenizer(folder: Path) -> dict[str, Array]:
    """Returns the members for the files of the folder's tokenizer."""
    paths = [x for x in folder.iterdir() if _TOKENIZER.fullmatch(x.name) and x.name[0] != "."]
    paths += folder.glob("additional_chat_templates/*.jinja")
    return tokenizer_tensors(folder, filter(Path.is_file, paths))


def side_files(folder: Path, configs: dict[str, Any]) -> dict[str, Path]:
    """The weights of the adapter and of each further module, by the name that each gets."""
    found = {}
    if ADAPTER_CONFIG in configs:
        found[ADAPTER_WEIGHTS] = _first(folder, ADAPTER_WEIGHTS, "adapter_model.bin")
        if found[ADAPTER_WEIGHTS] is None:
            raise InvalidArgument(f"it has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}")
    for module in _module_folders(configs):
        path = _first(folder / module, "model.safetensors", "pytorch_model.bin")
        inner = [*(folder / module).rglob("*.safetensors"), *(folder / module).rglob("*.bin")]
        if strays := [other for other in inner if path is None or other.parent != path.parent]:
            raise InvalidArgument(
                f"its module {module} has weights in {strays[0].relative_to(folder)}; load each "
                "part's folder under a prefix of its own"
            )
        found[f"{module}/model.safetensors"] = path
    return {name: path for name, path in found.items() if path}


def is_inside(name: object) -> bool:
    """Says whether a name is a path that stays in its folder."""
    return isinstance(name, str) and {"/", ".."}.isdisjoint(PurePath(name).parts)


def _first(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def _module_folders(configs: dict[str, Any]) -> list[str]:
    modules = configs.get(_MODULES)
    paths = [m.get("path") for m in modules if type(m) is dict] if type(modules) is list else []
    if strays := [path for path in paths if path and not is_inside(path)]:
        raise InvalidArgument(f"{_MODULES} has a module in {strays[0]!r}, outside its folder")
    return [str(PurePath(path)) for path in paths if path and PurePath(path).parts]


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"{path.name}, which cannot be read as JSON: {error}") from error
