"""Puts a published set into a PyTorch module."""

from collections.abc import Mapping
from typing import Any, TypeVar

from tensord.errors import InvalidArgument

Module = TypeVar("Module")
_NAMES_SHOWN = 5


def attach(module: Module, tensors: Mapping[str, Any], *, strict: bool = True) -> Module:
    """Makes the tensors the module's parameters and buffers, with no copy, and returns the module.

    `tensors` is what `fetch_all(prefix, framework="torch")` returns. Parameters that the module
    ties stay tied, and the set needs only one of their names. Nothing changes, and InvalidArgument
    is raised, if a shape differs or anything would be left on the meta device. With `strict` the
    same goes for a key that the module lacks, and for one of its state dict that the set lacks.
    """
    from tensord.torch_arrays import torch

    model: Any = module
    present = dict(model.named_parameters(remove_duplicate=False))
    present.update(model.named_buffers(remove_duplicate=False))
    wrong_kind = [
        key for key, tensor in tensors.items() if key in present and not torch.is_tensor(tensor)
    ]
    _refuse(wrong_kind, 'are not torch tensors; fetch them with framework="torch"')

    by_identity = {id(old): tensors[name] for name, old in present.items() if name in tensors}
    chosen = {
        name: tensors[name] if name in tensors else by_identity[id(old)]
        for name, old in present.items()
        if id(old) in by_identity
    }
    _refuse(
        [
            f"{name} ({tuple(new.shape)} for {tuple(present[name].shape)})"
            for name, new in chosen.items()
            if new.shape != present[name].shape
        ],
        "have the wrong shape",
    )
    _refuse(
        [name for name, old in present.items() if old.is_meta and name not in chosen],
        "would be left on the meta device; publish them too (a state dict leaves out buffers "
        "that are not persistent)",
    )
    if strict:
        saved = model.state_dict(keep_vars=True)
        missing = [name for name in present if name in saved and name not in chosen]
        _refuse(missing, "are missing from the set; pass strict=False to keep the module's own")
        unknown = [key for key in tensors if key not in present]
        _refuse(unknown, "are not in the module; pass strict=False to pass over them")

    parameters: dict[int, Any] = {}
    for name, new in chosen.items():
        if isinstance(present[name], torch.nn.Parameter):
            trains = present[name].requires_grad and (new.is_floating_point() or new.is_complex())
            new = parameters.setdefault(id(new), torch.nn.Parameter(new, requires_grad=trains))
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, new)
    return module


def _refuse(names: list[str], problem: str) -> None:
    if names:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise InvalidArgument(f"{', '.join(names[:_NAMES_SHOWN])}{more} {problem}")
