"""`tensord sync-vllm`, against a double of the engine's routes. `make test-vllm` has a real one."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from clusters import free_port
from harness import run_command, until


class Routes(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        engine, status, reply = self.server, 200, {}
        if self.path == "/is_paused":
            reply = {"is_paused": engine.is_paused}
        elif body.get("method") == "tensord_state":
            reply = {"results": [engine.state]}
        elif self.path == "/collective_rpc":
            assert engine.is_paused
            engine.calls.append(revision := int(body["kwargs"]["weights_path"].split("@")[1]))
            assert engine.gate.wait(60)
            if engine.fault != "refuses":
                engine.state |= {"revision": revision, "is_loaded": not engine.fault}
            status = 500 if engine.fault else 200
        else:
            engine.is_paused = self.path == "/pause?mode=wait"
            engine.calls.append(self.path.partition("?")[0])
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        return


@pytest.fixture
def transport():
    return "local"


@pytest.fixture
def engines():
    with ExitStack() as stack:
        found = [stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Routes)) for _ in "ab"]
        for engine in found:
            engine.url = f"http://127.0.0.1:{engine.server_port}"
            engine.state = {"can_reload": True, "prefix": "m", "revision": 0, "is_loaded": True}
            engine.is_paused, engine.fault, engine.calls = False, "", []
            (gate := threading.Event()).set()
            engine.gate = gate
            threading.Thread(target=engine.serve_forever, args=[0.01]).start()
            stack.callback(engine.shutdown)
        yield found


@pytest.fixture
def follow(store, engines):
    command = [Path(sys.executable).with_name("tensord"), "sync-vllm", "--address", store.address]
    with subprocess.Popen([*command, "m", *(engine.url for engine in engines)]) as process:
        yield process
        process.kill()


def serves(engine, revision):
    state = engine.state
    return (state["revision"], state["is_loaded"], engine.is_paused) == (revision, True, False)


def test_engines_follow_and_one_that_refuses_goes_on_serving(store, engines, follow):
    first = store.publish("m", {"w": 1})
    until(lambda: all(serves(engine, first) for engine in engines))
    assert engines[0].calls == ["/pause", first, "/resume"]
    engines[1].fault = "refuses"
    second = store.publish("m", {"w": 2})
    until(lambda: serves(engines[0], second) and engines[1].calls[-2:] == [second, "/resume"])
    assert serves(engines[1], first)
    engines[1].fault = ""
    engines[0].state["revision"] = 0  # It has restarted.
    until(lambda: serves(engines[0], second))
    third = store.publish("m", {"w": 3})
    until(lambda: all(serves(engine, third) for engine in engines))


def test_an_engine_that_is_half_loaded_is_never_resumed(store, engines, follow):
    engines[0].fault = "breaks"
    first = store.publish("m", {"w": 1})
    until(lambda: first in engines[0].calls and engines[0].state["revision"] == first)
    engines[0].fault = ""
    second = store.publish("m", {"w": 2})
    until(lambda: serves(engines[0], second))
    assert [call for call in engines[0].calls if call != "/pause"] == [first, second, "/resume"]


def test_a_signal_leaves_no_engine_paused(store, engines, follow):
    engines[0].gate.clear()
    revision = store.publish("m", {"w": 1})
    until(lambda: revision in engines[0].calls)
    follow.send_signal(signal.SIGTERM)
    engines[0].gate.set()
    assert (follow.wait(60), serves(engines[0], revision)) == (0, True)


def test_once_says_what_became_of_each(store, engines):
    arguments = "sync-vllm", "--once", "--rolling", "--address", store.address, "m"
    assert "no set 'm'" in run_command(*arguments, engines[0].url).stderr
    assert "not an engine's URL" in run_command(*arguments, "file:///x").stderr
    revision = store.publish("m", {"w": 1})
    engines[0].is_paused, engines[1].state["can_reload"] = True, False
    result = run_command(*arguments, *(x.url for x in engines), f"127.0.0.1:{free_port()}")
    assert (engines[0].calls, engines[1].calls) == (["/pause", revision], [])
    assert f"has m@{revision}" in result.stdout
    assert "stays paused" in result.stdout
    for part in ("--load-format tensord", "out of reach", "2 engines of 3 failed"):
        assert part in result.stderr
    assert result.returncode == 1
