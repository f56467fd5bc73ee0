"""Deletes names when their time to live runs out."""

import logging
import math
import threading
import time

from tensord.errors import InvalidArgument
from tensord_server.catalog import Catalog, Change

_MAX_SLEEP_S = 3600.0  # A lock's timeout has a limit, and a time to live has none.
_RETRY_S = 1.0
_REST = 4  # A round looks at every leaf, so it is followed by a pause of so many times that.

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
        self._soonest = math.inf
        self._woken = threading.Event()
        catalog.follow(self._on_change)
        self._thread = threading.Thread(target=self._run, name="tensord-expiry", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()
        self._thread.join()

    def _on_change(self, change: Change) -> None:
        if change.expires is not None and change.expires < self._soonest:
            self._woken.set()

    def _run(self) -> None:
        while True:
            self._soonest = math.inf  # So that no deadline that comes during the round is missed.
            self._woken.clear()
            if self._stopped:
                return
            try:
                now = time.monotonic()
                soonest = self._catalog.next_expiry()
                pause_s = _REST * (time.monotonic() - now)
                if soonest <= now:
                    self._catalog.expire(now)
            except Exception:
                log.exception("the expiry of names failed, and will run again")
                soonest, pause_s = now + _RETRY_S, 0
            self._soonest = soonest
            self._woken.wait(min(max(soonest - time.monotonic(), pause_s), _MAX_SLEEP_S))
