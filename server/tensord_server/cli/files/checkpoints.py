"""A model's folder: a checkpoint in one file or in shards, and the `model_files` beside it."""

import json
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from tensord import InvalidArgument
from tensord.integrations.model_folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    DTYPE_ATTR,
    attr_of,
    by_file,
    files_in,
    path_in,
    write_tokenizer,
)
from tensord.modules import TOKENIZER
from tensord_server.cli.files import model_files, pytorch, safetensors
from tensord_server.cli.files.common import Contents, explaining, read_ahead
from tensord_server.cli.output import complain
from tensord_server.cli.progress import progress

_INDEX_ENDING = ".safetensors.index.json"
# A variant, such as fp16, is named after the stem or, by transformers, inside the ending.
_INDEX = re.compile(r"(.*)\.safetensors\.index(\.[^.]+)?\.json", re.IGNORECASE)
_COUNTER = re.compile(r"-(\d+)-of-(\d+)(?=\.|$)", re.IGNORECASE)
# The files that transformers looks for, in its order.
_STANDARD = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_COMPUTED_IN = ("bfloat16", "float16", "float32", "float64")
_TRANSFORMERS_STEM = "model"
_WHOLE_STEMS = {_TRANSFORMERS_STEM, "adapter_model", "consolidated", "diffusion_pytorch_model"}


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name)) or path.name.lower().endswith(".bin.index.json")


def read(path: Path) -> Contents:
    """Reads a checkpoint from a folder or an index. Of shards' metadata, the first wins."""
    folder = path if path.is_dir() else path.parent
    configs = model_files.read_configs(folder)
    sides = model_files.side_files(folder, configs)
    shards = _choose(folder, configs.get(CONFIG), sides) if path.is_dir() else [path.name]
    index: dict[str, Any] = {"weight_map": {}}
    if is_index(folder / shards[0]):
        with explaining(shards[0]) if path.is_dir() else nullcontext():
            index = _read_index(folder / shards[0])
        shards = sorted(set(index["weight_map"].values()))
    whole = _join(folder, shards, index["weight_map"], is_model=CONFIG in configs)
    if isinstance(config := configs.get(CONFIG), dict):
        # Those are of the folder that the file was saved from.
        stale = {DTYPE_ATTR, *map(attr_of, files_in(whole.attrs))}
        whole.attrs = {key: text for key, text in whole.attrs.items() if key not in stale}
        if not (config.get("dtype") or config.get("torch_dtype")):
            whole.attrs |= _inferred_dtype(whole, index)
    if folder / shards[0] == sides.get(ADAPTER_WEIGHTS):  # It is an adapter alone, and no model.
        del sides[ADAPTER_WEIGHTS]
    for name, file in sides.items():
        with explaining(name):
            whole.tensors |= {f"{name}/{key}": x for key, x in _read_file(file).tensors.items()}
    whole.attrs |= model_files.as_attrs(configs)
    read_ahead(folder.name, *whole.tensors.values())
    if CONFIG in configs:
        whole.tensors |= model_files.tokenizer(folder)
    return whole


def _read_file(path: Path) -> Contents:
    """Reads a file's tensors, in the order in which transformers meets them."""
    if path.suffix.lower() in pytorch.EXTENSIONS:
        return pytorch.read(path)
    contents = safetensors.map_tensors(path)
    return Contents(dict(sorted(contents.tensors.items())), contents.attrs)


def _join(
    folder: Path, shards: list[str], weight_map: dict[str, str], *, is_model: bool
) -> Contents:
    """Joins shards. Of an indexed key that several have, transformers takes the last."""
    whole = Contents()
    homes: dict[str, str] = {}
    for shard in shards:
        with explaining(f"the shard {shard}"):
            part = _read_file(folder / shard)
        for key, array in part.tensors.items():
            if weight_map.get(key, shard) != shard:  # A leftover.
                if is_model and key in homes:
                    whole.tensors[key] = array
                continue
            if homes.setdefault(key, shard) != shard:
                raise InvalidArgument(
                    f"{key!r} is in both {homes[key]} and {shard}, and no index says which is "
                    "meant; give the path of one file, or move the other out of the folder"
                )
            whole.tensors[key] = array
        whole.attrs = part.attrs | whole.attrs
    for key, shard in weight_map.items():
        if key not in homes:
            raise InvalidArgument(f"the index puts {key!r} in {shard}, which lacks it")
    return whole


def _inferred_dtype(whole: Contents, index: dict[str, Any]) -> dict[str, str]:
    """transformers goes by the index, or else by the first tensor, and a set has neither."""
    names = (str(array.dtype).removeprefix("torch.") for array in whole.tensors.values())
    floating = [name for name in names if name in _COMPUTED_IN]
    if isinstance(metadata := index.get("metadata"), dict) and metadata.get("dtype"):
        return {DTYPE_ATTR: str(metadata["dtype"])}
    return {DTYPE_ATTR: floating[0]} if len(set(floating)) > 1 else {}


def _choose(folder: Path, config: Any, sides: dict[str, Path]) -> list[str]:
    """The index, or else the files, of the one checkpoint that a folder stands for."""
    if isinstance(config, dict) and (named := config.get("transformers_weights")):
        if not model_files.is_inside(named):
            raise InvalidArgument(f"{CONFIG} names the weights {named!r}, outside its folder")
        return [named]
    # Hidden files are other programs' notes, such as the "._" twins that macOS leaves.
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
    others = [name for name in names if folder / name not in sides.values()]
    if (standard := next(filter(names.__contains__, _STANDARD), "")).startswith("pytorch"):
        if passed := [name for name in others if name.lower().endswith(".safetensors")]:
            complain(f"warning: passing over {', '.join(passed)}, as transformers would")
        return [standard]
    if any(name.lower().endswith(".safetensors") or _INDEX.fullmatch(name) for name in others):
        return _choose_safetensors(others)
    if ADAPTER_WEIGHTS in sides:
        return [sides[ADAPTER_WEIGHTS].name]
    gguf = ", and GGUF cannot be loaded" * any(name.lower().endswith(".gguf") for name in names)
    raise InvalidArgument(f"the folder has no .safetensors file or pytorch_model.bin{gguf}")


def _choose_safetensors(names: list[str]) -> list[str]:
    """As in transformers, `model.safetensors` comes before an index, and both before the rest."""
    indexes: dict[str, list[str]] = {}
    groups: dict[str, list[str]] = {}  # By stem, with the variant but without a shard's number.
    for name in names:
        if found := _INDEX.fullmatch(name):
            indexes[(found[1] + (found[2] or "")).lower()] = [name]
        elif name.lower().endswith(".safetensors"):
            groups.setdefault(_COUNTER.sub("", name.rpartition(".")[0]).lower(), []).append(name)
    found_in = groups
    if indexes:  # Files count beside them only if an index is a variant of theirs.
        bases = {stem.rpartition(".")[0] for stem in indexes}
        found_in = {stem: groups[stem] for stem in bases & groups.keys()} | indexes
    if single := [n for n in groups.get(_TRANSFORMERS_STEM, ()) if not _COUNTER.search(n)]:
        found_in = groups | {_TRANSFORMERS_STEM: single[:1]}
    plain = {
        stem: files for stem, files in found_in.items() if stem.rpartition(".")[0] not in found_in
    }
    if _TRANSFORMERS_STEM in plain:
        if others := [files[0] for stem, files in plain.items() if stem != _TRANSFORMERS_STEM]:
            complain(f"warning: passing over {', '.join(others)}, as transformers would")
        plain = {_TRANSFORMERS_STEM: plain[_TRANSFORMERS_STEM]}
    chosen = [name for files in plain.values() for name in files]
    # Files under plain names of the user's own, such as encoder and decoder, are parts of one.
    if len(plain) > 1 and any(map(_is_whole, chosen)):
        listed = ", ".join(files[0] for files in plain.values())
        raise InvalidArgument(
            f"it has several checkpoints ({listed}); give the path of one file or index"
        )
    _check_series(chosen)
    return chosen


def _is_whole(name: str) -> bool:
    """Says whether a file's name is that of a whole checkpoint, an index or a shard."""
    stem = name.partition(".")[0].lower()
    return bool(_INDEX.fullmatch(name) or _COUNTER.search(name) or stem in _WHOLE_STEMS)


def _read_index(path: Path) -> dict[str, Any]:
    """Reads and checks an index, whose "weight_map" has the shard of each key."""
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not JSON ({error})") from error
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not (weight_map and isinstance(weight_map, dict)):
        raise InvalidArgument('it has no "weight_map" of keys to shards')
    for key, shard in weight_map.items():
        if not model_files.is_inside(shard):
            raise InvalidArgument(f"it puts {key!r} in {shard!r}, which is not in its folder")
    return dict(index)


def _check_series(shards: list[str]) -> None:
    """Refuses a series such as model-00001-of-00003 that lacks a shard, or is mixed."""
    counters = [found for found in map(_COUNTER.search, shards) if found]
    totals = {int(found[2]) for found in counters}
    if counters and (len(totals) > 1 or len(counters) < len(shards)):
        raise InvalidArgument(
            f"it has the shards of several checkpoints ({', '.join(shards)!s:.300}), and no "
            "index; move the older ones out of the folder"
        )
    numbers = {int(found[1]) for found in counters}
    for total in totals:
        if len(numbers) < total:  # Some writers count from 0.
            missing = next(n for n in range(1, total + 1) if n not in numbers)
            stem = shards[0][: counters[0].start()]
            raise InvalidArgument(f"shard {missing} of {total} of {stem}-*.safetensors is missing")


def write(folder: Path, contents: Contents, shard_bytes: int) -> None:
    """Lays it out as transformers does. A tensor larger than a shard gets one to itself."""
    safetensors.check(contents)
    parts: list[Contents] = []
    files, sides = files_in(contents.attrs), by_file(contents.tensors)
    whole, taken = Contents(sides.pop("")), {DTYPE_ATTR, *map(attr_of, files)}
    tokenizer = sides.pop(TOKENIZER, {})
    room, metadata = 0, {key: text for key, text in contents.attrs.items() if key not in taken}
    is_adapter = ADAPTER_CONFIG in files and ADAPTER_WEIGHTS not in sides  # It is one alone.
    for key, array in whole.tensors.items():
        if not parts or (array.nbytes > room and not is_adapter):
            parts.append(Contents(attrs=metadata))
            room = shard_bytes
        parts[-1].tensors[key] = array
        room -= array.nbytes
    folder.mkdir()
    for name, text in files.items():
        if not name.endswith(".json"):
            raise InvalidArgument(f"the set has the file {name!r:.200}, which is no JSON file")
        path_in(folder, name).write_text(_with_standard_weights(name, text, contents), "utf-8")
    weight_map: dict[str, str] = {}
    with progress(f"writing {folder.name}", contents.nbytes) as advance:
        for name, tensors in sides.items():
            safetensors.write_checked(path_in(folder, name), Contents(tensors), advance)
        for number, part in enumerate(parts, 1):
            counter = f"-{number:05}-of-{len(parts):05}" if len(parts) > 1 else ""
            shard = ADAPTER_WEIGHTS if is_adapter else f"model{counter}.safetensors"
            safetensors.write_checked(folder / shard, part, advance)
            weight_map |= dict.fromkeys(part.tensors, shard)
    if len(parts) > 1:
        index = {"metadata": {"total_size": whole.nbytes}, "weight_map": weight_map}
        (folder / f"model{_INDEX_ENDING}").write_text(json.dumps(index, indent=2) + "\n")
    write_tokenizer(folder, tokenizer)


def _with_standard_weights(name: str, text: str, contents: Contents) -> str:
    """A config without what held only for the files that the set was loaded from."""
    if name != CONFIG or not ("transformers_weights" in text or DTYPE_ATTR in contents.attrs):
        return text
    (config := json.loads(text)).pop("transformers_weights", None)
    if DTYPE_ATTR in contents.attrs:
        config["dtype"] = contents.attrs[DTYPE_ATTR]
    return json.dumps(config, indent=2) + "\n"
