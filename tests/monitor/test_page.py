"""What the page shows, as HTML and in a browser."""

import os
import random
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from harness import KIB, MIB, PAGE
from tensord_server.monitor import survey

MARKUP = "<script>document.title='ran'</script><img src=x>\"&amp;"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.rows, self.cells = set(), {}, []
        self._section, self._in_cell, self._in_map = None, False, False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        if tag == "section":
            self._section = self.rows[attributes.get("id")] = []
        elif tag == "tr":
            self._section.append([])
        elif tag in ("td", "th"):
            self._section[-1].append("")
            self._in_cell = True
        elif tag == "i" and self._in_map:
            self.cells.append(attributes["class"])
        else:
            self._in_map = attributes.get("class") == "map"

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self._in_cell:
            self._section[-1][-1] += data

    def largest(self):
        return [row[0] for row in self.rows["largest"][1:]]


def test_an_empty_store(site):
    html = site.get("/").text
    for words in ("0% of 64.0 MiB", "No page is reserved", "No tensor has", "Nothing is pinned"):
        assert words in html


def test_map_tensors_and_pins(site):
    store = site.connect()
    for name, nbytes in {"a": 2 * PAGE, "gone": PAGE, "held": PAGE, "half": MIB}.items():
        store.create(name, nbytes, "uint8")
    store.declare("declared", (-1, 3), "float32")
    held = [store.fetch("held"), store.fetch("held")]
    store.delete("gone")
    store.delete("held")
    page = Page(site.get("/").text)
    assert page.cells == ["live", "live", "cached", "pinned", "f1"]
    assert page.rows["largest"][1:] == [
        ["a", "uint8", "[4194304]", "cpu", "4.0 MiB"],
        ["half", "uint8", "[1048576]", "cpu", "1.0 MiB"],
    ]
    (reader,) = page.rows["pins"][1:]
    assert reader[1:6] == [str(os.getpid()), "cpu", "held deleted", "2.0 MiB", "2.0 MiB"]
    del held


def test_spilled_tensors_are_marked_and_stay_on_disk(start, tmp_path):
    site = start({"cpu": "32MiB", "disk": "64MiB"}, data_dir=tmp_path)
    store = site.connect()
    store.create("old", 20 * MIB, "uint8")
    store.create("new", 19 * MIB, "uint8")
    assert [row[3] for row in Page(site.get("/").text).rows["largest"][1:]] == [
        "cpu spilled",
        "cpu",
    ]
    assert store["old"].info.spilled


def test_names_stay_text(site):
    store = site.connect()
    names = [MARKUP, "left\u202eright", "n" * 900]
    held = [store.create(name, (3 - i) * MIB, "uint8").fetch() for i, name in enumerate(names)]
    reply = site.get("/")
    page = Page(reply.text)
    assert page.largest() == [MARKUP, "left\\u202eright", "n" * 200 + "…"]
    assert page.rows["pins"][1][3] == "".join(page.largest())
    assert not page.tags & {"script", "img"}
    policy = reply.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none';")
    assert not re.search("script|unsafe", policy)
    del held


def test_a_large_store_is_searched_a_part_at_a_time(site, monkeypatch):
    monkeypatch.setattr(survey, "SCAN_NAMES", 100)
    monkeypatch.setattr(survey, "_BATCH_NAMES", 10)
    monkeypatch.setattr(survey, "_REUSE_FACTOR", 0)
    store = site.connect()
    store.publish("t", {f"{i:03}": np.zeros(i + 1, "uint8") for i in range(250)})
    for leader in (99, 199, 249, 249):
        html = site.get("/").text
        assert Page(html).largest() == [f"t/{leader - i:03}" for i in range(survey.MAX_ROWS)]
        assert "found so far" in html
    store.publish("t", {"000": np.zeros(1)})
    html = site.get("/").text
    assert Page(html).largest() == ["t/000"]
    assert "found so far" not in html


def test_a_costly_survey_is_reused(site, monkeypatch):
    monkeypatch.setattr(survey, "_CHEAP_S", -1)
    monkeypatch.setattr(survey, "_REUSE_FACTOR", 1e9)
    before, _ = site.get("/").text.split('id="clients"')  # Those are not part of the survey.
    site.connect().feed("x", 1)
    assert site.get("/").text.startswith(before)


def test_the_map_of_a_petabyte_is_small():
    cells, cell_bytes = survey.map_cells([(0, 1 << 50)], [(0, 1 << 49)], [(1 << 49, 5 << 47)], PAGE)
    assert cell_bytes == 1 << 40
    assert cells == [(0, False)] * 512 + [(1, True)] * 128 + [(1, False)] * 384


def test_cells_agree_with_the_map_of_pages(site, monkeypatch):
    monkeypatch.setattr(survey, "MAX_CELLS", 7)
    store, rng = site.connect(), random.Random(0)
    for i in range(40):
        store.create(str(i), rng.randrange(64 * KIB, 2 * MIB), "uint8")
    for i in (*range(10, 18), *range(20, 40, 3)):
        store.delete(str(i))
    assert store.release().released_bytes
    held = store.fetch("30")
    pages = store.page_map()
    (view,) = survey.Surveyor(site.server._store).survey().places
    step = view.cell_bytes // PAGE
    groups = [slice(i, i + step) for i in range(0, len(pages.pages), step)]
    fills = [np.mean(pages.live_bytes[group]) / PAGE for group in groups]
    assert [cell.fill for cell in view.cells] == pytest.approx(fills)
    assert [cell.pinned for cell in view.cells] == [any(pages.pinned_bytes[g]) for g in groups]
    del held


def test_in_a_browser(site, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("chromium is not on PATH")
    held = site.connect().create(MARKUP, 4 * MIB, "uint8").fetch()
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync enable-logging=stderr dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    done = subprocess.run(
        [*command, f"http://{site.address}/"], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "Content Security Policy" not in done.stderr  # It would block a changed style sheet.
    assert "<title>tensord</title>" in done.stdout
    page = Page(done.stdout)
    assert (page.largest(), page.cells) == ([MARKUP], ["pinned", "pinned"])
    assert not page.tags & {"script", "img"}
    del held
