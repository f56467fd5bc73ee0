"""Draws docs/performance.svg from the tables of docs/performance.md."""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
_ROW = re.compile(r"^\| (.+?) \| .+? \| ([A-Za-z ]+?) [\d(].* \| ([\d.]+) \|$", re.M)
_PEERS = ("Redis", "Vineyard", "Flight", "bare socket")


def main() -> None:
    found = _ROW.findall(
        (DOCS / "performance.md").read_text().partition("## Where the time goes")[0]
    )
    rows = [row for row in reversed(found) if row[1] in _PEERS]
    figure = Figure(figsize=(10, 0.34 * len(rows) + 1.2), layout="constrained")
    axes = figure.subplots()
    for y, (_, _, ratio) in enumerate(rows):
        colour = "#2a7f62" if float(ratio) >= 1 else "#c0504d"
        axes.barh(y, float(ratio) - 1, left=1, color=colour)
        axes.text(max(float(ratio), 1) * 1.08, y, ratio, va="center")
    axes.set_yticks(
        range(len(rows)), [f"{work} ({peer})".replace("`", "") for work, peer, *_ in rows]
    )
    axes.set(xscale="log", xlim=(0.12, 80))
    axes.set_xticks([0.3, 1, 3, 10, 30], ["0.3", "1", "3", "10", "30"])
    axes.set_xlabel("peer's cost over tensord's; above 1 tensord is ahead")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensord"}):
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
