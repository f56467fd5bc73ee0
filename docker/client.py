"""The Compose file's client: feeds a tensor, and maps it back through the shared socket."""

import os
from pathlib import Path

import numpy as np

import tensord

token = Path(os.environ["TENSORD_TOKEN_FILE"]).read_text().strip()
with tensord.connect(token=token, transport="local") as store:
    value = np.arange(1 << 22, dtype=np.float32)
    store.feed("demo/x", value)
    mapped = store.fetch("demo/x")
    np.testing.assert_array_equal(mapped, value)
    print(f"uid {os.getuid()} maps {store.stats().pinned_bytes:,} bytes of the server's memory")
