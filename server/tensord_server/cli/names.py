"""`ls`, `stat` and `rm`: the commands about names."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any

from typer import Argument, Option

from tensord import DenseTensor, InvalidArgument, NotFound, Store, Tensor, TensorInfo, Unavailable
from tensord._common.dtypes import parse_dtype
from tensord._common.sizes import format_size
from tensord_server.cli.client import Client
from tensord_server.cli.output import columns, counted

_LOD_OFFSETS_SHOWN = 12  # Of a level. JSON has them all.


def ls(
    client: Client,
    prefix: Annotated[
        str, Argument(metavar="PREFIX", help="Whole segments of a name.", show_default="all")
    ] = "",
) -> None:
    """List tensors."""
    infos = client.store.list(prefix)
    client.report([_record(info) for info in infos], _listing(infos))


def _listing(infos: list[TensorInfo]) -> Iterator[str]:
    if infos:
        firsts: dict[int, TensorInfo] = {}  # By holder.
        rows = [(i.name, _dtype(i), str(list(i.shape)), _place(i), _size(i)) for i in infos]
        notes = [_sharing(i, firsts.setdefault(i.holder_id, i)) for i in infos]
        header = ("NAME", "DTYPE", "SHAPE", "PLACE", "SIZE", "")
        yield from columns(
            [header, *((*r, n) for r, n in zip(rows, notes, strict=True))], right=[4]
        )
    nbytes = sum({info.holder_id: info.capacity_bytes for info in infos}.values())
    yield f"{counted(len(infos), 'tensor')}, {format_size(nbytes)}"


def _sharing(info: TensorInfo, first: TensorInfo) -> str:
    if info.initialized and first is not info:
        return f"shares memory with {first.name}"
    return f"holds {format_size(info.capacity_bytes)}" * (info.capacity_bytes > info.nbytes)


def stat(client: Client, name: Annotated[str, Argument(metavar="NAME")]) -> None:
    """Show a tensor's meta."""
    tensor = find(client.store, name, f"list them with: tensord ls {name}")
    info = tensor.info
    lod = tensor.lod if isinstance(tensor, DenseTensor) else []
    rows = [
        ("name", info.name),
        ("dtype", _dtype(info)),
        ("shape", str(list(info.shape))),
        ("place", _place(info)),
        ("size", _size(info)),
        ("revision", str(info.revision)),
    ]
    if info.initialized:
        rows.append(("holder", f"{info.holder_id} ({format_size(info.capacity_bytes)})"))
    if isinstance(tensor, DenseTensor):
        rows += [("strides", str(list(info.strides))), ("offset", str(info.offset))]
    if info.layout:
        rows.append(("layout", info.layout))
    for depth, level in enumerate(lod):
        more = f", ... {level[-1]}" if len(level) > _LOD_OFFSETS_SHOWN else ""
        rows.append((f"lod {depth}", f"[{', '.join(map(str, level[:_LOD_OFFSETS_SHOWN]))}{more}]"))
    if info.ttl is not None:
        rows.append(("ttl", f"{info.ttl:.1f} s"))
    client.report(_record(info) | {"lod": lod}, columns(rows))


def rm(
    client: Client,
    names: Annotated[list[str], Argument(metavar="NAME")],
    recursive: Annotated[
        bool,
        Option(
            "--recursive",
            "-r",
            envvar="TENSORD_RECURSIVE",
            help="Take each name as a prefix, and delete all that it covers.",
        ),
    ] = False,
) -> None:
    """Delete tensors. If one of the names is wrong, none is deleted."""
    deleted = 0
    store = client.store
    shared = _cluster_sets(store) if recursive else set()
    for name in names:
        if not (_covered(shared, name) or (recursive and name and store.list(name))):
            find(store, name, "add -r to delete them all")
    # A cluster set is deleted only by its own prefix.
    inner = [prefix for name in names for prefix in _covered(shared, name)]
    for name in dict.fromkeys([*inner, *(name.removesuffix("/") for name in names)]):
        with suppress(NotFound):  # An earlier name covered it, or it has just been deleted.
            if recursive:
                deleted += store.delete_all(name)
            else:
                store.delete(name)
                deleted += 1
    client.report({"deleted": deleted}, [f"deleted {counted(deleted, 'tensor')}"])


def _cluster_sets(store: Store) -> set[str]:
    with suppress(Unavailable):
        return {one.prefix for one in store.cluster().sets}
    return set()


def _covered(prefixes: set[str], name: str) -> list[str]:
    return sorted(p for p in prefixes if f"{p}/".startswith(f"{name.removesuffix('/')}/"))


def find(store: Store, name: str, advice: str) -> Tensor:
    """The name's handle. If it is a prefix instead, the error says so and gives the advice."""
    try:
        return store[name]
    except (NotFound, InvalidArgument):
        if name and (under := store.list(name)):
            raise InvalidArgument(
                f"{name!r} is not a tensor but the prefix of {len(under):,}; {advice}"
            ) from None
        raise


def _record(info: TensorInfo) -> dict[str, Any]:
    record = {field.name: getattr(info, field.name) for field in fields(info)}
    return record | {"dtype": _dtype(info)}


def _dtype(info: TensorInfo) -> str:
    return parse_dtype(info.dtype).name


def _place(info: TensorInfo) -> str:
    return f"{info.place} (spilled)" if info.spilled else info.place


def _size(info: TensorInfo) -> str:
    return format_size(info.nbytes) if info.initialized else "declared"
