"""What must hear of every change to where a holder's bytes lie, if they are to outlive a server."""

from collections.abc import Collection
from typing import Any

from tensord_server.memory.blocks import Block


class MoveObserver:
    """Is told of each move, before the bytes' old place is reused. The default keeps nothing."""

    def slide(
        self, block: Block, target: int, done: int, nbytes: int, *, is_far: bool = False
    ) -> None:
        """Copies the next piece of a block that is sliding down, perhaps over its own bytes.

        A far one goes up or down to pages of its own, past other blocks.
        """
        block.backing.copy(target + done, block.offset + done, nbytes)

    def moved(self, allocator: Any, holder: Any) -> None:
        """Hears that Compact has moved the holder's block of that allocator."""

    def swapped(self, holder: Any) -> None:
        """Hears that the holder has another block."""

    def unpinning(self, pins: Collection[Any]) -> None:
        """Hears that these pins are about to end."""


NO_OBSERVER = MoveObserver()
