"""A trainer, three readers and Compact, all at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensord
from harness import KIB, PAGE, ServerProcess, finish, python, until

VERSIONS = 200
READER = """
store = tensord.connect(sys.argv[1], transport=sys.argv[2])

def check(weights):
    step = int(weights.attrs["step"])
    assert len(weights) == 8 + step % 3, (step, list(weights))
    assert all((array == step).all() for array in weights.values()), step
    return step

held = store.fetch_all("policy")
print("ready", flush=True)
seen = {check(held)}
while max(seen) < int(sys.argv[3]):
    newer = store.fetch_all("policy", since=held if sys.argv[4] == "True" else None)
    assert newer.revision >= held.revision
    check(held)
    seen.add(check(held := newer))
print(len(seen), flush=True)
sys.stdin.read()
"""


def version(step):
    sizes = np.random.default_rng(step).integers(1, 500, 8 + step % 3) * KIB
    return {f"w{n}": np.full(size // 4, step, np.int32) for n, size in enumerate(sizes)}


def test_no_reader_sees_a_mixed_set_and_one_version_remains(transport):
    with (
        ServerProcess(capacity="64MiB") as server,
        tensord.connect(server.address, transport=transport) as store,
        ThreadPoolExecutor() as threads,
    ):
        store.publish("policy", version(0), attrs={"step": "0"})
        readers = [python(READER, server.address, transport, VERSIONS, n > 0) for n in range(3)]
        done = threading.Event()

        def compact():
            while not done.is_set():
                store.compact()

        try:
            assert [reader.stdout.readline() for reader in readers] == ["ready\n"] * 3
            compacting = threads.submit(compact)
            for step in range(1, VERSIONS + 1):
                store.publish("policy", version(step), attrs={"step": str(step)})
            assert all(int(reader.stdout.readline()) > 2 for reader in readers)
            nbytes = sum(array.nbytes for array in version(VERSIONS).values())
            until(lambda: store.stats().allocated_bytes == nbytes)  # With the readers still there.
            for reader in readers:
                finish(reader)
        finally:
            done.set()
            for reader in readers:
                reader.kill()
        compacting.result()
        until(lambda: not store.pins())
        store.compact()
        assert server.kernel_bytes() == store.stats().reserved_bytes <= 1.03 * nbytes + 2 * PAGE
