"""One version of a set, kept as it is while parts of it are read. `Store.open` makes one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, KeysView
from typing import Any

from typing_extensions import Self

from tensord import _filling
from tensord._convert import values
from tensord._requests import Pairs, build, fill_index
from tensord._transport.leases import Lease
from tensord._transport.link import Link
from tensord.errors import InvalidArgument, NotFound
from tensord.results import TensorInfo, tensor_info
from tensord.v1 import tensor_pb2
from tensord.v1 import version_service_pb2 as pb

__all__ = ["Version"]

_BATCH_KEYS = 4096


class Version:
    """Close it, or use it in a `with` block. Arrays that it fetched stay valid afterwards."""

    def __init__(
        self, link: Link, prefix: str, revision: int | None, *, whole: bool, stale: bool
    ) -> None:
        request = build(
            pb.OpenVersionRequest,
            prefix=prefix,
            revision=revision,
            whole=bool(whole),
            stale=bool(stale),
        )

        def ask(lease: pb.LeaseRequest) -> pb.OpenVersionResponse:
            request.lease.CopyFrom(lease)
            reply: pb.OpenVersionResponse = link.call("OpenVersion", request)
            return reply

        self._link = link
        self._lease = Lease(link)
        self._is_closed = False
        reply = self._lease.obtain(ask, lambda reply: reply.lease)
        self.prefix = request.prefix.removesuffix("/")
        self.revision: int = reply.revision
        self.attrs = dict(reply.attrs)
        self._infos: dict[str, tensor_pb2.TensorInfo] = {}
        page, start = reply.page, len(self.prefix) + 1
        while True:
            self._infos.update((info.name[start:], info) for info in page.tensors)
            if not page.next_page_token:
                break
            more = pb.ListVersionRequest(lease=self._lease.id, page_token=page.next_page_token)
            page = link.call("ListVersion", more)

    def __repr__(self) -> str:
        return f"<tensord.Version {self._label} with {len(self)} tensors>"

    @property
    def _label(self) -> str:
        return f"{self.prefix}@{self.revision}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        self._lease.end()

    def __len__(self) -> int:
        return len(self._infos)

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __contains__(self, key: object) -> bool:
        return key in self._infos

    def keys(self) -> KeysView[str]:
        """Returns the members' keys in sorted order."""
        return self._infos.keys()

    def info(self, key: str) -> TensorInfo:
        """A member's meta. It takes no call."""
        if key not in self._infos:
            raise NotFound(f"{self._label} has no key {key!r:.200}; see its keys()")
        return tensor_info(self._infos[key])

    def fetch(
        self, key: str, index: Any = (), *, copy: bool = False, framework: str = "numpy"
    ) -> Any:
        """A member, or the part that a basic index selects. Only those bytes travel.

        The options are those of `Store.fetch`.
        """
        request = self._request()
        fill_index(build(request.parts.add, key=key).index.add, index)
        return values.download(self._link, "ReadVersion", request, framework, copy)[0]

    def fetch_many(
        self, keys: Iterable[str], *, copy: bool = False, framework: str = "numpy"
    ) -> list[Any]:
        """Whole members, in few calls."""
        listed, fetched = list(keys), []
        for start in range(0, len(listed), _BATCH_KEYS):
            request = self._request()
            for key in listed[start : start + _BATCH_KEYS]:
                build(request.parts.add, key=key)
            fetched += values.download(self._link, "ReadVersion", request, framework, copy)
        return fetched

    def items(self, *, copy: bool = False, framework: str = "numpy") -> Iterator[tuple[str, Any]]:
        """Yields each key with its value, which is fetched only when it is asked for."""
        return ((key, self.fetch(key, copy=copy, framework=framework)) for key in self._infos)

    def fetch_into(self, targets: Pairs, *, strict: bool = True, cast: bool = False) -> None:
        """As `Store.fetch_into`. With pairs, one key may have several targets."""
        lease = self._request().lease
        fills = _filling.plan(self._infos, targets, self._label, strict=strict, cast=cast)
        _filling.run(self._link, lease, fills)

    def _request(self) -> pb.ReadVersionRequest:
        if self._is_closed:
            raise InvalidArgument(f"{self._label} has been closed; open it again")
        return pb.ReadVersionRequest(lease=self._lease.id)
