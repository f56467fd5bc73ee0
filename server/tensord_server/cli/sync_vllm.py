"""`tensord sync-vllm`: keeps vLLM's engines at a set's newest version, by their HTTP routes."""

import http.client
import json
import os
import signal
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from typer import Argument, Option

from tensord import InvalidArgument, TensordError, Timeout, Unavailable
from tensord_server.cli.client import Client
from tensord_server.cli.output import complain, counted

LOOK_S = 1.0  # An engine is asked so often, since it may have restarted.
FIRST_RETRY_S, _LAST_RETRY_S = 5.0, 300.0  # Each try of a refused version pauses the engine.

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class EngineError(Unavailable):
    """An engine is out of reach, or has answered with an error."""


def sync_vllm(
    client: Client,
    prefix: Annotated[str, Argument(metavar="PREFIX", help="The set to follow.")],
    urls: Annotated[
        list[str], Argument(metavar="URL...", help="Each engine, such as http://host:8000.")
    ],
    rolling: Annotated[
        bool, Option("--rolling", envvar="TENSORD_ROLLING", help="Pause one engine at a time.")
    ] = False,
    once: Annotated[
        bool, Option("--once", envvar="TENSORD_ONCE", help="Update each engine once, and exit.")
    ] = False,
    timeout: Annotated[
        float,
        Option(
            envvar="TENSORD_ENGINE_TIMEOUT", min=0.1, help="Seconds for each call to an engine."
        ),
    ] = 600,
) -> None:
    """Follow a set, and take each engine of vLLM through pause, reload and resume."""
    urls = list(dict.fromkeys(map(_checked, urls)))
    turn, stop = threading.Lock() if rolling else nullcontext(), threading.Event()
    engines = [_Engine(client, prefix.removesuffix("/"), url, timeout, turn) for url in urls]
    try:
        client.store.wait(prefix, timeout=0)
    except Timeout:
        if once:
            raise InvalidArgument(f"there is no set {prefix!r}") from None
        complain(f"waiting for {prefix!r} to be published")
    # An update that is under way ends first, or its engine would stay paused.
    before = {n: signal.signal(n, lambda *_: stop.set()) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        with ThreadPoolExecutor(len(engines)) as threads:
            results = list(threads.map(lambda x: x.run(stop, once=once), engines))
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if once and not all(results):
        raise TensordError(f"{counted(results.count(False), 'engine')} of {len(urls)} failed")


def _checked(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl().rstrip("/").removesuffix("/v1")
    raise InvalidArgument(f"{url!r} is not an engine's URL, such as http://127.0.0.1:8000")


@dataclass(eq=False)
class _Engine:
    _client: Client
    _prefix: str
    _url: str
    _timeout_s: float
    _turn: AbstractContextManager[Any]
    _is_paused: bool = False  # By this command.
    _refused: int = 0  # That revision is tried again only at the next, on the monotonic clock.
    _retry_at: float = 0.0
    _retry_s: float = 0.0

    def run(self, stop: threading.Event, *, once: bool) -> bool:
        """Keeps the engine up to date. With `once`, it returns whether that has succeeded."""
        said, seen = "", 0
        try:
            while not stop.is_set():
                try:
                    with suppress(Timeout):
                        seen = self._client.store.wait(self._prefix, after=seen, timeout=LOOK_S)
                    self._update(stop)
                    said = ""
                except Unavailable as error:
                    if said != (said := f"{self._url}: {error}"):
                        complain(said)
                    stop.wait(0 if once else LOOK_S)
                if once:
                    return not said
        except BaseException:
            stop.set()  # No retry would mend it.
            raise
        return False

    def _newest(self) -> int:
        with suppress(Timeout):
            return self._client.store.wait(self._prefix, timeout=0)
        return 0

    def _update(self, stop: threading.Event) -> None:
        workers, newest = self._workers(), self._newest()
        is_put_off = newest == self._refused and time.monotonic() < self._retry_at
        if not newest or is_put_off or self._has(workers, newest):
            return self._resume(workers)
        with self._turn:
            if stop.is_set():
                return None
            started = time.monotonic()
            # One that somebody else has paused stays so.
            self._is_paused = is_ours = self._is_paused or not self._call("is_paused").get(
                "is_paused"
            )
            try:
                self._call("pause?mode=wait", {})
                newest = self._newest() or newest  # The pause may have outlasted that one.
                self._reload(newest)
            finally:
                self._resume(self._workers())
        seconds = round(time.monotonic() - started, 3)
        state = "" if is_ours else ", and stays paused as it was"
        self._client.report(
            {"url": self._url, "prefix": self._prefix, "revision": newest, "seconds": seconds},
            [f"{self._url} has {self._prefix}@{newest} after {seconds:.2f} s{state}"],
        )
        return None

    def _reload(self, revision: int) -> None:
        path = f"tensord:{self._prefix}@{revision}"
        try:
            self._call(
                "collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}
            )
        except EngineError as error:
            self._retry_s = 2 * self._retry_s if revision == self._refused else FIRST_RETRY_S
            self._refused = revision
            self._retry_at = time.monotonic() + min(self._retry_s, _LAST_RETRY_S)
            raise EngineError(f"it has refused revision {revision}; see its log. {error}") from None

    def _resume(self, workers: list[dict[str, Any]]) -> None:
        if self._is_paused:
            if not self._has(workers, workers[0].get("revision"), workers[0].get("prefix")):
                raise EngineError("a reload has stopped midway, so it stays paused until the next")
            self._call("resume", {})
            self._is_paused = False

    def _has(self, workers: list[dict[str, Any]], revision: Any, prefix: Any = None) -> bool:
        wanted = {"prefix": prefix or self._prefix, "revision": revision, "is_loaded": True}
        return all(wanted.items() <= worker.items() for worker in workers)

    def _workers(self) -> list[dict[str, Any]]:
        workers = self._call("collective_rpc", {"method": "tensord_state"}).get("results")
        if not workers or not all(isinstance(x, dict) and x.get("can_reload") for x in workers):
            raise EngineError("it was not started with --load-format tensord")
        return list(workers)

    def _call(self, path: str, body: object = None) -> dict[str, Any]:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._url}/{path}", data)
        request.add_header("Content-Type", "application/json")
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with _opener.open(request, timeout=self._timeout_s) as reply:
                return dict(json.loads(reply.read() or "{}"))
        except urllib.error.HTTPError as error:
            with error:
                text = error.read(300).decode(errors="replace")
            hint = "; start it with VLLM_SERVER_DEV_MODE=1" * (error.code == 404)
            raise EngineError(f"/{path} answered {error.code} {text}{hint}") from None
        except (OSError, http.client.HTTPException) as error:
            raise EngineError(f"it is out of reach: {getattr(error, 'reason', error)}") from None
        except (ValueError, TypeError):
            raise EngineError(f"/{path} answered as no engine of vLLM does") from None
