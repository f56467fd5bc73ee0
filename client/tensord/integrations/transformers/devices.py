"""Gives a model's tensors new values, on the host by pointing at them and on a GPU by a copy."""

import mmap
import threading
import weakref
from collections.abc import Container, Iterable
from typing import Any

import torch

from tensord import InvalidArgument, TensorSet
from tensord._convert.torch_arrays import identity, settled

# For each model of `from_store`, the addresses of its set's tensors on a GPU. They are read-only.
shared_addresses = weakref.WeakKeyDictionary[Any, set[int]]()


def check_torch(weights: TensorSet) -> None:
    if not isinstance(weights, TensorSet):
        raise InvalidArgument(f"a {type(weights).__name__} is no result of fetch_all or follow")
    if weights.form[0] != "torch":
        raise InvalidArgument('the weights are not torch tensors; fetch with framework="torch"')


def is_on_gpu(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def address_of(tensor: Any) -> int:
    """Returns the address of the memory that a tensor is a view of."""
    return int(tensor.untyped_storage().data_ptr())


def unshare(model: Any, tensors: Iterable[Any]) -> None:
    """Gives each of a model's tensors that lies in its set's GPU memory a copy of its own."""
    if shared := shared_addresses.get(model):
        for tensor in tensors:
            if address_of(tensor) in shared:
                tensor.data = tensor.data.clone()


def assign(pairs: list[tuple[Any, Any]], shared: Container[int] = ()) -> None:
    """Gives each old tensor the value of the new one, in the old one's device and dtype.

    One on a GPU keeps its address, so that a CUDA graph which reads it stays valid. That cannot
    be if the address is among the `shared`, which are the server's.
    """
    copies, moves = [], []
    for old, new in pairs:
        if is_on_gpu(old) and address_of(old) not in shared:
            copies.append((old.data, new))
        else:
            moves.append((old, new.to(old.device, old.dtype)))
    on_gpus = {old.device: old for old, _ in pairs if is_on_gpu(old)}.values()
    for one in on_gpus:  # The last forward pass may still be reading them, on any stream.
        settled(one)
    for old, new in copies:
        old.copy_(new, non_blocking=True)
    for one in on_gpus:
        settled(one)
    replace(moves)


def replace(pairs: list[tuple[Any, Any]]) -> None:
    """Points each old tensor at the new one's memory."""
    replaced = [old.data for old, _ in pairs]
    for old, new in pairs:
        old.data = new
    # Unmapping the old version takes longer than all the rest.
    threading.Thread(target=_let_go, args=[replaced], name="tensord-swap", daemon=True).start()


def _let_go(tensors: list[Any]) -> None:
    while tensors:
        tensors.pop()


def stand_ins(weights: TensorSet) -> dict[str, Any]:
    """Returns for each tensor one on the host, tied alike, that has no memory until it is used."""
    made = {}
    for tensor in weights.values():
        if identity(tensor) not in made:
            pages = mmap.mmap(-1, max(tensor.nbytes, 1), mmap.MAP_PRIVATE)
            flat = torch.frombuffer(pages, dtype=torch.uint8)[: tensor.nbytes]
            made[identity(tensor)] = flat.view(tensor.dtype).view(tensor.shape)
    return {key: made[identity(tensor)] for key, tensor in weights.items()}
