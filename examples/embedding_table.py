"""An embedding table that lives in the server: lookups, row updates and top-k search.

Only the rows that a step uses travel, and the table itself is never copied.
"""

import numpy as np

import tensord
from tensord_server import Server

ROWS, WIDTH, BATCH = 100_000, 64, 256


def main() -> None:
    random = np.random.default_rng(0)
    vectors = random.standard_normal((ROWS, WIDTH), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    with Server(places={"cpu": "128MiB"}) as server, tensord.connect(server.address) as store:
        table = store.feed("embeddings", vectors)

        # Train: pull the first ten rows towards row 0. Any number of processes may do so at once.
        target = table[0].fetch()
        for _ in range(50):
            rows = random.integers(0, 10, BATCH)
            gradient = table[rows].fetch() - target
            table.scatter_add(rows, -0.002 * gradient)  # Repeated rows add up.

        # Search: the scores stay on the server, and only the ten best come back.
        scores, nearest = (table @ table[0]).topk(10).fetch()
        for row, score in zip(nearest, scores, strict=True):
            print(f"row {row}: {score:.3f}")
        assert sorted(nearest) == list(range(10))
        print(f"bytes copied for isolation: {store.stats().copied_bytes}")


if __name__ == "__main__":
    main()
