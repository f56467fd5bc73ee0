"""A sharded checkpoint: a folder of .safetensors files, and perhaps an index of them."""

import json
import re
from contextlib import nullcontext
from pathlib import Path, PurePath

from tensord import InvalidArgument
from tensord.integrations import MODEL_FILES
from tensord.limits import MAX_ATTRS_BYTES
from tensord_server.cli.files import safetensors
from tensord_server.cli.files.common import Contents, explaining, read_ahead
from tensord_server.cli.output import complain
from tensord_server.cli.progress import progress

_INDEX_ENDING = ".safetensors.index.json"
# A variant, such as fp16, is named after the stem or, by transformers, inside the ending.
_INDEX = re.compile(r"(.*)\.safetensors\.index(\.[^.]+)?\.json", re.IGNORECASE)
_COUNTER = re.compile(r"-(\d+)-of-(\d+)(?=\.|$)", re.IGNORECASE)
_TOO_LARGE = f"a set's attrs may have {MAX_ATTRS_BYTES} bytes"
_TRANSFORMERS_STEM = "model"
_WHOLE_STEMS = {_TRANSFORMERS_STEM, "adapter_model", "consolidated", "diffusion_pytorch_model"}


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))


def read(path: Path) -> Contents:
    """From a folder or its index. Where shards differ on a metadata key, the first one's holds."""
    folder, shards = (path, _choose(path)) if path.is_dir() else (path.parent, [path.name])
    weight_map: dict[str, str] = {}
    if is_index(index := folder / shards[0]):
        with explaining(index.name) if path.is_dir() else nullcontext():
            weight_map = _read_index(index)
        shards = sorted(set(weight_map.values()))

    whole = Contents()
    homes: dict[str, str] = {}
    for shard in shards:
        with explaining(f"the shard {shard}"):
            part = safetensors.map_tensors(folder / shard)
        for key, array in part.tensors.items():
            if weight_map.get(key, shard) != shard:  # A leftover, which the index overrules.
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
    _read_configs(folder, whole.attrs)
    read_ahead(folder.name, *whole.tensors.values())
    return whole


def _read_configs(folder: Path, attrs: dict[str, str]) -> None:
    """The tensors are of use without them, so one that cannot be kept is only warned of."""
    names = sorted(file.name for file in folder.iterdir())  # Lower case sorts last, and so wins.
    files = {name.lower(): folder / name for name in names}
    for attr, name in MODEL_FILES.items():
        if (path := files.get(name)) is None:
            continue
        room = MAX_ATTRS_BYTES - len("".join([attr, *attrs, *attrs.values()]).encode())
        try:
            if path.stat().st_size > 4 * MAX_ATTRS_BYTES:
                raise ValueError(_TOO_LARGE)
            if len(text := json.dumps(json.loads(path.read_bytes()), indent=2) + "\n") > room:
                raise ValueError(_TOO_LARGE)
            attrs[attr] = text
        except (OSError, ValueError, RecursionError) as error:
            complain(f"warning: passing over {path.name}, which cannot be kept as JSON: {error}")


def _choose(folder: Path) -> list[str]:
    """The index, or else the files, of the one checkpoint that a folder stands for.

    As in transformers, `model.safetensors` comes before an index, and both before any other name.
    """
    # Hidden files are other programs' notes, such as the "._" twins that macOS leaves.
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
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
    if not plain:
        raise InvalidArgument("the folder has no .safetensors file")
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
    """Whether the name shows a file to be a checkpoint, or a shard of one with its own name."""
    stem = name.partition(".")[0].lower()
    return bool(_INDEX.fullmatch(name) or _COUNTER.search(name) or stem in _WHOLE_STEMS)


def _read_index(path: Path) -> dict[str, str]:
    """The shard of each key."""
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not JSON ({error})") from error
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not (weight_map and isinstance(weight_map, dict)):
        raise InvalidArgument('it has no "weight_map" of keys to shards')
    for key, shard in weight_map.items():
        if not isinstance(shard, str) or {"/", ".."} & set(PurePath(shard).parts):
            raise InvalidArgument(f"it puts {key!r} in {shard!r}, which is not in its folder")
    return weight_map


def _check_series(shards: list[str]) -> None:
    """Without an index, only names such as model-00001-of-00003 can show that one is missing."""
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
    room, metadata = 0, {k: v for k, v in contents.attrs.items() if k not in MODEL_FILES}
    for key, array in contents.tensors.items():
        if not parts or array.nbytes > room:
            parts.append(Contents(attrs=metadata))
            room = shard_bytes
        parts[-1].tensors[key] = array
        room -= array.nbytes
    folder.mkdir()
    for attr in contents.attrs.keys() & MODEL_FILES:
        (folder / MODEL_FILES[attr]).write_text(contents.attrs[attr], "utf-8")
    weight_map: dict[str, str] = {}
    with progress(f"writing {folder.name}", contents.nbytes) as advance:
        for number, part in enumerate(parts, 1):
            counter = f"-{number:05}-of-{len(parts):05}" if len(parts) > 1 else ""
            shard = f"model{counter}.safetensors"
            safetensors.write_checked(folder / shard, part, advance)
            weight_map |= dict.fromkeys(part.tensors, shard)
    if len(parts) > 1:
        index = {"metadata": {"total_size": contents.nbytes}, "weight_map": weight_map}
        (folder / f"model{_INDEX_ENDING}").write_text(json.dumps(index, indent=2) + "\n")
