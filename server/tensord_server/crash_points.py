"""The steps between which the server's death leaves a memory folder in different states.

The tests set `hook`, and kill the server at each of them. docs/memory-folder.md lists them.
"""

from collections.abc import Callable

POINTS = (
    *("feed.reserved", "feed.filled"),
    *("commit.located", "commit.appended", "commit.recorded"),
    *("append.filled", "append.recorded"),
    *("write.logged", "write.applied"),
    *("move.copied", "move.recorded"),
    *("slide.begun", "slide.bounced", "slide.stepped"),
    *("swap.copied", "swap.recorded"),
    *("pin.recorded", "pin.ended"),
    *("rewrite.written", "rewrite.renamed"),
    *("recovery.read", "recovery.redone", "recovery.adopted", "recovery.rewritten"),
)

hook: Callable[[str], None] | None = None


def reach(point: str) -> None:
    if hook is not None:
        hook(point)
