"""The examples, and the Python in the README and the guides, run as they stand."""

import os
import re
import subprocess
import sys

import pytest

from harness import ROOT, ServerProcess

PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The checkpoint example downloads a model, and has a test of its own.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if "checkpoint" not in path.name]


def run(script, **environment):
    result = subprocess.run(
        [sys.executable, script], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_a_page_runs(page, tmp_path):
    source = "\n".join(PYTHON_BLOCK.findall(page.read_text()))
    if "torch" in source:
        pytest.importorskip("torch")
    (script := tmp_path / "page.py").write_text(source)
    with ServerProcess(capacity="1GiB") as server:
        run(script, TENSORD_ADDRESS=server.address)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example):
    assert run(example).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
