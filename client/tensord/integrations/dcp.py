"""A storage back end for `torch.distributed.checkpoint`.

    dcp.save(state, storage_writer=TensordWriter(store, "run/ckpt", keep=3))
    dcp.load(state, storage_reader=TensordReader(store, "run/ckpt"))

The set has plain whole tensors under their own names, so any client can read it. What is not a
tensor is stored as the bytes that the planner made of it. The attr "tensord.dcp" says which keys
those are, and where each key lay in the nested state: JSON, deflated and then in base64. Ranks that
save with no collectives each describe their own keys, in attrs whose names begin so.
"""

import base64
import dataclasses
import hashlib
import io
import json
import os
import pickle
import secrets
import threading
import zlib
from collections import Counter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    StorageReader,
    StorageWriter,
    metadata,
    staging,
)
from torch.distributed.checkpoint.planner import LoadItemType, WriteItemType

from tensord import Conflict, Draft, InvalidArgument, NotFound, Shard, Store, Version
from tensord.integrations.dcp_turns import Handover, Turn

__all__ = ["TensordReader", "TensordWriter"]

DCP_ATTR = "tensord.dcp"
_MAX_DESCRIPTION_BYTES = 256 << 20

_lone_saves: Counter[str] = Counter()  # By prefix: this rank's saves with no collectives.


class _Call(threading.local):
    """The state of one save or load, whose steps PyTorch runs on one thread.

    Calls of `async_save` overlap, and one must never commit or abort another's draft.
    """

    checkpoint_id: str | None = None  # From `reset` until the call has taken it as its prefix.
    draft: Draft | None = None
    version: Version | None = None
    prefix: str
    rank: int
    is_alone: bool  # No rank hears of the others.
    finishes: bool
    turn: Turn
    metadata: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _Call, ()

    def reset(self, checkpoint_id: Any = None) -> None:
        if self.draft is not None:
            self.draft.abort("its save has failed")
        if self.version is not None:
            self.version.close()
        self.draft = self.version = None
        self.checkpoint_id = str(checkpoint_id) if checkpoint_id else None

    def begin(self, prefix: str) -> None:
        self.prefix = self.checkpoint_id or prefix
        self.reset()


class _OnPrefix:
    """What the writer and the reader share: for both, a `checkpoint_id` is a prefix."""

    prefix: str
    _call: _Call

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return isinstance(checkpoint_id, str) and bool(checkpoint_id)

    def reset(self, checkpoint_id: Any = None) -> None:
        self._call.reset(checkpoint_id)
        self.prefix = self._call.checkpoint_id or self.prefix


class TensordWriter(_OnPrefix, StorageWriter, staging.BlockingAsyncStager):  # type: ignore[misc]
    """Saves a checkpoint as one new version of `prefix`. The options are those of `Store.draft`.

    After a save, `revision` is that version's on the coordinator.
    """

    def __init__(self, store: Store, prefix: str, **draft_options: Any) -> None:
        staging.BlockingAsyncStager.__init__(self)
        if taken := draft_options.keys() & {"rank", "wait"}:
            raise InvalidArgument(f"TensordWriter sets {min(taken)} itself; leave it out")
        if not draft_options.get("replace", True):
            raise InvalidArgument(
                "a checkpoint replaces its set; save each part under its own prefix"
            )
        self._tag = draft_options.pop("tag", None) or "dcp"
        store.draft(prefix, tag=self._tag, **draft_options)  # It refuses wrong options at once.
        self.store, self.prefix = store, prefix
        self.revision: int | None = None
        self._options = draft_options
        self._call = _Call()
        self._handover = Handover()

    def stage(self, state_dict: Any) -> Any:
        """Copies the state as `async_save` would, and gives that save its turn."""
        if hasattr(staging, "DefaultStager"):  # From PyTorch 2.8 on. It keeps ties.
            options = staging.StagingOptions(False, False, False, False)
            staged = staging.DefaultStager(options).stage(state_dict)
        else:
            staged = super().stage(state_dict)
        self._handover.offer()
        return staged

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        (call := self._call).begin(self.prefix)
        self.revision = None
        call.rank = kwargs.get("rank", 0)
        call.is_alone = not kwargs.get("use_collectives", True)
        call.finishes = is_coordinator or call.is_alone
        call.turn = self._handover.take(call.prefix)
        if _ranks() > 1:  # The collectives of two saves must not cross.
            call.turn.wait()

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Gives the save a tag of its own, so it never meets what is left of a failed one."""
        call, save = self._call, secrets.token_hex(8)
        if not call.is_alone:
            terms = [{"writers": len(plans), "rank": rank} for rank in range(len(plans))]
            if len(plans) > 1 and _ranks() > 1:
                _job_store().set(f"tensord/save/{call.prefix}", save)
        else:
            writers = self._options.get("writers", _ranks())
            terms = [{"writers": writers, "rank": call.rank}]
            if writers > 1:
                _lone_saves[call.prefix] += 1
                save = f"{_attempt()}-{_lone_saves[call.prefix]}"
        own = (given | {"tag": f"{self._tag}-{save}"} for given in terms)
        return [dataclasses.replace(p, storage_data=t) for p, t in zip(plans, own, strict=True)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        call, options = self._call, self._options | plan.storage_data
        if getattr(planner, "_enable_plan_caching", False):
            # A rank whose plan has not changed gets an earlier save's, with that save's tag.
            if options["writers"] == 1:
                save = secrets.token_hex(8)
            elif call.is_alone:
                save = f"{_attempt()}-{_lone_saves[call.prefix]}"
            else:
                save = _job_store().get(f"tensord/save/{call.prefix}").decode()
            options["tag"] = f"{self._tag}-{save}"
        call.draft = draft = self.store.draft(call.prefix, wait=call.finishes, **options).begin()
        try:
            pairs = [
                (item.index.fqn, _value(item, planner.resolve_data(item))) for item in plan.items
            ]
            draft.put_all(pairs)
        except BaseException as error:
            draft.abort(f"its save raised {error!r:.200}")
            raise
        if not call.finishes:  # The coordinator stays, to add what only it knows.
            draft.finish()
        return _done([])  # Results would be pickled and gathered only to reach `finish`.

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        draft, (call := self._call).draft = self._call.draft, None
        assert draft is not None
        try:
            with draft:
                text = _describe(metadata)
                own = f".{hashlib.sha256(text.encode()).hexdigest()[:16]}" if call.is_alone else ""
                draft.attrs[DCP_ATTR + own] = text
                call.turn.wait()
        finally:
            call.turn.end()
        self.revision = draft.revision


class TensordReader(_OnPrefix, StorageReader):  # type: ignore[misc]
    """Loads the newest version of `prefix`, or the one at `revision`. All ranks get the same.

    After a load, `revision` is the one that was read. What is not a tensor is unpickled as by
    `torch.load(weights_only=True)`, so that a set cannot run code in its readers.
    """

    def __init__(
        self, store: Store, prefix: str, revision: int | None = None, *, weights_only: bool = True
    ) -> None:
        super().__init__()
        self.store, self.prefix, self.revision = store, prefix, revision
        self._wanted, self._weights_only = revision, weights_only
        self._call = _Call()

    def read_metadata(self) -> Any:
        """Opens a version. It takes no `rank`, or one would go on alone after a failure."""
        (call := self._call).begin(self.prefix)
        call.version = self.store.open(call.prefix, revision=self._wanted)
        return _metadata(call.version)

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._call.metadata = metadata

    def prepare_local_plan(self, plan: Any) -> Any:
        assert self._call.version is not None
        return dataclasses.replace(plan, storage_data=self._call.version.revision)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        revisions = {plan.storage_data for plan in plans}
        return [dataclasses.replace(plan, storage_data=revisions) for plan in plans]

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Fills the plan's targets from the newest version that any rank has open."""
        self.revision = revision = max(plan.storage_data)
        try:
            version = self._catch_up(revision)
            items = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
            others = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
            saved = self._call.metadata.state_dict_metadata
            tensors = [planner.resolve_tensor(item) for item in items]
            keys = [item.storage_index.fqn for item in items]
            targets = [
                (key, Shard(tensor, item.storage_offsets, saved[key].size))
                for key, item, tensor in zip(keys, items, tensors, strict=True)
            ]
            version.fetch_into(targets, strict=False, cast=True)
            for item, tensor in zip(items, tensors, strict=True):
                planner.commit_tensor(item, tensor)
            blobs = version.fetch_many(item.storage_index.fqn for item in others)
            for item, blob in zip(others, blobs, strict=True):
                stream = io.BytesIO(blob.tobytes())
                if self._weights_only and isinstance(planner, DefaultLoadPlanner):
                    stream = _harmless(item.storage_index.fqn, stream)
                planner.load_bytes(item, stream)
        finally:
            if len(plan.storage_data) == 1:  # Otherwise a slower rank may have yet to open it.
                self._call.reset()
        return _done(None)

    def _catch_up(self, revision: int) -> Version:
        call = self._call
        assert call.version is not None
        if call.version.revision != revision:
            problem = f"{call.prefix!r} was published while the ranks began to load it"
            call.reset()
            try:
                call.version = self.store.open(call.prefix, revision=revision)
            except NotFound as error:
                raise Conflict(f"{problem}, and {error}") from None
            if _metadata(call.version) != call.metadata:
                raise Conflict(f"{problem}, with other keys, shapes or dtypes; load it again")
        return call.version


def _ranks() -> int:
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


def _job_store() -> Any:
    """The key-value store through which the job's ranks met. Using it is no collective."""
    if _ranks() == 1:
        raise InvalidArgument("a save with several writers needs their process group")
    return dist.distributed_c10d._get_default_store()  # noqa: SLF001


def _attempt() -> str:
    """An id that the ranks of this attempt of this job share, and no others."""
    key = f"tensord/attempt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return str(_job_store().compare_set(key, "", secrets.token_hex(8)).decode())


def _value(item: Any, data: Any) -> Any:
    if item.type == WriteItemType.BYTE_IO:
        return np.frombuffer(data.getvalue(), np.uint8)
    return Shard(data, item.tensor_data.chunk.offsets, item.tensor_data.size)


def _harmless(key: str, stream: io.BytesIO) -> io.BytesIO:
    """Pickles a value anew, and refuses one whose loading would run code in the planner."""
    array, scalar = np.empty(0).__reduce__()[0], np.float32(0).__reduce__()[0]
    kinds = {type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}
    torch.serialization.add_safe_globals([np.ndarray, np.dtype, array, scalar, *kinds])
    try:
        value = torch.load(stream, weights_only=True)
    except pickle.UnpicklingError as error:
        raise InvalidArgument(
            f"{key!r:.200} is a pickle that could run code. Allow its classes with torch."
            "serialization.add_safe_globals, or give the reader weights_only=False if you trust "
            "all who can write the set"
        ) from error
    torch.save(value, stream := io.BytesIO())
    stream.seek(0)
    return stream


def _describe(saved: Any) -> str:
    blobs = [
        key
        for key, entry in saved.state_dict_metadata.items()
        if isinstance(entry, metadata.BytesStorageMetadata)
    ]
    paths = saved.planner_data if isinstance(saved.planner_data, dict) else {}
    nested = {key: path for key, path in paths.items() if tuple(path) != (key,)}
    text = json.dumps({"bytes": blobs, "paths": nested}, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def _metadata(version: Version) -> Any:
    """Describes a version with one chunk a tensor, so the planner asks for exact boxes."""
    described: dict[str, Any] = {"bytes": [], "paths": {}}
    for attr in (attr for attr in version.attrs if attr.startswith(DCP_ATTR)):
        packed = base64.b64decode(version.attrs[attr])
        part = json.loads(zlib.decompressobj().decompress(packed, _MAX_DESCRIPTION_BYTES))
        described["bytes"] += part["bytes"]
        described["paths"] |= part["paths"]
    blobs, entries, forms = set(described["bytes"]), {}, {}
    for key in version:
        info = version.info(key)
        if key in blobs:
            entries[key] = metadata.BytesStorageMetadata()
        elif not isinstance(info.dtype, str):  # Torch has no strings.
            if (form := (info.dtype, info.shape)) not in forms:
                size, names = torch.Size(info.shape), info.dtype.names or [info.dtype.name]
                whole = metadata.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
                properties = metadata.TensorProperties(getattr(torch, names[0]))
                forms[form] = metadata.TensorStorageMetadata(properties, size, [whole])
            entries[key] = forms[form]
    paths = {key: tuple(described["paths"].get(key, [key])) for key in entries}
    return metadata.Metadata(entries, planner_data=paths)


def _done(result: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future
