"""/metrics agrees with what clients did and see."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest

import tensord
from harness import KIB, MIB, until


def test_figures_are_those_of_stats(start, tmp_path):
    site = start({"cpu": "32MiB", "disk": "64MiB"}, data_dir=tmp_path)
    store = site.connect()
    for i in range(16):
        store.create(f"small/{i}", 512 * KIB, "uint8")
    for i in range(0, 16, 2):
        store.delete(f"small/{i}")
    store.compact()
    held = store.fetch("small/1")
    store["small/1"].fill(1)
    for i in range(5):
        store.create(f"large/{i}", 8 * MIB, "uint8")
    figures = asdict(store.stats())
    for field in ("moved_bytes", "copied_bytes", "spilled_bytes"):
        assert site.metric(f"tensord_{field}_total", place="cpu") == figures.pop(field) > 0
    for field in figures.keys() - {"place", "page_bytes"}:
        assert site.metric(f"tensord_{field}", place="cpu") == figures[field]
    assert site.metric("tensord_pinned_bytes", place="cpu") == held.nbytes
    on_disk = store.stats("disk").allocated_bytes
    assert site.metric("tensord_allocated_bytes", place="disk") == on_disk > 0
    assert site.metric("tensord_tensors") == 13


@pytest.mark.parametrize("lane", ["local", "grpc"])
def test_calls_errors_and_latency(site, lane):
    store = site.connect(transport=lane)
    store.feed("private-name", np.zeros(3))

    def delete(_):
        with pytest.raises(tensord.NotFound):
            store.delete("missing-name")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(delete, range(40)))
    store.delete("private-name")
    labels = {"method": "Delete", "lane": lane}
    assert site.metric("tensord_calls_total", **labels) == 41
    assert site.metric("tensord_errors_total", **labels, reason="NOT_FOUND") == 40
    assert site.metric("tensord_call_seconds_count", **labels) == 41
    assert site.metric("tensord_call_seconds_bucket", **labels, le="+Inf") == 41
    assert site.metric("tensord_call_seconds_sum", **labels) > 0
    assert "-name" not in site.get("/metrics").text


def test_a_call_lands_in_the_bucket_of_its_time(site):
    with pytest.raises(tensord.Timeout):
        site.connect().wait("never", timeout=0.03)
    labels = {"method": "Wait", "lane": "local"}
    assert site.metric("tensord_call_seconds_bucket", **labels, le="0.025") == 0
    assert site.metric("tensord_call_seconds_bucket", **labels, le="60.0") == 1


def test_parked_waits(site):
    store = site.connect()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(store.wait, "x", timeout=60)
        until(lambda: site.metric("tensord_waits") == 1)
        store.feed("x", 1)
        waiting.result()
    assert site.metric("tensord_waits") == 0


def test_servers_in_one_process_count_apart(start):
    first, second = start(), start()
    first.connect().feed("x", 1)
    assert (first.metric("tensord_tensors"), second.metric("tensord_tensors")) == (1, 0)
