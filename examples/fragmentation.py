"""Fragments a place, draws it, compacts it, and draws it again. It runs a server of its own."""

import numpy as np
from rich.console import Console

import tensord
from tensord._common.sizes import format_size
from tensord_server import Server
from tensord_server.cli.memory_map import draw_map

COUNT = 960
ELEMENTS = 65_536  # 256 KiB of float32, so eight tensors share a page.


def show(store: tensord.Store, title: str) -> None:
    console = Console()
    console.print(f"\n{title}", style="bold", highlight=False)
    pages = store.page_map("cpu")
    console.print(draw_map(pages, console.width, ascii_only=console.options.ascii_only))


def main() -> None:
    with Server(places={"cpu": "256MiB"}) as server, tensord.connect(server.address) as store:
        for number in range(COUNT):
            store.feed(f"t/{number}", np.full(ELEMENTS, number, np.float32))
        show(store, f"{COUNT} tensors fill the place")

        kept = np.random.default_rng(0).random(COUNT) < 0.3
        for number in np.flatnonzero(~kept).tolist():
            store.delete(f"t/{number}")
        survivors = np.flatnonzero(kept).tolist()
        held = store.fetch(f"t/{survivors[0]}")  # A fetched array pins its block where it is.
        show(store, f"{len(survivors)} are left, scattered over nearly every page")

        released = store.release("cpu").released_bytes
        show(store, f"Release returns only the empty pages: {format_size(released)}")

        result = store.compact("cpu")
        moved, freed = format_size(result.moved_bytes), format_size(result.released_bytes)
        show(store, f"Compact moves {moved} and returns {freed}")

        assert (held == survivors[0]).all()
        assert all((store.fetch(f"t/{number}") == number).all() for number in survivors)
        print("\nEvery tensor still has its value.")


if __name__ == "__main__":
    main()
