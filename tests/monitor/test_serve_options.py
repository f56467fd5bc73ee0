"""`serve --log-format json` and `--release-after`."""

import json
import logging
import subprocess
import sys
from datetime import datetime

import numpy as np
import pytest

import tensord
from harness import MIB, PAGE, ServerProcess, until
from tensord_server.cli.logs import _Json


def test_json_logs_are_one_object_a_line():
    name = '"}{"level":"error","x":"\u2028é\\'
    server = ServerProcess("--log-format", "json", "--log-level", "debug", stderr=subprocess.PIPE)
    with server, server.process.stderr as log, tensord.connect(server.address) as store:
        with pytest.raises(tensord.NotFound):
            store.fetch(name)
        with pytest.raises(tensord.InvalidArgument):
            store.feed("a\nb\x1b[2J", 1)
        store.release()
        server.stop()
        text = log.read()
    assert text.isascii()
    records = [json.loads(line) for line in text.splitlines()]
    for record in records:
        assert list(record) == ["time", "level", "logger", "message"]
        assert datetime.fromisoformat(record["time"]).tzinfo
    (missing,) = [record for record in records if "NOT_FOUND" in record["message"]]
    assert missing["level"] == "debug"
    assert '"level":"error"' in missing["message"]
    assert records[-1]["message"] == "stopped"


def test_a_traceback_stays_on_its_records_line():
    try:
        raise ValueError("two\nlines")
    except ValueError:
        record = logging.LogRecord("x", logging.ERROR, "", 0, "%s", ("a\nb",), sys.exc_info())
    (line,) = _Json().format(record).splitlines()
    assert json.loads(line)["message"] == "a\nb"
    assert json.loads(line)["traceback"].endswith("ValueError: two\nlines")


def test_idle_pages_go_and_pages_in_reuse_stay():
    with ServerProcess("--release-after", 2) as server, tensord.connect(server.address) as store:
        kept = store.feed("kept", np.ones(PAGE, "uint8"))
        store.create("busy", PAGE, "uint8")
        store.create("wall", PAGE, "uint8")
        store.create("idle", 32 * MIB, "uint8")
        store.delete("busy")
        store.delete("idle")
        assert server.kernel_bytes() == 3 * PAGE + 32 * MIB

        def idle_pages_are_gone():
            nbytes = server.kernel_bytes()
            assert nbytes >= 3 * PAGE
            # Best fit gives this the same page each time, which is empty at every look.
            store.create("busy", PAGE, "uint8")
            store.delete("busy")
            return nbytes == 3 * PAGE

        until(idle_pages_are_gone)
        assert store.stats().releasable_bytes == PAGE
        until(lambda: server.kernel_bytes() == 2 * PAGE)
        assert kept.fetch().all()


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_release_after_must_be_a_time(start, seconds):
    with pytest.raises(tensord.InvalidArgument, match="release_after"):
        start(release_after=seconds)
