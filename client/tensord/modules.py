"""Puts a published set into a PyTorch module."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from tensord._requests import refuse

Module = TypeVar("Module")

TOKENIZER = "tokenizer.safetensors"  # The members under it are a tokenizer's files, and no weights.


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules that this thread builds in the block get parameters with no memory, for `attach`.

    Their buffers are real, unlike under `torch.device("meta")`, since a checkpoint lacks some.
    """
    from tensord._convert.torch_arrays import torch

    thread = threading.get_ident()

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        if threading.get_ident() != thread or parameter is None or parameter.is_meta:
            return None
        empty = torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        vars(empty).update(vars(parameter))
        return ties.setdefault(parameter, empty)

    ties = torch.utils.weak.WeakIdKeyDictionary()
    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def attach(module: Module, tensors: Mapping[str, Any], *, strict: bool = True) -> Module:
    """Makes the tensors the module's parameters and buffers, with no copy, and returns the module.

    `tensors` is what `fetch_all(prefix, framework="torch")` returns. Parameters that the module
    ties stay tied, and the set needs only one of their names. Nothing changes, and InvalidArgument
    is raised, if a shape differs, tied names have different values or anything would be left on the
    meta device. With `strict` the same goes for a key that the module lacks, and for one of its
    state dict that the set lacks. The module takes the tensors' dtypes.
    """
    from tensord._convert.torch_arrays import torch

    model: Any = module
    present = dict(model.named_parameters(remove_duplicate=False))
    present.update(model.named_buffers(remove_duplicate=False))
    # FSDP keeps the weights to itself, and puts its own back before each forward pass.
    parts = dict(model.named_modules())
    refuse(
        [
            name
            for name, old in present.items()
            if hasattr(old, "device_mesh")
            or hasattr(parts.get(name.rpartition(".")[0]), "_is_fsdp_managed_module")
        ],
        "are sharded, which attach would not change; attach first, and shard afterwards",
    )
    wrong_kind = [
        key for key, tensor in tensors.items() if key in present and not torch.is_tensor(tensor)
    ]
    refuse(wrong_kind, 'are not torch tensors; fetch them with framework="torch"')

    by_identity = {id(old): tensors[name] for name, old in present.items() if name in tensors}
    chosen = {name: by_identity[id(old)] for name, old in present.items() if id(old) in by_identity}
    refuse(
        [name for name, old in present.items() if chosen.get(name, old).is_meta],
        "would be left on the meta device; publish them too (a state dict leaves out buffers "
        "that are not persistent)",
    )
    refuse(
        [
            f"{name} ({tuple(new.shape)} for {tuple(present[name].shape)})"
            for name, new in chosen.items()
            if new.shape != present[name].shape
        ],
        "have the wrong shape",
    )
    refuse(
        [name for name, new in chosen.items() if not _same(tensors.get(name, new), new)],
        "differ in the set from the names that the module ties them to; untie them in the module",
    )
    if strict:
        saved = model.state_dict(keep_vars=True)
        missing = [name for name in present if name in saved and name not in chosen]
        refuse(missing, "are missing from the set; pass strict=False to keep the module's own")
        unknown = [
            key for key in tensors if key not in present and not key.startswith(f"{TOKENIZER}/")
        ]
        refuse(unknown, "are not in the module; pass strict=False to pass over them")

    parameters: dict[int, Any] = {}
    for name, new in chosen.items():
        if isinstance(old := present[name], torch.nn.Parameter):
            trains = old.requires_grad and (new.is_floating_point() or new.is_complex())
            new = parameters.setdefault(id(old), torch.nn.Parameter(new, requires_grad=trains))
        elif isinstance(new, torch.nn.Parameter):
            new = new.detach()  # Or the buffer would become a parameter.
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, new)
    return module


def _same(left: Any, right: Any) -> bool:
    """Says whether two tensors are equal in every bit, so that NaNs are equal too."""
    from tensord._convert.torch_arrays import identity, torch

    if identity(left) == identity(right):
        return True
    if left.is_meta or (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    bits = (t.detach().contiguous().view(-1).view(torch.uint8).cpu() for t in (left, right))
    return bool(torch.equal(*bits))
