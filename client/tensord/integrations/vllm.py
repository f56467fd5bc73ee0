"""A model loader for vLLM, which finds it as a plug-in: `vllm serve MODEL --load-format tensord`.

The set is named as MODEL is, or as its folder. `--model-loader-extra-config` may give another
"prefix", a "revision" to start from, and the server's "address". vLLM's `reload_weights` moves
every worker to the newest version, or with `weights_path` "tensord:PREFIX@REVISION" to that one.

A worker keeps its version open, because vLLM reads it again when it recovers from a fault.
"""

import copy
import functools
import json
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

import tensord
from tensord import Conflict, InvalidArgument, Store, TensordError, Version
from tensord.integrations.model_folders import ADAPTER_WEIGHTS, CONFIG, by_file, files_in

__all__ = ["TensordLoader", "register"]

Weights = Iterator[tuple[str, Any]]

_PATH = re.compile(r"tensord:(.+?)(?:@([0-9]+))?")
_ROUNDS = 20  # Each is lost only to a publish that falls between two workers' calls.

log = init_logger("vllm.tensord")


@dataclass(slots=True)
class _Held:
    """The version that a model has."""

    version: Version
    shapes: list[tuple[list[str], Any]]  # Of each tensor, with the keys that are tied to it.
    last_shapes: list[tuple[list[str], Any]]  # Those of the last version that was loaded whole.
    opened: ExitStack
    is_speculator: bool
    name: str  # vLLM's name for the model, and the prefix that it was configured with.
    configured: str | None
    is_loaded: bool = False  # All of it is in the model.
    is_asleep: bool = False  # vLLM has dropped its weights.
    is_checkpointed: bool = False  # And it will ask for them again by itself.


_held = weakref.WeakKeyDictionary[Any, _Held]()


def register() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.v1.worker.worker_base import WorkerBase

    register_model_loader("tensord")(TensordLoader)
    with suppress(ValueError):  # A plug-in may be loaded twice.
        WeightTransferEngineFactory.register_engine("tensord", f"{__name__}_transfer", "Transfer")
    WorkerBase.tensord_state = _state


def _state(worker: Any) -> dict[str, Any]:
    """Answers `tensord sync-vllm`, as a method of each worker."""
    found = {"can_reload": worker.vllm_config.load_config.load_format == "tensord"}
    if (held := _held.get(worker.get_model())) is None:
        return found
    version = held.version
    return found | {
        "prefix": version.prefix,
        "revision": version.revision,
        "is_loaded": held.is_loaded,
    }


class TensordLoader(DefaultModelLoader):  # type: ignore[misc]
    """Reads a set in place of files. The model still fuses, slices and quantizes its weights."""

    def __init__(self, load_config: Any) -> None:
        others = dict(load_config.model_loader_extra_config or {})
        self._prefix, self._address = others.pop("prefix", None), others.pop("address", None)
        self._revision = others.pop("revision", None)
        load_config = copy.copy(load_config)
        load_config.model_loader_extra_config = others
        load_config.load_format = "auto"  # For the files that some models have beside the set.
        super().__init__(load_config)

    def download_model(self, model_config: Any) -> None:
        """Has this host's server pull the set, if it is a cluster's."""
        prefix, revision = self._source(model_config)
        with tensord.connect(self._address) as store:
            store.open(prefix, revision=revision, whole=True).close()

    def on_sleep(self, level: int) -> None:
        for held in _held.values():
            held.is_asleep = level >= 2

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **more: Any) -> None:
        """Moves the model to another version. A refusal comes before vLLM takes the model apart."""
        held = _held.get(model)
        if (held and held.is_checkpointed) or self._choose(model_config, model):
            with _loading(model):
                super().reload_model(vllm_config, model_config, model, **more)
            _held[model].is_asleep = _held[model].is_checkpointed = False

    def update(self, model_config: Any, model: Any, load: Callable[[Weights], None]) -> None:
        """Has `load` move the model to the version that the config names, or else refuses."""
        self._choose(model_config, model, all_raise=True)
        with _loading(model):
            load(self._weights(_held[model].version, model))

    def get_all_weights(self, model_config: Any, model: Any) -> Weights:
        """Yields the weights of the model's version, which only a load or a reload changes."""
        # Before vLLM 0.35, a reload is this call.
        if model not in _held or not hasattr(DefaultModelLoader, "reload_model"):
            self._choose(model_config, model)
        version = self._reopened(_held[model])
        log.info("Loading %s at revision %d from tensord", version.prefix, version.revision)
        self.counter_before_loading_weights = time.perf_counter()
        return self._weights(version, model)

    def _weights(self, version: Version, model: Any) -> Weights:
        _held[model].is_loaded = False
        for key in _own_keys(version):
            yield key, version.fetch(key, framework="torch")
        for source in getattr(model, "secondary_weights", ()):
            yield from self._get_weights_iterator(source)
        model.tensord_revision, _held[model].is_loaded = version.revision, True

    def _reopened(self, held: _Held) -> Version:
        """Returns the model's version, opened again if the server or this process has restarted."""
        with suppress(TensordError):
            for key in _own_keys(held.version)[:1]:
                held.version.fetch(key, (slice(0),) * len(held.version.info(key).shape))
            return held.version
        held.opened.close()
        store = held.opened.enter_context(tensord.connect(self._address))
        held.version = store.open(held.version.prefix, revision=held.version.revision, whole=True)
        return held.version

    def _source(self, model_config: Any, *, is_first: bool = True) -> tuple[str, int | None]:
        name, prefix, revision = model_config.model, self._prefix, self._revision
        if path := _PATH.fullmatch(name):
            return path[1], int(path[2]) if path[2] else None
        if model_config.runner == "draft":
            target = next((held for held in _held.values() if not held.is_speculator), None)
            if target and target.name == name:  # Its layers lie in the target's checkpoint.
                prefix, revision = target.version.prefix, target.version.revision
            elif (
                target is None or target.configured == prefix
            ):  # vLLM gave it the target's options.
                prefix = revision = None
        if os.path.isdir(name):
            name = os.path.basename(os.path.abspath(name))
        return prefix or name, revision if is_first else None

    def _choose(self, model_config: Any, model: Any, *, all_raise: bool = False) -> bool:
        """Opens the version that the model is to have next. False if it must stay as it is."""
        if getattr(model_config, "quantization", None) == "torchao":
            raise InvalidArgument("vLLM unpacks torchao's checkpoints only from files")
        before, is_speculator = _held.get(model), model_config.runner == "draft"
        prefix, revision = self._source(model_config, is_first=before is None)
        # A speculator lies on the last stage alone.
        groups = [get_tp_group()] if is_speculator else [get_tp_group(), get_pp_group()]
        shapes = (before.shapes if before.is_loaded else before.last_shapes) if before else []

        def check(version: Version) -> None:
            _check_servable(version, model_config)
            _check_complete(version, shapes)

        with ExitStack() as opened:
            try:
                engines = _other_engines(prefix) if revision is None and not is_speculator else []
                version = self._agree(opened, groups + engines, prefix, revision, check)
            except TensordError:
                # Up to 0.35, vLLM reads the workers' replies only as far as the first error, and
                # would take the others for those of its next call. So only the last one raises.
                is_last = all(group.rank_in_group == group.world_size - 1 for group in groups)
                if is_last or all_raise or before is None:
                    raise
                return False
            names = (
                (before.name, before.configured) if before else (model_config.model, self._prefix)
            )
            _held[model] = _Held(
                version, _shapes(version), shapes, opened.pop_all(), is_speculator, *names
            )
        if before:
            before.opened.close()
        _watch_checkpoints()
        return True

    def _agree(
        self,
        opened: ExitStack,
        groups: list[Any],
        prefix: str,
        revision: int | None,
        check: Callable[[Version], None],
    ) -> Version:
        """Opens a version in each worker until all have the same. If one fails, all do."""
        outcomes = list[Any]()
        store: Store | None = None
        for _ in range(_ROUNDS):
            version, outcome = None, None
            try:
                store = store or opened.enter_context(tensord.connect(self._address))
                version = store.open(prefix, revision=revision, whole=True)
                check(version)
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


@contextmanager
def _loading(model: Any) -> Iterator[None]:
    """A load may fail after its last weight."""
    try:
        yield
    except BaseException:
        _held[model].is_loaded = False
        raise


def _other_engines(prefix: str) -> list[Any]:
    """The group of the data-parallel engines, if there are any."""
    parallel = getattr(get_current_vllm_config_or_none(), "parallel_config", None)
    if parallel is None:
        return []
    if parallel.data_parallel_size > 1:
        return [get_dp_group()]
    # In the engines of a dense model, only this shows that there are several.
    if parallel._data_parallel_master_port_list:  # noqa: SLF001
        raise InvalidArgument(
            "these data-parallel engines share no process group, so each would choose its own "
            'version. Give the extra config a "revision", and each reload the weights_path '
            f'"tensord:{prefix}@REVISION"'
        )
    return []


@functools.cache
def _watch_checkpoints() -> None:
    """vLLM tells no loader that its next reload only restores a checkpoint of the process."""
    worker = getattr(sys.modules.get("vllm.v1.worker.gpu_worker"), "Worker", None)
    if worker is None or (prepare := getattr(worker, "checkpoint_prepare", None)) is None:
        return

    @functools.wraps(prepare)
    def checkpoint_prepare(*arguments: Any, **options: Any) -> Any:
        for held in _held.values():
            held.is_checkpointed = held.is_asleep
            held.opened.close()  # No connection outlives a checkpoint.
        return prepare(*arguments, **options)

    worker.checkpoint_prepare = checkpoint_prepare


def _gather(groups: list[Any], own: Any) -> list[Any]:
    found = [own]
    for group in groups:
        if group.world_size > 1:
            parts: list[Any] = [None] * group.world_size
            dist.all_gather_object(parts, found, group=group.cpu_group)
            found = [one for part in parts for one in part]
    return found


def _check_servable(version: Version, model_config: Any) -> None:
    """Refuses a version of which vLLM would silently leave out a part."""
    name = f"{version.prefix}@{version.revision}"
    if ADAPTER_WEIGHTS in by_file(dict.fromkeys(version)):
        raise InvalidArgument(
            f"{name} has an adapter, and vLLM would serve only its base; publish with merge=True"
        )
    settings = json.loads(files_in(version.attrs).get(CONFIG, "{}"))
    is_tied = getattr(getattr(model_config, "hf_config", None), "tie_word_embeddings", False)
    if is_tied and settings.get("tie_word_embeddings") is False:
        raise InvalidArgument(
            f"{name} has an output layer of its own, but the engine's config ties it to the "
            "embeddings; start the engine with the set's config"
        )


def _check_complete(version: Version, shapes: list[tuple[list[str], Any]]) -> None:
    """vLLM's reload would keep the old values of missing weights, and only warn."""
    for tied, shape in shapes:
        if not any(key in version and version.info(key).shape == shape for key in tied):
            raise InvalidArgument(
                f"{version.prefix}@{version.revision} has no {tied[0]!r} of the shape {shape}, "
                "as the version before had; the model is unchanged"
            )


def _own_keys(version: Version) -> list[str]:
    """Returns the checkpoint's keys, without a tokenizer's or a further module's."""
    return list(by_file(dict.fromkeys(version))[""])


def _shapes(version: Version) -> list[tuple[list[str], Any]]:
    tied: dict[Any, list[str]] = {}
    for key in _own_keys(version):
        info = version.info(key)
        tied.setdefault((info.holder_id, info.offset, info.shape), []).append(key)
    return [(keys, view[2]) for view, keys in tied.items()]
