"""What a read returns. A value leaves as a copy if it is small, and under a pin if it is not."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from typing_extensions import Self

from tensord._common.dtypes import Array
from tensord.limits import INLINE_BYTES
from tensord_server.catalog import Status
from tensord_server.memory.holders import Owner, Pin
from tensord_server.memory.pool import Scope
from tensord_server.ops.workspace import Workspace
from tensord_server.store.store import Store
from tensord_server.tensors.tensor import StringTensor, Tensor

_INLINE_BUDGET_BYTES = 16 << 20  # Of one call. Past it, small values are pinned too.
_SLICE_READINGS = 1024


@dataclass(slots=True)
class Reading:
    """One value. It has `data`, a `pin`, `buffers` or `same_as`; or it is unchanged."""

    tensor: Tensor  # For its meta alone: its holder may have changed since.
    key: str = ""
    revision: int = 0
    nbytes: int = 0
    data: bytes | None = None
    pin: Pin | None = None
    same_as: int | None = None
    tag: bytes = b""
    buffers: Sequence[Any] = ()  # They are streamed: a copy of the payload, or a delta.
    digest: bytes = b""  # Of a delta's result.
    positions: Sequence[int] = ()  # Among the names of a batch.
    is_stack: bool = False  # It has a row for each of those.

    @property
    def is_streamed(self) -> bool:
        return bool(self.pin or self.buffers)

    def send_as(self, delta: Sequence[Any], digest: bytes) -> None:
        self.buffers, self.digest, self.nbytes = delta, digest, sum(map(len, delta))

    def arrays(self) -> Iterator[Array]:
        """Yields host arrays whose row-major bytes are streamed, each valid until the next."""
        if self.buffers:
            return (np.frombuffer(part, np.uint8) for part in self.buffers)
        assert self.pin is not None
        return self.tensor.payload(self.pin.block, self.nbytes)


@dataclass(slots=True)
class Readings:
    """What a read returns. Leaving it ends the pins that are still in `pins`."""

    store: Store
    owner: Owner
    items: list[Reading] = field(default_factory=list)
    pins: list[Pin] = field(default_factory=list)
    status: Status | None = None
    revision: int = 0
    attrs: Mapping[str, str] = field(default_factory=dict)
    note: bytes = b""
    inline_budget: int = _INLINE_BUDGET_BYTES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    @contextmanager
    def filling(self) -> Iterator[Self]:
        """Ends the pins if the block fails."""
        try:
            yield self
        except BaseException:
            self.clear()
            raise

    def clear(self) -> None:
        self.inline_budget = _INLINE_BUDGET_BYTES
        if self.pins:
            self.store.unpin(self.pins)
            self.pins = []
        while self.items:  # Python frees a list's items in one go, and holds up every thread.
            del self.items[-_SLICE_READINGS:]

    def read(self, scope: Scope, wanted: Iterable[tuple[Reading, str]]) -> None:
        """Reads tensors, each with its name, whose holders the scope has claimed."""
        large = []
        for reading, name in wanted:
            tensor = reading.tensor
            if isinstance(tensor, StringTensor) and not tensor.is_whole:
                tensor = Workspace(scope, scope.pool.place(tensor.place).host).copy(tensor)
            reading.nbytes = nbytes = tensor.nbytes
            if nbytes < INLINE_BYTES and nbytes <= self.inline_budget:
                self.inline_budget -= nbytes
                reading.data = tensor.payload_bytes()
                continue
            if tensor.holder.mappings:
                tensor = Workspace(scope, tensor.place).copy(tensor)
            reading.tensor = tensor
            large.append((reading, name))
        if large:  # Last, so that no failure leaves a pin behind.
            holders = [(reading.tensor.holder, name) for reading, name in large]
            pins = self.store.pool.ledger.pin_all(holders, self.owner)
            self.pins += pins
            for (reading, _), pin in zip(large, pins, strict=True):
                reading.pin = pin
