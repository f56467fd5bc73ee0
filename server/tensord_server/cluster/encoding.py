"""Makes a new version's deltas while its publish goes on. Pulls take each as soon as it is made."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tensord_server.cluster.manifests import distinct
from tensord_server.cluster.replicas import Replica, Replicas
from tensord_server.memory.pool import Pool
from tensord_server.store.deltas import Deltas, can_be_base, pair_of

log = logging.getLogger(__name__)


@contextmanager
def encoding(pool: Pool, replicas: Replicas, base: str, replica: Replica) -> Iterator[None]:
    """Gives the replica deltas, if any are worth it. The base has been let go when the block ends.

    The caller keeps the replica's holders alive until the block begins.
    """
    tensors, deltas = distinct(replica.version), Deltas(pool)
    with ExitStack() as stack:
        bases = stack.enter_context(replicas.members(base, tensors.values()))
        make = deltas.plan(
            {
                key: pair_of(old, new.holder.block)
                for key, new in tensors.items()
                if (old := bases.get(key)) and old.holder is not new.holder
                if can_be_base(old, new)
            }
        )
        thread = None
        if deltas:
            replica.deltas, claims = deltas, stack.pop_all()
            thread = threading.Thread(target=_make, args=(make, claims), name="tensord-deltas")
            try:
                thread.start()
            except RuntimeError:
                thread = None
                _make(make, claims)
    try:
        yield
    except BaseException:
        deltas.drop()
        raise
    finally:
        if thread:
            thread.join()


def _make(make: Callable[[], None], claims: ExitStack) -> None:
    with claims:
        try:
            make()
        except Exception:
            log.exception("making deltas failed, so whole tensors are sent")
