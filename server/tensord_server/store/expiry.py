"""Deletes names when their time to live runs out."""

import logging
import math
import threading
import time

from tensord.errors import InvalidArgument
from tensord_server.store.catalog import Catalog

_MAX_SLEEP_S = 3600.0  # A lock's timeout has a limit, and a time to live has none.
_RETRY_S = 1.0

log = logging.getLogger(__name__)


def check_ttl(ttl_s: float | None) -> None:
    if ttl_s is not None and not 0 < ttl_s < math.inf:
        raise InvalidArgument(f"ttl must be a positive number of seconds, not {ttl_s}")


def deadline(ttl_s: float | None) -> float | None:
    return None if ttl_s is None else time.monotonic() + ttl_s


class Reaper:
    """A thread that sleeps until the next deadline. A set's members share one, and go together."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="tensord-expiry", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with self._catalog.lock:
            self._stopped = True
            self._catalog.deadline_added.notify()
        self._thread.join()

    def _run(self) -> None:
        catalog = self._catalog
        with catalog.lock:
            while not self._stopped:
                now = time.monotonic()
                try:
                    catalog.expire(now)
                    soonest = catalog.deadlines[0][0] if catalog.deadlines else math.inf
                except Exception:
                    log.exception("the expiry of names failed, and will run again")
                    soonest = now + _RETRY_S
                catalog.deadline_added.wait(min(soonest - now, _MAX_SLEEP_S))
