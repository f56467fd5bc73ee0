"""The examples, and the Python in the README and the guides, run as they stand."""

import os
import re
import subprocess
import sys

import pytest

from clusters import Cluster, Etcd
from harness import ROOT, ServerProcess

PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CLUSTER_PAGE = ROOT / "docs/cluster.md"
# Those that need transformers are in heavy/test_examples.py.
EXAMPLES = [p for p in sorted(ROOT.glob("examples/*.py")) if "transformers" not in p.read_text()]


def run(script, **environment):
    result = subprocess.run(
        [sys.executable, script], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if PYTHON_BLOCK.search(page.read_text()) and page != CLUSTER_PAGE],
    ids=lambda page: page.name,
)
def test_a_page_runs(page, tmp_path):
    source = "\n".join(PYTHON_BLOCK.findall(page.read_text()))
    if "torch" in source:
        pytest.importorskip("torch")
    if "transformers" in source:
        pytest.importorskip("transformers")
    (script := tmp_path / "page.py").write_text(source)
    with ServerProcess(capacity="1GiB") as server:
        run(script, TENSORD_ADDRESS=server.address)


def test_the_cluster_page_runs(tmp_path):
    source = "\n".join(PYTHON_BLOCK.findall(CLUSTER_PAGE.read_text()))
    with Etcd(tmp_path) as etcd, Cluster(etcd) as cluster:
        addresses = {f"127.0.0.1:{port}": cluster.embed().address for port in (7471, 7472, 7473)}
        source = re.sub(r"127\.0\.0\.1:\d+", lambda found: addresses[found[0]], source)
        (script := tmp_path / "page.py").write_text(source)
        run(script)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example):
    output = run(example)
    assert output.strip()
    if example.name == "trainer_and_workers.py":
        rewards = re.findall(r"mean reward (\S+)", output)
        assert float(rewards[0]) < 0.2 < 0.6 < float(rewards[-1])


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
