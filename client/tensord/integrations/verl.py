"""A checkpoint engine for verl. Importing this module registers it as "tensord".

One rank on each of the trainer's hosts writes a share of the weights to that host's server. Each
rollout worker reads them from its own. The two sides share no process group.
"""

import math
import secrets
import socket
import time
from collections.abc import AsyncIterator, Sequence
from functools import cached_property
from typing import Any

from verl.checkpoint_engine.base import CheckpointEngineRegistry, CheckpointEngineWithCache
from verl.utils.device import get_device_id, get_device_name, get_torch_device
from verl.workers.rollout.utils import ensure_async_iterator

from tensord import InvalidArgument, Shard, Timeout, aio
from tensord._common.dtypes import DType, parse_dtype
from tensord._convert.casts import Cast

__all__ = ["TensordCheckpointEngine"]

_UPDATE_ATTR, _STEP_ATTR = "tensord.verl_update", "global_steps"


@CheckpointEngineRegistry.register("tensord")
class TensordCheckpointEngine(CheckpointEngineWithCache):  # type: ignore[misc]
    """`options` go to `draft`, such as `replicas`. A receiver waits for `timeout` seconds.

    `dtype` spares what transformers keeps in float32 for `model`, a folder or a name on the hub,
    and the keys that contain any of `keep_float32`. It has no buckets, so no `bucket_size`.
    """

    def __init__(
        self,
        bucket_size: int = 0,
        is_master: bool = False,
        *,
        prefix: str = "verl/policy",
        address: str | None = None,
        timeout: float = 600.0,
        dtype: object = None,
        model: str | None = None,
        keep_float32: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        if dtype is not None and model is None and keep_float32 is None:
            raise InvalidArgument(
                "dtype could round weights that must stay float32; give model too, as "
                "${actor_rollout_ref.model.path}, or keep_float32, a list that may be empty"
            )
        self.is_master, self.prefix = is_master, prefix
        self.revision = 0  # Of the last version that it sent or received.
        self._address, self._timeout_s, self._options = address, timeout, options
        self._dtype, self._model = None if dtype is None else parse_dtype(dtype), model
        self._spared = [keep_float32] if isinstance(keep_float32, str) else list(keep_float32 or ())
        self._store: aio.Store | None = None
        self.finalize()

    def prepare(self) -> dict[str, Any]:
        """Gives the update an id, since a job that resumes repeats its steps' numbers."""
        is_shared = self._options.get("replicas") is not None
        return {
            "update": secrets.token_hex(8) if self.is_master else "",
            "server": f"{socket.gethostname()} {self._address}" if is_shared else "",
        }

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """Makes the first rank of each server a writer, and the master the first of those."""
        update, actors = max(one["update"] for one in metadata), range(actor_wg_world_size)
        firsts: dict[str, int] = {}
        for actor in sorted(actors, key=lambda actor: not metadata[actor]["update"]):
            firsts.setdefault(metadata[actor]["server"], actor)
        ranks = {actor: rank for rank, actor in enumerate(firsts.values())}
        return {
            "update": [update] * len(actors),
            "rank": [ranks.get(actor) for actor in actors],
            "writers": [len(ranks)] * len(actors),
        }, {"update": [update] * rollout_world_size}

    def init_process_group(
        self, update: str = "", rank: int | None = None, writers: int = 1
    ) -> None:
        self._update, self._rank, self._writers = update, 0 if self.is_master else rank, writers

    def finalize(self) -> None:
        self.init_process_group()

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        """verl gathers each weight on every rank, so a writer takes some weights, whole."""
        pairs = ensure_async_iterator(weights)
        if self._rank is None:
            async for _ in pairs:  # Making each weight is a collective of all the trainer's ranks.
                pass
            return
        attrs = {_UPDATE_ATTR: self._update, **self._options.get("attrs", {})}
        if global_steps is not None:
            attrs[_STEP_ATTR] = str(global_steps)
        options: dict[str, Any] = self._options | {"attrs": attrs, "timeout": None}
        if self._writers > 1:
            options.update(tag=self._update, writers=self._writers, rank=self._rank)
            options.update(timeout=self._timeout_s)
        loads, expected = [0] * self._writers, list[tuple[str, Cast]]()
        async with (await self._connected()).draft(self.prefix, **options) as draft:
            async for key, value in pairs:
                shape = tuple(getattr(value, "shape", ()))
                writer = loads.index(min(loads)) if shape else 0
                loads[writer] += math.prod(shape)
                if writer == self._rank:
                    await draft.put(key, Cast(value, self._cast_of(key)))
                elif self.is_master:  # An empty box, so that no commit can lack the weight.
                    empty = Shard(
                        value.new_empty(0, *shape[1:], device="cpu"), [0] * len(shape), shape
                    )
                    expected.append((key, Cast(empty, self._cast_of(key))))
            await draft.put_all(iter(expected))
        self.revision = draft.revision or 0

    def _cast_of(self, key: str) -> DType | None:
        if self._dtype is None or any(part in key for part in self._spared):
            return None
        return None if key in self._uncast else self._dtype

    @cached_property
    def _uncast(self) -> set[str]:
        if self._model is None:
            return set()
        from tensord.integrations.transformers.publishing import uncast_keys

        return uncast_keys(self._model, self._dtype)

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, Any]]:
        """Yields the prepared update's weights, or else that step's, or else any new version's."""
        store, deadline = await self._connected(), time.monotonic() + self._timeout_s
        wanted = {} if global_steps is None else {_STEP_ATTR: str(global_steps)}
        wanted = {_UPDATE_ATTR: self._update} if self._update else wanted
        seen = 0 if wanted else self.revision
        while True:
            try:
                await store.wait(
                    self.prefix, after=seen, timeout=max(0, deadline - time.monotonic())
                )
            except Timeout:
                raise Timeout(
                    f"the trainer has not published this update of {self.prefix!r} in "
                    f"{self._timeout_s:g} s; with several servers, give the engine replicas"
                ) from None
            async with store.open(self.prefix, whole=True) as version:
                if wanted.items() <= version.attrs.items():
                    async for key, tensor in version.items(framework="torch"):
                        yield key, _on_accelerator(tensor)
                    self.revision = version.revision
                    return
                seen = version.revision

    async def get_weights(self) -> AsyncIterator[tuple[str, Any]]:
        """The newest version that there is."""
        async with (await self._connected()).open(self.prefix, whole=True) as version:
            async for key, tensor in version.items(framework="torch"):
                yield key, _on_accelerator(tensor)

    async def _connected(self) -> aio.Store:
        self._store = self._store or await aio.connect(self._address)
        return self._store


def _on_accelerator(tensor: Any) -> Any:
    """verl hands a tensor that exceeds its bucket to the engine as a handle of device memory.

    No such handle can be made of the server's own pages, so a tensor on those is copied too.
    """
    if get_device_name() == "cpu" or not get_torch_device().is_available():
        return tensor
    return tensor.to(f"{get_device_name()}:{get_device_id()}", copy=True)
