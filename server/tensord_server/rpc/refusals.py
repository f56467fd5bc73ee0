"""The log's account of refused calls. A client that keeps trying cannot flood it."""

import logging
import threading
import time

from tensord.errors import TensordError

INTERVAL_S = 1.0

log = logging.getLogger(__name__)


class RefusalLog:
    """Logs one line a second at most for each reason, and counts the refusals in between."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reasons: dict[str, tuple[float, int]] = {}  # When the next is due, and the count.

    def note(self, method: str, caller: object, error: TensordError) -> None:
        with self._lock:
            (due, count), now = self._reasons.get(error.reason, (0.0, 0)), time.monotonic()
            self._reasons[error.reason] = (due, count + 1) if now < due else (now + INTERVAL_S, 0)
        if now >= due:
            more = f", and {count:,} more calls since the last such line" * bool(count)
            log.warning("refused %s for %s%s: %.500r", method, caller, more, str(error))
