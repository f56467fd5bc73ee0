"""A model loader for vLLM, which finds it as a plug-in: `vllm serve MODEL --load-format tensord`.

The set is named as MODEL is, or as its folder. `--model-loader-extra-config` may give another
"prefix", and the server's "address". vLLM's `reload_weights` moves every worker to the newest
version, or with `weights_path` "tensord:PREFIX@REVISION" to that one.
"""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

import tensord
from tensord import Conflict, InvalidArgument, Store, TensordError, Version

__all__ = ["TensordLoader", "register"]

_PATH = re.compile(r"tensord:(.+?)(?:@([0-9]+))?")
_ROUNDS = 20  # Each is lost only to a publish that falls between two workers' calls.

log = init_logger("vllm.tensord")


def register() -> None:
    register_model_loader("tensord")(TensordLoader)


class TensordLoader(DefaultModelLoader):  # type: ignore[misc]
    """It replaces only the files. The model fuses, slices and quantizes, and vLLM checks it."""

    def __init__(self, load_config: Any) -> None:
        others = dict(load_config.model_loader_extra_config or {})
        self._prefix, self._address = others.pop("prefix", None), others.pop("address", None)
        load_config = copy.copy(load_config)
        load_config.model_loader_extra_config = others
        super().__init__(load_config)

    def download_model(self, model_config: Any) -> None:
        """Has this host's server pull the set, if it is a cluster's."""
        prefix, revision = self._source(model_config)
        with tensord.connect(self._address) as store:
            store.open(prefix, revision=revision).close()

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        """What can be refused is refused here, before a reload takes the model apart."""
        groups = [get_tp_group()]
        if model_config.runner != "draft":  # A speculator lies on the last stage alone.
            groups.append(get_pp_group())
        with ExitStack() as opened:
            try:
                version = self._agree(opened, groups, model_config, model)
            except TensordError:
                # vLLM reads the workers' replies only up to the first error, and would take the
                # others for those of its next call. So all but the last one reload nothing.
                is_last = all(group.rank_in_group == group.world_size - 1 for group in groups)
                if is_last or not hasattr(model, "tensord_revision"):
                    raise
                return iter(())
            log.info("Loading %s at revision %d from tensord", version.prefix, version.revision)
            return _weights(version, model, opened.pop_all())

    def _source(self, model_config: Any) -> tuple[str, int | None]:
        name = model_config.model
        if path := _PATH.fullmatch(name):
            return path[1], int(path[2]) if path[2] else None
        if os.path.isdir(name):
            name = os.path.basename(os.path.abspath(name))
        return self._prefix or name, None

    def _agree(self, opened: ExitStack, groups: list[Any], config: Any, model: Any) -> Version:
        """Each worker opens the version alone, until all have the same. If one fails, all do."""
        (prefix, revision), outcomes = self._source(config), list[Any]()
        store: Store | None = None
        for _ in range(_ROUNDS):
            version, outcome = None, None
            try:
                store = store or opened.enter_context(tensord.connect(self._address))
                version = store.open(prefix, revision=revision)
                _check_complete(version, getattr(model, "tensord_shapes", []))
            except TensordError as error:
                outcome = error
            outcomes = _gather(groups, outcome or (version and version.revision))
            if errors := [one for one in outcomes if isinstance(one, Exception)]:
                raise errors[0]
            assert version is not None
            if len(set(outcomes)) == 1:
                return version
            version.close()
        raise Conflict(
            f"the workers see {prefix!r} at the revisions {sorted(set(outcomes))}; on several "
            "servers it must be a cluster set"
        )


def _gather(groups: list[Any], own: Any) -> list[Any]:
    found = [own]
    for group in groups:
        if group.world_size > 1:
            parts: list[Any] = [None] * group.world_size
            dist.all_gather_object(parts, found, group=group.cpu_group)
            found = [one for part in parts for one in part]
    return found


def _check_complete(version: Version, shapes: list[tuple[list[str], Any]]) -> None:
    """vLLM's reload would keep the old values of missing weights, and only warn."""
    for tied, shape in shapes:
        if not any(key in version and version.info(key).shape == shape for key in tied):
            raise InvalidArgument(
                f"{version.prefix}@{version.revision} has no {tied[0]!r} of the shape {shape}, "
                "as the version before had; the model is unchanged"
            )


def _weights(version: Version, model: Any, opened: ExitStack) -> Iterator[tuple[str, Any]]:
    with opened:
        yield from version.items(framework="torch")
        tied: dict[Any, list[str]] = {}
        for key in version:
            info = version.info(key)
            tied.setdefault((info.holder_id, info.offset, info.shape), []).append(key)
    model.tensord_shapes = [(keys, view[2]) for view, keys in tied.items()]
    model.tensord_revision = version.revision
