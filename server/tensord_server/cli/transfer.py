"""`load` and `save`: between files and the store. A file's extension decides its format."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from tensord import InvalidArgument, NotFound, Store, TensorInfo
from tensord._common.dtypes import Array
from tensord._common.places import parse_place
from tensord._common.sizes import format_size, parse_size
from tensord_server.cli.client import Client
from tensord_server.cli.files import checkpoints, npy, pytorch, safetensors, text
from tensord_server.cli.files.common import Contents, explaining, replacing
from tensord_server.cli.names import find
from tensord_server.cli.output import complain, counted
from tensord_server.cli.progress import progress

_SET_READERS = {".safetensors": safetensors.read, ".npz": npy.read_archive}
_SET_READERS |= dict.fromkeys(pytorch.EXTENSIONS, pytorch.read)
_SET_WRITERS = {".safetensors": safetensors.write, ".npz": npy.write_archive}
_TENSOR_WRITERS = {".npy": npy.write, ".txt": text.write}
_PICKLES = {".pdparams", ".pickle", ".pkl"}
_OTHER_FORMATS = {".gguf": "GGUF", ".h5": "HDF5", ".msgpack": "MessagePack", ".onnx": "ONNX"}


def load(
    client: Client,
    source: Annotated[
        str,
        Argument(
            metavar="PATH",
            help="A .safetensors, .pt, .npz, .npy or UTF-8 text file, or a model's folder.",
        ),
    ],
    prefix: Annotated[
        str, Argument(metavar="PREFIX", help="For a .npy or text file, the tensor's name.")
    ],
    place: Annotated[
        str | None,
        # TENSORD_PLACE is serve's, and holds a capacity.
        Option(envvar="TENSORD_LOAD_PLACE", metavar="PLACE", help="Where the tensors go."),
    ] = None,
    replicas: Annotated[
        int | None,
        Option(envvar="TENSORD_REPLICAS", metavar="N", help="Make it a cluster set, on N servers."),
    ] = None,
    keep: Annotated[
        int | None,
        Option(envvar="TENSORD_KEEP", metavar="N", help="Retain the set's newest N versions."),
    ] = None,
) -> None:
    """Store a file's tensors at one revision, in place of what the prefix had."""
    if not source:
        raise InvalidArgument("PATH is empty; name a file or a folder")
    place = None if place is None else parse_place(place)
    store = client.store
    with explaining(f"cannot load {source}"):
        found = _read(Path(source))
    dropped = 0
    with progress(f"storing {prefix}"):
        if isinstance(found, Contents):
            # A cluster set that is lost cannot be listed, but it can be replaced.
            present = store.list(prefix) if replicas is None else []
            keys = (info.name[len(prefix.removesuffix("/")) + 1 :] for info in present)
            dropped = sum(key != "" and key not in found.tensors for key in keys)
            revision = store.publish(
                prefix, found.tensors, place, attrs=found.attrs, replicas=replicas, keep=keep
            )
            count, nbytes = len(found.tensors), found.nbytes
        elif replicas is not None or keep is not None:
            raise InvalidArgument(
                f"{source} is one tensor, and only a set has replicas and versions; "
                "load a .safetensors or .npz file, or a folder"
            )
        else:
            tensor = store.feed(prefix, found, place)
            revision, count, nbytes = tensor.revision, 1, tensor.nbytes
    line = f"loaded {counted(count, 'tensor')}, {format_size(nbytes)}, as {prefix}"
    if replicas is not None:
        line += f", a cluster set on {counted(replicas, 'server')}"
    client.report(
        {"prefix": prefix, "tensors": count, "nbytes": nbytes, "revision": revision},
        [f"{line}, and dropped {counted(dropped, 'other tensor')} there" if dropped else line],
    )


def _read(path: Path) -> Contents | Array:
    extension = path.suffix.lower()
    if path.is_dir() or checkpoints.is_index(path):
        contents = checkpoints.read(path)
    elif extension in _SET_READERS:
        contents = _SET_READERS[extension](path)
    elif extension in _PICKLES:
        raise InvalidArgument(
            f"{extension} files are pickles, which can run code; convert it to .safetensors"
        )
    elif extension in _OTHER_FORMATS:
        raise InvalidArgument(
            f"it is in {_OTHER_FORMATS[extension]} format; convert it to .safetensors"
        )
    else:
        return npy.read(path) if extension == ".npy" else text.read(path)
    if not contents.tensors:  # Publishing nothing would delete what the prefix has.
        raise InvalidArgument("it holds no tensors")
    return contents


def save(
    client: Client,
    prefix: Annotated[str, Argument(metavar="PREFIX", help="A prefix, or one tensor's name.")],
    target: Annotated[
        str,
        Argument(
            metavar="FILE",
            help="A .safetensors, .npz, .npy or .txt file, or FOLDER/ for a sharded checkpoint.",
        ),
    ],
    shard_bytes: Annotated[
        str,
        Option(envvar="TENSORD_SHARD_BYTES", metavar="SIZE", help="The size of a folder's shards."),
    ] = "5GB",
    revision: Annotated[
        int | None,
        Option(envvar="TENSORD_REVISION", help="A retained version of a set; see `history`."),
    ] = None,
) -> None:
    """Write tensors from one revision to a file, which is replaced only once it is whole."""
    path, limit = Path(target), parse_size(shard_bytes)
    extension = path.suffix.lower()
    known = extension in _SET_WRITERS or extension in _TENSOR_WRITERS
    folder = target.endswith("/") or (not known and os.path.isdir(target))
    if not (known or folder):
        raise InvalidArgument(
            f"cannot tell a format from {target!r}; end it in .safetensors, .npz, .npy or .txt, "
            "or in / for a sharded checkpoint"
        )
    single = not folder and extension in _TENSOR_WRITERS
    if single and revision is not None:
        raise InvalidArgument("--revision is for a set; save it to a .safetensors or .npz file")
    store = client.store
    with replacing(path, folder=folder) as scratch:
        with progress(f"fetching {prefix}"):
            found = _fetch_one(store, prefix) if single else _fetch_set(store, prefix, revision)
        contents, omitted = found
        if folder:
            checkpoints.write(scratch, contents, limit)
        elif single:
            _TENSOR_WRITERS[extension](scratch, *contents.tensors.values())
        else:
            _SET_WRITERS[extension](scratch, contents)
    for part in omitted:
        complain(f"warning: {target} does not have {part}")
    count, nbytes = len(contents.tensors), contents.nbytes
    client.report(
        {"path": target, "tensors": count, "nbytes": nbytes},
        [f"saved {counted(count, 'tensor')}, {format_size(nbytes)}, to {target}"],
    )


def _fetch_one(store: Store, name: str) -> tuple[Contents, list[str]]:
    """A tensor, keyed by its last segment, and what of it no file holds."""
    info = find(store, name, "save them to a .safetensors or .npz file").info
    arrays = _typed({name: store.fetch(name)}, lambda _: info)
    contents = Contents({name.rpartition("/")[2]: arrays[name]})
    return contents, [] if info.lod == [] else [f"the LoD of {name!r}"]


def _fetch_set(store: Store, prefix: str, revision: int | None) -> tuple[Contents, list[str]]:
    """The tensors under a prefix, or else the one of that name, and what of them no file holds."""

    def info(key: str) -> TensorInfo:
        if revision is None:
            return store[f"{found.prefix}/{key}"].info
        with store.open(prefix, revision=revision) as version:
            return version.info(key)

    try:
        found = store.fetch_all(prefix, revision=revision)
    except NotFound:
        if revision is not None:
            raise
        return _fetch_one(store, prefix.removesuffix("/"))
    omitted = [f"the LoD of {counted(len(found.lod), 'tensor')}"] if found.lod else []
    if prefix in store:
        omitted.append(f"the tensor {prefix!r} itself, only those under it")
    return Contents(_typed(found, info), found.attrs), omitted


def _typed(arrays: Mapping[str, Array], info: Callable[[str], TensorInfo]) -> dict[str, Array]:
    """An empty array of objects cannot show that it is of bytes, so it gets that dtype."""
    return {
        key: np.empty(array.shape, "S1")
        if array.dtype == object and not array.size and info(key).dtype == "bytes"
        else array
        for key, array in arrays.items()
    }
