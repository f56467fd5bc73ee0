"""The calls of `Store` that are about sets and their versions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensord._common import dtypes
from tensord._convert import trees, values
from tensord._requests import (
    Lod,
    Pairs,
    Select,
    add_members,
    build,
    by_key,
    publish_request,
    selection,
)
from tensord._transport.base import Delivery
from tensord._transport.link import Link
from tensord.drafts import Draft
from tensord.errors import InvalidArgument
from tensord.results import DraftInfo, Provenance, TensorSet, VersionInfo, from_message
from tensord.v1 import tensor_service_pb2 as pb
from tensord.v1 import version_service_pb2
from tensord.versions import Version


class SetCalls:
    _link: Link

    def delete_all(self, prefix: str, *, if_revision: int | None = None) -> int:
        """Unbinds all that the prefix covers, at one revision, and returns how many names."""
        request = build(pb.DeleteRequest, name=prefix, if_revision=if_revision, recursive=True)
        return int(self._link.call("Delete", request).deleted)

    def publish(
        self,
        prefix: str,
        mapping: Pairs,
        place: str | None = None,
        *,
        replace: bool = True,
        attrs: Mapping[str, str] | None = None,
        lod: Mapping[str, Lod] | None = None,
        ttl: float | None = None,
        if_revision: int | None = None,
        replicas: int | None = None,
        keep: int | None = None,
        dtype: object = None,
    ) -> int:
        """Binds every `prefix`/key at one revision, which it returns.

        `mapping` may be any iterable of keys and values, and is done with each value before it
        asks for the next. `replace` drops the prefix's other names and attrs. Identical views, such
        as tied weights, are stored once. `attrs` are strings that come back with `fetch_all`; `lod`
        is by key. Floating values become `dtype`. The server retains `keep` versions from now on.
        With `replicas`, every server of the cluster shows the set and none can change it. The call
        then returns once so many servers hold it.
        """
        options: dict[str, Any] = {"replace": replace, "attrs": attrs, "ttl": ttl}
        options.update(if_revision=if_revision, replicas=replicas, keep=keep)
        # For very many small members, one call is three times as fast as a draft.
        if isinstance(mapping, Mapping) and dtype is None:
            request = publish_request(prefix, place, **options)
            streamed = add_members(request, mapping, by_key(lod, "lod"))
            return int(self._link.call("Publish", request, streamed).revision)
        options.update(lod=lod, dtype=dtype)
        with self.draft(prefix, place, timeout=None, **options) as draft:
            draft.put_all(mapping)
        assert draft.revision is not None
        return draft.revision

    def draft(
        self,
        prefix: str,
        place: str | None = None,
        *,
        tag: str | None = None,
        writers: int = 1,
        rank: int = 0,
        timeout: float | None = 600.0,
        wait: bool = True,
        replace: bool = True,
        attrs: Mapping[str, str] | None = None,
        lod: Mapping[str, Lod] | None = None,
        ttl: float | None = None,
        if_revision: int | None = None,
        replicas: int | None = None,
        keep: int | None = None,
        dtype: object = None,
    ) -> Draft:
        """Returns this writer's part in a new version, to use in a `with` block.

        The writers that give one prefix and `tag` build one version, which is committed when all
        have left their blocks, within `timeout` seconds. Leaving waits for that, unless `wait` is
        false, in which case `close` does. Several writers need a tag that names their step.

        The other options are those of `publish`, and must agree; `attrs` are merged.
        """
        options = {"if_revision": if_revision, "replicas": replicas, "keep": keep}
        request = build(
            version_service_pb2.BeginDraftRequest,
            set=publish_request(prefix, place, replace=replace, attrs=attrs, ttl=ttl, **options),
            tag=tag,
            writers=writers,
            rank=rank,
            timeout_seconds=timeout,
            dtype=None if dtype is None else dtypes.parse_dtype(dtype).code,
        )
        return Draft(self._link, request, by_key(lod, "lod"), wait=wait)

    def drafts(self) -> list[DraftInfo]:
        """The open drafts, oldest first."""
        found = self._link.call("Drafts", version_service_pb2.DraftsRequest())
        return [from_message(DraftInfo, draft) for draft in found.drafts]

    def open(
        self, prefix: str, *, revision: int | None = None, whole: bool = False, stale: bool = False
    ) -> Version:
        """The newest version, or a retained one. It stays as it is until it is closed.

        Of a cluster set, the server pulls only the parts that are read. With `whole` it pulls all
        of the set now, as for `fetch_all`, which is faster if all will be read a tensor at a time.
        `stale` is as for `fetch_all`.
        """
        return Version(self._link, prefix, revision, whole=whole, stale=stale)

    def fetch_into(
        self,
        prefix: str,
        targets: Pairs,
        *,
        revision: int | None = None,
        strict: bool = True,
        cast: bool = False,
    ) -> int:
        """Fills arrays, torch tensors, DTensors and Shards in place. Returns the set's revision.

        Every shape and dtype is checked before anything is written; `cast` allows other dtypes.
        With `strict`, the keys must be those of the set, but for tied ones.
        """
        with self.open(prefix, revision=revision) as version:
            version.fetch_into(targets, strict=strict, cast=cast)
            return version.revision

    def history(self, prefix: str) -> list[VersionInfo]:
        """The newest version and those that the set retains, newest first."""
        return self._versions("History", build(version_service_pb2.HistoryRequest, prefix=prefix))

    def retained(self) -> list[VersionInfo]:
        """The older versions of all sets, without their attrs."""
        return self._versions("Retained", version_service_pb2.RetainedRequest())

    def _versions(self, method: str, request: Any) -> list[VersionInfo]:
        found = (one for page in self._link.pages(method, request) for one in page.versions)
        return [from_message(VersionInfo, one, attrs=dict(one.attrs)) for one in found]

    def rollback(self, prefix: str, revision: int, *, if_revision: int | None = None) -> int:
        """Makes a retained version the newest, at a new revision, which it returns."""
        kind = version_service_pb2.RollbackRequest
        request = build(kind, prefix=prefix, revision=revision, if_revision=if_revision)
        return int(self._link.call("Rollback", request).revision)

    def publish_tree(
        self, /, prefix: str, tree: Any, place: str | None = None, **options: Any
    ) -> int:
        """Publishes nested dicts, lists and tuples of tensors and plain values, with no pickle.

        The options are those of `draft`, so the ranks of a job can each give their DTensors.
        """
        tensors, text = trees.flatten(tree)
        attrs = {**by_key(options.pop("attrs", None), "attrs"), trees.TREE_ATTR: text}
        with self.draft(prefix, place, attrs=attrs, **options) as draft:
            draft.put_all(tensors)
        return draft.revision or 0

    def fetch_tree(
        self,
        prefix: str,
        *,
        revision: int | None = None,
        copy: bool = False,
        framework: str | None = None,
    ) -> Any:
        """Returns the tree that `publish_tree` stored, with its tensors' own or one framework."""

        def fetch(kinds: Mapping[str, str]) -> dict[str, Any]:
            fetched: dict[str, Any] = {}
            for kind in set(kinds.values()):
                keys = [key for key in kinds if kinds[key] == kind]
                form = "numpy" if kind == "scalar" else framework or kind
                found = version.fetch_many(keys, copy=copy, framework=form)
                found = [value[()] for value in found] if kind == "scalar" else found
                fetched.update(zip(keys, found, strict=True))
            return fetched

        with self.open(prefix, revision=revision, whole=True) as version:
            if trees.TREE_ATTR not in version.attrs:
                raise InvalidArgument(f"{prefix!r} was not published as a tree; use fetch_all")
            return trees.unflatten(version.attrs[trees.TREE_ATTR], fetch)

    def _download_set(
        self, request: pb.FetchAllRequest, access: str, earlier: Mapping[str, Any]
    ) -> Delivery:
        delivery = self._link.download("FetchAll", request, access)
        if request.deltas_from and any(item.delta_digest for item in delivery.items):
            from tensord._convert.patches import patch_all

            if not patch_all(delivery, earlier):
                request.deltas_from = 0
                return self._link.download("FetchAll", request, access)
        return delivery

    def fetch_all(
        self,
        prefix: str,
        *,
        revision: int | None = None,
        select: Select | None = None,
        since: TensorSet | None = None,
        copy: bool = False,
        framework: str = "numpy",
        stale: bool = False,
    ) -> TensorSet:
        """Every tensor under the prefix by key, all from one revision. Options are `fetch`'s.

        `revision` asks for a retained version. With `since`, an earlier result, a tensor that has
        not changed is not sent again: the new result has the very object that `since` has. If the
        server retains that result's version, only the changed elements of the others travel.

        `select` is a list of keys, or maps keys to slices of step 1, such as `np.s_[:, :8]`. The
        result then has only those boxes, and the server pulls no more of a cluster set.

        With `stale`, a server that holds any version of a cluster set gives the newest of those and
        asks nobody, so it works while etcd is away.
        """
        request, selected = build(pb.FetchAllRequest, prefix=prefix, revision=revision), None
        request.stale = bool(stale)
        if select is not None:
            request.select.CopyFrom(selection(select))
            selected = request.select.SerializeToString()
        prefix, form = request.prefix.removesuffix("/"), (framework, bool(copy))
        earlier: dict[str, Any] = {}
        if since is not None:
            if not isinstance(since, TensorSet) or (
                since.prefix,
                since.form,
                since.provenance.select,
            ) != (prefix, form, selected):
                raise InvalidArgument(
                    f"since must be a result of fetch_all({prefix!r}) with the same options"
                )
            earlier = {key: x for key, x in since.items() if not values.is_spoiled(x)}
            request.known.update({k: r for k, r in since.revisions.items() if k in earlier})
            request.known_instance = since.provenance.instance
            tags = since.provenance.tags
            request.known_tags.update({k: tag for k, tag in tags.items() if k in earlier})
            request.deltas_from = since.revision if framework != "arrow" else 0
        delivery = self._download_set(request, values.access_for(framework, copy), earlier)
        result = TensorSet()
        tags = {item.key: item.tag for item in delivery.items if item.tag}
        result.provenance = Provenance(delivery.first.instance or "unknown", tags, selected)
        result.prefix, result.form, result.revisions, result.lod = prefix, form, {}, {}
        result.revision, result.attrs = delivery.first.revision, dict(delivery.first.attrs)
        fetched = values.convert_all(delivery, framework, copy)
        for item, value in zip(delivery.items, fetched, strict=True):
            key = item.key
            result[key] = earlier[key] if value is None else value
            result.revisions[key] = item.revision
            if item.lod:
                result.lod[key] = [level.offsets[:] for level in item.lod]
        return result
