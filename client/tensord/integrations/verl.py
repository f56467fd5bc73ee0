"""A checkpoint engine for verl. Importing this module registers it as "tensord".

The trainer's master rank publishes the weights to its host's server, and each rollout worker reads
them from its own. The two sides share no process group.
"""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from verl.checkpoint_engine.base import CheckpointEngineRegistry, CheckpointEngineWithCache
from verl.utils.device import get_device_id, get_device_name, get_torch_device
from verl.workers.rollout.utils import ensure_async_iterator

from tensord import Timeout, aio

__all__ = ["TensordCheckpointEngine"]

_UPDATE_ATTR, _STEP_ATTR = "tensord.verl_update", "global_steps"


@CheckpointEngineRegistry.register("tensord")
class TensordCheckpointEngine(CheckpointEngineWithCache):  # type: ignore[misc]
    """`options` go to `publish`, such as `replicas`. A receiver waits for `timeout` seconds.

    It has no buckets, so `bucket_size` means nothing to it.
    """

    def __init__(
        self,
        bucket_size: int = 0,
        is_master: bool = False,
        *,
        prefix: str = "verl/policy",
        address: str | None = None,
        timeout: float = 600.0,
        **options: Any,
    ) -> None:
        self.is_master, self.prefix = is_master, prefix
        self.revision = 0  # Of the last version that it sent or received.
        self._address, self._timeout_s, self._options = address, timeout, options
        self._update = ""
        self._store: aio.Store | None = None

    def prepare(self) -> dict[str, Any]:
        """Gives the update an id, since a job that resumes repeats its steps' numbers."""
        return {"update": secrets.token_hex(8) if self.is_master else ""}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        update = max(one["update"] for one in metadata)
        return {"update": [update] * actor_wg_world_size}, {"update": [update] * rollout_world_size}

    def init_process_group(self, update: str = "") -> None:
        self._update = update

    def finalize(self) -> None:
        self._update = ""

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        pairs = ensure_async_iterator(weights)
        if not self.is_master:
            async for _ in pairs:  # Making each weight is a collective of all the trainer's ranks.
                pass
            return
        attrs = {_UPDATE_ATTR: self._update, **self._options.get("attrs", {})}
        if global_steps is not None:
            attrs[_STEP_ATTR] = str(global_steps)
        store = await self._connected()
        options: dict[str, Any] = self._options | {"attrs": attrs}
        self.revision = await store.publish(self.prefix, pairs, **options)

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
