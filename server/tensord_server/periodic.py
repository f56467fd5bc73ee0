"""Background upkeep that outlives its own failures."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)


class Periodic:
    """Runs a job on a thread, with a pause before each run. A failed run is logged."""

    def __init__(self, name: str, job: Callable[[], object], pause_s: float) -> None:
        self._name = name
        self._job = job
        self._pause_s = min(pause_s, threading.TIMEOUT_MAX)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"tensord-{name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Waits for a run that is under way."""
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(self._pause_s):
            try:
                self._job()
            except Exception:
                log.exception("the periodic %s failed, and will run again", self._name)
