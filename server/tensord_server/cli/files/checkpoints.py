"""A sharded checkpoint: a folder of .safetensors files, and perhaps an index of them."""

import json
import re
from pathlib import Path, PurePath

from tensord import InvalidArgument
from tensord_server.cli.files import safetensors
from tensord_server.cli.files.common import Contents, explaining, read_ahead
from tensord_server.cli.progress import progress

_INDEX_ENDING = ".safetensors.index.json"
_NUMBERED = re.compile(r"(.*-)(\d+)-of-(\d+)\.safetensors", re.IGNORECASE)


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(_INDEX_ENDING)


def read(path: Path) -> Contents:
    """From a folder or its index. Where shards differ on a metadata key, the first one's holds."""
    folder, weight_map = (path, {}) if path.is_dir() else (path.parent, _read_index(path))
    if not weight_map:
        # Hidden files are other programs' notes, such as the "._" twins that macOS leaves.
        files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
        indexes = [file for file in files if is_index(file)]
        if len(indexes) > 1:
            listed = ", ".join(index.name for index in indexes)
            raise InvalidArgument(f"it has several indexes ({listed}); give the path of one")
        if indexes:
            with explaining(indexes[0].name):
                weight_map = _read_index(indexes[0])
    shards = sorted(set(weight_map.values())) if weight_map else _find_shards(files)

    whole = Contents()
    homes: dict[str, str] = {}
    for shard in shards:
        with explaining(f"the shard {shard}"):
            part = safetensors.map_tensors(folder / shard)
        for key in part.tensors:
            if homes.setdefault(key, shard) != shard:
                raise InvalidArgument(
                    f"{key!r} is in both {homes[key]} and {shard}; load the files one by one"
                )
        whole.tensors |= part.tensors
        whole.attrs = part.attrs | whole.attrs
    for key, shard in weight_map.items():
        if homes.get(key) != shard:
            raise InvalidArgument(f"the index puts {key!r} in {shard}, which lacks it")
    read_ahead(folder.name, *whole.tensors.values())
    return whole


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


def _find_shards(files: list[Path]) -> list[str]:
    """Without an index, only names such as model-00001-of-00003 can show that one is missing."""
    shards = [file.name for file in files if file.suffix.lower() == ".safetensors"]
    if not shards:
        raise InvalidArgument("the folder has no .safetensors file")
    series: dict[tuple[str, int], set[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, shards)):
        series.setdefault((match[1].lower(), int(match[3])), set()).add(int(match[2]))
    for (stem, total), numbers in series.items():
        if len(numbers) < total:  # Some writers count from 0.
            missing = next(n for n in range(1, total + 1) if n not in numbers)
            raise InvalidArgument(f"shard {missing} of {total} of {stem}*.safetensors is missing")
    return shards


def write(folder: Path, contents: Contents, shard_bytes: int) -> None:
    """Lays it out as transformers does. A tensor larger than a shard gets one to itself."""
    safetensors.check(contents)
    parts: list[Contents] = []
    room = 0
    for key, array in contents.tensors.items():
        if not parts or array.nbytes > room:
            parts.append(Contents(attrs=contents.attrs))
            room = shard_bytes
        parts[-1].tensors[key] = array
        room -= array.nbytes
    folder.mkdir()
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
